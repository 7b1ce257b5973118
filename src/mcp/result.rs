//! What a script gets of a tool's result: its structured content, or else its text.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use rhizo_actors::CallContext;
use rhizo_schemas::Error;
use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use serde_json::{Value, json};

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
        (false, Some(structured)) => Ok(structured),
        (false, None) => {
            let lists = [("images", images), ("links", links), ("omitted", omitted)];
            let lists = lists.into_iter().filter(|(_, list)| !list.is_empty()).map(|(key, list)| (key, json!(list)));
            Ok([("text", text.into())].into_iter().chain(lists).collect())
        }
    }
}

async fn attach(call: &CallContext, base64: String) -> Result<String, Error> {
    call.check_image_input()?;
    let prepare = move || picture::prepare(&BASE64_STANDARD.decode(base64.trim()).map_err(|_| "it is not base64")?);
    call.attach_image(tokio::task::spawn_blocking(prepare).await.map_err(Error::failed)?.map_err(Error::failed)?).await
}
