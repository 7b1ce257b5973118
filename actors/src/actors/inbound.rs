//! What the Router does with a frame from another node.

use std::sync::Arc;

use rhizo_schemas::{Ack, Error, Frame, Item, Mark, Refusal, Signed, Verdict};

use super::router::{MAX_ITEMS, RouterMsg};
use crate::{
    defects::{Defect, planted},
    env::Env,
    ledger::Sql,
    transitions::{
        admit, catch_up,
        exchange::{self, Checked},
        rollback,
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
            let taking = env.transact(move |tx| Ok((rollback::take_mark(tx, &ack)?, exchange::take_ack(tx, &ack)?)));
            let (earlier, cleared) = taking.await?;
            if let Some(earlier) = earlier {
                env.send(node, &Frame::Ack(earlier));
            }
            env.router.cast(RouterMsg::Heard(node, cleared));
            return Ok(Vec::new());
        }
        Frame::CatchUp(said) => {
            let said = match env.verifier.verify(said) {
                Ok(said) => said,
                Err(refusal) => return refuse_frame(env, refusal).await,
            };
            let peer = said.from;
            if let Some(answer) = env.transact(move |tx| catch_up::receive(tx, &said)).await? {
                env.send(peer, &answer);
            }
            return Ok(Vec::new());
        }
    };
    let digests: Vec<_> = items.iter().map(Item::digest).collect();
    let acknowledge = |verdicts: &[Verdict], mark: Option<Mark>| {
        let verdicts = digests.iter().copied().zip(verdicts.iter().copied()).chain(mark.map(Mark::verdict)).collect();
        env.send(from, &Frame::Ack(Signed::new(&Ack { mesh: env.mesh, node: env.node, verdicts }, &env.key)));
    };
    let (mut items, mut committing, mut is_all_mail) = (items.into_iter(), Vec::new(), true);
    while items.len() > 0 {
        let checked: Vec<_> =
            items.by_ref().take(VERIFIED_TOGETHER).map(|item| Checked::of(item, &env.verifier)).collect();
        is_all_mail &= checked.iter().all(|item| matches!(item, Checked::Mail(_)));
        let is_last = items.len() == 0;
        committing.push(env.transact(move |tx| {
            let verdicts = checked.iter().map(|item| exchange::receive(tx, item)).collect::<Sql<Vec<_>>>()?;
            // Only a node that a roster has listed gets an acknowledgement.
            let mark = if is_last && tx.node(from)?.is_some() { Some(rollback::next_mark(tx)?) } else { None };
            Ok((verdicts, mark))
        }));
    }
    if planted(Defect::AcknowledgeBeforeCommit) && is_all_mail {
        acknowledge(&vec![Verdict::Accepted; digests.len()], None);
    }
    let mut verdicts = Vec::new();
    for part in committing {
        let (more, mark) = part.await?;
        verdicts.extend(more);
        if mark.is_some() {
            acknowledge(&verdicts, mark);
        }
    }
    Ok(verdicts)
}

pub(crate) async fn refuse_frame(env: &Arc<Env>, refusal: Refusal) -> Result<Vec<Verdict>, Error> {
    env.transact(move |tx| admit::log_refusal(tx, None, refusal)).await?;
    Ok(vec![Verdict::Refused(refusal)])
}
