//! What a fleet file's hooks run: a command, or a POST to a URL.

mod command;
mod url;

use async_trait::async_trait;
use rhizo_actors::{HookAnswer, HookTarget, HookedCall};
use serde_json::Value;

pub(crate) use self::{command::CommandHook, url::UrlHook};

/// How much of what a hook answers is read.
const MAX_ANSWER_BYTES: usize = 64 * 1024;

/// A hook that cannot be run in this process, and why.
pub(crate) struct Unusable(pub(crate) String);

#[async_trait]
impl HookTarget for Unusable {
    async fn run(&self, _: &Value, _: Option<HookedCall>) -> Result<HookAnswer, String> {
        Err(self.0.clone())
    }
}
