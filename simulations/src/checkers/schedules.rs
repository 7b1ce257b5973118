//! No occurrence of a schedule runs twice or beside the last, and none is lost.
//!
//! A run is known by its agent and its input, and its task's id says when it was sent.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rhizo_actors::ports::SessionSeen;
use rhizo_ledger::ScheduledTask;
use rhizo_schemas::{Name, TaskId, Timestamp};

use super::{SCHEDULES, Verdict, require};
use crate::{
    FaultKind,
    history::{Seen, What},
    machine::epoch,
    prepare::occurrences,
    world::{World, lock},
};

/// How long a node that is up may take to act: its writer may be restarting.
const SLACK: Duration = Duration::from_secs(10);

pub(super) struct Schedules<'a> {
    world: &'a World,
    /// The runs of each schedule on each node, each with the time at which it last returned.
    runs: BTreeMap<(&'a str, usize), BTreeMap<TaskId, Option<Timestamp>>>,
    /// When each node went down, and when it was up again.
    downtimes: BTreeMap<usize, Vec<(Timestamp, Timestamp)>>,
    /// The nodes whose clocks have stepped or whose agents were removed, on which a run may rightly be missing.
    upset: BTreeSet<usize>,
}

impl<'a> Schedules<'a> {
    pub(super) fn new(world: &'a World) -> Self {
        Self { world, runs: BTreeMap::new(), downtimes: BTreeMap::new(), upset: BTreeSet::new() }
    }

    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        let Some(span) = self.world.sim.schedules_for else { return Ok(()) };
        let now = epoch() + lock(&self.world.began).map_or(Duration::ZERO, |began| began - self.world.born) + seen.at;
        match (&seen.what, seen.node) {
            (What::Down, Some(node)) => self.downtimes.entry(node).or_default().push((now, Timestamp::MAX)),
            (What::Up, Some(node)) => {
                for (_, until) in self.downtimes.entry(node).or_default() {
                    *until = now.min(*until);
                }
            }
            (What::Restored { .. }, Some(node)) => _ = self.upset.insert(node),
            (What::Fault(id, _), _) if is_upsetting(id.kind) => self.upset.extend(0..self.world.machines.len()),
            (What::Started(session), Some(node)) => return self.started(node, session, span),
            (What::Returned { task, result, .. }, Some(node)) => {
                return self.returned(node, *task, result.is_ok(), now);
            }
            (What::Settled, _) => return self.check_none_is_lost(span),
            _ => {}
        }
        Ok(())
    }

    /// The schedules whose runs can be told from all other tasks.
    fn schedules(&self) -> impl Iterator<Item = (&'a str, &'a ScheduledTask)> + use<'a> {
        let sim = &self.world.sim;
        let scheduled = sim.outline.schedules.values().map(|it| (&it.to, &it.input));
        let all = scheduled.chain(sim.tasks.iter().map(|it| (&it.to, &it.input)));
        let is_unique = move |it: &ScheduledTask| all.clone().filter(|task| *task == (&it.to, &it.input)).count() == 1;
        sim.outline.schedules.iter().filter(move |(_, it)| is_unique(it)).map(|(name, it)| (name.as_str(), it))
    }

    fn started(&mut self, node: usize, session: &SessionSeen, span: Duration) -> Verdict {
        if session.parent.is_some() || session.from != Name::operator().as_str() {
            return Ok(());
        }
        let found = self.schedules().find(|(_, it)| it.to == session.agent && it.input == session.input);
        let Some((name, schedule)) = found else { return Ok(()) };
        let runs = self.runs.entry((name, node)).or_default();
        runs.insert(session.task, None);
        // Each run needs an occurrence of its own, at or before the time when it was sent.
        let mut dues = occurrences(&schedule.timing, span).peekable();
        for task in runs.keys() {
            let served = std::iter::from_fn(|| dues.next_if(|due| *due <= task.made_at())).count();
            require(served > 0, SCHEDULES, || format!("`{name}` sent task {task}, though no run was due"))?;
        }
        Ok(())
    }

    fn returned(&mut self, node: usize, task: TaskId, has_result: bool, now: Timestamp) -> Verdict {
        for (name, schedule) in self.schedules() {
            let Some(runs) = self.runs.get_mut(&(name, node)).filter(|runs| runs.contains_key(&task)) else { continue };
            runs.insert(task, Some(now));
            if has_result && !schedule.overlaps && !self.upset.contains(&node) {
                let beside = runs.keys().find(|other| **other > task && other.made_at() + SLACK < now);
                require(beside.is_none(), SCHEDULES, || format!("`{name}` began a run while task {task} was open"))?;
            }
        }
        Ok(())
    }

    fn check_none_is_lost(&self, span: Duration) -> Verdict {
        for (name, schedule) in self.schedules().filter(|(_, schedule)| schedule.catches_up) {
            let node = self.world.home_of(&schedule.to);
            if self.upset.contains(&node) {
                continue;
            }
            for due in occurrences(&schedule.timing, span) {
                let latest = self.end_of_trouble(node, due);
                let mut runs = self.runs.get(&(name, node)).into_iter().flatten();
                let accounts_for = |(task, returned): (&TaskId, &Option<Timestamp>)| {
                    let was_open = !schedule.overlaps && returned.is_none_or(|at| self.end_of_trouble(node, at) >= due);
                    task.made_at() <= latest && (task.made_at() >= due || was_open)
                };
                require(runs.any(accounts_for), SCHEDULES, || format!("`{name}` was due at {due}, and never ran"))?;
            }
        }
        Ok(())
    }

    /// The time by which a node has been up for long enough to act on what was due at `from`.
    fn end_of_trouble(&self, node: usize, from: Timestamp) -> Timestamp {
        let mut end = from + SLACK;
        for &(down, up) in self.downtimes.get(&node).into_iter().flatten() {
            if down <= end {
                end = end.max(up + SLACK);
            }
        }
        end
    }
}

fn is_upsetting(kind: FaultKind) -> bool {
    matches!(kind, FaultKind::ClockSkew | FaultKind::RemoveAgent | FaultKind::RevokeNode)
}
