//! A handler's way to the state of its keyed session.

use rhizo_ledger::rules::json;
use rhizo_schemas::{Error, ErrorCode};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::Context;

/// The durable state that the tasks of one [keyed session](crate::Delegation::session) share.
///
/// Only one of those tasks runs at a time, so a read and then a write lose no update. In a task without a session, each
/// method fails with `InvalidInput`.
///
/// ```
/// use rhizo::{Agent, Context};
///
/// let wallet = Agent::handler("wallet", async |cx: Context, cents: i64| {
///     let balance = cx.session().get::<i64>("balance").await?.unwrap_or(0) + cents;
///     cx.session().set("balance", balance).await?;
///     Ok(balance)
/// });
/// ```
#[derive(Clone, Copy, Debug)]
pub struct SessionState<'a>(pub(super) &'a Context);

impl<'a> SessionState<'a> {
    /// The key that the task's sender has given its session, if any.
    pub fn key(self) -> Option<&'a str> {
        self.0.0.job().options.session.as_deref()
    }

    /// The value under a key.
    pub async fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>, Error> {
        let mut found: Value = self.0.call("session.get", json!({ "key": key })).await?;
        json::from_value(found["value"].take(), ErrorCode::InvalidOutput, &format!("the session's `{key}`"))
    }

    /// Stores a value. It stays even if the task then fails. A value that is null in JSON deletes the key.
    pub async fn set(self, key: &str, value: impl Serialize) -> Result<(), Error> {
        let value = json::to_value(&value, ErrorCode::InvalidInput)?;
        self.0.call::<Value>("session.set", json!({ "key": key, "value": value })).await.map(drop)
    }

    /// The keys that have values, in order.
    pub async fn keys(self) -> Result<Vec<String>, Error> {
        let mut found: Value = self.0.call("session.keys", json!({})).await?;
        json::from_value(found["keys"].take(), ErrorCode::InvalidOutput, "the session's keys")
    }
}
