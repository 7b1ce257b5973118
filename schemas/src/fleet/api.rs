//! The service's HTTP API.

use std::{
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroU32,
};

use schemars::JsonSchema;
use serde::Deserialize;

/// The service's HTTP API. Every request needs the token that `rhizo api token` prints.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct ApiTable {
    /// A port of loopback, such as 7420, or an address such as "0.0.0.0:7420". Port 0 picks one. Default: there is no API.
    pub listen: Option<Listen>,
    /// The most requests in a second. Default 200.
    pub rate: Option<NonZeroU32>,
}

/// A port, or an address with its port.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a port such as 7420, or an address such as \"127.0.0.1:7420\"")]
pub enum Listen {
    /// A port of loopback.
    Port(u16),
    /// Such as "0.0.0.0:7420".
    Address(String),
}

impl Listen {
    /// The address to listen on. It is loopback unless another is named.
    pub fn address(&self) -> Result<SocketAddr, String> {
        let text = match self {
            Self::Port(port) => return Ok((Ipv4Addr::LOCALHOST, *port).into()),
            Self::Address(text) => text.trim(),
        };
        let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text);
        match port.parse::<u16>() {
            Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
            Err(_) => text.parse().map_err(|_| {
                format!("`{text}` is neither a port such as 7420, nor an IP address and port such as \"0.0.0.0:7420\"")
            }),
        }
    }
}
