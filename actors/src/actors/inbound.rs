//! What the Router does with a frame from another node.

use std::sync::Arc;

use rhizo_schemas::{Ack, Error, Frame, Item, Refusal, Signed, Verdict};

use super::router::{MAX_ITEMS, RouterMsg};
use crate::{
    defects::{Defect, planted},
    env::Env,
    ledger::Sql,
    transitions::{
        admit,
        exchange::{self, Checked},
    },
};

/// So many items of a frame go to the ledger together, which then works while the next are verified.
const VERIFIED_TOGETHER: usize = 8;

/// Verifies off the ledger's thread, commits, and only then acknowledges.
pub(super) async fn receive(env: &Arc<Env>, frame: Frame) -> Result<Vec<Verdict>, Error> {
    let (from, items) = match frame {
        Frame::Items { from, items } if items.len() <= MAX_ITEMS => (from, items),
        Frame::Items { .. } => return refuse_frame(env, Refusal::TooLarge).await,
        Frame::Ack(ack) => {
            let ack = match env.verifier.verify(ack) {
                Ok(ack) => ack,
                Err(refusal) => return refuse_frame(env, refusal).await,
            };
            let node = ack.node;
            let cleared = env.transact(move |tx| exchange::take_ack(tx, &ack)).await?;
            env.router.cast(RouterMsg::Heard(node, cleared));
            return Ok(Vec::new());
        }
    };
    let digests: Vec<_> = items.iter().map(Item::digest).collect();
    let acknowledge = |verdicts: &[Verdict]| {
        let ack = Ack {
            mesh: env.mesh,
            node: env.node,
            verdicts: digests.iter().copied().zip(verdicts.iter().copied()).collect(),
        };
        env.transport
            .iter()
            .for_each(|transport| transport.send(from, Frame::Ack(Signed::new(&ack, &env.key)).encode()));
    };
    let (mut items, mut committing, mut is_all_mail) = (items.into_iter(), Vec::new(), true);
    while items.len() > 0 {
        let checked: Vec<_> =
            items.by_ref().take(VERIFIED_TOGETHER).map(|item| Checked::of(item, &env.verifier)).collect();
        is_all_mail &= checked.iter().all(|item| matches!(item, Checked::Mail(_)));
        committing.push(env.transact(move |tx| {
            let verdicts = checked.iter().map(|item| exchange::receive(tx, item)).collect::<Sql<Vec<_>>>()?;
            Ok((verdicts, tx.node(from)?.is_some()))
        }));
    }
    if planted(Defect::AcknowledgeBeforeCommit) && is_all_mail {
        acknowledge(&vec![Verdict::Accepted; digests.len()]);
    }
    let (mut verdicts, mut known) = (Vec::new(), false);
    for part in committing {
        let (more, is_known) = part.await?;
        verdicts.extend(more);
        known = is_known;
    }
    if known {
        acknowledge(&verdicts);
    }
    Ok(verdicts)
}

pub(crate) async fn refuse_frame(env: &Arc<Env>, refusal: Refusal) -> Result<Vec<Verdict>, Error> {
    env.transact(move |tx| admit::log_refusal(tx, None, refusal)).await?;
    Ok(vec![Verdict::Refused(refusal)])
}
