//! What a mesh does for each request of the control socket.

use std::sync::{Arc, Weak};

use rhizo_actors::Node;
use rhizo_schemas::{Error, ErrorCode, Name};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Mesh, Running};
use crate::control::{Hello, NewTask, Request, Started, Work};

/// Answers for a mesh, and does not keep it running.
#[derive(Clone)]
pub(crate) struct Answerer {
    node: Node,
    #[cfg_attr(not(feature = "quic"), expect(dead_code))]
    running: Weak<Running>,
}

fn reply(value: impl Serialize) -> Value {
    json!(value)
}

impl Answerer {
    pub(crate) fn of(mesh: &Mesh) -> Self {
        Self { node: mesh.0.node.clone(), running: Arc::downgrade(&mesh.0) }
    }

    /// `hello` describes the process. Only whoever has started the mesh can stop it, so `Down` is refused.
    pub(crate) async fn answer(self, request: Request, hello: Hello) -> Result<Value, Error> {
        let node = &self.node;
        match request {
            Request::Hello => Ok(reply(hello)),
            Request::Start(work) => self.start(work).await.map(reply),
            Request::Attend(root, presence) => node.attend(root, presence).await.map(reply),
            Request::Denied(root) => node.take_denials(root).await.map(reply),
            Request::Outcome(task) => node.outcome(task).await.map(reply),
            Request::Quiet(root) => node.quiet(root).await.map(reply),
            Request::Pause(root) => node.pause(root).await.map(reply),
            Request::Cancel(task) => node.task(task).cancel().await.map(reply),
            Request::Signal { task, name, value, key } => match (node.task(task).signal(name, value), key) {
                (signal, Some(key)) => signal.key(key).await.map(reply),
                (signal, None) => signal.await.map(reply),
            },
            Request::DeleteSession(id) => node.delete_session(id).await.map(reply),
            Request::Decide(decide) => node.decide(decide).await.map(reply),
            Request::Steer(task, text) => node.steer(task, &text).await.map(reply),
            Request::Watch { root, seen } => node.live(root, seen).await.map(reply),
            Request::Members => node.members().await.map(reply),
            Request::Spawn { name, template, request } => node.spawn(&name, &template, &request).await.map(reply),
            Request::Remove(name) => node.remove(&name).await.map(reply),
            Request::Prune { age, keep } => node.prune(age, keep).await.map(reply),
            Request::Command { extension, command, args } => node.command(&extension, &command, args).await,
            Request::Revoke(name) => node.revoke(&name).await.map(reply),
            Request::AcceptRollback { in_doubt, force } => node.accept_rollback(in_doubt, force).await.map(reply),
            #[cfg(feature = "quic")]
            Request::Invite(valid_for) => self.mesh()?.invite(valid_for).await.map(reply),
            #[cfg(feature = "quic")]
            Request::Nodes => self.mesh()?.nodes().await.map(reply),
            #[cfg(not(feature = "quic"))]
            Request::Invite(_) => Err(Error::new(ErrorCode::InvalidConfig, "the program lacks the `quic` feature")),
            #[cfg(not(feature = "quic"))]
            Request::Nodes => node.reader().nodes().map(reply),
            Request::Down { .. } => Err(Error::new(ErrorCode::Denied, "only its own program can stop this mesh")),
        }
    }

    #[cfg(feature = "quic")]
    fn mesh(&self) -> Result<Mesh, Error> {
        self.running.upgrade().map(Mesh).ok_or_else(|| Error::new(ErrorCode::Stopped, "the mesh has stopped"))
    }

    async fn start(&self, work: Work) -> Result<Started, Error> {
        match work {
            Work::Task(request) => self.send(*request).await,
            Work::Resume(root) => self.node.resume(root).await.map(|()| Started::Task(root)),
            Work::Note { to, text } => self.node.note(&to, &text).await.map(Started::Note),
            Work::Steer { task, agent, text } => {
                if self.node.steer(task, &text).await? {
                    return Ok(Started::Steered(task));
                }
                let mut follow_up = NewTask::new(Some(agent), text);
                follow_up.options.mail.continues = Some(task);
                self.send(follow_up).await
            }
        }
    }

    async fn send(&self, NewTask { to, input, options }: NewTask) -> Result<Started, Error> {
        let to = match to {
            Some(to) => to,
            None if options.mail.exec => Name::operator().to_string(),
            None => return Err(Error::new(ErrorCode::UnknownAgent, "this mesh has no entry; name an agent with --to")),
        };
        Ok(Started::Task(self.node.delegate_with(to, &input, options).start().await?.id()))
    }
}
