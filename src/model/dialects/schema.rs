//! JSON Schemas in the forms that providers take. Rhizo checks each call and answer against the original, so these may say less.

use schemars::{
    Schema,
    transform::{RecursiveTransform, Transform},
};
use serde_json::{Map, Value, json};

use super::items;
use crate::model::providers::Vendor;

type Keywords = Map<String, Value>;

/// References are followed only so deep, and so often, since a schema may refer to itself.
const MAX_DEPTH: usize = 4;
const MAX_INLINED: usize = 200;

/// Calls `change` on a schema and on each schema within it, outermost first.
fn each(schema: &mut Value, mut change: impl FnMut(&mut Keywords)) {
    let on_object = |schema: &mut Schema| schema.as_object_mut().into_iter().for_each(&mut change);
    if let Ok(schema) = <&mut Schema>::try_from(schema) {
        RecursiveTransform(on_object).transform(schema);
    }
}

fn has_type(keywords: &Keywords, name: &str) -> bool {
    keywords.get("type").is_some_and(|kind| kind == name || items(kind).contains(&name.into()))
}

/// What a local `$ref` points to, or else the schema itself.
fn resolved<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)).unwrap_or(schema)
}

/// A tool's input.
pub(super) fn of_tool(schema: &Value, vendor: Vendor) -> Value {
    let mut plain = with_plain_top(schema);
    if vendor == Vendor::Ollama {
        inline(&mut plain, schema);
    }
    each(&mut plain, |keywords| {
        // OpenAI refuses an array or an object that says nothing of its contents.
        if has_type(keywords, "array") {
            keywords.entry("items").or_insert(json!({}));
        }
        if has_type(keywords, "object") && !keywords.contains_key("properties") {
            keywords.insert("properties".into(), json!({}));
            keywords.entry("additionalProperties").or_insert(true.into());
        }
        if vendor.may_be_local() {
            drop_repetitions(keywords);
        }
    });
    plain
}

/// llama.cpp spells out each bounded repetition in its grammar, and fails at 2,000. Nested bounds multiply.
fn drop_repetitions(keywords: &mut Keywords) {
    keywords.retain(|keyword, bound| match keyword.as_str() {
        "maxLength" | "maxItems" => false,
        "minLength" | "minItems" => bound.as_u64() < Some(10),
        _ => true,
    });
}

/// Providers want an object with `properties` at the top, and no choice of forms. So the forms' properties are pooled.
fn with_plain_top(schema: &Value) -> Value {
    let mut top = schema.as_object().cloned().unwrap_or_default();
    let mut properties = schema["properties"].as_object().cloned().unwrap_or_default();
    let mut required = items(&schema["required"]).to_vec();
    let referred = [resolved(schema, schema).clone()];
    let of_reference = if top.contains_key("$ref") { &referred[..] } else { &[] };
    for (forms, are_all_needed) in [
        (of_reference, true),
        (items(&schema["allOf"]), true),
        (items(&schema["anyOf"]), false),
        (items(&schema["oneOf"]), false),
    ] {
        let forms: Vec<&Value> = forms.iter().map(|form| resolved(form, schema)).collect();
        for form in &forms {
            for (name, property) in form["properties"].as_object().into_iter().flatten() {
                pool(properties.entry(name).or_insert_with(|| property.clone()), property, are_all_needed);
            }
            for name in items(&form["required"]) {
                let is_needed = are_all_needed || forms.iter().all(|other| items(&other["required"]).contains(name));
                if is_needed && !required.contains(name) {
                    required.push(name.clone());
                }
            }
        }
    }
    top.retain(|keyword, _| {
        !["$ref", "$schema", "allOf", "anyOf", "const", "enum", "not", "oneOf"].contains(&keyword.as_str())
    });
    top.insert("type".into(), "object".into());
    top.insert("properties".into(), properties.into());
    if !required.is_empty() {
        top.insert("required".into(), required.into());
    }
    top.into()
}

/// Lets a property that differs between forms take either.
fn pool(pooled: &mut Value, property: &Value, are_all_needed: bool) {
    if are_all_needed || pooled == property || items(&pooled["anyOf"]).contains(property) {
        return;
    }
    match pooled.get_mut("anyOf").and_then(Value::as_array_mut) {
        Some(forms) => forms.push(property.clone()),
        None => *pooled = json!({ "anyOf": [pooled.take(), property] }),
    }
}

/// Ollama shows its model only a few keywords, and `$ref`, `oneOf` and `const` are not among them.
fn inline(schema: &mut Value, root: &Value) {
    if let Some(top) = schema.as_object_mut() {
        top.retain(|keyword, _| keyword != "$defs" && keyword != "definitions");
    }
    let mut inlined = 0;
    for _ in 0..MAX_DEPTH {
        // Marked first, since `each` would go on into whatever replaced a reference.
        each(schema, |keywords| {
            if let Some(target) = keywords.remove("$ref") {
                keywords.insert("$inline".into(), target);
            }
        });
        each(schema, |keywords| {
            let Some(target) = keywords.remove("$inline") else { return };
            inlined += 1;
            let found = target.as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)?.as_object());
            for (keyword, value) in found.filter(|_| inlined <= MAX_INLINED).into_iter().flatten() {
                keywords.entry(keyword).or_insert_with(|| value.clone());
            }
        });
    }
    each(schema, |keywords| {
        keywords.remove("$ref");
        if let Some(forms) = keywords.remove("oneOf") {
            keywords.entry("anyOf").or_insert(forms);
        }
        if let Some(value) = keywords.remove("const") {
            keywords.insert("enum".into(), json!([value]));
        }
    });
}

/// A result's schema for a server that may turn it into a grammar.
pub(super) fn of_result(schema: &Value, vendor: Vendor) -> Value {
    let mut schema = schema.clone();
    each(&mut schema, |keywords| {
        keywords.remove("$schema");
        if vendor.may_be_local() {
            drop_repetitions(keywords);
        }
    });
    schema
}

/// A result's schema in the subset that Anthropic and OpenAI enforce, in which each object lists all of its properties.
///
/// `None` if an answer that fits that subset might have to leave something out.
pub(super) fn closed(schema: &Value) -> Option<Value> {
    const KEPT: [&str; 11] =
        ["$defs", "$ref", "anyOf", "const", "description", "enum", "items", "properties", "required", "title", "type"];
    const INEXPRESSIBLE: [&str; 7] = ["allOf", "definitions", "if", "not", "oneOf", "patternProperties", "prefixItems"];
    let mut schema = schema.clone();
    let mut fits = schema.is_object();
    each(&mut schema, |keywords| {
        let is_object = has_type(keywords, "object");
        let lists_properties = keywords.get("properties").and_then(Value::as_object).is_some_and(|all| !all.is_empty());
        let is_open = keywords.get("additionalProperties").is_some_and(|more| *more != false);
        fits &= !is_object || lists_properties && !is_open;
        fits &= !has_type(keywords, "array") || keywords.contains_key("items");
        fits &= ["$ref", "anyOf", "const", "enum", "type"].iter().any(|keyword| keywords.contains_key(*keyword));
        fits &= !INEXPRESSIBLE.iter().any(|keyword| keywords.contains_key(*keyword));
        keywords.retain(|keyword, _| KEPT.contains(&keyword.as_str()));
        if is_object {
            keywords.insert("additionalProperties".into(), false.into());
        }
    });
    fits.then_some(schema)
}

/// The fields of OpenAI's `json_schema` format, which takes only an object. It is strict only if no property is optional.
pub(super) fn openai_format(schema: &Value, vendor: Vendor) -> Option<Value> {
    if schema["type"] != "object" {
        return None;
    }
    if let Some(mut closed) = closed(schema) {
        let mut requires_all = true;
        each(&mut closed, |keywords| {
            let required = keywords.get("required").map_or(&[][..], items);
            let mut names = keywords.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
            requires_all &= names.all(|name| required.contains(&name.as_str().into()));
        });
        if requires_all {
            return Some(json!({ "name": "result", "schema": closed, "strict": true }));
        }
    }
    Some(json!({ "name": "result", "schema": of_result(schema, vendor), "strict": false }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_of_forms_becomes_one_object() {
        let form = |kind: &str, more: &str| json!({ "properties": { "kind": { "const": kind }, more: { "type": "array" } }, "required": ["kind", more] });
        let schema = json!({ "anyOf": [form("a", "x"), { "$ref": "#/$defs/b" }], "$defs": { "b": form("b", "y") } });
        let list = json!({ "type": "array", "items": {} });
        let kind = json!({ "anyOf": [{ "enum": ["a"] }, { "enum": ["b"] }] });
        assert_eq!(
            of_tool(&schema, Vendor::Ollama),
            json!({ "type": "object", "properties": { "kind": kind, "x": list, "y": list }, "required": ["kind"] })
        );
        assert_eq!(of_tool(&json!(true), Vendor::OpenAi), json!({ "type": "object", "properties": {} }));
    }

    #[test]
    fn a_property_that_is_named_like_a_keyword_stays_and_a_schema_that_refers_to_itself_ends() {
        let schema =
            json!({ "properties": { "maxLength": { "type": "string", "maxLength": 2000 }, "next": { "$ref": "#" } } });
        let sent = of_tool(&schema, Vendor::Ollama);
        assert_eq!(sent["properties"]["next"]["properties"]["maxLength"], json!({ "type": "string" }));
        assert!(!sent.to_string().contains('$'), "{sent}");
        assert_eq!(of_tool(&schema, Vendor::OpenAi)["properties"]["maxLength"]["maxLength"], 2000);
    }

    #[test]
    fn a_result_is_enforced_only_as_far_as_no_right_answer_is_lost() {
        let score = json!({ "type": "integer", "minimum": 1 });
        let schema = json!({ "type": "object", "properties": { "score": score }, "required": ["score"] });
        let strict = json!({ "type": "object", "properties": { "score": { "type": "integer" } }, "required": ["score"], "additionalProperties": false });
        assert_eq!(openai_format(&schema, Vendor::OpenAi).unwrap()["schema"], strict);
        let optional = json!({ "type": "object", "properties": { "score": score } });
        assert_eq!(openai_format(&optional, Vendor::OpenAi).unwrap()["strict"], false);
        assert_eq!(closed(&json!({ "type": "object", "additionalProperties": score })), None);
        assert_eq!(closed(&json!({ "type": "object", "properties": { "any": {} } })), None);
    }
}
