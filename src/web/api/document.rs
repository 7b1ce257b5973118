//! The OpenAPI description, made from the routes' own types.

use schemars::{SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use super::{
    refusal::Refusal,
    route::{Input, Reply, Route},
};

const ABOUT: &str = "Sends tasks to a fleet of agents, follows them, and answers what they ask. \
    Times are milliseconds since the Unix epoch. Replies and events may gain fields and kinds in any release.";

const PATH_PARTS: [(&str, &str); 3] = [
    ("task", "A task's id, the start of its id, or its key."),
    ("name", "The name that the task receives."),
    ("id", "An approval's id."),
];

pub(super) fn describe(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let mut inputs = settings.clone().with(|it| it.inline_subschemas = true).for_deserialize().into_generator();
    let mut replies = settings.for_serialize().into_generator();
    let mut paths = json!({});
    for route in routes {
        let mut operation = json!({ "operationId": route.name, "summary": route.summary });
        let mut parameters = path_parameters(route.path);
        let method = match route.input {
            Input::Query(describe) => {
                parameters.extend(query_parameters(describe(&mut inputs).as_value()));
                "get"
            }
            Input::Body(describe) => {
                let schema = describe(&mut inputs);
                let is_required = schema.get("required").is_some();
                operation["requestBody"] =
                    json!({ "required": is_required, "content": { "application/json": { "schema": schema } } });
                "post"
            }
        };
        operation["parameters"] = parameters.into();
        operation["responses"] = responses(&route.reply, &mut replies);
        paths[route.path][method] = operation;
    }
    let refusal = json!({ "application/json": { "schema": replies.subschema_for::<Refusal>() } });
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Rhizo", "version": "1", "description": ABOUT },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer", "description": "What `rhizo api token` prints." } },
            "responses": { "Refusal": { "description": "The request was refused.", "content": refusal } },
            "schemas": replies.take_definitions(true),
        },
    })
}

fn responses(reply: &Reply, replies: &mut SchemaGenerator) -> Value {
    let content = match reply {
        Reply::Json(describe) => json!({ "application/json": { "schema": describe(replies) } }),
        Reply::Events(describe) => json!({ "text/event-stream": { "schema": describe(replies) } }),
    };
    json!({
        "200": { "description": "The request was taken.", "content": content },
        "default": { "$ref": "#/components/responses/Refusal" },
    })
}

fn path_parameters(path: &str) -> Vec<Value> {
    let named = PATH_PARTS.iter().filter(|(name, _)| path.contains(&format!("{{{name}}}")));
    let schema = json!({ "type": "string", "minLength": 1 });
    named.map(|(name, about)| json!({ "name": name, "in": "path", "required": true, "description": about, "schema": schema })).collect()
}

/// Each field of the input is an optional parameter.
fn query_parameters(input: &Value) -> Vec<Value> {
    let mut parameters = Vec::new();
    for (name, schema) in input["properties"].as_object().unwrap_or(&Map::new()) {
        let mut schema = without_null(schema.clone());
        let about = schema.as_object_mut().and_then(|keys| keys.shift_remove("description"));
        parameters.push(json!({ "name": name, "in": "query", "description": about, "schema": schema }));
    }
    parameters
}

/// A query has no null: a parameter is left out.
fn without_null(mut schema: Value) -> Value {
    if let Some(Value::Array(types)) = schema.get("type") {
        schema["type"] = types[0].clone();
    }
    if let Some(Value::Array(choices)) = schema.get_mut("anyOf") {
        choices.retain(|choice| choice["type"] != "null");
    }
    schema
}
