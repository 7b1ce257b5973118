//! A node's UDP socket, and the addresses at which others may find it.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    path::Path,
    sync::Arc,
    time::Duration,
};

use quinn::{AsyncUdpSocket, Runtime, TokioRuntime};
use rhizo_schemas::{Error, ErrorCode};

use crate::network::Network;

/// In the state folder: the port that `listen` has picked. Other nodes know it, so it must not change.
const PORT: &str = "port";

/// An address in the ranges for documentation. Connecting a UDP socket to it picks a route, and sends nothing.
const ELSEWHERE: (Ipv4Addr, u16) = (Ipv4Addr::new(192, 0, 2, 1), 9);

pub(in crate::network) async fn bind(
    options: &Network,
    state: Option<&Path>,
) -> Result<Arc<dyn AsyncUdpSocket>, Error> {
    let socket = match options.listen.as_ref().and_then(|address| address.parse().ok()) {
        Some(address) => listen(address, state.map(|folder| folder.join(PORT)).as_deref()).await,
        None => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))),
    };
    socket.and_then(|socket| TokioRuntime.wrap_udp_socket(socket)).map_err(|error| {
        let address = options.listen.as_deref().unwrap_or("any port");
        Error::new(
            ErrorCode::InvalidConfig,
            format!("cannot listen on {address}: {error}; change `listen` under [node]"),
        )
    })
}

async fn listen(mut address: SocketAddr, kept: Option<&Path>) -> io::Result<UdpSocket> {
    let kept = kept.filter(|_| address.port() == 0);
    address.set_port(kept.and_then(|file| fs::read_to_string(file).ok()?.parse().ok()).unwrap_or(address.port()));
    // The last node on this state folder may be just closing its socket.
    let mut tries = 0..50;
    let socket = loop {
        match UdpSocket::bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries.next().is_some() => {
                tokio::time::sleep(Duration::from_millis(20)).await
            }
            Err(_) if kept.is_some() && address.port() != 0 => address.set_port(0),
            bound => break bound?,
        }
    };
    kept.map(|file| fs::write(file, socket.local_addr()?.port().to_string())).transpose()?;
    Ok(socket)
}

/// One that listens on every interface is found by the address of its default route, or by the machine's name.
pub(super) fn addresses(options: &Network, bound: SocketAddr) -> Vec<String> {
    match options.listen {
        None => Vec::new(),
        Some(_) if !options.advertise.is_empty() => options.advertise.clone(),
        Some(_) if !bound.ip().is_unspecified() => vec![bound.to_string()],
        Some(_) => {
            let routed = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))
                .and_then(|probe| probe.connect(ELSEWHERE).and_then(|()| probe.local_addr()));
            let hosts = [
                routed.map_or(IpAddr::from(Ipv4Addr::LOCALHOST), |it| it.ip()).to_string(),
                rustix::system::uname().nodename().to_string_lossy().into(),
            ];
            hosts.map(|host| format!("{host}:{}", bound.port())).into()
        }
    }
}
