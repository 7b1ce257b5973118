//! The Writer actor: gets the ledger's one writer going whenever it has gone to sleep.

use rhizo_schemas::Error;

use super::supervision::{Cx, Role};
use crate::{
    ports::ActorKind,
    runtime::{Flush, Writer},
};

pub(super) struct WriterActor;

impl Role for WriterActor {
    type Msg = Flush;
    const KIND: ActorKind = ActorKind::Ledger;

    async fn start(&mut self, cx: &mut Cx<Flush>) -> Result<(), Error> {
        cx.env.writer.actor.set(cx.me.clone());
        Writer::serve(&cx.env).await
    }

    async fn handle(&mut self, cx: &mut Cx<Flush>, Flush: Flush) -> Result<(), Error> {
        Writer::serve(&cx.env).await
    }
}
