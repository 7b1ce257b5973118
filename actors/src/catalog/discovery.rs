//! The catalogue as one agent sees it.

use std::{collections::BTreeMap, sync::Arc};

use rhizo_schemas::{
    Error, ErrorCode,
    fleet::Access,
    text::{clip, suggest},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Operation, Snapshot, declare::declarations, rank::rank};
use crate::fleet::{Briefing, Module, Profile};

const DEFAULT_PAGE: usize = 50;
const DEFAULT_MATCHES: usize = 10;
const MAX_INSTRUCTION_BYTES: usize = 2048;
const MAX_SUMMARY_BYTES: usize = 200;

/// What `catalog.list` takes.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListInput {
    /// Only what is under this name
    pub namespace: Option<String>,
    /// Default 50
    #[schemars(range(min = 1, max = 200))]
    pub limit: Option<usize>,
    /// The last page's next_cursor
    pub cursor: Option<String>,
}

/// What `catalog.search` takes.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SearchInput {
    /// Plain words
    #[schemars(length(min = 1, max = 1000))]
    pub query: String,
    /// Default 10
    #[schemars(range(min = 1, max = 200))]
    pub limit: Option<usize>,
}

/// An operation in a list.
#[derive(Debug, Serialize)]
pub struct Item {
    /// What to call.
    pub path: String,
    /// The start of its description.
    pub description: String,
    /// The grant that it needs.
    pub access: Access,
    /// Whether a person must allow it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub confirm: bool,
    /// What is odd about its schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

/// Some operations.
#[derive(Debug, Serialize)]
pub struct Page {
    /// In order of path, or of rank.
    pub items: Vec<Item>,
    /// Where the next page starts.
    pub next_cursor: Option<String>,
    /// Why modules could not be loaded, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unavailable: BTreeMap<String, String>,
}

/// The operations that one agent may call, in one revision.
#[derive(Clone)]
pub struct Catalog {
    pub(crate) snapshot: Snapshot,
    /// `None` sees everything.
    viewer: Option<Arc<Profile>>,
}

impl std::fmt::Debug for Catalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Catalog").finish_non_exhaustive()
    }
}

impl Catalog {
    pub(crate) fn new(snapshot: Snapshot, viewer: Option<Arc<Profile>>) -> Self {
        Self { snapshot, viewer }
    }

    pub(crate) fn access_to(&self, module: &Module) -> Access {
        self.viewer.as_ref().map_or(Access::Write, |agent| agent.access_to(module))
    }

    /// The modules that it has any access to.
    pub(crate) fn modules(&self) -> impl Iterator<Item = (&Module, Access)> {
        let is_blind = self.viewer.as_ref().is_some_and(|agent| !agent.template.takes_images());
        let usable = self.snapshot.modules.values().filter(move |module| !(is_blind && module.id == "images"));
        usable.map(|module| (module.as_ref(), self.access_to(module))).filter(|(_, access)| *access > Access::None)
    }

    /// In order of path.
    pub(crate) fn granted(&self) -> impl Iterator<Item = &Operation> {
        let access: BTreeMap<&String, Access> = self.modules().map(|(module, access)| (&module.id, access)).collect();
        self.snapshot.operations.values().filter_map(move |operation| {
            let access = *access.get(&operation.module.id)?;
            (access >= operation.tool.access).then(|| operation.seen_with(access))
        })
    }

    /// What each module has to say of where an agent works, whether or not it is granted.
    pub(crate) fn briefings(&self) -> impl Iterator<Item = &Briefing> {
        self.snapshot.modules.values().filter_map(|module| module.briefing.as_deref())
    }

    /// The operation, if it exists and may be called. A module that is not granted does not tell what it holds.
    pub(crate) fn authorise(&self, path: &str) -> Result<&Arc<Operation>, Error> {
        let Some(module) = self.snapshot.module_of(path) else { return Err(self.unknown(path)) };
        match (self.access_to(module), self.snapshot.get(path), self.snapshot.unavailable.get(&module.id)) {
            (Access::None, ..) => Err(self.denied(path, module, "\"write\"` or, if it only reads, `\"read\"")),
            (access, Some(operation), _) if access >= operation.tool.access => Ok(operation),
            (_, Some(_), _) => Err(self.denied(path, module, "\"write\"")),
            (_, None, Some(reason)) => Err(Error::failed(format!("`{}` is unavailable: {reason}", module.name))),
            (_, None, None) => Err(self.unknown(path)),
        }
    }

    pub(crate) fn has_effects(&self, path: &str) -> bool {
        self.snapshot.get(path).is_some_and(|operation| operation.tool.has_effects())
    }

    fn denied(&self, path: &str, module: &Module, needed: &str) -> Error {
        let reason = match (&self.viewer, &module.shared_grant) {
            (Some(agent), _) if !agent.passes_gate(module) => "the host has closed that module to it".into(),
            (_, Some(owner)) => {
                format!("that takes the grant `{owner} = {needed}`, and no lower one of `{}`", module.id)
            }
            (_, None) => format!("that takes the grant `{} = {needed}`", module.id),
        };
        let agent = self.viewer.as_ref().map_or("", |agent| agent.name.as_str());
        Error::new(ErrorCode::Denied, format!("`{agent}` may not call `{}`: {reason}", clip(path, 200)))
    }

    fn unknown(&self, path: &str) -> Error {
        let is_near = |operation: &&Operation| path.split('.').next() == Some(operation.module.global());
        let mut known: Vec<&Operation> = self.granted().filter(is_near).collect();
        if known.is_empty() {
            known = self.granted().collect();
        }
        let advice = suggest(path, known.iter().map(|operation| operation.path.as_str()));
        Error::new(ErrorCode::UnknownOperation, format!("there is no `{}`; {advice}", clip(path, 200)))
    }

    /// One page, in order of path.
    pub fn list(&self, ListInput { namespace, limit, cursor }: &ListInput) -> Page {
        let prefix = namespace.as_ref().filter(|name| !name.is_empty()).map(|name| format!("{name}."));
        let mut rest = self.granted().filter(|Operation { path, .. }| {
            prefix.as_ref().is_none_or(|prefix| path.starts_with(prefix)) && Some(path) > cursor.as_ref()
        });
        let mut page = self.page(rest.by_ref().take(limit.unwrap_or(DEFAULT_PAGE)));
        page.next_cursor = rest.next().and(page.items.last()).map(|last| last.path.clone());
        page
    }

    /// The best matches.
    pub fn search(&self, SearchInput { query, limit }: &SearchInput) -> Page {
        self.page(rank(query, &self.granted().collect::<Vec<_>>()).into_iter().take(limit.unwrap_or(DEFAULT_MATCHES)))
    }

    fn page<'a>(&self, operations: impl Iterator<Item = &'a Operation>) -> Page {
        let item = |Operation { path, tool, .. }: &Operation| Item {
            path: path.clone(),
            description: clip(tool.description.trim(), MAX_SUMMARY_BYTES).into_owned(),
            access: tool.access,
            confirm: tool.confirm,
            problem: tool.schema_problem(),
        };
        let unavailable = self
            .modules()
            .filter_map(|(module, _)| Some((module.name.clone(), self.snapshot.unavailable.get(&module.id)?.clone())));
        Page { items: operations.map(item).collect(), next_cursor: None, unavailable: unavailable.collect() }
    }

    /// The declarations of these operations, or of all that are under a module's name: whole, or an error.
    pub fn describe(&self, paths: &[String], max_bytes: usize) -> Result<String, Error> {
        let mut chosen = Vec::new();
        for path in paths {
            let under = format!("{}.", path.trim_end_matches(['.', '*']));
            let before = chosen.len();
            chosen.extend(self.granted().filter(|operation| operation.path == *path));
            if chosen.len() == before {
                chosen.extend(self.granted().filter(|operation| operation.path.starts_with(&under)));
            }
            if chosen.len() == before {
                return Err(self.unknown(path));
            }
        }
        // A server starts only with the first pass, so what it says of itself cannot be in a model's prompt.
        let mut notes = String::new();
        for (module, _) in
            self.modules().filter(|(module, _)| chosen.iter().any(|operation| operation.module.id == module.id))
        {
            for line in clip(module.instructions.trim(), MAX_INSTRUCTION_BYTES).lines() {
                notes += &format!("// {} says: {line}\n", module.name);
            }
        }
        match notes + &declarations(chosen, "") {
            text if text.len() > max_bytes => Err(Error::new(
                ErrorCode::ResultTooLarge,
                format!(
                    "the declarations are {} bytes, over {max_bytes}; ask for fewer, or raise `max_bytes`",
                    text.len()
                ),
            )),
            text => Ok(text),
        }
    }

    /// The declarations of all its operations, for a file that also declares `StepOptions`.
    pub fn declarations(&self) -> String {
        declarations(self.granted(), ", step?: StepOptions")
    }

    /// The declarations of the operations that `chosen` picks.
    pub(crate) fn declarations_of(&self, chosen: impl Fn(&Operation) -> bool) -> String {
        declarations(self.granted().filter(|operation| chosen(operation)), "")
    }

    /// The paths that end at a name which JavaScript probes for, or lead through one.
    pub(crate) fn probed(&self) -> Vec<String> {
        let is_probed = |path: &&String| path.split('.').any(|name| ["then", "toJSON"].contains(&name));
        self.granted().map(|operation| &operation.path).filter(is_probed).cloned().collect()
    }
}
