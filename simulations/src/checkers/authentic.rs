//! G3: every input was really sent by the member named, and every result was really returned.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_actors::assembly;
use rhizo_schemas::{Error, Outcome, TaskId, TaskReport};
use serde_json::Value;

use super::{AUTHENTIC, Verdict, bare, require};
use crate::{
    Sim,
    history::{Seen, What},
    hostile::{HOSTILE, POISON},
};

#[derive(Default)]
pub(super) struct Authentic {
    /// Sender, recipient and input of all that was sent.
    sent: BTreeSet<(String, String, String)>,
    /// The parent and input of each task that began.
    requests: BTreeMap<TaskId, (Option<TaskId>, String)>,
    /// What each task's executor returned, and the same by parent and input.
    returned: BTreeSet<(TaskId, String)>,
    returned_to: BTreeSet<((Option<TaskId>, String), String)>,
}

impl Authentic {
    /// The tasks of schedules count as the operator's.
    pub(super) fn new(sim: &Sim) -> Self {
        let schedules =
            sim.upgrade.iter().chain([&sim.fleet]).flat_map(|fleet| assembly::schedules(fleet).into_values());
        let sent = schedules.map(|schedule| ("operator".into(), schedule.to, schedule.input.to_string())).collect();
        Self { sent, ..Self::default() }
    }

    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Asked { to, input, .. } => drop(self.sent.insert(("operator".into(), to.clone(), input.to_string()))),
            What::Called(call) if ["mesh.delegate", "mesh.start", "mesh.send"].contains(&call.operation.as_str()) => {
                let input = call.input.get("text").unwrap_or(&call.input["input"]);
                self.sent.insert((
                    call.agent.clone(),
                    bare(call.input["to"].as_str().unwrap_or_default()).into(),
                    input.to_string(),
                ));
            }
            What::Started(session) => {
                let claimed = (bare(&session.from).to_owned(), session.agent.clone(), session.input.to_string());
                let detail = || {
                    format!(
                        "`{}` was given {} as from `{}`, who never sent that",
                        session.agent, session.input, session.from
                    )
                };
                let is_hostiles_own = claimed.0 == HOSTILE && !claimed.2.contains(POISON);
                require(is_hostiles_own || self.sent.contains(&claimed), AUTHENTIC, detail)?;
                self.requests.insert(session.task, (session.parent, claimed.2));
            }
            What::Returned { task, result: Ok(result), .. } => {
                self.returned.insert((*task, result.to_string()));
                self.returned_to.extend(self.requests.get(task).map(|request| (request.clone(), result.to_string())));
            }
            What::Answered { answer: Ok(report), .. } => self.reported(report)?,
            What::CallEnded(call, Ok(value)) if call.operation == "mesh.wait" => {
                serde_json::from_value(value.clone()).map_or(Ok(()), |report| self.reported(&report))?;
            }
            What::CallEnded(call, Ok(result)) if call.operation == "mesh.delegate" => {
                let request = (Some(call.task), call.input["input"].to_string());
                require(self.returned_to.contains(&(request, result.to_string())), AUTHENTIC, || unreturned(result))?;
            }
            What::CallEnded(_, Err(error)) => untainted(error)?,
            _ => {}
        }
        Ok(())
    }

    fn reported(&self, report: &TaskReport) -> Verdict {
        report.error.as_ref().map_or(Ok(()), untainted)?;
        let is_real =
            report.outcome != Outcome::Completed || self.returned.contains(&(report.task, report.result.to_string()));
        require(is_real, AUTHENTIC, || unreturned(&report.result))
    }
}

fn unreturned(result: &Value) -> String {
    format!("a sender was given the result {result}, which its recipient never returned")
}

fn untainted(error: &Error) -> Verdict {
    let tainted = error.message.contains(POISON) || error.message.contains(&format!("{HOSTILE}@{HOSTILE}"));
    require(!tainted, AUTHENTIC, || format!("the hostile member ended a task: {error}"))
}
