//! What a mesh's agents can reach of this machine: the built-in modules that this build has.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rhizo_actors::{Fleet, Module};
use rhizo_schemas::{Approval, Error};

#[cfg(feature = "shell")]
use crate::tools::shell::Shell;
use crate::{
    disk::real_path,
    tools::{files, workspace::Workspace},
};

#[derive(Default)]
pub(crate) struct BuiltInOptions {
    /// The modules that only a project has, such as its skills.
    pub(crate) modules: Vec<Module>,
    pub(crate) workspace: Option<PathBuf>,
    /// The files that commands in the settings name.
    pub(crate) pinned: Vec<PathBuf>,
    /// Those of them that the hooks of calls name.
    pub(crate) of_call_hooks: Vec<PathBuf>,
    /// The fleet file and agents' scripts.
    pub(crate) runs_later: Vec<PathBuf>,
    /// The real folders of skills.
    pub(crate) skills: Vec<PathBuf>,
    /// Whether models are given the `AGENTS.md` of folders inside the project.
    pub(crate) gives_instructions: bool,
    #[cfg(feature = "http")]
    pub(crate) http: crate::HttpAccess,
    #[cfg(feature = "shell")]
    pub(crate) sandbox: crate::Sandbox,
}

#[derive(Default)]
pub(crate) struct BuiltIns {
    pub(crate) modules: Vec<Module>,
    secrets: Vec<String>,
    pub(super) workspace: Option<Arc<Workspace>>,
    #[cfg(feature = "shell")]
    pub(crate) shell: Option<Arc<Shell>>,
}

#[cfg_attr(not(feature = "shell"), expect(unused_variables))]
impl BuiltIns {
    /// Makes the modules. Nothing is created on disk yet.
    pub(crate) fn new(options: &BuiltInOptions, state: Option<&Path>) -> Result<Self, Error> {
        let mut built_ins = Self::default();
        built_ins.modules.extend(options.modules.iter().cloned());
        #[cfg(feature = "http")]
        built_ins.modules.push(options.http.module().map_err(|(key, problem)| {
            Error::new(rhizo_schemas::ErrorCode::InvalidConfig, format!("`http.{key}`: {problem}"))
        })?);
        let Some(root) = &options.workspace else { return Ok(built_ins) };
        let mut workspace = Workspace::new(root, state);
        workspace.pinned = options.pinned.iter().map(|path| real_path(path)).collect();
        workspace.of_call_hooks.clone_from(&options.of_call_hooks);
        workspace.find_what_runs_later(&options.runs_later);
        workspace.skills = options.skills.iter().filter(|skill| !workspace.root.starts_with(skill)).cloned().collect();
        workspace.gives_instructions = options.gives_instructions;
        #[cfg(feature = "shell")]
        {
            for typed in &options.sandbox.read {
                if typed.to_string_lossy().contains('*') {
                    let message = format!("`sandbox.read` takes files and folders, and no pattern such as {typed:?}");
                    return Err(Error::new(rhizo_schemas::ErrorCode::InvalidConfig, message));
                }
                workspace.readable.push(workspace.resolve(typed));
            }
            built_ins.secrets.extend(options.sandbox.pass_env.iter().filter_map(|name| std::env::var(name).ok()));
        }
        let workspace = Arc::new(workspace);
        built_ins.modules.extend(files::modules(&workspace));
        built_ins.workspace = Some(workspace.clone());
        #[cfg(feature = "shell")]
        built_ins.modules.push(built_ins.shell.insert(Shell::new(workspace, options.sandbox.clone(), state)?).module());
        Ok(built_ins)
    }

    /// Gives a fleet the secrets that commands get, and the sandbox for its hooks.
    pub(super) fn equip(&self, fleet: Fleet) -> Fleet {
        #[cfg(feature = "cli")]
        let fleet = self.shell.iter().cloned().map(crate::tools::shell::HooksShell).fold(fleet, Fleet::state);
        self.secrets.iter().fold(fleet, Fleet::secret)
    }

    /// Removes the temporary folders and drafts of sessions. Only the owner of the state folder may.
    pub(super) fn clear_temp(&self) {
        if let Some(drafts) = self.workspace.as_ref().and_then(|workspace| workspace.drafts.as_ref()) {
            files::clear_drafts(drafts);
        }
        #[cfg(feature = "shell")]
        self.shell.iter().for_each(|shell| shell.clear_temp());
    }

    /// Saves the rule that an approval offers.
    pub(super) fn save_rule(&self, approval: &Approval) -> Result<(), Error> {
        #[cfg(feature = "shell")]
        self.shell.iter().try_for_each(|shell| shell.save_rule(approval))?;
        Ok(())
    }
}
