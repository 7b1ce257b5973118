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
    env::Env,
    ports::ActorKind,
    rules::outcome,
    transitions::{
        end::{self, Ending},
        seal,
        send::{self, Letter, Prepared, Signature},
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
}

pub(crate) struct Mailbox {
    id: Identity,
    key: Arc<SecretKey>,
    waiters: BTreeMap<TaskId, Vec<Reply<TaskReport>>>,
}

impl Mailbox {
    pub(crate) fn new(id: Identity, key: SecretKey) -> Self {
        Self { id, key: Arc::new(key), waiters: BTreeMap::new() }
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
            MailboxMsg::Send(letter, reply) => {
                let (env, key) = (cx.env.clone(), self.key.clone());
                cx.background(async move { drop(reply.send(sign_and_send(&env, id, key, letter).await)) });
            }
            MailboxMsg::Wait(task, reply) => self.wait(cx, task, reply),
            MailboxMsg::Cancel(task, reply) => {
                let cancelling = cx.env.transact(move |tx| end::cancel(tx, id, task));
                cx.background(async { drop(reply.send(cancelling.await.flatten())) });
            }
            MailboxMsg::Finish(job, mut ending, reply) => {
                if !job.row.note {
                    ending.sealed = seal(&cx.env, &ending.reply(&cx.env, &job.row, job.row.spend), &self.key).ok();
                }
                let finishing = cx
                    .env
                    .transact(move |tx| tx.open_job(job.task())?.map_or(Ok(()), |job| end::finish(tx, &job, *ending)));
                cx.background(async { drop(reply.send(finishing.await)) });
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

async fn sign_and_send(
    env: &Arc<Env>,
    sender: Identity,
    key: Arc<SecretKey>,
    letter: Arc<Letter>,
) -> Result<TaskId, Error> {
    let draft = letter.clone();
    match env.read(move |tx| send::prepare(tx, sender, &draft)).await? {
        Prepared::Decided(decided) => decided,
        Prepared::Unsigned(mail) => {
            let is_local = mail.recipient.member.node == env.node;
            let signature =
                if is_local { Signature::Made(seal(env, &mail, &key).map(Box::new)) } else { Signature::Later(key) };
            env.transact(move |tx| send::send(tx, &letter, &mail, &signature)).await?
        }
    }
}
