//! What can be asked of a ledger.

use crate::tables::{Sql, Tx};

/// One named change of state. It sees only the ledger, and reaches the world only through [`Effect`](crate::Effect)s.
///
/// No other crate can name a transaction, so every command is in [`commands`](crate::commands).
pub trait Command: Send + 'static {
    /// What its sender is told after the commit. A refusal is an answer, and comes before any write.
    type Answer: Send + 'static;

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

type Apply = dyn FnOnce(&mut Tx<'_>) -> Sql<Answer> + Send;

/// A command of any type, with what is to receive its answer.
pub struct Request(Box<Apply>);

impl Request {
    /// Has `deliver` called with the command's answer, once that is committed.
    pub fn new<C: Command>(command: C, deliver: impl FnOnce(C::Answer) + Send + 'static) -> Self {
        Self(Box::new(move |tx| {
            let answer = command.apply(tx)?;
            Ok(Answer(Box::new(move || deliver(answer))))
        }))
    }

    pub(crate) fn apply(self, tx: &mut Tx<'_>) -> Sql<Answer> {
        (self.0)(tx)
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
