//! What an API serves, and its ways to the ledger and to the node.

use std::sync::{Arc, OnceLock};

use rhizo_schemas::{Error, ErrorCode};
use serde::de::DeserializeOwned;
use tokio::task::block_in_place;

use super::{Simulation, refusal::invalid};
use crate::{
    Project, Records,
    project::{LoadOptions, Needs},
    service::{self, Client, Errand, Hello, Request, Started, Watcher, Work},
};

pub(in crate::web) struct Site {
    pub(super) project: Project,
    pub(super) options: LoadOptions,
    pub(super) source: Source,
    /// Started for the first request that waits, and shared by all.
    watcher: OnceLock<Watcher>,
}

pub(in crate::web) enum Source {
    /// The service of this process.
    Service,
    /// A project, whether or not anything runs it. A node is started when one is needed.
    Project,
    /// One node of a simulation that has ended.
    Simulated(Arc<Simulation>, Records),
}

impl Site {
    pub(in crate::web) fn new(project: &Project, options: LoadOptions, source: Source) -> Self {
        Self { project: project.clone(), options, source, watcher: OnceLock::new() }
    }

    pub(super) fn is_simulated(&self) -> bool {
        matches!(self.source, Source::Simulated(..))
    }

    /// Reads the ledger, off the runtime's threads.
    pub(super) fn read<T>(&self, read: impl FnOnce(&Records) -> Result<T, Error>) -> Result<T, Error> {
        block_in_place(|| match &self.source {
            Source::Simulated(_, records) => read(records),
            Source::Service | Source::Project => read(&self.project.records_or_empty()?),
        })
    }

    pub(super) fn watcher(&self) -> Watcher {
        self.watcher.get_or_init(|| Watcher::start(&self.project, None)).clone()
    }

    /// What the process that runs the node says of itself, if there is one.
    pub(super) async fn hello(&self) -> Result<Option<Hello>, Error> {
        if self.is_simulated() {
            return Ok(None);
        }
        Ok(service::greet(&self.project).await?.map(|client| client.hello))
    }

    pub(super) fn check_is_real(&self) -> Result<(), Error> {
        if self.is_simulated() { Err(invalid("a simulation cannot be steered")) } else { Ok(()) }
    }

    /// Starts work. `agent` is the one that must exist.
    pub(super) async fn start(&self, work: Work, agent: Option<String>) -> Result<Started, Error> {
        self.check_is_real()?;
        if matches!(self.source, Source::Service) {
            return self.own_service().await?.ask(&Request::Start(work)).await;
        }
        let options = LoadOptions { agent, needs: Needs::Agents, ..self.options.clone() };
        service::detach(&self.project, &options, work, false).await
    }

    /// Makes a request that needs no agent.
    pub(super) async fn errand<T: DeserializeOwned>(&self, request: Request) -> Result<Errand<T>, Error> {
        self.check_is_real()?;
        if matches!(self.source, Source::Service) {
            return Ok(Errand { answer: self.own_service().await?.ask(&request).await?, is_running: true });
        }
        self.project.records()?;
        service::errand(&self.project, request).await
    }

    async fn own_service(&self) -> Result<Client, Error> {
        let absent = || Error::new(ErrorCode::Stopped, "the service is starting or stopping; try again");
        service::greet(&self.project).await?.ok_or_else(absent)
    }
}
