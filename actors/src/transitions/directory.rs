//! Who is who, and who may address whom.

use std::sync::Arc;

use rhizo_schemas::{
    Error, ErrorCode, Identity, Name, PublicKey,
    text::{clip, suggest},
};
use serde::{Deserialize, Serialize};

use crate::{
    Agent,
    ledger::{AgentRow, Sql, Tx},
    rules::authority::Authority,
};

/// An agent that can be given tasks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// What to call it: `name`, or `name@node` on another node.
    pub name: String,
    /// What it is for.
    pub description: String,
}

/// A current agent of this node, under today's fleet.
#[derive(Clone)]
pub(crate) struct Profile {
    pub(crate) id: Identity,
    pub(crate) name: Name,
    pub(crate) template: Arc<Agent>,
    pub(crate) authority: Authority,
    /// The agents that spawned it, eldest first.
    pub(crate) creators: Vec<(PublicKey, Name)>,
}

pub(crate) fn profile(tx: &Tx<'_>, key: PublicKey) -> Sql<Option<Profile>> {
    tx.agent(key)?.map_or(Ok(None), |agent| profile_of(tx, &agent))
}

/// Authority is worked out afresh, so a child loses whatever its creator loses.
fn profile_of(tx: &Tx<'_>, agent: &AgentRow) -> Sql<Option<Profile>> {
    let Some(template) = tx.env.in_force().templates.get(&agent.template).cloned() else { return Ok(None) };
    let (mut authority, mut creators) = (Authority::of(&template), Vec::new());
    if let Some(key) = agent.creator.filter(|_| agent.session.is_some()) {
        let Some(creator) = profile(tx, key)? else { return Ok(None) };
        authority = authority.under(&creator.authority);
        creators = [creator.creators, vec![(key, creator.name)]].concat();
    }
    Ok(Some(Profile { id: agent.member.id, name: agent.member.name.clone(), template, authority, creators }))
}

/// Mail rule 4, for a recipient on this node.
pub(crate) fn may_address(tx: &Tx<'_>, sender: Identity, recipient: &AgentRow) -> Sql<bool> {
    if sender.node != tx.env.node {
        return Ok(recipient.member.remote);
    }
    if sender == tx.env.operator || recipient.member.id == tx.env.operator {
        return Ok(true);
    }
    profile(tx, sender.key)?.map_or(Ok(false), |sender| reaches(tx, &sender, recipient))
}

fn reaches(tx: &Tx<'_>, sender: &Profile, recipient: &AgentRow) -> Sql<bool> {
    if sender.authority.addresses(recipient.member.name.as_str()) {
        return Ok(true);
    }
    Ok(profile_of(tx, recipient)?
        .is_some_and(|recipient| recipient.creators.iter().any(|(key, _)| *key == sender.id.key)))
}

/// The sender's half of rule 4, for a recipient on another node that it called `typed`.
pub(crate) fn may_address_remote(tx: &Tx<'_>, sender: PublicKey, typed: &str, recipient: Identity) -> Sql<bool> {
    let Some(Profile { authority, .. }) = profile(tx, sender)? else { return Ok(false) };
    if authority.addresses(&tx.label(recipient)?) {
        return Ok(true);
    }
    // A bare name in `delegates_to` means whoever that name finds, and no namesake on another node.
    let bare = typed.split('@').next().unwrap_or(typed);
    Ok(authority.addresses(bare) && find(tx, bare)? == [recipient])
}

/// The members that answer to `name` or `name@node`. A local name always wins.
fn find(tx: &Tx<'_>, typed: &str) -> Sql<Vec<Identity>> {
    let (name, node) = typed.split_once('@').map_or((typed, None), |(name, node)| (name, Some(node)));
    let is_named = |id| Ok(node.is_none() || tx.node(id)?.is_some_and(|(name, _)| Some(name.as_str()) == node));
    if let Some(agent) = tx.agent_named(name)?
        && !agent.absent
        && is_named(tx.env.node)?
    {
        return Ok(vec![agent.member.id]);
    }
    let candidates = tx.remote_members(Some(name))?.into_iter();
    candidates.filter_map(|member| is_named(member.id.node).map(|is| is.then_some(member.id)).transpose()).collect()
}

pub(crate) fn resolve(tx: &Tx<'_>, sender: Identity, typed: &str) -> Sql<Result<Identity, Error>> {
    let message = match &find(tx, typed)?[..] {
        [one] => return Ok(Ok(*one)),
        [] => {
            let members = members(tx, sender.key)?;
            let advice = suggest(typed, members.iter().map(|member| member.name.as_str()));
            format!("no agent is named `{}`; {advice}", clip(typed, 80))
        }
        several => {
            let mut labels = several.iter().map(|id| tx.label(*id)).collect::<Sql<Vec<_>>>()?;
            labels.sort();
            format!("`{typed}` is on several nodes; use one of {}", labels.join(", "))
        }
    };
    Ok(Err(Error::new(ErrorCode::UnknownAgent, message)))
}

/// The agents that `sender` may give tasks.
pub(crate) fn members(tx: &Tx<'_>, sender: PublicKey) -> Sql<Vec<Member>> {
    let Some(sender) = profile(tx, sender)? else { return Ok(Vec::new()) };
    let mut members = Vec::new();
    for agent in tx.agents()? {
        if agent.member.id != tx.env.operator && !agent.absent && reaches(tx, &sender, &agent)? {
            members.push(Member { name: agent.member.name.to_string(), description: agent.member.description });
        }
    }
    for member in tx.remote_members(None)? {
        if may_address_remote(tx, sender.id.key, member.name.as_str(), member.id)? {
            members.push(Member { name: tx.label(member.id)?, description: member.description });
        }
    }
    Ok(members)
}
