//! The Pass actor: hosts one run of JavaScript. It is never restarted; its crash is its result.

use futures_util::future::BoxFuture;
use rhizo_schemas::Error;

use super::supervision::{Cx, Role};
use crate::ports::ActorKind;

pub(super) struct PassActor;

impl Role for PassActor {
    /// The whole run, which hands on its own result.
    type Msg = BoxFuture<'static, ()>;
    const KIND: ActorKind = ActorKind::Pass;

    async fn handle(&mut self, cx: &mut Cx<Self::Msg>, run: Self::Msg) -> Result<(), Error> {
        let me = cx.me.clone();
        cx.background(async move {
            run.await;
            me.stop(None);
        });
        Ok(())
    }
}
