//! Turns `[node]` into a node's network.

use std::env;

use rhizo_schemas::Error;

use super::Settings;
use crate::{Network, state::JOINED};

impl Settings {
    /// The table of the highest file that has one. A node that has joined needs none.
    pub(crate) fn network(&self) -> Result<Option<Network>, Error> {
        let Some((table, layer)) = self.layers().find_map(|layer| Some((layer.file.node.clone()?, layer))) else {
            return Ok(self.state.join(JOINED).exists().then(Network::default));
        };
        let secret = |variable: String| {
            let unset =
                || layer.source.error(&["node", "nats_secret_env"], format!("the variable {variable} is not set"));
            env::var(&variable)
                .ok()
                .filter(|secret| !secret.trim().is_empty())
                .map(|secret| secret.trim().to_owned())
                .ok_or_else(unset)
        };
        let network = Network {
            name: table.name.map(|name| name.to_string()),
            listen: table.listen,
            advertise: table.advertise,
            peers: table.peers.into_iter().map(|(name, address)| (name.to_string(), address)).collect(),
            nats: table.nats,
            nats_secret: table.nats_secret_env.map(secret).transpose()?,
            nats_credentials: table.nats_credentials.map(|file| layer.beside(&file)),
            nats_ca: table.nats_ca.map(|file| layer.beside(&file)),
        };
        network.flaw().map_or(Ok(Some(network)), |(key, problem)| Err(layer.source.error(&["node", key], problem)))
    }

    pub(super) fn is_in_mesh(&self) -> bool {
        self.layers().any(|layer| layer.file.node.is_some()) || self.state.join(JOINED).exists()
    }
}
