//! Each hook hears of every root task that has ended, and of every request that the person has answered.

use std::collections::BTreeSet;

use rhizo_actors::{Hook, assembly};
use rhizo_schemas::fleet::HookEvent;

use super::{NOTIFICATIONS, Verdict, require};
use crate::{
    history::{Seen, What},
    world::World,
};

pub(super) struct Notifications<'a> {
    hooks: &'a [Hook],
    /// Pairs of a hook's id, and the id of a task or an approval.
    owed: BTreeSet<(String, String)>,
    told: BTreeSet<(String, String)>,
}

impl<'a> Notifications<'a> {
    pub(super) fn new(world: &'a World) -> Self {
        Self { hooks: assembly::hooks(&world.sim.fleet), owed: BTreeSet::new(), told: BTreeSet::new() }
    }

    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Answered { answer: Ok(report), .. } => self.owe(HookEvent::TaskEnded, report.task),
            What::Decided(approval, _) => self.owe(HookEvent::Approval, approval.id),
            What::Notified { hook, event } => {
                let subject = event["report"]["task"].as_str().or(event["approval"]["id"].as_str());
                self.told.insert((hook.clone(), subject.unwrap_or_default().into()));
            }
            What::Settled => {
                return self.owed.iter().try_for_each(|owed @ (hook, subject)| {
                    require(self.told.contains(owed), NOTIFICATIONS, || format!("`{hook}` never heard of {subject}"))
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn owe(&mut self, event: HookEvent, subject: impl ToString) {
        let hooks = self.hooks.iter().filter(|hook| hook.on == event);
        self.owed.extend(hooks.map(|hook| (hook.id.clone(), subject.to_string())));
    }
}
