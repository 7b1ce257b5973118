//! Reads `.mcp.json`, the list of MCP servers that editors and coding agents share.

use std::{collections::BTreeMap, env, path::Path};

use rhizo_schemas::{
    Error, ErrorCode, Name,
    fleet::{BUILT_IN_MODULES, McpTable},
    text::clip,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::read_text;
use crate::mcp::script_name;

pub(crate) const FILE: &str = ".mcp.json";

/// A variable with one of these in its name holds a secret, whatever its value looks like.
const OF_SECRETS: [&str; 7] = ["AUTH", "COOKIE", "CREDENTIAL", "KEY", "PASS", "SECRET", "TOKEN"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    #[serde(rename = "type")]
    kind: Option<String>,
    description: Option<String>,
    command: Option<String>,
    args: Vec<String>,
    cwd: Option<String>,
    env: BTreeMap<String, Value>,
    url: Option<String>,
    headers: BTreeMap<String, String>,
}

/// The servers of the file in this folder, if there is one. Their `${VARIABLES}` are left as they stand.
pub(crate) fn read(folder: &Path, warnings: &mut Vec<String>) -> Result<BTreeMap<Name, McpTable>, Error> {
    let path = folder.join(FILE);
    let mut servers = BTreeMap::new();
    if !path.is_file() {
        return Ok(servers);
    }
    let invalid = |problem: String| Error::new(ErrorCode::InvalidConfig, format!("{FILE}: {problem}"));
    let text = read_text(&path).map_err(invalid)?;
    let file: Option<Map<String, Value>> =
        jsonc_parser::parse_to_serde_value(&text, &Default::default()).map_err(|error| invalid(error.to_string()))?;
    let Some(mut file) = file else {
        warnings.push(format!("{FILE} is empty"));
        return Ok(servers);
    };
    let entries = match file.remove("mcpServers").or_else(|| file.remove("servers")) {
        Some(Value::Object(entries)) => entries,
        Some(_) => return Err(invalid("its servers must be an object, with a key for each".into())),
        None => file.into_iter().filter(|(_, entry)| entry.is_object()).collect(),
    };
    // Other programs own this file, so an entry that Rhizo cannot use costs only itself.
    for (name, entry) in BTreeMap::from_iter(entries).into_iter().filter(|(_, entry)| entry["disabled"] != true) {
        let is_taken =
            |id: &Name| servers.keys().any(|other: &Name| script_name(other.as_str()) == script_name(id.as_str()));
        match server(&name, entry)
            .and_then(|it| if is_taken(&it.0) { Err("another has nearly its name".into()) } else { Ok(it) })
        {
            Ok((id, table)) => drop(servers.insert(id, table)),
            Err(problem) => {
                warnings.push(format!("{FILE}: `{}` is left out: {}", clip(&name, 80), clip(&problem, 300)))
            }
        }
    }
    Ok(servers)
}

fn server(name: &str, entry: Value) -> Result<(Name, McpTable), String> {
    let Entry { kind, description, command, args, cwd, env, url, headers } =
        serde_json::from_value(entry).map_err(|error| error.to_string())?;
    if let Some(kind) = kind.filter(|kind| !["stdio", "http", "streamable-http"].contains(&kind.as_str())) {
        return Err(format!("Rhizo speaks stdio and http, and not {kind:?}"));
    }
    if command.is_some() == url.is_some() {
        return Err("it needs either a `command` or a `url`".into());
    }
    let plain = name.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_");
    let id = Name::try_from(if BUILT_IN_MODULES.contains(&plain.as_str()) { format!("mcp_{plain}") } else { plain })?;
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let command = command.map(|program| [vec![program], args].concat());
    let env = env.into_iter().map(|(name, value)| (name, text(value)));
    Ok((id, McpTable { description, command, cwd, env: env.collect(), url, headers, ..McpTable::default() }))
}

/// Fills in each `${NAME}`, `${env:NAME}`, `${NAME:-default}` and `${workspaceFolder}`, and adds to `secrets` what may be one.
pub(super) fn expand(mut text: &str, workspace: Option<&Path>, secrets: &mut Vec<String>) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${")
        && let Some((inside, after)) = rest.split_once('}')
    {
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        let name = if name == "userHome" { "HOME" } else { name.trim_start_matches("env:") };
        let mut value = env::var(name).ok().filter(|value| !value.is_empty() || default.is_none());
        secrets.extend(value.clone().filter(|value| !is_plain(name, value)));
        if let Some(workspace) = workspace
            && matches!(name, "workspaceFolder" | "CLAUDE_PROJECT_DIR")
        {
            value = Some(workspace.to_string_lossy().into());
        }
        let value = value.or(default.map(str::to_owned));
        expanded.extend([before, &value.ok_or_else(|| format!("the environment variable {name} is not set"))?]);
        text = after;
    }
    Ok(expanded + text)
}

/// Whether a variable is surely no secret: a path, a bare origin, or a short word such as `default` or `eu-west-1`.
/// Masking such a value would spoil every text that has it.
fn is_plain(name: &str, value: &str) -> bool {
    let is_word = value.len() <= 16
        && value.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_.".contains(&byte))
        && value.bytes().filter(u8::is_ascii_digit).count() <= 4;
    let is_origin =
        reqwest::Url::parse(value).is_ok_and(|url| url.origin().ascii_serialization() == value.trim_end_matches('/'));
    let is_named_as_secret = OF_SECRETS.iter().any(|word| name.to_uppercase().contains(word));
    (value.starts_with('/') && Path::new(value).exists()) || ((is_word || is_origin) && !is_named_as_secret)
}
