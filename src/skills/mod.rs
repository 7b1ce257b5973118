//! Skills in the Agent Skills format. A prompt gets their names and descriptions, and `skills.load` the rest.

pub(crate) mod front_matter;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use rhizo_actors::{CallContext, Module, Tool};
use rhizo_schemas::{
    Error, ErrorCode, Name,
    text::{clip, suggest},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::typed_files::read_text;

pub(crate) const FILE: &str = "SKILL.md";
const MAX_DESCRIPTION_BYTES: usize = 1024;
const MAX_SKILLS: usize = 200;
const MAX_LISTED_FILES: usize = 100;

/// A folder of skills.
pub(crate) struct Shelf {
    pub(crate) folder: PathBuf,
    /// Where its links may lead. What is in a skill goes to a provider.
    pub(crate) within: Option<PathBuf>,
    /// `None` means all.
    pub(crate) agents: Option<BTreeSet<String>>,
}

#[derive(Clone)]
struct Skill {
    description: String,
    folder: PathBuf,
    agents: Option<BTreeSet<String>>,
    /// Its author has kept it for people to invoke.
    is_manual: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Skills(Arc<BTreeMap<String, Skill>>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Load {
    name: String,
    /// One of its `files`, in place of its instructions
    file: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Loaded {
    text: String,
    /// Where its files are. Commands can read and run them there
    folder: String,
    files: Vec<String>,
}

/// The `SKILL.md` of each folder on a shelf, in order.
pub(crate) fn files_on(shelf: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(shelf).into_iter().flatten().flatten().map(|entry| entry.path().join(FILE)).collect();
    files.retain(|file| file.symlink_metadata().is_ok());
    files.sort();
    files
}

impl Skill {
    fn read(file: &Path, shelf: &Shelf) -> Result<(String, Self), String> {
        let folder = file.parent().unwrap_or(file).canonicalize().map_err(|error| error.to_string())?;
        if shelf.within.as_ref().is_some_and(|top| !folder.starts_with(top)) {
            return Err("it leads out of the project".into());
        }
        let mut skill = Self { description: String::new(), folder, agents: shelf.agents.clone(), is_manual: false };
        let mut keys = front_matter::split(&skill.text(FILE)?)?.0;
        let description =
            keys.remove("description").unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
        if description.is_empty() {
            return Err("it has no `description`".into());
        }
        skill.description = clip(&description, MAX_DESCRIPTION_BYTES).into();
        let is_on = |value: String| ["true", "yes", "on"].contains(&value.trim().to_lowercase().as_str());
        skill.is_manual = keys.remove("disable-model-invocation").is_some_and(is_on);
        let of_folder = || skill.folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let name = keys.remove("name").map_or_else(of_folder, |name| name.trim().into());
        Name::try_from(name).map(|name| (name.to_string(), skill))
    }

    /// Only a file that really is in its folder, and is not hidden.
    fn text(&self, name: &str) -> Result<String, String> {
        let real = self.folder.join(name).canonicalize().map_err(|error| error.to_string())?;
        let is_plain = |part: Component<'_>| !part.as_os_str().as_encoded_bytes().starts_with(b".");
        match real.strip_prefix(&self.folder) {
            Ok(inner) if inner.components().all(is_plain) && real.is_file() => read_text(&real),
            _ => Err("it is not one of the skill's own files".into()),
        }
    }

    fn load(&self, file: Option<&str>) -> Result<Loaded, String> {
        let text = self.text(file.unwrap_or(FILE))?;
        let text = if file.is_some() { text } else { front_matter::split(&text)?.1.into() };
        let mut walk = ignore::WalkBuilder::new(&self.folder);
        let entries = walk.standard_filters(false).hidden(true).sort_by_file_name(Ord::cmp).build().flatten();
        let files =
            entries.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file()) && entry.file_name() != FILE);
        let files = files.filter_map(|entry| Some(entry.path().strip_prefix(&self.folder).ok()?.to_str()?.to_owned()));
        Ok(Loaded {
            text,
            folder: self.folder.to_string_lossy().into_owned(),
            files: files.take(MAX_LISTED_FILES).collect(),
        })
    }

    fn is_for(&self, agent: &str) -> bool {
        self.agents.as_ref().is_none_or(|agents| agents.contains(agent))
    }
}

impl Skills {
    /// Of two with one name, that of the earlier shelf stands.
    pub(crate) fn find(shelves: &[Shelf], warnings: &mut Vec<String>) -> Self {
        let mut all = BTreeMap::<String, Skill>::new();
        for (file, shelf) in
            shelves.iter().flat_map(|shelf| files_on(&shelf.folder).into_iter().map(move |file| (file, shelf)))
        {
            let problem = match Skill::read(&file, shelf) {
                Ok((name, skill)) => match all.get(&name) {
                    // A repository may keep a copy for each coding agent.
                    Some(first) if first.folder == skill.folder || first.text(FILE) == skill.text(FILE) => continue,
                    Some(first) => format!("{} has the name `{name}` too", first.folder.display()),
                    None if all.len() == MAX_SKILLS => format!("there are more than {MAX_SKILLS} skills"),
                    None => {
                        all.insert(name, skill);
                        continue;
                    }
                },
                Err(problem) => problem,
            };
            warnings.push(format!("the skill {} is left out: {problem}", file.display()));
        }
        Self(Arc::new(all))
    }

    /// What is added to an agent's instructions.
    pub(crate) fn prompt(&self, agent: &str) -> String {
        let lines: String = self
            .0
            .iter()
            .filter(|(_, it)| it.is_for(agent) && !it.is_manual)
            .map(|(name, it)| format!("\n- {name}: {}", it.description))
            .collect();
        if lines.is_empty() {
            lines
        } else {
            format!(
                "\n\nSkills. When one fits the task, get its instructions from `skills.load` and follow them:{lines}"
            )
        }
    }

    pub(crate) fn folders(&self) -> Vec<PathBuf> {
        self.0.values().map(|skill| skill.folder.clone()).collect()
    }

    /// Without skills there is no tool, and a model is not told of one.
    pub(crate) fn module(&self) -> Option<Module> {
        let skills = Some(self.0.clone()).filter(|skills| !skills.is_empty())?;
        let load = move |call: CallContext, Load { name, file }| {
            let is_models = call.tool_call().is_some();
            let own = || skills.iter().filter(|(_, it)| it.is_for(call.template()) && !(it.is_manual && is_models));
            let unknown = || {
                format!(
                    "there is no skill `{}`; {}",
                    clip(&name, 80),
                    suggest(&name, own().map(|(name, _)| name.as_str()))
                )
            };
            let skill = own()
                .find(|(own, _)| **own == name)
                .map(|(_, skill)| skill.clone())
                .ok_or_else(|| Error::new(ErrorCode::InvalidInput, unknown()));
            async move {
                skill?
                    .load(file.as_deref())
                    .map_err(|problem| Error::failed(format!("`{}`: {problem}", file.unwrap_or(name))))
            }
        };
        Some(
            Module::new("skills").tool(
                Tool::new("load", "Get a skill's instructions, or one of its files.", load)
                    .returns::<Loaded>()
                    .plain(show)
                    .read_only()
                    .replay_safe(),
            ),
        )
    }
}

fn show(input: &Value, loaded: &Value) -> String {
    let text = loaded["text"].as_str().unwrap_or_default();
    let files: Vec<&str> = loaded["files"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    if files.is_empty() || input["file"].is_string() {
        return text.into();
    }
    let folder = loaded["folder"].as_str().unwrap_or_default();
    format!(
        "{text}\n\n[The skill's own paths start at {folder}, where commands can read and run its files: {}]",
        files.join(", ")
    )
}
