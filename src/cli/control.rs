//! The control socket, through which other terminals reach a running node. A line of JSON goes each way.

use std::{io, path::Path, time::Duration};

use rhizo_schemas::{ApprovalId, Decision, Error, ErrorCode};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    time::timeout,
};

use crate::{
    Mesh,
    socket::{self, Listening},
};

const SOCKET: &str = "control.sock";
const MAX_LINE_BYTES: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub(super) enum Request {
    Decide { id: ApprovalId, decision: Decision },
}

impl Request {
    pub(super) async fn serve(self, mesh: &Mesh) -> Result<Value, Error> {
        match self {
            Self::Decide { id, decision } => mesh.decide(id, decision).await.map(|()| json!({})),
        }
    }
}

pub(super) fn listen(mesh: &Mesh, state: &Path) -> Result<Listening, Error> {
    let mesh = mesh.clone();
    socket::listen(state.join(SOCKET), move |stream| timeout(PATIENCE, answer(stream, mesh.clone())))
}

async fn answer(mut stream: UnixStream, mesh: Mesh) -> io::Result<()> {
    let reply = match receive::<Request>(&mut stream).await {
        Ok(request) => request.serve(&mesh).await,
        Err(error) => Err(Error::new(ErrorCode::InvalidInput, format!("the request cannot be read: {error}"))),
    };
    send(&mut stream, &reply).await
}

/// `None` if no node is listening.
pub(super) async fn ask(state: &Path, request: &Request) -> Option<Result<Value, Error>> {
    let mut stream = socket::connect(&state.join(SOCKET)).await.ok()?;
    let exchange = timeout(PATIENCE, async { send(&mut stream, request).await.and(receive(&mut stream).await) }).await;
    let silent = |error| Err(Error::new(ErrorCode::Stopped, format!("the running node did not answer: {error}")));
    Some(exchange.unwrap_or_else(|elapsed| Err(elapsed.into())).unwrap_or_else(silent))
}

async fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(format!("{}\n", json!(message)).as_bytes()).await
}

async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream).take(MAX_LINE_BYTES).read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}
