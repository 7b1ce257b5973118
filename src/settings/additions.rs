//! The extensions and skills that a project's agents get.

use std::path::{Path, PathBuf};

use rhizo_actors::{Fleet, assembly};
use rhizo_schemas::{Error, fleet::BUILT_IN_MODULES};

use super::Settings;
use crate::{
    extensions::{
        activation::{self, Activations},
        registry,
    },
    skills::{Shelf, Skills},
    state,
};

#[derive(Default)]
pub(crate) struct Additions {
    pub(crate) activations: Activations,
    pub(crate) skills: Skills,
    /// Why each skill, or Markdown agent, is left out.
    pub(crate) left_out: Vec<String>,
    /// The folders in which skills are looked for.
    pub(crate) shelves: Vec<PathBuf>,
}

impl Additions {
    /// Without a `project`, its own skills are left out.
    pub(crate) fn read(project: Option<&Path>, state: &Path) -> Result<Self, Error> {
        let activations = activation::read(state)?;
        let own = project.into_iter().flat_map(|root| {
            [".agents/skills", ".claude/skills"].map(|folder| Shelf {
                folder: root.join(folder),
                within: Some(root.into()),
                agents: None,
            })
        });
        let users = [
            state::user_config().map(|file| file.with_file_name("skills")),
            dirs::home_dir().map(|home| home.join(".agents/skills")),
        ];
        let users = users.into_iter().flatten().map(|folder| Shelf { folder, within: None, agents: None });
        let of_extensions =
            activations.values().filter(|it| it.skills && registry::load(it.revision).is_ok()).map(|it| Shelf {
                folder: registry::folder_of(it.revision).join("skills"),
                within: None,
                agents: it.agents.clone().filter(|agents| !agents.is_empty()),
            });
        let shelves: Vec<Shelf> = own.chain(users).chain(of_extensions).collect();
        let mut left_out = Vec::new();
        let skills = Skills::find(&shelves, &mut left_out);
        Ok(Self { activations, skills, left_out, shelves: shelves.into_iter().map(|shelf| shelf.folder).collect() })
    }
}

impl Settings {
    pub(super) fn add_extensions(&self, fleet: Fleet) -> Fleet {
        self.additions.activations.iter().map(|(name, it)| it.load(name)).fold(fleet, assembly::with_extension)
    }

    /// Whether this is an extension that is installed and adds no tools here now. A grant of it may stay in the file.
    pub(super) fn is_dormant(&self, module: &str) -> bool {
        let is_other =
            BUILT_IN_MODULES.contains(&module) || self.servers(Path::new("")).keys().any(|id| id.as_str() == module);
        !is_other
            && self
                .additions
                .activations
                .get(module)
                .map_or_else(|| registry::has_revision_of(module), |it| registry::load(it.revision).is_err())
    }

    /// What its user should know of extensions and skills before a run.
    pub(crate) fn advice(&self) -> Vec<String> {
        let all = &self.additions.activations;
        let broken = all.iter().filter_map(|(name, it)| {
            Some(format!("the extension `{name}` cannot be loaded: {}", it.load(name).code.err()?))
        });
        let recommended = self.agents().filter_map(|(agent, table, layer)| {
            let agent = agent.as_str();
            let method = table.method.as_ref()?.as_str();
            let is_adopted =
                all.get(method).is_some_and(|it| it.agents.as_ref().is_none_or(|agents| agents.contains(agent)));
            let place = layer.source.place(&["agents", agent, "method"]);
            let how = format!(
                "install it with `rhizo extension add`, and run `rhizo extension enable {method} --agent {agent}`"
            );
            (!is_adopted).then(|| {
                format!(
                    "{place} recommends the method `{method}` for `{agent}`, which runs without it. To adopt it, {how}"
                )
            })
        });
        self.additions.left_out.iter().cloned().chain(broken).chain(recommended).collect()
    }
}
