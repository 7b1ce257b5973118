//! The `user` module: a question for the person.

use std::sync::LazyLock;

use rhizo_ledger::rules::json;
use rhizo_schemas::{Decision, Error};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    fleet::{ApprovalNeed, Module, Tool},
    handles::CallContext,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Question {
    #[schemars(length(min = 1, max = 8000))]
    #[expect(dead_code, reason = "the person reads it from the approval")]
    question: String,
}

#[derive(Serialize, JsonSchema)]
struct Answered {
    answer: String,
}

pub(super) fn module() -> Module {
    static MODULE: LazyLock<Module> = LazyLock::new(|| {
        let ask = async |call: CallContext, _: Question| match call.decision() {
            Some((_, Decision::Answer(answer))) => Ok(Answered { answer: answer.clone() }),
            _ => Err(Error::failed("the question has no answer")),
        };
        let tool = Tool::new("ask", "Ask the person a question, and wait. It is denied if nobody is there.", ask);
        let tool = tool.plain(|_, answered| json::plain(&answered["answer"]));
        Module::new("user")
            .tool(tool.returns::<Answered>().replay_safe().approval_policy(|_, _| Ok(ApprovalNeed::Question)))
    });
    MODULE.clone()
}
