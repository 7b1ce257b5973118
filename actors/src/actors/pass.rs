//! The Pass actor: hosts one run of JavaScript. It is never restarted; its crash is its result.

use std::sync::Arc;

use rhizo_schemas::{Error, ErrorCode};
use tokio::sync::oneshot;
use tracing::Instrument;

use super::{
    session::SessionMsg,
    supervision::{Cx, Role},
};
use crate::{
    calls::Work,
    executors::pass::{self, Ended, Script},
    ports::ActorKind,
};

pub(crate) struct Begin(Arc<Work>, Script, oneshot::Sender<Ended>);

pub(crate) struct PassActor;

impl Work {
    /// Runs a script as a child of this session.
    pub(crate) async fn run_pass(self: &Arc<Self>, script: Script) -> Ended {
        let (reply, ended) = oneshot::channel();
        let key = script.key.clone();
        let _ = self.session.cast(SessionMsg::RunPass(Begin(self.clone(), script, reply)));
        match ended.await {
            Ok(ended) => ended,
            // The pass may have gone down with its session. Then it is resumed, and has no result yet.
            Err(_) if !self.is_alive().await => std::future::pending().await,
            Err(_) => {
                let crash = Error::new(ErrorCode::SandboxCrashed, "the actor of the pass crashed");
                pass::record(self, key, Err(crash.into()), Default::default(), Vec::new())
            }
        }
    }

    async fn is_alive(&self) -> bool {
        let (reply, answer) = oneshot::channel();
        let _ = self.session.cast(SessionMsg::Ping(reply));
        answer.await.is_ok()
    }
}

impl Role for PassActor {
    type Msg = Begin;
    const KIND: ActorKind = ActorKind::Pass;

    async fn handle(&mut self, cx: &mut Cx<Begin>, Begin(work, script, reply): Begin) -> Result<(), Error> {
        let (me, span) = (cx.me.clone(), tracing::debug_span!(parent: &work.span, "pass", key = %script.key));
        cx.background(async move {
            let _ = reply.send(pass::run(work, script).instrument(span).await);
            me.stop(None);
        });
        Ok(())
    }
}
