//! What the Router does with a frame from another node.

use std::sync::Arc;

use rhizo_ledger::{
    commands::{Acknowledged, Checked, ReceiveAck, ReceiveCatchUp, ReceiveItems, RefuseFrame},
    defects::{Defect, planted},
};
use rhizo_schemas::{Ack, CatchUp, Error, Frame, Item, Mark, NodeId, Refusal, Signed, Verdict, Verified};

use super::router::MAX_ITEMS;
use crate::runtime::{Env, RouterMsg};

/// So many items of a frame go to the ledger together, which then works while the next are verified.
const VERIFIED_TOGETHER: usize = 8;

/// Verifies off the ledger's thread, commits, and only then acknowledges.
pub(super) async fn receive(env: &Arc<Env>, frame: Frame) -> Result<Vec<Verdict>, Error> {
    let verifier = &env.settings.verifier;
    let refusal = match frame {
        Frame::Items { from, items } if items.len() <= MAX_ITEMS => return receive_items(env, from, items).await,
        Frame::Items { .. } => Refusal::TooLarge,
        Frame::Ack(ack) => match verifier.verify(ack) {
            Ok(ack) => return receive_ack(env, ack).await.map(|()| Vec::new()),
            Err(refusal) => refusal,
        },
        Frame::CatchUp(said) => match verifier.verify(said) {
            Ok(said) => return receive_catch_up(env, said).await.map(|()| Vec::new()),
            Err(refusal) => refusal,
        },
    };
    refuse_frame(env, refusal).await
}

async fn receive_ack(env: &Arc<Env>, ack: Verified<Ack>) -> Result<(), Error> {
    let node = ack.node;
    let Acknowledged { cleared, earlier } = env.commit(ReceiveAck(ack)).await?;
    if let Some(earlier) = earlier {
        env.send(node, &Frame::Ack(earlier));
    }
    env.router.cast(RouterMsg::Heard(node, cleared));
    Ok(())
}

async fn receive_catch_up(env: &Arc<Env>, said: Verified<CatchUp>) -> Result<(), Error> {
    let peer = said.from;
    if let Some(answer) = env.commit(ReceiveCatchUp(said)).await? {
        env.send(peer, &answer);
    }
    Ok(())
}

async fn receive_items(env: &Arc<Env>, from: NodeId, items: Vec<Item>) -> Result<Vec<Verdict>, Error> {
    let digests: Vec<_> = items.iter().map(Item::digest).collect();
    let acknowledge = |verdicts: &[Verdict], mark: Option<Mark>| {
        let verdicts = digests.iter().copied().zip(verdicts.iter().copied()).chain(mark.map(Mark::verdict)).collect();
        env.send(
            from,
            &Frame::Ack(Signed::new(
                &Ack { mesh: env.settings.mesh, node: env.settings.node, verdicts },
                &env.settings.key,
            )),
        );
    };
    let mut items = items.into_iter();
    let mut committing = Vec::new();
    let mut is_all_mail = true;
    while items.len() > 0 {
        let checked: Vec<_> =
            items.by_ref().take(VERIFIED_TOGETHER).map(|item| Checked::of(item, &env.settings.verifier)).collect();
        is_all_mail &= checked.iter().all(|item| matches!(item, Checked::Mail(_)));
        committing.push(env.commit(ReceiveItems { from, items: checked, is_last: items.len() == 0 }));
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
    env.commit(RefuseFrame(refusal)).await?;
    Ok(vec![Verdict::Refused(refusal)])
}
