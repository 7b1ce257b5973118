//! Reads TOML settings so that every complaint has a file and a line.

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use toml::de::{DeTable, DeValue};

use crate::{
    Error, ErrorCode,
    text::{nearest, normalise, suggest},
};

/// Ignoring a misspelt key under one of these would drop a protection.
const STRICT_TABLES: [&str; 9] =
    ["estimate", "hooks", "http", "limits", "mcp", "node", "price", "sandbox", "schedules"];

/// The text of a settings file, and what to call it in messages.
#[derive(Clone, Debug)]
pub struct Source {
    label: String,
    text: String,
}

/// What a [`Source`] holds.
#[derive(Debug)]
pub struct Parsed<T> {
    /// The settings.
    pub value: T,
    /// One for each unknown key.
    pub warnings: Vec<String>,
}

impl Source {
    /// Takes a file's text, with or without a byte-order mark or CRLF.
    pub fn new(label: impl Into<String>, text: &str) -> Self {
        Self { label: label.into(), text: normalise(text) }
    }

    /// Reads the settings.
    pub fn parse<T: DeserializeOwned + JsonSchema>(&self) -> Result<Parsed<T>, Error> {
        let mut unknown = Vec::new();
        let deserializer = toml::Deserializer::parse(&self.text).map_err(|error| self.explain(&error))?;
        let value = serde_ignored::deserialize(deserializer, |path| unknown.push(segments(&path)))
            .map_err(|error| self.explain(&error))?;
        let mut warnings = Vec::new();
        for path in &unknown {
            let path: Vec<&str> = path.iter().map(String::as_str).collect();
            let Some((key, tables)) = path.split_last() else { continue };
            let known = known_keys(schemars::schema_for!(T).as_value(), tables);
            let error = self.error(&path, format!("unknown key; {}", suggest(key, known.iter().map(String::as_str))));
            // The second segment is a name that the user chose, which may be any of those words.
            let is_meant_as_hooks = strsim::damerau_levenshtein(key, "hooks") <= 1;
            if is_meant_as_hooks
                || tables.iter().enumerate().any(|(place, table)| place != 1 && STRICT_TABLES.contains(table))
            {
                return Err(error);
            }
            warnings.push(error.message);
        }
        Ok(Parsed { value, warnings })
    }

    /// Whether the file has this key at its top level.
    pub fn has(&self, key: &str) -> bool {
        DeTable::parse_recoverable(&self.text).0.get_ref().contains_key(key)
    }

    /// Each value as it was typed, with its key and `file:line`.
    pub fn entries(&self) -> Vec<(Vec<String>, String, String)> {
        let mut entries = Vec::new();
        let mut tables = vec![(Vec::new(), DeTable::parse_recoverable(&self.text).0.into_inner())];
        while let Some((path, table)) = tables.pop() {
            for (key, value) in table {
                let path = [&path[..], &[key.get_ref().to_string()]].concat();
                let span = value.span();
                let place = format!("{}:{}", self.label, self.line_at(span.start));
                match value.into_inner() {
                    DeValue::Table(inner) => tables.push((path, inner)),
                    DeValue::Array(items) if path == ["hooks"] => {
                        for (place, item) in items.into_iter().enumerate() {
                            if let DeValue::Table(inner) = item.into_inner() {
                                tables.push((vec!["hooks".into(), place.to_string()], inner));
                            }
                        }
                    }
                    _ => entries.push((path, self.text.get(span).unwrap_or_default().into(), place)),
                }
            }
        }
        entries
    }

    /// A complaint about the key at `path`.
    pub fn error(&self, path: &[&str], message: impl std::fmt::Display) -> Error {
        Error::new(ErrorCode::InvalidConfig, format!("{}: `{}`: {message}", self.place(path), path.join(".")))
    }

    /// `file:line` of the key at `path`, or of the nearest table above it that exists.
    pub fn place(&self, path: &[&str]) -> String {
        let mut offset = 0;
        if let Ok(root) = DeTable::parse(&self.text) {
            let mut value = &DeValue::Table(root.into_inner());
            for segment in path {
                let found = match value {
                    DeValue::Table(table) => table.get_key_value(*segment).map(|(key, value)| (key.span(), value)),
                    DeValue::Array(items) => {
                        segment.parse().ok().and_then(|index: usize| items.get(index)).map(|item| (item.span(), item))
                    }
                    _ => None,
                };
                let Some((span, inner)) = found else { break };
                offset = span.start;
                value = inner.get_ref();
            }
        }
        format!("{}:{}", self.label, self.line_at(offset))
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn explain(&self, error: &toml::de::Error) -> Error {
        let line = self.line_at(error.span().map_or(0, |span| span.start));
        let quoted = crate::text::clip(self.text.lines().nth(line - 1).unwrap_or_default().trim(), 120);
        let reason = with_nearest_name(error.message())
            .replace("a nonzero u32", "a whole number from 1 up")
            .replace("expected u32", "expected a whole number from 0 up")
            .replace("expected u64", "expected a whole number from 0 up")
            .replace("expected f64", "expected a number");
        let hint = match quoted.chars().find(|character| "“”‘’\u{a0}".contains(*character)) {
            Some('\u{a0}') => "; replace the no-break space with a plain one",
            Some(_) => "; use straight quotes",
            None if quoted == "[hooks]" => "; write [[hooks]] above each hook",
            None if quoted == "[schedules]" => "; write [schedules.NAME] above each schedule",
            None => "",
        };
        Error::new(ErrorCode::InvalidConfig, format!("{}:{line}: {reason}{hint}, in `{quoted}`", self.label))
    }
}

/// Adds a guess to serde's "unknown variant `typed`, expected one of `this`, `that`", and to its like for a field.
fn with_nearest_name(message: &str) -> String {
    let Some((unknown, known)) = message.split_once(", expected one of ") else { return message.into() };
    let typed = unknown.split('`').nth(1).unwrap_or_default();
    match nearest(typed, known.split(", ").map(|name| name.trim_matches('`'))) {
        Some(name) => format!("{unknown}; did you mean `{name}`? Expected one of {known}"),
        None => message.into(),
    }
}

fn segments(path: &serde_ignored::Path<'_>) -> Vec<String> {
    use serde_ignored::Path;
    match path {
        Path::Root => Vec::new(),
        Path::Map { parent, key } => [segments(parent), vec![key.clone()]].concat(),
        Path::Seq { parent, index } => [segments(parent), vec![index.to_string()]].concat(),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => segments(parent),
    }
}

/// The keys that the schema allows in the table at `path`.
fn known_keys(root: &Value, path: &[&str]) -> Vec<String> {
    fn resolve<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
        let schema = schema.pointer("/anyOf/0").unwrap_or(schema);
        schema["$ref"].as_str().and_then(|target| root.pointer(target.trim_start_matches('#'))).unwrap_or(schema)
    }
    let table = path.iter().fold(root, |table, segment| {
        let patterned = table["patternProperties"].as_object().and_then(|patterns| patterns.values().next());
        let inner = table["properties"].get(segment).or(patterned).or(table.get("items"));
        resolve(root, inner.unwrap_or(&table["additionalProperties"]))
    });
    table["properties"].as_object().map(|keys| keys.keys().cloned().collect()).unwrap_or_default()
}
