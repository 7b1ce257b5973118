//! An agent's name, with the types of its input and its result.

use std::{fmt, marker::PhantomData};

use serde_json::Value;

/// Names an agent that takes an `I` and gives an `O`, so that the compiler checks both ends of a delegation.
///
/// ```
/// use rhizo::{Agent, AgentRef, Fleet, Mesh};
///
/// const DOUBLER: AgentRef<u32, u32> = AgentRef::new("doubler");
///
/// # #[tokio::main] async fn main() -> Result<(), rhizo::Error> {
/// let fleet = Fleet::new().agent(Agent::typed(DOUBLER, async |_, number| Ok(2 * number)));
/// let mesh = Mesh::builder(fleet).in_memory().start().await?;
/// assert_eq!(mesh.delegate(DOUBLER, 21).await?, 42);
/// # Ok(()) }
/// ```
pub struct AgentRef<I, O> {
    name: &'static str,
    types: PhantomData<fn(I) -> O>,
}

impl<I, O> AgentRef<I, O> {
    /// The agent of this name. One on another node is `name@node`.
    pub const fn new(name: &'static str) -> Self {
        Self { name, types: PhantomData }
    }

    /// The agent's name.
    pub const fn name(self) -> &'static str {
        self.name
    }
}

impl<I, O> Clone for AgentRef<I, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I, O> Copy for AgentRef<I, O> {}

impl<I, O> fmt::Debug for AgentRef<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AgentRef").field(&self.name).finish()
    }
}

/// Whom a task with an input of type `I` can be sent to: any name, or an [`AgentRef`] that takes such an input.
pub trait Recipient<I> {
    /// What awaiting the delegation gives. For a name it is JSON.
    type Output;

    /// The agent's name.
    fn into_name(self) -> String;
}

impl<I, S: Into<String>> Recipient<I> for S {
    type Output = Value;

    fn into_name(self) -> String {
        self.into()
    }
}

impl<I, O> Recipient<I> for AgentRef<I, O> {
    type Output = O;

    fn into_name(self) -> String {
        self.name.into()
    }
}
