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

/// Bounds how long the first of a batch waits for the last to be signed.
const MAX_BATCH: usize = 16;

/// A mailbox that knows so many recipients forgets them, and learns afresh.
const MAX_RECIPIENTS: usize = 1024;

/// Mail that is yet to be signed.
enum Outgoing {
    Request(Arc<TaskRequest>, Span, Reply<TaskId>),
    Ending(Arc<Job>, Box<Ending>, Reply<()>),
}

pub(super) struct Mailbox {
    id: Identity,
    key: Arc<SecretKey>,
    waiters: BTreeMap<TaskId, Vec<Reply<TaskReport>>>,
    outgoing: Vec<Outgoing>,
    /// The local agent that each name last found. Mail for these is signed here, and not on the writer's thread.
    recipients: BTreeMap<String, Identity>,
}

impl Mailbox {
    pub(super) fn new(id: Identity, key: SecretKey) -> Self {
        Self { id, key: Arc::new(key), waiters: BTreeMap::new(), outgoing: Vec::new(), recipients: BTreeMap::new() }
    }

    /// Mail is posted behind whatever is already in the actor's queue, since signatures are cheaper to verify together.
    fn gather(&mut self, cx: &mut Cx<MailboxMsg>, mail: Outgoing) {
        self.outgoing.push(mail);
        match self.outgoing.len() {
            1 => drop(cx.me.cast(MailboxMsg::Post)),
            MAX_BATCH => self.post(cx),
            _ => {}
        }
    }

    /// Signs what can be signed ahead, and queues it all in order.
    fn post(&mut self, cx: &mut Cx<MailboxMsg>) {
        let outgoing = std::mem::take(&mut self.outgoing);
        let envelopes = outgoing.iter().map(|mail| self.likely_envelope(&cx.env, mail)).collect();
        let signed = cx.env.settings.presign(envelopes, &self.key);
        for (mail, presigned) in outgoing.into_iter().zip(signed) {
            match mail {
                Outgoing::Request(request, span, reply) => self.send(cx, request, span, presigned, reply),
                Outgoing::Ending(job, ending, reply) => {
                    let finishing = cx.env.commit(FinishJob { task: job.task(), ending: *ending, presigned });
                    cx.background(async { drop(reply.send(finishing.await)) });
                }
            }
        }
    }

    /// The envelope that the ledger would make, unless something has changed that this actor cannot see.
    fn likely_envelope(&self, env: &Env, mail: &Outgoing) -> Option<Envelope> {
        match mail {
            Outgoing::Request(request, ..) if request.is_task() => {
                let to = *self.recipients.get(request.to())?;
                Some(request.envelope(&env.settings, &env.fleet().settings.limits, env.clock.now(), self.id, to))
            }
            Outgoing::Ending(job, ending, _) if !job.row.note => {
                Some(ending.reply(&env.settings, env.clock.now(), &job.row, job.row.spend))
            }
            Outgoing::Request(..) | Outgoing::Ending(..) => None,
        }
    }

    fn send(
        &self,
        cx: &mut Cx<MailboxMsg>,
        request: Arc<TaskRequest>,
        span: Span,
        presigned: Option<Verified<Envelope>>,
        reply: Reply<TaskId>,
    ) {
        let known = self.recipients.get(request.to()).copied();
        let here = self.id.node;
        let me = cx.me.clone();
        let env = cx.env.clone();
        let mail = SendMail { from: self.id, key: self.key.clone(), request: request.clone(), presigned };
        // The span is listed before any actor hears of the task.
        let sending = cx.env.commit_then(mail, move |sent| {
            if let Ok(Sent { task, recipient: Some(recipient) }) = sent
                && recipient.node == here
                && !span.is_disabled()
            {
                lock(&env.callers_spans).insert(task, span);
            }
            sent
        });
        cx.background(async move {
            let sent = sending.await.flatten();
            if let Ok(Sent { recipient: Some(found), .. }) = sent
                && found.node == here
                && known != Some(found)
            {
                let _ = me.cast(MailboxMsg::Found(request.to().into(), found));
            }
            let _ = reply.send(sent.map(|sent| sent.task));
        });
    }

    /// Registers first and looks second, so that an outcome cannot slip between the two.
    fn wait(&mut self, cx: &mut Cx<MailboxMsg>, task: TaskId, reply: Reply<TaskReport>) {
        let waiters = self.waiters.entry(task).or_default();
        waiters.retain(|waiter| !waiter.is_closed());
        waiters.push(reply);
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
            MailboxMsg::Send(request, span, reply) => self.gather(cx, Outgoing::Request(request, span, reply)),
            MailboxMsg::Wait(task, reply) => self.wait(cx, task, reply),
            MailboxMsg::Cancel(task, reply) => {
                let cancelling = cx.env.commit(Cancel { by: self.id, task });
                cx.background(async { drop(reply.send(cancelling.await.flatten())) });
            }
            MailboxMsg::Finish(job, ending, reply) => self.gather(cx, Outgoing::Ending(job, ending, reply)),
            MailboxMsg::Post => self.post(cx),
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
