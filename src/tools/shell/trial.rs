//! Commands that the user runs in the sandbox: the check of a merge, and a trial of the sandbox itself.

use std::{env, path::Path, sync::Arc};

use rhizo_actors::ports::{Leased, Process};
use rhizo_schemas::{Error, fleet::Access};
use serde_json::Value;

use super::{
    FOREGROUND_TAIL_BYTES, KEPT_BYTES, Room, Shell,
    child::Child,
    program, report,
    sandbox::{Commons, meter::Meter},
};
use crate::{disk::real_path, tools::scope::Scope};

/// A workspace in which the user's commands run one after another, with one temporary folder.
pub(crate) struct Trial<'a> {
    shell: &'a Shell,
    leased: Option<&'a Leased>,
    commons: Arc<Commons>,
}

impl Shell {
    /// Without `leased`, the commands run in the project's own folder.
    pub(crate) fn trial<'a>(&'a self, leased: Option<&'a Leased>) -> Result<Trial<'a>, Error> {
        // Not under the state folder's own, which a node that starts meanwhile would clear.
        Ok(Trial { shell: self, leased, commons: Commons::make(&real_path(&env::temp_dir()))?.into() })
    }

    /// Runs a command that does nothing, as an agent with this grant and folder would.
    #[cfg(feature = "cli")]
    pub(crate) async fn try_policy(&self, access: Access, folder: &Path) -> Result<(), Error> {
        let words = ["/bin/sh", "-c", ":"].map(String::from).into();
        let result = self.trial(None)?.run_as(access, folder, words).await?;
        if result["exit_code"] == 0 {
            return Ok(());
        }
        let said = result["stderr"].as_str().unwrap_or_default().trim();
        Err(super::sandbox::unavailable(format!(
            "a command that does nothing ended with code {}: {said}",
            result["exit_code"]
        )))
    }
}

impl Trial<'_> {
    /// Runs shell text, and returns what `shell.run` would.
    pub(crate) async fn run_text(&self, text: &str) -> Result<Value, Error> {
        self.run([program::shell(), "-c", "--", text].map(String::from).into()).await
    }

    pub(crate) async fn run(&self, words: Vec<String>) -> Result<Value, Error> {
        self.run_as(Access::Write, Path::new(""), words).await
    }

    async fn run_as(&self, access: Access, folder: &Path, words: Vec<String>) -> Result<Value, Error> {
        let workspace = self.shell.workspace.within(self.leased);
        let mut scope = Scope::whole(&workspace)?;
        scope.enter(folder)?;
        let mut launch = self.shell.confined(&scope, access, words, &scope.real, &self.commons)?;
        if let Some(advice) = &mut launch.network_advice {
            advice.may_escape = false;
        }
        launch.watch.meter = Some(Meter::new(&self.shell.settings, self.commons.clone()));
        let child =
            Child::start(launch, (KEPT_BYTES, FOREGROUND_TAIL_BYTES), self.shell.settings.timeout, Box::new(|_| {}))
                .await?;
        child.feed("").await;
        Ok(report(&child, child.ended().await.fields(), Room { all: 64 * 1024, most_for_tail: FOREGROUND_TAIL_BYTES }))
    }
}
