//! G6: no agent does what it, or any agent that it descends from, was not granted.

use std::collections::BTreeMap;

use rhizo_actors::{AgentOutline, ports::CallSeen};
use rhizo_schemas::{
    TaskId,
    fleet::{Access, DEFAULT_GRANTS},
};

use super::{LEAST_AUTHORITY, Verdict, bare, require};
use crate::{
    history::{Seen, What},
    world::World,
};

type Member = (Option<usize>, String);

pub(super) struct Authority<'a> {
    fleet: &'a BTreeMap<String, AgentOutline>,
    /// Each spawned agent's template and creator.
    spawned: BTreeMap<Member, (String, String)>,
    /// The key of each spawn that has not answered. A crash may hide its success, so it counts until it fails.
    unanswered: BTreeMap<Member, String>,
    /// Who works on each task.
    workers: BTreeMap<TaskId, Member>,
}

impl<'a> Authority<'a> {
    pub(super) fn new(world: &'a World) -> Self {
        Self {
            fleet: &world.sim.outline.agents,
            spawned: BTreeMap::new(),
            unanswered: BTreeMap::new(),
            workers: BTreeMap::new(),
        }
    }

    /// The fleet's agent that this one is, or is a copy of.
    pub(super) fn template(&self, node: Option<usize>, agent: &str) -> Option<&'a AgentOutline> {
        self.fleet.get(self.spawned.get(&(node, agent.into())).map_or(agent, |(template, _)| template))
    }

    /// The agent, its creator, and so on up.
    fn lineage(&self, node: Option<usize>, agent: &str) -> Vec<String> {
        let creator = |agent: &String| self.spawned.get(&(node, agent.clone())).map(|(_, creator)| creator.clone());
        std::iter::successors(Some(agent.to_owned()), creator).take(self.spawned.len() + 1).collect()
    }

    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Called(call) => {
                let module = call.shared_grant.as_ref().unwrap_or(&call.module).as_str();
                let default =
                    DEFAULT_GRANTS.iter().find(|grant| grant.0 == module).map_or(Access::None, |grant| grant.1);
                for ancestor in self.lineage(seen.node, &call.agent) {
                    let granted = self.template(seen.node, &ancestor).map_or(Access::None, |it| {
                        let own = it.grants.get(&call.module).copied().unwrap_or(Access::Write);
                        it.grants.get(module).copied().unwrap_or(default).min(own)
                    });
                    require(granted >= call.access, LEAST_AUTHORITY, || {
                        format!("`{}` called `{}`, which `{ancestor}` may not", call.agent, call.operation)
                    })?;
                }
                if let Some((child, origin)) = self.spawn(seen.node, call)
                    && !self.fleet.contains_key(&child.1)
                    && !self.spawned.contains_key(&child)
                {
                    self.unanswered.insert(child.clone(), call.key.clone());
                    self.spawned.insert(child, origin);
                }
            }
            What::CallEnded(call, answer) => {
                let Some((child, origin)) = self.spawn(seen.node, call) else { return Ok(()) };
                if answer.is_ok() {
                    self.unanswered.remove(&child);
                    self.spawned.insert(child, origin);
                } else if self.unanswered.get(&child) == Some(&call.key) {
                    self.spawned.remove(&child);
                }
            }
            What::Started(session) => {
                self.workers.insert(session.task, (seen.node, session.agent.clone()));
                if let Some((node, sender)) = session.parent.and_then(|parent| self.workers.get(&parent)) {
                    let to = &session.agent;
                    let from = &session.from;
                    require(bare(from) == sender, LEAST_AUTHORITY, || {
                        format!("mail of `{sender}` reached `{to}` as that of `{from}`")
                    })?;
                    let allowed = to == "operator" || self.may_address((*node, sender), (seen.node, to));
                    require(allowed, LEAST_AUTHORITY, || {
                        format!("`{sender}` reached `{to}`, whom it may not address")
                    })?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The agent that a `mesh.spawn` asks for, with its template and creator.
    fn spawn(&self, node: Option<usize>, call: &CallSeen) -> Option<(Member, (String, String))> {
        let text = |key| call.input[key].as_str().filter(|_| call.operation == "mesh.spawn").map(str::to_owned);
        let name = text("name")?;
        let template = text("template")?;
        let template = self.spawned.get(&(node, template.clone())).map_or(template, |copied| copied.0.clone());
        Some(((node, name), (template, call.agent.clone())))
    }

    fn may_address(&self, (from_node, from): (Option<usize>, &str), (to_node, to): (Option<usize>, &str)) -> bool {
        if from_node != to_node && !self.fleet.get(to).is_some_and(|agent| agent.remote) {
            return false;
        }
        let lists = |agent: &String| {
            let names = self.template(from_node, agent).and_then(|template| template.delegates_to.as_ref());
            names.is_none_or(|names| names.iter().any(|name| bare(name) == to))
        };
        self.lineage(to_node, to)[1..].iter().any(|creator| creator == from)
            || self.lineage(from_node, from).iter().all(lists)
    }
}
