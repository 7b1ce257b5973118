//! A JSON Schema as a TypeScript type. What TypeScript cannot say, such as a range, is left to the validator.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use rhizo_schemas::{Digest, text::clip};
use serde_json::{Map, Value};

/// Together these bound the work and the text, whatever a server sends.
const MAX_DEPTH: usize = 64;
const MAX_STEPS: u32 = 20_000;

/// An object that is longer goes on several lines.
const LINE_WIDTH: usize = 80;

pub(crate) struct Type {
    pub(crate) text: String,
    /// The types that it refers to, by name. Names carry a hash of their schema, so two tools' never clash.
    pub(crate) aliases: BTreeMap<String, String>,
}

pub(crate) fn render(root: &Value) -> Result<Type, String> {
    let mut renderer = Renderer { root, referred: Vec::new(), steps: 0, depth: 0 };
    let text = renderer.any_type(root, &mut vec![""])?;
    let mut aliases = BTreeMap::new();
    while let Some((name, reference, target)) = renderer.referred.get(aliases.len()).cloned() {
        aliases.insert(name, renderer.any_type(target, &mut vec![reference])?);
    }
    Ok(Type { text, aliases })
}

/// A comment on one line, with its line break, that no text can close early.
pub(crate) fn comment(text: &str) -> String {
    match text.split_whitespace().collect::<Vec<_>>().join(" ").replace(char::is_control, " ") {
        text if text.is_empty() => text,
        text => format!("/** {} */\n", text.replace("*/", "*\\/")),
    }
}

/// A property's or method's name. Unquoted, `new` would declare a constructor.
pub(crate) fn key(name: &str) -> String {
    if is_identifier(name) && name != "new" { name.into() } else { literal(&name.into()) }
}

/// Members in braces, a line each.
pub(crate) fn block(members: impl IntoIterator<Item = String>) -> String {
    let lines: String = members.into_iter().map(|member| format!("\n{member};").replace('\n', "\n  ")).collect();
    format!("{{{lines}\n}}")
}

fn literal(value: &Value) -> String {
    value.to_string().replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029")
}

struct Renderer<'a> {
    root: &'a Value,
    /// Each alias's name, reference and schema.
    referred: Vec<(String, &'a str, &'a Value)>,
    steps: u32,
    depth: usize,
}

/// The references being written out since the last object or array. TypeScript allows recursion only through those.
type Open<'a> = Vec<&'a str>;

impl<'a> Renderer<'a> {
    /// The type of a property or an item.
    fn inner_type(&mut self, schema: &'a Value) -> Result<String, String> {
        self.any_type(schema, &mut Vec::new())
    }

    fn any_type(&mut self, schema: &'a Value, open: &mut Open<'a>) -> Result<String, String> {
        self.steps += 1;
        self.depth += 1;
        let rendered = match schema {
            _ if self.steps > MAX_STEPS || self.depth > MAX_DEPTH => Err("it is too large or too deeply nested".into()),
            Value::Bool(true) => Ok("any".into()),
            Value::Bool(false) => Ok("never".into()),
            Value::Object(keywords) => self.all_keywords(keywords, open),
            other => Err(format!("{} stands where a schema should", clip(&other.to_string(), 80))),
        };
        self.depth -= 1;
        rendered
    }

    fn all_keywords(&mut self, keywords: &'a Map<String, Value>, open: &mut Open<'a>) -> Result<String, String> {
        let list = |key| keywords.get(key).and_then(Value::as_array);
        let mut parts = vec![match (keywords.get("const"), list("enum")) {
            (Some(only), _) => literal(only),
            (_, Some(values)) => union(values.iter().map(literal).collect()),
            _ => self.by_type(keywords)?,
        }];
        if let Some(reference) = keywords.get("$ref") {
            parts.push(self.reference(reference.as_str().ok_or("a `$ref` is not a string")?, open)?);
        }
        for choices in ["anyOf", "oneOf"].into_iter().filter_map(list) {
            parts.push(union(choices.iter().map(|choice| self.any_type(choice, open)).collect::<Result<_, _>>()?));
        }
        for part in list("allOf").into_iter().flatten() {
            parts.push(self.any_type(part, open)?);
        }
        parts.retain(|part| part != "any");
        Ok(match &parts[..] {
            [] => "any".into(),
            [one] => one.clone(),
            _ => parts.iter().map(|part| grouped(part)).collect::<Vec<_>>().join(" & "),
        })
    }

    fn reference(&mut self, reference: &'a str, open: &mut Open<'a>) -> Result<String, String> {
        let shown = clip(reference, 200);
        let pointer = reference.strip_prefix('#').ok_or_else(|| format!("it refers to `{shown}`, outside itself"))?;
        let target = self.root.pointer(&percent_decode_str(pointer).decode_utf8_lossy());
        let target = target.ok_or_else(|| format!("it refers to `{shown}`, which it lacks"))?;
        if open.contains(&pointer) {
            return Err(format!("`{shown}` is defined by nothing but itself"));
        }
        if !open.is_empty() {
            open.push(pointer);
            let rendered = self.any_type(target, open);
            open.pop();
            return rendered;
        }
        if let Some((name, ..)) = self.referred.iter().find(|known| known.1 == pointer) {
            return Ok(name.clone());
        }
        let last = pointer.rsplit('/').next().unwrap_or_default();
        let word: String = last.chars().filter(char::is_ascii_alphabetic).take(40).collect();
        let hash = Digest::of(&[self.root.to_string().as_bytes(), pointer.as_bytes()]);
        let name = format!("{}_{hash:.8}", if word.is_empty() { "Type" } else { &word });
        self.referred.push((name.clone(), pointer, target));
        Ok(name)
    }

    fn by_type(&mut self, keywords: &'a Map<String, Value>) -> Result<String, String> {
        let has = |keys: [&str; 2]| keys.iter().any(|key| keywords.contains_key(*key));
        let names = match keywords.get("type") {
            Some(Value::Array(names)) => names.iter().map(Value::as_str).collect(),
            Some(name) => vec![name.as_str()],
            None if has(["properties", "additionalProperties"]) => vec![Some("object")],
            None if has(["items", "prefixItems"]) => vec![Some("array")],
            None => return Ok("any".into()),
        };
        let types = names.into_iter().map(|name| match name {
            Some("integer") => Ok("number".into()),
            Some(name @ ("string" | "number" | "boolean" | "null")) => Ok(name.into()),
            Some("array") => self.array(keywords),
            Some("object") => self.object(keywords),
            _ => Err(format!("{} is not a type", clip(&keywords["type"].to_string(), 80))),
        });
        types.collect::<Result<_, _>>().map(union)
    }

    fn array(&mut self, keywords: &'a Map<String, Value>) -> Result<String, String> {
        let (fixed, rest) = match (keywords.get("prefixItems"), keywords.get("items")) {
            (Some(Value::Array(fixed)), rest) => (&fixed[..], rest),
            (_, Some(Value::Array(fixed))) => (&fixed[..], keywords.get("additionalItems")),
            (_, rest) => (&[][..], rest),
        };
        let rest = grouped(&self.inner_type(rest.unwrap_or(&Value::Bool(true)))?);
        if fixed.is_empty() {
            return Ok(format!("{rest}[]"));
        }
        let count = |key| keywords.get(key).and_then(Value::as_u64);
        let mut items = Vec::new();
        for (place, item) in (0..).zip(fixed) {
            let item = self.inner_type(item)?;
            let is_required = count("minItems").is_none_or(|least| place < least);
            items.push(if is_required { item } else { format!("{}?", grouped(&item)) });
        }
        if rest != "never" && count("maxItems").is_none_or(|most| most > fixed.len() as u64) {
            items.push(format!("...{rest}[]"));
        }
        Ok(format!("[{}]", items.join(", ")))
    }

    fn object(&mut self, keywords: &'a Map<String, Value>) -> Result<String, String> {
        let required = keywords.get("required").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        let mut members = Vec::new();
        for (name, schema) in keywords.get("properties").and_then(Value::as_object).into_iter().flatten() {
            let mut words = schema["description"].as_str().unwrap_or_default().to_owned();
            words.extend(
                schema.get("default").filter(|value| !value.is_null()).map(|value| format!(" @default {value}")),
            );
            let mark = if required.iter().any(|listed| listed == name) { "" } else { "?" };
            members.push(format!("{}{}{mark}: {}", comment(&words), key(name), self.inner_type(schema)?));
        }
        let others = match keywords.get("additionalProperties") {
            _ if keywords.contains_key("patternProperties") => Some("any".into()),
            Some(Value::Bool(false)) => None,
            Some(schema) if members.is_empty() => Some(self.inner_type(schema)?),
            // The listed properties must fit the type of the others.
            Some(_) => Some("any".into()),
            None => members.is_empty().then(|| "any".into()),
        };
        members.extend(others.map(|others| format!("[key: string]: {others}")));
        Ok(match members.join("; ") {
            line if line.is_empty() => "{}".into(),
            line if line.len() <= LINE_WIDTH && !line.contains('\n') => format!("{{ {line} }}"),
            _ => block(members),
        })
    }
}

fn union(mut choices: Vec<String>) -> String {
    choices.dedup();
    match &choices[..] {
        [] => "never".into(),
        _ if choices.iter().any(|choice| choice == "any") => "any".into(),
        _ => choices.join(" | "),
    }
}

/// In brackets wherever an operator might bind wrongly.
fn grouped(text: &str) -> String {
    if text.contains(" | ") || text.contains(" & ") { format!("({text})") } else { text.into() }
}

pub(crate) fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "_$".contains(character))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_form_has_its_type() {
        for (schema, expected) in [
            (json!({}), "any"),
            (json!({"type": ["integer", "null"]}), "number | null"),
            (json!({"items": {"enum": ["a", 1]}}), r#"("a" | 1)[]"#),
            (json!({"prefixItems": [{"type": "string"}, true], "minItems": 1, "items": false}), "[string, any?]"),
            (json!({"type": "array", "items": [{"const": null}]}), "[null, ...any[]]"),
            (
                json!({"properties": {"a-b": true, "new": false}, "required": ["a-b"]}),
                r#"{ "a-b": any; "new"?: never }"#,
            ),
            (json!({"additionalProperties": {"type": "number"}}), "{ [key: string]: number }"),
            (json!({"properties": {"a": {"description": "x */\ny"}}}), "{\n  /** x *\\/ y */\n  a?: any;\n}"),
            (json!({"allOf": [{"type": ["string", "null"]}, {"const": "a"}]}), r#"(string | null) & "a""#),
            (json!({"$ref": "#/$defs/a%20b", "$defs": {"a b": {"type": "string"}}}), "string"),
        ] {
            assert_eq!(render(&schema).unwrap().text, expected);
        }
    }

    #[test]
    fn a_schema_that_refers_to_itself_gets_an_alias() {
        let Type { text, aliases } = render(&json!({"properties": {"next": {"$ref": "#"}}})).unwrap();
        let [(name, body)] = &Vec::from_iter(aliases)[..] else { panic!("one alias was expected") };
        assert_eq!([&text, body], [&format!("{{ next?: {name} }}"); 2]);
    }

    #[test]
    fn what_cannot_be_declared_is_refused_and_ends() {
        let twice = |level| {
            (format!("d{level}"), json!({"anyOf": vec![json!({"$ref": format!("#/$defs/d{}", level + 1)}); 2]}))
        };
        let doubling: Map<_, _> = (0..25).map(twice).chain([("d25".into(), json!(true))]).collect();
        for (schema, problem) in [
            (json!({"$ref": "https://example.com/a"}), "outside itself"),
            (json!({"items": {"$ref": "#/$defs/none"}}), "which it lacks"),
            (json!({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}}}), "but itself"),
            (json!({"type": "date"}), "not a type"),
            (json!({"properties": {"a": "string"}}), "where a schema should"),
            (json!({"$ref": "#/$defs/d0", "$defs": doubling}), "too large"),
        ] {
            assert!(render(&schema).err().unwrap().contains(problem), "{problem}");
        }
    }
}
