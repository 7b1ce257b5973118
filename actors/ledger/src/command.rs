//! What can be asked of a ledger.

use crate::tables::{Sql, Tx};

/// One named change of state. It sees only the ledger, and reaches the world only through [`Effect`](crate::Effect)s.
///
/// No other crate can name a transaction, so every command is in [`commands`](crate::commands).
pub trait Command: Send + 'static {
    /// What its sender is told after the commit. A refusal is an answer, and comes before any write.
    type Answer: Send + 'static;

    /// Whether its commit waits for the disk.
    const NEEDS_SYNC: bool = true;

    /// Makes the change. An error undoes the whole batch, and stops the node.
    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer>;
}

/// A command that changes nothing. In a batch it sees all that was queued before it.
pub trait Query: Send + 'static {
    /// What it finds.
    type Answer: Send + 'static;

    /// Reads the answer.
    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer>;
}

impl<Q: Query> Command for Q {
    type Answer = Q::Answer;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        self.read(tx)
    }
}

/// A command on which nothing outside the node rests until a later commit, whose sync covers it too.
///
/// It outlasts `kill -9`. A power cut before that sync undoes it, as if the cut had come just before it.
pub struct Unsynced<C>(pub C);

impl<C: Command> Command for Unsynced<C> {
    type Answer = C::Answer;

    const NEEDS_SYNC: bool = false;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        self.0.apply(tx)
    }
}

type Apply = dyn FnOnce(&mut Tx<'_>) -> Sql<Answer> + Send;

/// A command of any type, with what is to receive its answer.
pub struct Request {
    apply: Box<Apply>,
    needs_sync: bool,
}

impl Request {
    /// Has `deliver` called with the command's answer, once that is committed.
    pub fn new<C: Command>(command: C, deliver: impl FnOnce(C::Answer) + Send + 'static) -> Self {
        let apply: Box<Apply> = Box::new(move |tx| {
            let answer = command.apply(tx)?;
            Ok(Answer(Box::new(move || deliver(answer))))
        });
        Self { apply, needs_sync: C::NEEDS_SYNC }
    }

    /// Whether the batch that holds it has to wait for the disk.
    pub fn needs_sync(&self) -> bool {
        self.needs_sync
    }

    pub(crate) fn apply(self, tx: &mut Tx<'_>) -> Sql<Answer> {
        (self.apply)(tx)
    }
}

/// The answer to a committed [`Request`].
pub struct Answer(Box<dyn FnOnce() + Send>);

impl Answer {
    /// Hands the answer to its receiver.
    pub fn deliver(self) {
        (self.0)();
    }
}
