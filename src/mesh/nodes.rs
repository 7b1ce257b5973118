//! What a mesh of several nodes adds to the builder and to the running mesh.

use std::{sync::Arc, time::Duration};

use rhizo_ledger::queries::NodeStatus;
use rhizo_schemas::{Error, ErrorCode, Ticket};

use super::{Mesh, MeshBuilder, Running};
use crate::{
    Network,
    network::{self, Links, Plan, join},
    state::{self, State},
    system::lock,
};

#[derive(Default)]
pub(super) struct NetworkOptions {
    network: Option<Network>,
    ticket: Option<Result<Ticket, Error>>,
    /// It joins, and takes no mail yet.
    stays_offline: bool,
}

impl NetworkOptions {
    pub(super) fn check(&self) -> Result<(), Error> {
        match self.network.as_ref().and_then(Network::flaw) {
            Some((key, problem)) => Err(Error::new(ErrorCode::InvalidConfig, format!("`node.{key}`: {problem}"))),
            None => self.ticket.clone().transpose().map(drop),
        }
    }
}

impl MeshBuilder {
    /// Makes it one node of several. Other nodes may address only the agents that are [remote](crate::Agent::remote).
    pub fn network(mut self, network: Network) -> Self {
        self.network.network = Some(network);
        self.fleet = rhizo_actors::assembly::in_mesh(self.fleet, true);
        self
    }

    /// Has it join the mesh that [issued](Mesh::invite) this ticket as it starts. For a node of that mesh, this does nothing.
    ///
    /// A ledger from before is set aside in the state folder. One with open tasks is refused.
    pub fn join(mut self, ticket: &str) -> Self {
        self.network.ticket = Some(ticket.parse());
        let network = self.network.network.take().unwrap_or_default();
        self.network(network)
    }

    #[cfg(feature = "cli")]
    pub(crate) fn offline(mut self) -> Self {
        self.network.stays_offline = true;
        self
    }

    pub(super) async fn join_on_disk(&mut self) -> Result<(), Error> {
        let NetworkOptions { network: Some(network), ticket: Some(Ok(ticket)), .. } = &self.network else {
            return Ok(());
        };
        let Some(folder) = &self.state_dir else { return Ok(()) };
        self.node.lock = Some(self.node.lock.take().map_or_else(|| state::lock(folder), Ok)?);
        join::join(network, ticket, folder).await
    }

    /// One that keeps nothing joins here, under the key that it has just made.
    pub(super) async fn plan(&mut self, mut state: State) -> Result<(State, Option<Plan>), Error> {
        let Some(network) = self.network.network.take().filter(|_| !self.network.stays_offline) else {
            return Ok((state, None));
        };
        if let (Some(Ok(ticket)), None) = (&self.network.ticket, &self.state_dir) {
            let roster = join::enrol(&network, ticket, &state.node).await?;
            state.mesh = ticket.mesh;
            state.owner = None;
            state.roster = Some(roster);
        }
        let plan = Plan::new(network, state.mesh, &state.node, self.state_dir.as_deref()).await?;
        Ok((state, Some(plan)))
    }
}

impl Running {
    fn links(&self) -> Option<Arc<Links>> {
        lock(&self.links).clone()
    }

    pub(super) async fn connect(&self, plan: Option<Plan>) -> Result<(), Error> {
        let Some(plan) = plan else { return Ok(()) };
        let links = Arc::new(plan.start(&self.node).await?);
        *lock(&self.links) = Some(links);
        Ok(())
    }

    pub(super) async fn stop_and_disconnect(&self, grace: Duration) -> Result<(), Error> {
        let Some(links) = self.links() else { return self.node.stop(grace).await };
        tokio::select! {
            () = links.flush(self.node.reader().clone()) => {}
            _ = self.node.stopped() => {}
        }
        let stopped = self.node.stop(grace).await;
        links.close().await;
        stopped
    }
}

impl Mesh {
    /// Issues a ticket with which one node can [join](MeshBuilder::join), once. Only the node that began the mesh can.
    pub async fn invite(&self, valid_for: Duration) -> Result<String, Error> {
        self.0.links().ok_or_else(network::unreachable)?.invite(&self.0.node, valid_for).await
    }

    /// The mesh's nodes, with whether each can be reached and how much waits for it.
    pub async fn nodes(&self) -> Result<Vec<NodeStatus>, Error> {
        let mut nodes = self.0.records.nodes()?;
        if let Some(links) = self.0.links() {
            links.probe(&mut nodes).await;
        }
        Ok(nodes)
    }

    /// Removes a node for good: its connections close, its mail is refused, and the tasks sent to it end as undeliverable.
    pub async fn revoke(&self, node: &str) -> Result<(), Error> {
        self.0.node.revoke(node).await
    }
}
