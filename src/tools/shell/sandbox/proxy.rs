//! The one way out of a task's network: an HTTP proxy that connects only to the hosts that are listed.
//!
//! It resolves each name itself, and connects to the address that it has checked.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_schemas::text::clip;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream, lookup_host},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::network::Namespace;
use crate::{
    system::lock,
    tools::hosts::{Policy, loopback_address},
};

/// Each takes two of Rhizo's descriptors. Further ones wait.
const MAX_CONNECTIONS: usize = 128;
const MAX_HEAD_BYTES: usize = 32 * 1024;
const MAX_KEPT_REFUSALS: usize = 8;

/// For a client to send its request, and for a host to accept a connection.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Proxy {
    gate: Arc<Gate>,
    address: SocketAddr,
    /// The proxy's own listener, and one for each listed port of the host's loopback.
    listeners: Mutex<BTreeMap<SocketAddr, AbortOnDropHandle<()>>>,
}

struct Gate {
    namespace: Namespace,
    hosts: Mutex<Arc<Policy>>,
    /// The latest refusals, each with its number.
    refusals: Mutex<VecDeque<(u64, String)>>,
}

enum Failure {
    Refused(String),
    Unreachable(io::Error),
}

impl Proxy {
    /// It allows nothing yet. The caller must be inside a tokio runtime.
    pub(super) fn start(namespace: Namespace) -> io::Result<Self> {
        let listener = namespace.listen((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = listener.local_addr()?;
        let gate = Arc::new(Gate { namespace, hosts: Mutex::default(), refusals: Mutex::default() });
        let serving = gate.clone();
        let accepting = accept(listener, move |client| serving.clone().serve(client))?;
        Ok(Self { gate, address, listeners: Mutex::new([(address, accepting)].into()) })
    }

    /// Replaces the hosts that it allows.
    ///
    /// Programs use no proxy for loopback, so a listed port of the host's is forwarded from the same port inside.
    pub(super) fn allow(&self, hosts: Arc<Policy>) {
        let mut listeners = lock(&self.listeners);
        for (address, url) in hosts.loopback_ports() {
            if listeners.contains_key(&address) {
                continue;
            }
            let gate = self.gate.clone();
            let forward = move |client| gate.clone().forward(client, url.clone());
            // If that fails, a server of the task's own has the port.
            if let Ok(accepting) = self.gate.namespace.listen(address).and_then(|listener| accept(listener, forward)) {
                listeners.insert(address, accepting);
            }
        }
        *lock(&self.gate.hosts) = hosts;
    }

    /// The variables that lead programs to it.
    pub(super) fn variables(&self) -> Vec<(String, String)> {
        let url = format!("http://{}", self.address);
        let direct = if lock(&self.gate.hosts).lists_whole_loopback() { "" } else { "localhost,127.0.0.1,::1,0.0.0.0" };
        let mut variables = vec![("NODE_USE_ENV_PROXY".into(), "1".into())];
        for (name, value) in [("http_proxy", url.as_str()), ("https_proxy", &url), ("no_proxy", direct)] {
            variables.push((name.into(), value.into()));
            variables.push((name.to_uppercase(), value.into()));
        }
        // Yarn reads only its own.
        variables.extend(["YARN_HTTP_PROXY", "YARN_HTTPS_PROXY"].map(|name| (name.into(), url.clone())));
        variables
    }

    /// The number of its latest refusal.
    pub(super) fn last_refusal(&self) -> u64 {
        lock(&self.gate.refusals).back().map_or(0, |(number, _)| *number)
    }

    /// Why it has refused connections since that one.
    pub(super) fn refusals_after(&self, after: u64) -> Vec<String> {
        let refusals = lock(&self.gate.refusals);
        refusals.iter().filter(|(number, _)| *number > after).map(|(_, reason)| reason.clone()).collect()
    }
}

/// Serves connections until the handle is dropped, which ends them too.
fn accept<F>(
    listener: std::net::TcpListener,
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> io::Result<AbortOnDropHandle<()>>
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        let mut serving = JoinSet::new();
        loop {
            while serving.try_join_next().is_some() {}
            if serving.len() >= MAX_CONNECTIONS {
                serving.join_next().await;
            }
            match listener.accept().await {
                Ok((client, _)) => drop(serving.spawn(serve(client))),
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    })))
}

impl Gate {
    async fn serve(self: Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        let ProxyRequest { url, is_tunnel, first_bytes } =
            match timeout(PATIENCE, ProxyRequest::read(&mut client)).await? {
                Ok(request) => request,
                Err(problem) => return respond(client, "400 Bad Request", &problem.to_string()).await,
            };
        let connected = match self.connect_inside(&url).await {
            Some(own) => Ok(own),
            None => self.connect(&url).await,
        };
        let mut server = match connected {
            Ok(server) => server,
            Err(Failure::Refused(reason)) => return respond(client, "403 Forbidden by Rhizo's sandbox", &reason).await,
            Err(Failure::Unreachable(error)) => return respond(client, "502 Bad Gateway", &error.to_string()).await,
        };
        if is_tunnel {
            client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
        }
        server.write_all(&first_bytes).await?;
        copy_bidirectional(&mut client, &mut server).await.map(drop)
    }

    async fn forward(self: Arc<Self>, mut client: TcpStream, url: Url) -> io::Result<()> {
        if let Ok(mut server) = self.connect(&url).await {
            copy_bidirectional(&mut client, &mut server).await?;
        }
        Ok(())
    }

    /// Where loopback goes through the proxy, a server of the task's own comes before the host's.
    async fn connect_inside(&self, url: &Url) -> Option<TcpStream> {
        let address = SocketAddr::new(loopback_address(url.host_str()?)?, url.port_or_known_default()?);
        let namespace = self.namespace.clone();
        let own = tokio::task::spawn_blocking(move || namespace.connect(address)).await.ok()?.ok()?;
        own.set_nonblocking(true).ok()?;
        TcpStream::from_std(own).ok()
    }

    async fn connect(&self, url: &Url) -> Result<TcpStream, Failure> {
        let hosts = lock(&self.hosts).clone();
        let port = hosts.check_url(url).map_err(|reason| self.refuse(&reason))?;
        let host = url.host_str().unwrap_or_default();
        let found = lookup_host(format!("{host}:{port}")).await.map_err(Failure::Unreachable)?;
        let allowed = hosts.allowed_of(host, found.collect()).map_err(|reason| self.refuse(&reason))?;
        let connected = timeout(PATIENCE, TcpStream::connect(&allowed[..])).await;
        connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(Failure::Unreachable)
    }

    fn refuse(&self, reason: &str) -> Failure {
        let reason = clip(reason, 400).into_owned();
        let mut refusals = lock(&self.refusals);
        let number = refusals.back().map_or(0, |(number, _)| *number) + 1;
        refusals.retain(|(_, earlier)| *earlier != reason);
        if refusals.len() == MAX_KEPT_REFUSALS {
            refusals.pop_front();
        }
        refusals.push_back((number, reason.clone()));
        Failure::Refused(reason)
    }
}

async fn respond(mut client: TcpStream, status: &str, text: &str) -> io::Result<()> {
    let headers = format!("content-type: text/plain\r\ncontent-length: {}\r\nconnection: close", text.len() + 1);
    client.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{text}\n").as_bytes()).await?;
    client.shutdown().await
}

/// The first request on a connection. It decides the one host that the connection reaches.
struct ProxyRequest {
    url: Url,
    is_tunnel: bool,
    /// What the host is to get of the bytes read so far.
    first_bytes: Vec<u8>,
}

impl ProxyRequest {
    async fn read(client: &mut TcpStream) -> io::Result<Self> {
        let mut bytes = Vec::new();
        loop {
            if client.read_buf(&mut bytes).await? == 0 {
                return Err(io::Error::other("the request is not whole"));
            }
            if let Some(request) = Self::parse(&bytes)? {
                return Ok(request);
            }
            if bytes.len() > MAX_HEAD_BYTES {
                return Err(io::Error::other("the request's head is over 32 KiB"));
            }
        }
    }

    fn parse(bytes: &[u8]) -> io::Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; 128];
        let mut head = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) = head.parse(bytes).map_err(io::Error::other)? else { return Ok(None) };
        let method = head.method.unwrap_or_default();
        let target = head.path.unwrap_or_default();
        let is_tunnel = method == "CONNECT";
        let url = Url::parse(&if is_tunnel { format!("https://{target}") } else { target.into() });
        let url =
            url.map_err(|error| io::Error::other(format!("this is a proxy, and the target is no URL: {error}")))?;

        let mut first_bytes = Vec::new();
        if !is_tunnel {
            let path = &url[url::Position::BeforePath..url::Position::AfterQuery];
            let host = &url[url::Position::BeforeHost..url::Position::AfterPort];
            // With `close`, the client's next request comes on a new connection, and so is checked too.
            first_bytes.extend(format!("{method} {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n").bytes());
            let own = ["connection", "host", "keep-alive", "proxy-authorization", "proxy-connection"];
            for header in head.headers.iter().filter(|header| !own.contains(&header.name.to_lowercase().as_str())) {
                first_bytes.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
            }
            first_bytes.extend(b"\r\n");
        }
        first_bytes.extend(&bytes[length..]);
        Ok(Some(Self { url, is_tunnel, first_bytes }))
    }
}
