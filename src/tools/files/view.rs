//! The `images` module.

use std::sync::Arc;

use rhizo_actors::{CallContext, Module, Tool};
use rhizo_schemas::{Error, text::clip};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{content::read_whole, in_scope};
use crate::tools::{
    picture,
    policy::Intent,
    scope::{Scope, failed},
    workspace::Workspace,
};

const MAX_FILE_BYTES: u64 = 32 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ViewInput {
    path: String,
}

pub(super) fn module(workspace: &Arc<Workspace>) -> Module {
    let workspace = workspace.clone();
    let view = move |call: CallContext, ViewInput { path }| {
        let load = move |scope: &Scope<'_>| {
            let inner = scope.locate(Some(&path), Intent::Read)?;
            let bytes = read_whole(scope, &inner, MAX_FILE_BYTES).map_err(|error| failed(&path, &error))?;
            picture::prepare(&bytes).map_err(|problem| Error::failed(format!("`{}`: {problem}", clip(&path, 300))))
        };
        let loading = in_scope(workspace.clone(), call.clone(), load);
        async move {
            call.check_image_input()?;
            call.attach_image(loading.await?).await
        }
    };
    let description =
        "Look at a PNG, JPEG or WebP file. It is shown after the result, under the name that this returns.";
    Module::new("images")
        .shares_grant("files")
        .tool(Tool::new("view", description, view).read_only().replay_safe().returns::<String>())
}
