//! Reads `.mcp.json`, the list of MCP servers that editors and coding agents share.

use std::{collections::BTreeMap, env, path::Path};

use rhizo_schemas::{
    Error, ErrorCode, Name,
    fleet::{BUILT_IN_MODULES, McpTable},
    text::clip,
};
use serde::Deserialize;

use super::read_text;

pub(crate) const FILE: &str = ".mcp.json";

#[derive(Deserialize)]
struct File {
    #[serde(rename = "mcpServers", alias = "servers")]
    servers: BTreeMap<String, Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    #[serde(rename = "type")]
    kind: Option<String>,
    disabled: bool,
    description: Option<String>,
    command: Option<String>,
    args: Vec<String>,
    cwd: Option<String>,
    env: BTreeMap<String, String>,
    url: Option<String>,
    headers: BTreeMap<String, String>,
}

/// The servers of the file in this folder, if there is one. Their `${VARIABLES}` are left as they stand.
pub(crate) fn read(folder: &Path, warnings: &mut Vec<String>) -> Result<BTreeMap<Name, McpTable>, Error> {
    let (path, mut servers) = (folder.join(FILE), BTreeMap::new());
    if !path.is_file() {
        return Ok(servers);
    }
    let invalid = |problem: String| Error::new(ErrorCode::InvalidConfig, format!("{FILE}: {problem}"));
    let file: File =
        serde_json::from_str(&read_text(&path).map_err(invalid)?).map_err(|error| invalid(error.to_string()))?;
    for (name, entry) in file.servers.into_iter().filter(|(_, entry)| !entry.disabled) {
        let Entry { kind, description, command, args, cwd, env, url, headers, .. } = entry;
        let shown = clip(&name, 80);
        if let Some(kind) = kind.filter(|kind| !["stdio", "http", "streamable-http"].contains(&kind.as_str())) {
            warnings.push(format!(
                "{FILE}: `{shown}` is left out: Rhizo speaks stdio and http, and not {:?}",
                clip(&kind, 80)
            ));
            continue;
        }
        if command.is_some() == url.is_some() {
            return Err(invalid(format!("`{shown}` needs either a `command` or a `url`")));
        }
        let plain = name.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_");
        let id = if BUILT_IN_MODULES.contains(&plain.as_str()) { format!("mcp_{plain}") } else { plain };
        let command = command.map(|program| [vec![program], args].concat());
        let table = McpTable { description, command, cwd, env, url, headers, ..McpTable::default() };
        if servers.insert(Name::try_from(id.clone()).map_err(invalid)?, table).is_some() {
            return Err(invalid(format!("two servers would both be `{id}`; rename one")));
        }
    }
    Ok(servers)
}

/// Fills in each `${NAME}` and `${NAME:-default}`, and adds what came from the environment to `taken`.
pub(super) fn expand(mut text: &str, taken: &mut Vec<String>) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${")
        && let Some((inside, after)) = rest.split_once('}')
    {
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        let value = env::var(name).ok().filter(|value| !value.is_empty() || default.is_none());
        taken.extend(value.clone());
        let value = value.or(default.map(str::to_owned));
        expanded.extend([before, &value.ok_or_else(|| format!("the environment variable {name} is not set"))?]);
        text = after;
    }
    Ok(expanded + text)
}
