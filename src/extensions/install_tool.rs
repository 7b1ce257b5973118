//! The `extensions` module, through which an agent asks for an install. Enabling is left to the user.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rhizo_actors::{ApprovalNeed, CallContext, Module, Tool};
use rhizo_schemas::{Error, ErrorCode};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    package::{Package, is_git_url},
    registry::Registry,
};
use crate::disk::real_path;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Install {
    /// A folder in the workspace, or a git URL
    source: String,
}

/// A folder must be one that the agent may touch.
fn locate(call: &CallContext, project: &Path, source: &str) -> Result<String, Error> {
    let top = real_path(call.leased().map_or(project, |leased| &leased.folder));
    let folder = real_path(&top.join(source));
    match call.folders().iter().chain([&PathBuf::new()]).all(|own| folder.starts_with(top.join(own))) {
        _ if source.to_lowercase().starts_with("file:") => {
            Err(Error::new(ErrorCode::Denied, "name a folder by its path"))
        }
        _ if is_git_url(source) => Ok(source.into()),
        true => Ok(folder.to_string_lossy().into_owned()),
        false => Err(Error::new(ErrorCode::Denied, "that folder is outside this agent's")),
    }
}

/// Nothing is fetched before the person has answered, so of a URL they see only that.
fn describe(source: &str, package: Option<&Package>) -> Value {
    let Some(Package { manifest, revision, .. }) = package.filter(|_| !is_git_url(source)) else {
        return json!({ "source": source });
    };
    json!({ "source": source, "name": manifest.name, "revision": revision, "capabilities": manifest.capabilities })
}

pub(crate) fn module(project: &Path) -> Module {
    let (project, reviewed): (Arc<Path>, Arc<Path>) = (project.into(), project.into());
    let install = move |call: CallContext, Install { source }| {
        let source = locate(&call, &project, &source);
        let approved = call.decision().map(|(approval, _)| approval.input.clone());
        let installing = tokio::task::spawn_blocking(move || {
            let source = source?;
            let package = Package::fetch(&source)?;
            if approved != Some(describe(&source, Some(&package))) {
                return Err(
                    Error::new(ErrorCode::Denied, "its files have changed since the person was asked").ran(false)
                );
            }
            let mut registry = Registry::open()?;
            let installed = registry.add(&package, &source)?;
            Ok(json!({ "name": installed.name, "revision": installed.revision, "tell_the_user": registry.lost }))
        });
        async { installing.await.map_err(Error::failed)? }
    };
    let tool = Tool::new("install", "Ask the person to install an extension. Only they can then enable it.", install);
    Module::new("extensions").tool(tool.timeout(std::time::Duration::from_secs(300)).approval_policy(
        move |call, input| {
            let source = locate(call, &reviewed, input["source"].as_str().unwrap_or_default())?;
            let package = (!is_git_url(&source)).then(|| Package::fetch(&source)).transpose()?;
            Ok(ApprovalNeed::Install(describe(&source, package.as_ref())))
        },
    ))
}
