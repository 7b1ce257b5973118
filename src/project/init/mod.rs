//! Writing a starter fleet.

mod team;

use std::{fs, io::Write, path::Path};

use rhizo_schemas::{Error, ErrorCode};

use self::team::Found;
use super::{FLEET_FILE, Project, diagnosis, recipes};
use crate::disk::unusable;

const FLEET: &str = include_str!("../../../examples/survey/rhizo.toml");
const SCRIPTS: [(&str, &str); 2] = [
    ("agents/lead.js", include_str!("../../../examples/survey/agents/lead.js")),
    ("agents/reader.js", include_str!("../../../examples/survey/agents/reader.js")),
];

/// What [`Project::init`] has written, and what is left to do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Starter {
    /// The files that were written, from the project's folder.
    pub files: Vec<String>,
    /// The keys, local servers and coding agents that were found.
    pub found: Vec<String>,
    /// Whether the fleet is a lead, a coder and a reviewer. Otherwise it is scripts that need no model.
    pub is_team: bool,
    /// The shell text that prepares a coder's worktree.
    pub setup: Option<String>,
    /// The shell text that runs the project's tests.
    pub test: Option<String>,
    /// What the user has to mend before the team can work.
    pub problems: Vec<String>,
}

/// Starting out.
impl Project {
    /// Writes and trusts a starter fleet: a team if there is a model or a coding agent at hand, and else scripts.
    ///
    /// It replaces no file.
    pub async fn init(&self, only_scripts: bool) -> Result<Starter, Error> {
        let default = self.quiet_settings().and_then(|settings| settings.default_model().map(str::to_owned));
        let found = if only_scripts { Found::default() } else { Found::at_hand(&self.root, default).await };
        let recipes = diagnosis::recipes_of(self);
        let setup = recipes::joined(&recipes, |recipe| &recipe.setup);
        let Some(team) = found.fleet(&setup) else {
            let files = self.write_starter(FLEET, &SCRIPTS)?;
            return Ok(Starter { files, found: found.names(), ..Starter::default() });
        };
        let if_any = |text: String| if text.is_empty() { None } else { Some(text) };
        Ok(Starter {
            files: self.write_starter(&team, found.scripts())?,
            found: found.names(),
            is_team: true,
            setup: if_any(setup),
            test: if_any(recipes::joined(&recipes, |recipe| &recipe.test)),
            problems: self.problems_of_team().await?,
        })
    }

    /// Returns the names of the files, the fleet file's first.
    fn write_starter(&self, fleet: &str, scripts: &[(&str, &str)]) -> Result<Vec<String>, Error> {
        let fleet_file = self.other_fleet.clone().unwrap_or_else(|| self.root.join(FLEET_FILE));
        let folder = fleet_file.parent().unwrap_or(&self.root);
        let mut files: Vec<_> = scripts.iter().map(|(name, text)| (folder.join(name), *text)).collect();
        files.push((fleet_file, fleet));
        if let Some((taken, _)) = files.iter().rev().find(|(path, _)| path.symlink_metadata().is_ok()) {
            let message = format!("{} exists, so nothing was written; move it away to start afresh", taken.display());
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        for (path, text) in &files {
            fs::create_dir_all(path.parent().unwrap_or(Path::new(".")))
                .and_then(|()| fs::File::create_new(path)?.write_all(text.as_bytes()))
                .map_err(|error| unusable(path, error))?;
        }
        self.trust_starter()?;
        let name = |path: &Path| path.strip_prefix(&self.root).unwrap_or(path).to_string_lossy().into_owned();
        Ok(files.iter().rev().map(|(path, _)| name(path)).collect())
    }

    async fn problems_of_team(&self) -> Result<Vec<String>, Error> {
        let Some(settings) = self.quiet_settings() else { return Ok(Vec::new()) };
        let mut problems = diagnosis::worktree_warnings(self, &settings);
        let runs_commands = settings.agent_tables().any(|(_, table)| table.tools.contains_key("shell"));
        if runs_commands && let Err(error) = diagnosis::try_sandbox(&*self.shell(&settings)?, &settings).await {
            problems.push(error.message);
        }
        Ok(problems)
    }
}
