//! The Mailbox actor: holds an agent's key, signs what it sends, and wakes those who wait for its replies.
//!
//! Every request is idempotent, so a caller simply asks again after a restart.

use std::{collections::BTreeMap, sync::Arc};

use rhizo_schemas::{Error, Identity, SecretKey, TaskId, TaskReport};

use super::{
    address::Reply,
    supervision::{Cx, Role},
};
use crate::{
    ports::ActorKind,
    rules::outcome,
    transitions::{
        end::{self, Ending},
        seal_all,
        send::{self, Letter},
        start::Job,
    },
};

pub(crate) enum MailboxMsg {
    Send(Arc<Letter>, Reply<TaskId>),
    Wait(TaskId, Reply<TaskReport>),
    Cancel(TaskId, Reply<()>),
    /// Ends a job of this agent's, and replies to its sender.
    Finish(Arc<Job>, Box<Ending>, Reply<()>),
    Settled(TaskId, Result<TaskReport, Error>),
    /// Signs and sends what has gathered.
    Post,
}

/// Bounds how long the first of a batch waits for the last to be signed.
const MAX_BATCH: usize = 16;

/// Mail that is yet to be signed.
enum Outgoing {
    Letter(Arc<Letter>, Reply<TaskId>),
    Ending(Arc<Job>, Box<Ending>, Reply<()>),
}

pub(crate) struct Mailbox {
    id: Identity,
    key: Arc<SecretKey>,
    waiters: BTreeMap<TaskId, Vec<Reply<TaskReport>>>,
    outgoing: Vec<Outgoing>,
}

impl Mailbox {
    pub(crate) fn new(id: Identity, key: SecretKey) -> Self {
        Self { id, key: Arc::new(key), waiters: BTreeMap::new(), outgoing: Vec::new() }
    }

    /// It is posted behind whatever is already in the actor's queue, since signatures are cheaper to verify together.
    fn gather(&mut self, cx: &mut Cx<MailboxMsg>, mail: Outgoing) {
        self.outgoing.push(mail);
        match self.outgoing.len() {
            1 => drop(cx.me.cast(MailboxMsg::Post)),
            MAX_BATCH => self.post(cx),
            _ => {}
        }
    }

    /// Signs what can be foreseen here, off the ledger's thread, and queues it all in order.
    fn post(&mut self, cx: &mut Cx<MailboxMsg>) {
        let (id, outgoing) = (self.id, std::mem::take(&mut self.outgoing));
        let foresee = |mail: &Outgoing| match mail {
            Outgoing::Letter(letter, _) => letter.foresee(&cx.env, id),
            Outgoing::Ending(job, ending, _) => (!job.row.note).then(|| ending.reply(&cx.env, &job.row, job.row.spend)),
        };
        let sealed = seal_all(&cx.env, outgoing.iter().map(foresee).collect(), &self.key);
        for (mail, sealed) in outgoing.into_iter().zip(sealed) {
            match mail {
                Outgoing::Letter(letter, reply) => {
                    let key = self.key.clone();
                    let sending = cx.env.transact(move |tx| send::send(tx, (id, &key), &letter, sealed));
                    cx.background(async { drop(reply.send(sending.await.flatten())) });
                }
                Outgoing::Ending(job, mut ending, reply) => {
                    ending.sealed = sealed;
                    let finishing = cx.env.transact(move |tx| {
                        tx.open_job(job.task())?.map_or(Ok(()), |job| end::finish(tx, &job, *ending))
                    });
                    cx.background(async { drop(reply.send(finishing.await)) });
                }
            }
        }
    }

    /// Registers first and looks second, so that an outcome cannot slip between the two.
    fn wait(&mut self, cx: &mut Cx<MailboxMsg>, task: TaskId, reply: Reply<TaskReport>) {
        let waiters = self.waiters.entry(task).or_default();
        waiters.retain(|waiter| !waiter.is_closed());
        waiters.push(reply);
        let (sender, me) = (self.id.key, cx.me.clone());
        let looking = cx.env.read(move |tx| match tx.delegation(task)?.filter(|sent| sent.sender == sender) {
            Some(sent) => Ok(tx.report(sent)?.map(Ok)),
            None => Ok(Some(Err(outcome::unknown_task(task)))),
        });
        cx.background(async move {
            if let Ok(Some(answer)) = looking.await {
                let _ = me.cast(MailboxMsg::Settled(task, answer));
            }
        });
    }
}

impl Role for Mailbox {
    type Msg = MailboxMsg;
    const KIND: ActorKind = ActorKind::Mailbox;

    async fn handle(&mut self, cx: &mut Cx<MailboxMsg>, message: MailboxMsg) -> Result<(), Error> {
        let id = self.id;
        match message {
            MailboxMsg::Send(letter, reply) => self.gather(cx, Outgoing::Letter(letter, reply)),
            MailboxMsg::Wait(task, reply) => self.wait(cx, task, reply),
            MailboxMsg::Cancel(task, reply) => {
                let cancelling = cx.env.transact(move |tx| end::cancel(tx, id, task));
                cx.background(async { drop(reply.send(cancelling.await.flatten())) });
            }
            MailboxMsg::Finish(job, ending, reply) => self.gather(cx, Outgoing::Ending(job, ending, reply)),
            MailboxMsg::Post => self.post(cx),
            MailboxMsg::Settled(task, answer) => {
                for waiter in self.waiters.remove(&task).unwrap_or_default() {
                    let _ = waiter.send(answer.clone());
                }
            }
        }
        Ok(())
    }
}
