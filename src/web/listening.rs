//! Taking connections, within bounds: a client that is slow or silent holds nothing for long.

use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, task::JoinSet, time::sleep};

/// How long a connection may take to send the head of a request, or stay idle between two.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 64 * 1024;

/// Serves until the future is dropped, which also ends every connection.
pub(super) async fn serve(listener: TcpListener, routes: Router) {
    // A request may also hold the ledger's files and a control connection.
    let most = (crate::socket::max_connections() / 4).max(16);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= most {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                let _ = stream.set_nodelay(true);
                connections
                    .spawn(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone())));
            }
            // The process may be out of descriptors for now.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}
