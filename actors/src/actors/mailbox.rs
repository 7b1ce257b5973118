//! The Mailbox actor: holds an agent's key, signs what it sends, and wakes those who wait for its replies.
//!
//! Every request is idempotent, so a caller simply asks again after a restart.

use std::{collections::BTreeMap, sync::Arc};

use rhizo_ledger::{
    Job,
    commands::{Cancel, Ending, FinishJob, ReportOf, SendMail, Sent, TaskRequest},
};
use rhizo_schemas::{Envelope, Error, Identity, SecretKey, TaskId, TaskReport, Verified};
use tracing::Span;

use super::supervision::{Cx, Role};
use crate::{
    ports::ActorKind,
    runtime::{Env, MailboxMsg, Reply},
    sync::lock,
};

/// A mailbox that knows so many recipients forgets them, and learns afresh.
const MAX_RECIPIENTS: usize = 1024;

pub(super) struct Mailbox {
    id: Identity,
    key: Arc<SecretKey>,
    waiters: BTreeMap<TaskId, Vec<Reply<TaskReport>>>,
    /// The local agent that each name last found. Mail for these is signed here, and not on the writer's thread.
    recipients: BTreeMap<String, Identity>,
}

impl Mailbox {
    pub(super) fn new(id: Identity, key: SecretKey) -> Self {
        Self { id, key: Arc::new(key), waiters: BTreeMap::new(), recipients: BTreeMap::new() }
    }

    /// Signs ahead the envelope that the ledger would make, unless something has changed that this actor cannot see.
    fn presign(&self, env: &Env, request: &TaskRequest, to: Identity) -> Option<Verified<Envelope>> {
        let likely = request.envelope(&env.settings, &env.fleet().settings.limits, env.clock.now(), self.id, to);
        Verified::sign(likely, &self.key).ok()
    }

    fn finish(&self, cx: &Cx<MailboxMsg>, job: &Job, ending: Ending, reply: Reply<()>) {
        let mut presigned = None;
        if !job.row.note {
            let likely = ending.reply(&cx.env.settings, cx.env.clock.now(), &job.row, job.row.spend);
            presigned = Verified::sign(likely, &self.key).ok();
        }
        cx.env.commit_with(FinishJob { task: job.task(), ending, presigned }, |()| drop(reply.send(Ok(()))));
    }

    /// `answer` is called once the mail is committed, and before any actor hears of it.
    fn send(
        &self,
        cx: &Cx<MailboxMsg>,
        request: Arc<TaskRequest>,
        span: Span,
        answer: impl FnOnce(Result<Sent, Error>) + Send + 'static,
    ) {
        let known = self.recipients.get(request.to()).copied();
        let presigned = match known {
            Some(to) if request.is_task() => self.presign(&cx.env, &request, to),
            _ => None,
        };
        let here = self.id.node;
        let me = cx.me.clone();
        let env = cx.env.clone();
        let mail = SendMail { from: self.id, key: self.key.clone(), request: request.clone(), presigned };
        cx.env.commit_with(mail, move |sent| {
            if let Ok(Sent { task, recipient: Some(found) }) = sent
                && found.node == here
            {
                if !span.is_disabled() {
                    lock(&env.callers_spans).insert(task, span);
                }
                if known != Some(found) {
                    let _ = me.cast(MailboxMsg::Found(request.to().into(), found));
                }
            }
            answer(sent);
        });
    }

    fn delegate(&self, cx: &Cx<MailboxMsg>, request: Arc<TaskRequest>, reply: Reply<TaskReport>) {
        let me = cx.me.clone();
        self.send(cx, request, Span::none(), move |sent| match sent {
            // Word of a new task's end can only come after this message, so the ledger need not be asked.
            Ok(Sent { task, recipient: Some(_) }) => drop(me.cast(MailboxMsg::Expect(task, reply))),
            Ok(Sent { task, recipient: None }) => drop(me.cast(MailboxMsg::Wait(task, reply))),
            Err(refusal) => drop(reply.send(Err(refusal))),
        });
    }

    fn expect(&mut self, task: TaskId, reply: Reply<TaskReport>) {
        let waiters = self.waiters.entry(task).or_default();
        waiters.retain(|waiter| !waiter.is_closed());
        waiters.push(reply);
    }

    /// Registers first and looks second, so that an outcome cannot slip between the two.
    fn wait(&mut self, cx: &mut Cx<MailboxMsg>, task: TaskId, reply: Reply<TaskReport>) {
        self.expect(task, reply);
        let me = cx.me.clone();
        let looking = cx.env.query(ReportOf { task, sender: Some(self.id.key) });
        cx.background(async move {
            if let Ok(Some(answer)) = looking.await.map(Result::transpose) {
                let _ = me.cast(MailboxMsg::Settled(task, answer));
            }
        });
    }
}

impl Role for Mailbox {
    type Msg = MailboxMsg;
    const KIND: ActorKind = ActorKind::Mailbox;

    async fn handle(&mut self, cx: &mut Cx<MailboxMsg>, message: MailboxMsg) -> Result<(), Error> {
        match message {
            MailboxMsg::Send(request, span, reply) => {
                self.send(cx, request, span, |sent| drop(reply.send(sent.map(|sent| sent.task))));
            }
            MailboxMsg::Delegate(request, reply) => self.delegate(cx, request, reply),
            MailboxMsg::Expect(task, reply) => self.expect(task, reply),
            MailboxMsg::Wait(task, reply) => self.wait(cx, task, reply),
            MailboxMsg::Cancel(task, reply) => {
                let cancelling = cx.env.commit(Cancel { by: self.id, task });
                cx.background(async { drop(reply.send(cancelling.await.flatten())) });
            }
            MailboxMsg::Finish(job, ending, reply) => self.finish(cx, &job, *ending, reply),
            MailboxMsg::Found(name, recipient) => {
                if self.recipients.len() == MAX_RECIPIENTS {
                    self.recipients.clear();
                }
                self.recipients.insert(name, recipient);
            }
            MailboxMsg::Settled(task, answer) => {
                for waiter in self.waiters.remove(&task).unwrap_or_default() {
                    let _ = waiter.send(answer.clone());
                }
            }
        }
        Ok(())
    }
}
