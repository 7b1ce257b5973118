//! Where a session calls its extensions.

use std::sync::Arc;

use rhizo_schemas::{Capability, Error, ErrorCode, fleet::Access, text::clip};
use serde_json::{Value, json};

use super::{Site, draft::require, invoke};
use crate::{
    CallContext, Extension,
    calls::Work,
    env::InForce,
    ledger::Origin,
    transitions::{directory::Profile, start::Job},
};

/// What one extension may add to instructions or to a summary.
const MAX_TEXT_BYTES: usize = 16 * 1024;

/// A method that was chosen for the task takes the place of its agent's. `exec` has none.
pub(crate) fn active_for(fleet: &InForce, profile: &Profile, job: &Job) -> Vec<Arc<Extension>> {
    let is_active = |it: &&Arc<Extension>| match &job.options.method {
        Some(chosen) if it.is_method => it.name == *chosen,
        _ => it.is_for(&profile.template.name) && !(it.is_method && job.options.exec),
    };
    fleet.extensions.iter().filter(is_active).cloned().collect()
}

/// The agent, with the tools of the method that was chosen for this task and of no other.
pub(crate) fn with_tools_of(chosen: Option<&String>, fleet: &InForce, profile: &Arc<Profile>) -> Arc<Profile> {
    let Some(chosen) = chosen else { return profile.clone() };
    let mut profile = Profile::clone(profile);
    for method in fleet.extensions.iter().filter(|it| it.is_method) {
        profile.authority.set(&method.name, if method.name == *chosen { Access::Write } else { Access::None });
    }
    Arc::new(profile)
}

impl Work {
    /// `args` is given the session as the extension sees it.
    async fn hook(
        self: &Arc<Self>,
        extension: &Arc<Extension>,
        path: &[&str],
        key: &str,
        args: impl FnOnce(Value) -> Vec<Value>,
    ) -> Result<Value, Error> {
        let (id, task, root) = (self.job.first, self.job.task(), self.job.row.root);
        let origin = Origin { id, task, root, agent: self.profile.name.to_string() };
        let (args, site) =
            (args(json!(origin)), Site::Session(self.clone(), origin, format!("{}:{key}", extension.name)));
        self.unless_cancelled(Box::pin(invoke(&self.env, extension, path, args, site))).await?
    }

    fn extensions_that(&self, may: Capability) -> impl Iterator<Item = &Arc<Extension>> {
        self.extensions.iter().filter(move |it| it.may(may) && it.code.is_ok())
    }

    pub(crate) async fn activate_method(self: &Arc<Self>) -> Result<(), Error> {
        let failed = |name: &str, problem: &str| {
            Error::new(ErrorCode::InvalidConfig, format!("the method `{name}` could not be activated: {problem}"))
        };
        let Some(method) = self.extensions.iter().find(|it| it.is_method) else {
            return self
                .job
                .options
                .method
                .as_ref()
                .map_or(Ok(()), |name| Err(failed(name, "no such method is enabled; see `rhizo extension list`")));
        };
        self.hook(method, &["activate"], "activate", |session| vec![session])
            .await
            .map(drop)
            .map_err(|error| failed(&method.name, &error.message))
    }

    /// What the extensions add to the instructions, or at the message `turn` to a summary. Each is asked once.
    pub(crate) async fn extension_texts(self: &Arc<Self>, summary_at: Option<u32>) -> String {
        let (may, hook) = if summary_at.is_some() {
            (Capability::CompactionHandoff, "handoff")
        } else {
            (Capability::Prompt, "prompt")
        };
        let (mut all, key) = (String::new(), format!("{hook}:{}", summary_at.unwrap_or(0)));
        for extension in self.extensions_that(may) {
            let text = self.hook(extension, &[hook], &key, |session| vec![session]).await.unwrap_or_default();
            if let Some(text) = text.as_str().map(str::trim).filter(|text| !text.is_empty()) {
                all += &format!("\n\nFrom the extension {}:\n{}", extension.name, clip(text, MAX_TEXT_BYTES));
            }
        }
        all
    }

    /// Tells the extensions that a turn has ended, at the message `turn` of a model's. A failure of theirs is only logged.
    pub(crate) async fn settle(self: &Arc<Self>, turn: u32, end: Result<&Value, &Error>) {
        for extension in self.extensions_that(Capability::Settled).filter(|_| !self.job.options.exec) {
            let told = json!({ "input": self.job.input, "result": end.ok(), "error": end.err() });
            let told = self.env.redactor().value(told);
            let _ = self.hook(extension, &["settled"], &format!("settled:{turn}"), |session| vec![session, told]).await;
        }
    }
}

impl CallContext {
    pub(crate) async fn extension_tool(self, name: String, tool: String, input: Value) -> Result<Value, Error> {
        let (work, key) = self.place();
        let inactive = || {
            Error::new(ErrorCode::Denied, format!("the extension `{name}` is not active in this session")).ran(false)
        };
        let extension = work.extensions.iter().find(|it| it.name == name).ok_or_else(inactive)?;
        require(extension, Capability::RunTools)?;
        // Its limits are not the caller's, so their codes must not pass for those.
        let own = |error: Error| {
            if error.code == ErrorCode::Denied { error } else { Error::failed(format!("`{name}`: {}", error.message)) }
        };
        work.hook(extension, &["tools", &tool], key, |session| vec![input, session]).await.map_err(own)
    }
}
