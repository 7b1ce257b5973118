//! Turns the settings of an outside agent into one.

use std::{ffi::OsString, path::Path, time::Duration};

use rhizo_actors::{Agent, assembly};
use rhizo_schemas::{
    Error, Name,
    fleet::{AgentTable, Dollars},
};

use super::{Layer, Settings};
use crate::{
    acp::{AcpAgent, Environment, unasked_by_default},
    disk::real_path,
    tools::shell::program,
};

impl Settings {
    pub(super) fn outside_agent(
        &self,
        name: &str,
        table: &AgentTable,
        layer: &Layer,
        workspace: &Path,
    ) -> Result<Agent, Error> {
        let words = table.acp.as_deref().unwrap_or_default();
        if words.first().is_none_or(String::is_empty) {
            return Err(layer.source.error(&["agents", name, "acp"], "it must start with a program"));
        }
        let pass_env = table.pass_env.as_deref().unwrap_or_default();
        if pass_env.iter().any(|name| name.is_empty() || name.contains(['=', '\0'])) {
            return Err(layer.source.error(&["agents", name, "pass_env"], "each must be a variable's name"));
        }
        // It runs in its workspace, where the files of these names may be an agent's.
        let anchored = |(place, word): (usize, &String)| match layer.beside(word) {
            path if (place > 0 || word.contains('/')) && path.is_file() => {
                std::path::absolute(&path).unwrap_or(path).into()
            }
            _ => OsString::from(word),
        };
        let program = AcpAgent {
            argv: words.iter().enumerate().map(anchored).collect(),
            environment: Environment::of(words, pass_env),
            mode: table.mode.clone(),
            model: table.model.clone(),
            idle_timeout: table.idle_timeout.map_or(Duration::from_secs(10 * 60), |span| span.0),
            project: real_path(workspace),
            state: self.state.clone(),
            rhizo_command: self.rhizo_command.clone(),
        };
        let estimate = table.estimate.unwrap_or_default();
        Ok(assembly::outside_agent(
            name,
            program,
            estimate.tokens.unwrap_or(100_000),
            estimate.cost_usd.unwrap_or(Dollars(0.5)),
        ))
    }

    /// A warning for each outside agent whose program would decide on permissions by itself.
    pub(crate) fn mode_warnings(&self) -> impl Iterator<Item = String> {
        self.agent_tables().filter(|(_, table)| table.mode.is_none()).filter_map(|(name, table)| {
            let unasked = unasked_by_default(table.acp.as_ref()?)?;
            Some(format!("`{name}` has no `mode`, so its program may {unasked} without asking you"))
        })
    }

    /// Each outside agent's name, and its program or why that cannot be found.
    pub(crate) fn outside_programs(&self) -> impl Iterator<Item = (&Name, Result<String, Error>)> {
        self.agents().filter_map(|(name, table, layer)| {
            let word = table.acp.as_ref()?.first()?;
            let found = if word.contains('/') {
                Some(layer.beside(word)).filter(|path| path.is_file())
            } else {
                program::on_path(word, |_| true)
            };
            let missing = || {
                layer.source.error(
                    &["agents", name.as_str(), "acp"],
                    format!("there is no program `{word}`; install it, or give its path"),
                )
            };
            Some((name, found.map(|path| path.display().to_string()).ok_or_else(missing)))
        })
    }
}
