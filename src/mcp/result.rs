//! What a script gets of a tool's result: its structured content, and any text that says more.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use rhizo_actors::CallContext;
use rhizo_schemas::Error;
use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use serde_json::{Map, Value, json};

use crate::tools::picture;

pub(super) async fn of(call: &CallContext, result: CallToolResult) -> Result<Value, Error> {
    let mut texts = Vec::new();
    let mut images = Vec::new();
    let mut links = Vec::new();
    let mut omitted = Vec::new();
    for block in result.content {
        match block {
            ContentBlock::Text(block) => texts.push(block.text),
            ContentBlock::Image(image) => match attach(call, image.data).await {
                Ok(name) => images.push(name),
                Err(error) => omitted.push(format!("an image: {}", error.message)),
            },
            ContentBlock::ResourceLink(link) => links.push(link.uri),
            ContentBlock::Resource(embedded) => match embedded.resource {
                ResourceContents::TextResourceContents { text, .. } => texts.push(text),
                _ => omitted.push("a resource that is not text".into()),
            },
            _ => omitted.push("content that is neither text nor an image".into()),
        }
    }
    let text = texts.join("\n");
    match (result.is_error == Some(true), result.structured_content.filter(|content| !content.is_null())) {
        (true, Some(details)) if text.is_empty() => Err(Error::failed(details)),
        (true, _) if text.is_empty() => {
            Err(Error::failed(format!("`{}` failed, and did not say why", call.operation())))
        }
        (true, _) => Err(Error::failed(text)),
        (false, Some(Value::Object(mut fields))) if !fields.contains_key("text") && says_more(&text, &fields) => {
            fields.insert("text".into(), text.into());
            Ok(fields.into())
        }
        (false, Some(structured)) => Ok(structured),
        (false, None) => {
            let lists = [("images", images), ("links", links), ("omitted", omitted)];
            let lists = lists.into_iter().filter(|(_, list)| !list.is_empty()).map(|(key, list)| (key, json!(list)));
            Ok([("text", text.into())].into_iter().chain(lists).collect())
        }
    }
}

/// Most servers repeat their structured content as text, whole or as its one field.
fn says_more(text: &str, fields: &Map<String, Value>) -> bool {
    let parsed = serde_json::from_str::<Value>(text).ok();
    let is_repeat = parsed.as_ref().and_then(Value::as_object) == Some(fields)
        || fields.values().any(|field| field == text || Some(field) == parsed.as_ref());
    !is_repeat && !text.trim().is_empty()
}

/// A tool's output schema, with room for the text. Without one, a result is most likely text alone.
pub(super) fn schema(declared: &Value) -> Value {
    if declared.is_null() {
        let text = json!({ "description": "The tool's text, unless it gives only structured content" });
        return json!({ "properties": { "text": text }, "additionalProperties": true });
    }
    let mut schema = declared.clone();
    let is_closed = schema.get("additionalProperties").is_some_and(|more| *more != true && *more != json!({}));
    if is_closed
        && (schema["properties"].is_object() || schema["properties"].is_null())
        && schema["properties"]["text"].is_null()
    {
        schema["properties"]["text"] = json!({ "type": "string" });
    }
    schema
}

async fn attach(call: &CallContext, base64: String) -> Result<String, Error> {
    call.check_image_input()?;
    let prepare = move || picture::prepare(&BASE64_STANDARD.decode(base64.trim()).map_err(|_| "it is not base64")?);
    call.attach_image(tokio::task::spawn_blocking(prepare).await.map_err(Error::failed)?.map_err(Error::failed)?).await
}
