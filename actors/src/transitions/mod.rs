//! Each change of state, whole, inside one transaction: gather the facts, apply a rule, write.
//!
//! Mail between two agents of one node is sent and admitted in the same transaction, under the same
//! rules as mail from outside. So cancelling a whole tree is one commit.

pub(crate) mod admit;
pub(crate) mod agents;
pub(crate) mod approve;
pub(crate) mod catch_up;
pub(crate) mod clock;
pub(crate) mod directory;
pub(crate) mod end;
pub(crate) mod exchange;
pub(crate) mod lease;
mod loans;
pub(crate) mod nodes;
pub(crate) mod prune;
pub(crate) mod rollback;
pub(crate) mod send;
pub(crate) mod spend;
pub(crate) mod start;
pub(crate) mod steer;

use rhizo_schemas::{
    Address, Budget, Envelope, Identity, Kind, MailId, Refusal, SecretKey, TaskId, Timestamp, Verified,
};

pub use self::directory::Member;
use crate::env::Env;

/// An envelope with no reply address, ancestors, budget, options or body.
pub(crate) fn envelope(
    env: &Env,
    kind: Kind,
    task: TaskId,
    sender: Identity,
    recipient: Address,
    expires: Timestamp,
) -> Envelope {
    Envelope {
        mesh: env.mesh,
        id: env.id(MailId::new),
        sender,
        recipient,
        reply_to: None,
        kind,
        task,
        chain: Vec::new(),
        expires,
        budget: Budget::None,
        options: "{}".into(),
        body: "null".into(),
    }
}

/// Signs an envelope. Its recipient's node verifies it, and for local mail that is this one.
pub(crate) fn seal(env: &Env, envelope: &Envelope, key: &SecretKey) -> Result<Verified<Envelope>, Refusal> {
    let sealed = Verified::sign(envelope.clone(), key)?;
    if verify_local(env, [&sealed], key) { Ok(sealed) } else { Err(Refusal::BadSignature) }
}

/// The same for several at once. Whatever it gives nothing for is left to [`seal`], which says why.
pub(crate) fn seal_all(
    env: &Env,
    envelopes: Vec<Option<Envelope>>,
    key: &SecretKey,
) -> Vec<Option<Verified<Envelope>>> {
    let mut sealed: Vec<_> = envelopes.into_iter().map(|envelope| Verified::sign(envelope?, key).ok()).collect();
    if !verify_local(env, sealed.iter().flatten(), key) {
        sealed.fill(None);
    }
    sealed
}

fn verify_local<'a>(env: &Env, mail: impl IntoIterator<Item = &'a Verified<Envelope>>, key: &SecretKey) -> bool {
    Verified::all_verify_with(mail.into_iter().filter(|mail| mail.recipient.member.node == env.node), key)
}
