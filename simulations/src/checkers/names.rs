//! A model's stub calls only tools and agents that exist. Otherwise a slip in its name would test nothing.

use rhizo_schemas::{Error, ErrorCode};
use serde_json::Value;

use super::{STUBS, Verdict, bare, require};
use crate::{
    Sim,
    history::{Seen, What},
    stubs::Responses,
};

#[derive(Default)]
pub(super) struct Names {
    /// A fault may take an agent away.
    has_met_a_fault: bool,
}

impl Names {
    pub(super) fn take(&mut self, seen: &Seen, sim: &Sim) -> Verdict {
        match &seen.what {
            What::Fault(..) => self.has_met_a_fault = true,
            _ if self.has_met_a_fault => {}
            What::Refused(call) => return check(sim, &call.agent, &call.input, &call.error),
            What::CallEnded(call, Err(error)) if call.module == "mesh" => {
                return check(sim, &call.agent, &call.input, error);
            }
            _ => {}
        }
        Ok(())
    }
}

fn check(sim: &Sim, agent: &str, input: &Value, error: &Error) -> Verdict {
    let is_written = sim.models.get(agent).is_some_and(|stub| !matches!(stub.0, Responses::Model(_)));
    let is_stranger = input["to"].as_str().is_some_and(|to| !sim.outline.agents.contains_key(bare(to)));
    let is_misspelt =
        error.code == ErrorCode::UnknownOperation || (error.code == ErrorCode::UnknownAgent && is_stranger);
    require(!(is_written && is_misspelt), STUBS, || {
        format!("the model of `{agent}` made a call, but {}", error.message)
    })
}
