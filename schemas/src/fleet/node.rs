//! This node's place in a mesh of several.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::Name;

/// This node's place in a mesh of several.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct NodeTable {
    /// What follows the `@` in `name@node`. Default: the machine's name.
    pub name: Option<Name>,
    /// The UDP address to take QUIC on, such as "0.0.0.0:7411". Port 0 picks one, and keeps it. Default: it only dials out.
    pub listen: Option<String>,
    /// Where other nodes reach it, each as "host:port", if that is not where it listens.
    pub advertise: Vec<String>,
    /// Where to reach other nodes, by name, in place of what they advertise.
    pub peers: BTreeMap<Name, String>,
    /// The URL of a NATS server with JetStream, which then carries all mail.
    pub nats: Option<String>,
    /// The variable that holds its token, or "user:password".
    pub nats_secret_env: Option<String>,
    /// Its credentials file, relative to the fleet file.
    pub nats_credentials: Option<String>,
    /// A PEM file of the authorities that vouch for it. With this, TLS is required.
    pub nats_ca: Option<String>,
}
