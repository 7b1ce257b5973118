//! A server's resources, as two operations.

use rhizo_actors::{CallContext, Tool};
use rhizo_schemas::Error;
use rmcp::model::{CallToolResult, ContentBlock, PaginatedRequestParams, ReadResourceRequestParams};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{result, source::Source};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Listing {
    /// The `cursor` of the page before
    cursor: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Reading {
    uri: String,
}

pub(super) fn tools(source: &Source) -> [(&'static str, Tool); 2] {
    let listing = source.clone();
    let reading = source.clone();
    let about = "List the server's resources and URI templates. Gives {resources, templates, cursor}.";
    [
        ("list_resources", Tool::new("list_resources", about, move |call, input| list(listing.clone(), call, input))),
        (
            "read_resource",
            Tool::new("read_resource", "Read a resource. Gives {text}.", move |call, input| {
                read(reading.clone(), call, input)
            }),
        ),
    ]
}

async fn list(source: Source, call: CallContext, Listing { cursor }: Listing) -> Result<Value, Error> {
    let asking = source.request(&call, true, |connection| {
        let cursor = cursor.clone();
        async move {
            let mut templates = Vec::new();
            if cursor.is_none() {
                // A server need not have any.
                templates = connection.service.list_all_resource_templates().await.unwrap_or_default();
            }
            let page =
                connection.service.list_resources(Some(PaginatedRequestParams::default().with_cursor(cursor))).await?;
            Ok(json!({ "resources": page.resources, "templates": templates, "cursor": page.next_cursor }))
        }
    });
    asking.await
}

async fn read(source: Source, call: CallContext, Reading { uri }: Reading) -> Result<Value, Error> {
    let asking = source.request(&call, true, |connection| {
        let params = ReadResourceRequestParams::new(uri.clone());
        async move { connection.service.read_resource(params).await }
    });
    let blocks = asking.await?.contents.into_iter().map(ContentBlock::resource).collect();
    result::of(&call, CallToolResult::success(blocks)).await
}
