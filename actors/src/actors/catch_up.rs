//! The Router's part in rollbacks: showing peers their marks, and asking them to repeat themselves.

use std::{sync::Arc, time::Duration};

use rhizo_ledger::commands::{CatchUpRequests, ExchangeMarks, IsCatchingUp};
use rhizo_schemas::{Ack, Error, Frame, NodeId, Signed};

use crate::runtime::Env;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Once the operator has gone on without a peer, little depends on its answer.
const LONGEST_PAUSE_AFTERWARDS: Duration = Duration::from_secs(10 * 60);

/// Asks each peer that has yet to answer this node's rollback, until the Router stops.
pub(super) async fn keep_asking(env: Arc<Env>) -> Result<(), Error> {
    let mut pause = FIRST_PAUSE;
    loop {
        let changed = env.writer.signals.peers_to_ask.notified();
        let requests = env.query(CatchUpRequests).await?;
        if requests.is_empty() {
            changed.await;
            pause = FIRST_PAUSE;
            continue;
        }
        for (peer, request) in requests {
            env.send(peer, &request);
        }
        let is_open = env.query(IsCatchingUp).await?;
        pause = match tokio::time::timeout(pause, changed).await {
            Ok(()) => FIRST_PAUSE,
            Err(_) => (2 * pause).min(if is_open { LONGEST_PAUSE } else { LONGEST_PAUSE_AFTERWARDS }),
        };
    }
}

/// On a new connection: shows the peer its latest mark, and gives it a new one so that it does likewise.
pub(super) async fn compare_marks(env: Arc<Env>, peer: NodeId) -> Result<(), Error> {
    let (theirs, own) = env.commit(ExchangeMarks(peer)).await?;
    if let Some(theirs) = theirs {
        env.send(peer, &Frame::Ack(theirs));
    }
    let ack = Ack { mesh: env.settings.mesh, node: env.settings.node, verdicts: vec![own.verdict()] };
    env.send(peer, &Frame::Ack(Signed::new(&ack, &env.settings.key)));
    env.writer.signals.peers_to_ask.notify_waiters();
    Ok(())
}
