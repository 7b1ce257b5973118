//! How a node reaches the others.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf};

use rhizo_schemas::Name;

/// A node's place in a mesh of several. By default it only dials out, over QUIC.
#[derive(Clone, Default, PartialEq)]
#[must_use]
pub struct Network {
    pub(crate) name: Option<String>,
    pub(crate) listen: Option<String>,
    pub(crate) advertise: Vec<String>,
    pub(crate) peers: BTreeMap<String, String>,
    pub(crate) nats: Option<String>,
    pub(crate) nats_secret: Option<String>,
    pub(crate) nats_credentials: Option<PathBuf>,
    pub(crate) nats_ca: Option<PathBuf>,
}

impl Network {
    /// Names the node. That is what follows the `@` in `name@node`, and it is fixed once the node has joined.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }

    /// Takes connections on this UDP address, such as `0.0.0.0:7411`. Port 0 picks one, which the state folder keeps.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: Some(address.into()), ..self }
    }

    /// Tells other nodes to reach it at this `host:port`, in place of where it listens. It can have four.
    pub fn advertise(mut self, address: impl Into<String>) -> Self {
        self.advertise.push(address.into());
        self
    }

    /// Reaches the node of this name at this `host:port`, whatever it advertises.
    pub fn peer(mut self, name: impl Into<String>, address: impl Into<String>) -> Self {
        self.peers.insert(name.into(), address.into());
        self
    }

    /// Sends all mail through this NATS server with JetStream, which can read it.
    #[cfg(feature = "nats")]
    pub fn nats(self, url: impl Into<String>) -> Self {
        Self { nats: Some(url.into()), ..self }
    }

    /// The server's token, or `user:password`.
    #[cfg(feature = "nats")]
    pub fn nats_secret(self, secret: impl Into<String>) -> Self {
        Self { nats_secret: Some(secret.into()), ..self }
    }

    /// The server's credentials file.
    #[cfg(feature = "nats")]
    pub fn nats_credentials(self, file: impl Into<PathBuf>) -> Self {
        Self { nats_credentials: Some(file.into()), ..self }
    }

    /// Requires TLS, from a server that an authority in this PEM file vouches for.
    #[cfg(feature = "nats")]
    pub fn nats_ca(self, file: impl Into<PathBuf>) -> Self {
        Self { nats_ca: Some(file.into()), ..self }
    }

    /// Without a name of its own it has the machine's.
    pub(super) fn name(&self) -> Name {
        let machine =
            rustix::system::uname().nodename().to_string_lossy().split('.').next().unwrap_or_default().to_owned();
        self.name.clone().unwrap_or(machine).parse().unwrap_or_else(|_| Name::local())
    }

    /// The key that is wrong, and why.
    pub(crate) fn flaw(&self) -> Option<(&'static str, String)> {
        let is_address = |it: &String| {
            let is_host = |host: &str| {
                !host.is_empty() && host.len() < 254 && host.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'/')
            };
            it.rsplit_once(':')
                .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok_and(|port| port > 0))
        };
        let is_missing = |file: &Option<PathBuf>| file.as_ref().is_some_and(|file| !file.is_file());
        let has_nats_options = self.nats_secret.is_some() || self.nats_credentials.is_some() || self.nats_ca.is_some();
        let is_nats_url = |url: &String| {
            ["nats://", "tls://"]
                .iter()
                .any(|scheme| url.strip_prefix(scheme).is_some_and(|rest| !rest.is_empty() && !rest.contains('@')))
        };
        let flaws = [
            (
                self.listen.as_ref().is_some_and(|it| it.parse::<SocketAddr>().is_err()),
                "listen",
                "it must be an IP address and a port, like \"0.0.0.0:7411\"",
            ),
            (
                self.advertise.len() > 4 || !self.advertise.iter().all(is_address),
                "advertise",
                "it takes up to four of \"host:port\"",
            ),
            (!self.advertise.is_empty() && self.listen.is_none(), "advertise", "it is only for a node with `listen`"),
            (!self.peers.values().all(is_address), "peers", "each must be \"host:port\""),
            (self.nats.is_some() && !cfg!(feature = "nats"), "nats", "this build of Rhizo lacks the `nats` feature"),
            (self.nats.is_some() && self.listen.is_some(), "nats", "a node has `listen` or `nats`, not both"),
            (
                self.nats.as_ref().is_some_and(|url| !is_nats_url(url)),
                "nats",
                "it must be a nats:// or tls:// URL with no password in it",
            ),
            (self.nats.is_none() && has_nats_options, "nats", "it is needed for the other `nats_` settings"),
            (is_missing(&self.nats_credentials), "nats_credentials", "there is no such file"),
            (is_missing(&self.nats_ca), "nats_ca", "there is no such file"),
        ];
        let of_name = self.name.clone().and_then(|name| Name::try_from(name).err()).map(|problem| ("name", problem));
        of_name.or_else(|| flaws.into_iter().find(|flaw| flaw.0).map(|(_, key, problem)| (key, problem.into())))
    }
}

impl std::fmt::Debug for Network {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Network")
            .field("name", &self.name)
            .field("listen", &self.listen)
            .field("nats", &self.nats)
            .finish_non_exhaustive()
    }
}
