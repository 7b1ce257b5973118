//! One connection's stream.

use std::{fmt, time::Duration};

use quinn::{Connection, RecvStream, SendStream};
use rhizo_actors::Node;
use rhizo_schemas::{Greeting, MAX_FRAME_BYTES, MAX_GREETING_BYTES, Refusal};
use tokio::{io::AsyncReadExt, task::JoinSet, time::timeout};

use crate::network::peers::Peer;

/// Frames of one connection that may await their commit. Then it is not read, and QUIC holds back the sender.
const IN_FLIGHT: usize = 8;

/// A node that takes no bytes for this long is dialled anew.
const STALL: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) enum Fault {
    Refused(Refusal),
    Lost(String),
}

impl<E: std::error::Error> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Lost(error.to_string())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(refusal) => write!(f, "refused: {refusal}"),
            Self::Lost(reason) => f.write_str(reason),
        }
    }
}

pub(super) struct Wire {
    pub(super) connection: Connection,
    pub(super) send: SendStream,
    receive: RecvStream,
}

async fn write(send: &mut SendStream, bytes: &[u8]) -> Result<(), Fault> {
    Ok(send.write_all(&[&(bytes.len() as u32).to_be_bytes(), bytes].concat()).await?)
}

async fn read(receive: &mut RecvStream, most: usize) -> Result<Vec<u8>, Fault> {
    let length = receive.read_u32().await? as usize;
    let mut bytes = if length <= most { vec![0; length] } else { return Err(Fault::Refused(Refusal::TooLarge)) };
    Ok(receive.read_exact(&mut bytes).await.map(|()| bytes)?)
}

impl Wire {
    pub(super) async fn open(connection: Connection) -> Result<Self, Fault> {
        Ok(connection.open_bi().await.map(|(send, receive)| Self { connection, send, receive })?)
    }

    pub(super) async fn accept(connection: Connection) -> Result<Self, Fault> {
        Ok(connection.accept_bi().await.map(|(send, receive)| Self { connection, send, receive })?)
    }

    pub(super) async fn write(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        write(&mut self.send, bytes).await
    }

    pub(super) async fn read_greeting(&mut self) -> Result<Greeting, Fault> {
        Greeting::decode(&read(&mut self.receive, MAX_GREETING_BYTES).await?).map_err(Fault::Refused)
    }

    /// Carries frames both ways until the connection ends, or its node has left.
    pub(super) async fn carry(self, peer: &Peer, node: &Node) {
        let (Self { connection, mut send, mut receive }, mut outgoing) = (self, peer.attach(node));
        let writing = async move {
            while let Some((frame, _room)) = outgoing.recv().await {
                timeout(STALL, write(&mut send, &frame)).await??;
            }
            Ok(())
        };
        let reading = async {
            let mut committing = JoinSet::new();
            loop {
                let frame = read(&mut receive, MAX_FRAME_BYTES).await?;
                let node = node.clone();
                peer.limiter.admit(frame.len()).await;
                committing.spawn(async move { node.receive(&frame).await });
                if committing.len() == IN_FLIGHT {
                    committing.join_next().await;
                }
            }
        };
        let ended: Result<(), Fault> = tokio::select! {
            biased;
            () = peer.gone.cancelled() => Ok(()),
            ended = writing => ended,
            ended = reading => ended,
        };
        if let Err(Fault::Refused(refusal)) = ended {
            let _ = node.refuse(Some(peer.id), refusal).await;
        }
        connection.close(0u8.into(), b"");
        ended.err().into_iter().for_each(|fault| peer.failed(fault.to_string()));
        // What was on its way is lost, and another connection may be there to take it.
        node.reached(peer.id);
        peer.stirred.notify_one();
    }
}
