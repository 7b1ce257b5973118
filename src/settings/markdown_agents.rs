//! Agents that are written as Markdown with front matter, as Claude Code's subagents are.
//!
//! Other programs own these files, so what Rhizo cannot honour costs only itself, and is named.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use rhizo_schemas::{
    Name,
    fleet::{Access, AgentTable, FleetFile, Source, Workspace},
    text::clip,
};

use super::{Layer, Settings};
use crate::{skills::front_matter, typed_files::read_own_markdown};

pub(crate) const FOLDERS: [&str; 2] = [".agents/agents", ".claude/agents"];

const MAX_AGENTS: usize = 200;
const MAX_DESCRIPTION_BYTES: usize = 1024;

/// Keys that change nothing about what an agent may do, or that are read below.
const KNOWN_KEYS: [&str; 7] = ["color", "description", "disallowedTools", "isolation", "model", "name", "tools"];

const READS: [&str; 5] = ["Glob", "Grep", "LS", "NotebookRead", "Read"];
const WRITES: [&str; 4] = ["Edit", "MultiEdit", "NotebookEdit", "Write"];

/// Tools that every agent has in some form, or that only serve Claude Code's own screen.
const HARMLESS: [&str; 6] = ["AskUserQuestion", "BashOutput", "KillBash", "KillShell", "Skill", "TodoWrite"];

/// The Markdown files in one of the folders, and in those below it, in order.
pub(crate) fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut walk = ignore::WalkBuilder::new(folder);
    let entries = walk.standard_filters(false).hidden(true).max_depth(Some(4)).sort_by_file_name(Ord::cmp).build();
    let is_agent =
        |path: &PathBuf| path.extension().is_some_and(|ending| ending == "md") && !path.ends_with("README.md");
    entries.flatten().map(ignore::DirEntry::into_path).filter(is_agent).take(MAX_AGENTS + 1).collect()
}

/// What is not honoured, each with the agents that ask for it.
#[derive(Default)]
struct Unhonoured(BTreeMap<String, BTreeSet<String>>);

impl Unhonoured {
    fn add(&mut self, what: String, agent: &Name) {
        self.0.entry(clip(&what, 80).into()).or_default().insert(agent.to_string());
    }

    fn warning(&self) -> Option<String> {
        let named = |(what, agents): (&String, &BTreeSet<String>)| match agents.first() {
            Some(only) if agents.len() == 1 => format!("{what} (`{only}`)"),
            _ => format!("{what} ({} agents)", agents.len()),
        };
        let all = self.0.iter().map(named).collect::<Vec<_>>().join(", ");
        if all.is_empty() {
            None
        } else {
            Some(format!("the Markdown agents run without what Rhizo does not have: {all}"))
        }
    }
}

impl Settings {
    /// Adds the project's Markdown agents as members. An agent of a fleet file keeps its name.
    pub(crate) fn add_markdown_agents(&mut self, root: &Path) {
        self.note_claudes_hooks(root);
        let files: Vec<PathBuf> = FOLDERS.iter().flat_map(|folder| files_in(&root.join(folder))).collect();
        if !files.is_empty() && self.overrides.model.is_none() && self.inherited_model().is_none() {
            let advice = "they need a model: set `model` at the top of the fleet file, or pass --model";
            self.additions.left_out.push(format!("the Markdown agents are left out, since {advice}"));
            return;
        }
        let mut unhonoured = Unhonoured::default();
        for path in files {
            let label = path.strip_prefix(root).unwrap_or(&path).display().to_string();
            match self.markdown_agent(root, &path, &mut unhonoured) {
                Ok(None) => {}
                Ok(Some(file)) => self.markdown.push(Layer { path, source: Source::new(label, ""), file, typo: None }),
                Err(problem) => self.additions.left_out.push(format!("the agent {label} is left out: {problem}")),
            }
        }
        self.additions.left_out.extend(unhonoured.warning());
    }

    /// The model of a Markdown agent that names none of the fleet's: the default, or else the first that an agent has.
    pub(super) fn inherited_model(&self) -> Option<&str> {
        let tables = self.layers().flat_map(|layer| layer.file.agents.values());
        self.default_model()
            .or_else(|| tables.filter(|table| table.acp.is_none()).find_map(|table| table.model.as_deref()))
    }

    /// `None` if the name is taken.
    fn markdown_agent(
        &self,
        root: &Path,
        path: &Path,
        unhonoured: &mut Unhonoured,
    ) -> Result<Option<FleetFile>, String> {
        if self.markdown.len() == MAX_AGENTS {
            return Err(format!("there are more than {MAX_AGENTS}"));
        }
        let real = path.canonicalize().map_err(|error| error.to_string())?;
        let text = read_own_markdown(root, &real)?;
        let (keys, body) = front_matter::split(&text)?;
        let key = |name: &str| keys.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let name = Name::try_from(key("name").unwrap_or(&stem).to_owned())?;
        if name == Name::operator() {
            return Err("`operator` is your own name".into());
        }
        if self.agents().any(|(taken, ..)| *taken == name) {
            return Ok(None);
        }
        let description =
            key("description").ok_or("it has no `description`")?.split_whitespace().collect::<Vec<_>>().join(" ");
        let mut table = AgentTable {
            description: Some(clip(&description, MAX_DESCRIPTION_BYTES).into()),
            instructions: Some(body.into()),
            delegates_to: Some(Vec::new()),
            ..AgentTable::default()
        };
        match key("model") {
            Some(own) if self.model(own).is_ok() => table.model = Some(own.into()),
            Some(other) if other != "inherit" => unhonoured.add(format!("`model: {other}`"), &name),
            _ => {}
        }
        if table.model.is_none() && self.default_model().is_none() {
            table.model = self.inherited_model().map(String::from);
        }
        match key("isolation") {
            Some("worktree") => table.workspace = Some(Workspace::Worktree),
            Some(other) => unhonoured.add(format!("`isolation: {other}`"), &name),
            None => {}
        }
        let allowed = keys.get("tools").map(|list| tool_names(list));
        for tool in self.grant(&mut table, allowed, &tool_names(key("disallowedTools").unwrap_or_default())) {
            unhonoured.add(format!("the tool {tool}"), &name);
        }
        for unknown in keys.keys().filter(|key| !KNOWN_KEYS.contains(&key.as_str())) {
            unhonoured.add(format!("`{unknown}`"), &name);
        }
        Ok(Some(FleetFile { agents: [(name, table)].into(), ..FleetFile::default() }))
    }

    /// Turns tools into grants, and never gives more than was asked for. Returns the tools that have no grant.
    fn grant<'a>(&self, table: &mut AgentTable, allowed: Option<Vec<&'a str>>, denied: &[&str]) -> Vec<&'a str> {
        // Without a list, an agent has the default grants.
        let mut tools = allowed.unwrap_or_else(|| READS.into());
        tools.retain(|tool| !denied.contains(tool));
        let has_any = |names: &[&str]| tools.iter().any(|tool| names.contains(tool));
        let files = match (has_any(&WRITES), has_any(&READS) && !denied.contains(&"Read")) {
            (true, _) => Access::Write,
            (false, true) => Access::Read,
            (false, false) => Access::None,
        };
        table.tools.insert("files".into(), files);
        let servers = self.servers(Path::new(""));
        let mut lacking = Vec::new();
        for tool in tools {
            let server = tool.strip_prefix("mcp__").map(|rest| rest.trim_end_matches("__*"));
            if tool == "Bash" && !denied.iter().any(|other| other.starts_with("Bash")) {
                table.tools.insert("shell".into(), files.max(Access::Read));
            } else if tool == "Task" || tool == "Agent" {
                table.delegates_to = None;
            } else if let Some(id) = server.filter(|id| servers.keys().any(|known| known.as_str() == *id))
                && !denied.iter().any(|other| other.starts_with(&format!("mcp__{id}")))
            {
                table.tools.insert(id.into(), Access::Write);
            } else if ![&READS[..], &WRITES, &HARMLESS].concat().contains(&tool) {
                lacking.push(tool);
            }
        }
        lacking
    }
}

/// Splits at commas and spaces, except inside brackets, as in `Read, Bash(git diff:*)`.
fn tool_names(list: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_gap = |character: char| {
        depth += i32::from(character == '(') - i32::from(character == ')');
        depth <= 0 && (character == ',' || character.is_whitespace())
    };
    list.split(is_gap).filter(|name| !name.is_empty()).collect()
}
