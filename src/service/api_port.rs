//! The port of a service's HTTP API, which follows the settings. What is served there is the caller's business.

use std::net::SocketAddr;

use futures_util::future::BoxFuture;
use rhizo_schemas::{Error, ErrorCode};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::{Project, project::LoadOptions, settings::ApiSettings};

/// Serves the API on a port, at so many requests in a second, until the future is dropped.
pub(crate) type ServeApi = fn(&Project, &LoadOptions, TcpListener, u32) -> BoxFuture<'static, ()>;

pub(super) struct ApiPort {
    project: Project,
    options: LoadOptions,
    serve: ServeApi,
    open: Option<Open>,
}

struct Open {
    settings: ApiSettings,
    /// With the real port, where the settings say 0.
    address: SocketAddr,
    serving: AbortOnDropHandle<()>,
}

impl ApiPort {
    pub(super) fn new(project: &Project, options: &LoadOptions, serve: ServeApi) -> Self {
        Self { project: project.clone(), options: options.clone(), serve, open: None }
    }

    /// Opens, moves or closes the port, and returns its address. If the new one cannot be had, the old one stays.
    pub(super) async fn apply(&mut self, wanted: Option<ApiSettings>) -> Result<Option<SocketAddr>, Error> {
        let old = self.open.as_ref().map(|open| open.settings);
        if old != wanted {
            self.close().await;
            if let Err(error) = self.listen(wanted).await {
                self.listen(old).await?;
                return Err(error);
            }
        }
        Ok(self.open.as_ref().map(|open| open.address))
    }

    async fn listen(&mut self, settings: Option<ApiSettings>) -> Result<(), Error> {
        let Some(settings) = settings else { return Ok(()) };
        let unusable = |error| {
            let message =
                format!("the API cannot listen on {}: {error}; change `listen` under [api]", settings.address);
            Error::new(ErrorCode::InvalidConfig, message)
        };
        let listener = TcpListener::bind(settings.address).await.map_err(unusable)?;
        let address = listener.local_addr().map_err(unusable)?;
        let serving = tokio::spawn((self.serve)(&self.project, &self.options, listener, settings.rate));
        self.open = Some(Open { settings, address, serving: AbortOnDropHandle::new(serving) });
        Ok(())
    }

    /// Returns once the port is free.
    pub(super) async fn close(&mut self) {
        if let Some(Open { serving, .. }) = self.open.take() {
            serving.abort();
            let _ = serving.await;
        }
    }
}
