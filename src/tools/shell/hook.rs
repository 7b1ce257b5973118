//! The command of a call's hook. It meets files that agents wrote, so it runs in the task's own sandbox.

use std::{path::PathBuf, sync::Arc, time::Duration};

use rhizo_actors::{HookedCall, ports::Process};
use rhizo_schemas::Error;

use super::{
    Shell,
    child::Child,
    sandbox::{Launch, meter::Meter},
};
use crate::tools::{files::change_for_task, scope::Scope};

/// The mesh's shell, as its fleet's state holds it for the hooks.
pub(crate) struct HooksShell(pub(crate) Arc<Shell>);

pub(crate) struct HookCommand {
    pub(crate) call: HookedCall,
    pub(crate) words: Vec<String>,
    /// What the command names, and so may read wherever it lies.
    pub(crate) files: Vec<PathBuf>,
    /// The file that the call has just written.
    pub(crate) written: Option<String>,
}

impl Shell {
    /// Gives the exit code, and up to `most` bytes of each stream. Dropping the future kills the command.
    pub(crate) async fn run_hook(
        self: Arc<Self>,
        command: HookCommand,
        stdin: &str,
        most: usize,
    ) -> Result<(i32, [String; 2]), Error> {
        let Some(path) = command.written.clone() else { return self.run_confined(command, stdin, most).await };
        let call = command.call.context.clone();
        change_for_task(self.workspace.within(call.leased()), call, path, self.run_confined(command, stdin, most)).await
    }

    async fn run_confined(
        self: Arc<Self>,
        command: HookCommand,
        stdin: &str,
        most: usize,
    ) -> Result<(i32, [String; 2]), Error> {
        let launch = tokio::task::spawn_blocking(move || self.prepare_hook(command)).await.map_err(Error::failed)??;
        let child = Child::start(launch, (most, 0), Duration::MAX, Box::new(|_| {})).await?;
        let (exit, ()) = tokio::join!(child.ended(), child.feed(stdin));
        Ok((exit.code, [0, 1].map(|which| child.stream(which).head(most).0.text)))
    }

    fn prepare_hook(&self, HookCommand { call, words, files, .. }: HookCommand) -> Result<Launch, Error> {
        let HookedCall { context, access } = call;
        let workspace = self.workspace.within(context.leased());
        let mut scope = Scope::open(&workspace, &context)?;
        scope.also_readable = files;
        let commons = self.commons_of(&context)?;
        // The paths in a call's input start at the workspace, whatever folder its agent is kept to.
        let mut launch = self.confined(&scope, access, words, &workspace.root, &commons)?;
        if let Some(advice) = &mut launch.network_advice {
            advice.may_escape = false;
        }
        self.look_out(&mut launch, &workspace, &scope, &context, access)?;
        launch.watch.meter = Some(Meter::new(&self.settings, commons));
        Ok(launch)
    }
}
