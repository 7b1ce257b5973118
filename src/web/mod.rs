//! HTTP: the versioned API, which the service and the dashboard both serve, and the dashboard's page.

mod api;
mod dashboard;
mod door;
mod listening;
mod token;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::net::TcpListener;

pub(crate) use self::{
    api::openapi,
    dashboard::{Dashboard, Subject},
    token::{api_token, rotate_api_token},
};
use self::{
    api::{Site, Source},
    door::Door,
};
use crate::{Project, project::LoadOptions};

/// Serves a service's API until the future is dropped.
pub(crate) fn serve_api(
    project: &Project,
    options: &LoadOptions,
    listener: TcpListener,
    rate: u32,
) -> BoxFuture<'static, ()> {
    let site = Site::new(project, options.clone(), Source::Service);
    let door = Door::of_project(project, rate);
    Box::pin(listening::serve(listener, api::router(Arc::new(site), Arc::new(door))))
}
