//! Each setting in force, and where it comes from.

use std::{collections::BTreeMap, env};

use serde::Serialize;
use serde_json::json;

use super::{Settings, import};
use crate::model::providers::Provider;

/// Under these, a table of the project's replaces its namesake whole.
const NAMED_TABLES: [&str; 4] = ["agents", "mcp", "models", "schedules"];

/// A setting in force, and where it comes from.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Origin {
    /// The setting's dotted key.
    pub key: String,
    /// The value, as it is typed in a fleet file.
    pub value: String,
    /// `default`, `file:line`, or a variable.
    pub source: String,
}

impl Settings {
    /// Sorted by key. A list of the sandbox's stands once for each file, since those add up.
    pub(crate) fn origins(&self) -> Vec<Origin> {
        let mut all = BTreeMap::<String, Vec<(String, String)>>::new();
        let limits = self.limits().entries().into_iter().map(|(key, value)| (format!("limits.{key}"), value));
        let defaults = limits.chain(self.entry().map(|entry| ("entry".into(), json!(entry).to_string())));
        all.extend(defaults.map(|(key, value)| (key, vec![(value, "default".into())])));
        for (id, server) in &self.imported {
            let (key, value) =
                server.url.as_ref().map_or(("command", json!(server.command)), |url| ("url", json!(url)));
            all.insert(format!("mcp.{id}.{key}"), vec![(value.to_string(), import::FILE.into())]);
        }
        let of_project = self.project.as_ref().map(|project| project.source.entries()).unwrap_or_default();
        let is_replaced = |path: &[String]| {
            let is_merged = path[0] == "models" && path.get(1).is_some_and(|name| Provider::of(name).is_ok());
            NAMED_TABLES.contains(&path[0].as_str())
                && !is_merged
                && of_project.iter().any(|(own, ..)| own.get(..2) == path.get(..2))
        };
        let of_user = self.user.iter().flat_map(|user| user.source.entries()).filter(|(path, ..)| !is_replaced(path));
        for (path, value, place) in of_user.chain(of_project.clone()) {
            let values = all.entry(path.join(".")).or_default();
            let adds_up = path[0] == "hooks" || path[0] == "sandbox" && value.starts_with('[');
            let may_be_secret = matches!(
                (path[0].as_str(), path.get(2).map(String::as_str)),
                ("mcp" | "models", Some("env" | "headers")) | ("hooks", Some("url" | "headers"))
            );
            values.retain(|_| adds_up);
            values.push((if may_be_secret { "(hidden)".into() } else { value }, place));
        }
        for (key, values) in &mut all {
            let variable = format!("RHIZO_{}", key.replace('.', "_").to_uppercase());
            let variable = match key.split('.').collect::<Vec<_>>()[..] {
                ["agents", _, "model"] => "RHIZO_MODEL".into(),
                ["limits", ..] | ["entry"] => variable,
                _ => continue,
            };
            if let Some(value) = env::var(&variable).ok().filter(|value| !value.is_empty()) {
                *values = vec![(value, format!("${variable}"))];
            }
        }
        let rows = all.into_iter().flat_map(|(key, values)| values.into_iter().map(move |it| (key.clone(), it)));
        rows.map(|(key, (value, source))| Origin { key, value, source }).collect()
    }
}
