//! Who is who, and who may address whom.

use rhizo_schemas::{
    Error, ErrorCode, Identity, Name, PublicKey,
    text::{clip, suggest},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    command::Query,
    job::JobRef,
    rules::authority::Authority,
    settings::TemplateKind,
    tables::{AgentRow, Sql, Tx},
};

/// An agent that can be given tasks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// What to call it: `name`, or `name@node` on another node.
    pub name: String,
    /// What it is for.
    pub description: String,
    /// The JSON Schema of its input, if it is a typed agent of this node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input: Option<Value>,
}

/// A current agent of this node, under today's fleet.
#[derive(Clone, Debug)]
pub struct Principal {
    pub id: Identity,
    pub name: Name,
    /// The agent of the fleet that it is, or is a copy of.
    pub template: String,
    pub kind: TemplateKind,
    pub authority: Authority,
    /// The agents that spawned it, eldest first.
    pub creators: Vec<(PublicKey, Name)>,
}

/// What the actor of the agent with this key needs, unless the agent has been removed or is absent.
pub struct LoadAgent(pub PublicKey);

/// What [`LoadAgent`] finds.
pub struct LoadedAgent {
    pub principal: Principal,
    /// The salt from which the agent's key is derived.
    pub salt: Vec<u8>,
    /// The agent's jobs that may run.
    pub jobs: Vec<JobRef>,
}

impl Query for LoadAgent {
    type Answer = Option<LoadedAgent>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        let Some(principal) = principal(tx, self.0)? else { return Ok(None) };
        Ok(Some(LoadedAgent { principal, salt: tx.salt(self.0)?, jobs: tx.runnable_jobs_of(self.0)? }))
    }
}

/// The agent that answers to this name. One of another node is found, but has no principal here.
pub struct FindAgent(pub String);

impl Query for FindAgent {
    type Answer = Result<Option<Principal>, Error>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        match resolve(tx, tx.settings.operator, &self.0)? {
            Ok(id) => principal(tx, id.key).map(Ok),
            Err(unknown) => Ok(Err(unknown)),
        }
    }
}

/// The agents that the member with this key may give tasks.
pub struct MembersFor(pub PublicKey);

impl Query for MembersFor {
    type Answer = Vec<Member>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Vec<Member>> {
        members(tx, self.0)
    }
}

pub(super) fn principal(tx: &Tx<'_>, key: PublicKey) -> Sql<Option<Principal>> {
    tx.agent(key)?.map_or(Ok(None), |agent| principal_of(tx, &agent))
}

/// Authority is worked out afresh, so a child loses whatever its creator loses.
fn principal_of(tx: &Tx<'_>, agent: &AgentRow) -> Sql<Option<Principal>> {
    let Some(template) = tx.memory.fleet.templates.get(&agent.template) else { return Ok(None) };
    let mut authority = template.authority(&agent.template);
    let mut creators = Vec::new();
    // The operator's own spawning has no session, and narrows nothing.
    if let (Some(key), Some(_)) = (agent.creator, agent.session) {
        let Some(creator) = principal(tx, key)? else { return Ok(None) };
        authority = authority.under(&creator.authority);
        creators = creator.creators;
        creators.push((key, creator.name));
    }
    let name = agent.member.name.clone();
    let kind = template.kind;
    Ok(Some(Principal { id: agent.member.id, name, template: agent.template.clone(), kind, authority, creators }))
}

/// Mail rule 4, for a recipient on this node.
pub(super) fn may_address(tx: &Tx<'_>, sender: Identity, recipient: &AgentRow) -> Sql<bool> {
    if sender.node != tx.settings.node {
        return Ok(recipient.member.remote);
    }
    if sender == tx.settings.operator || recipient.member.id == tx.settings.operator {
        return Ok(true);
    }
    principal(tx, sender.key)?.map_or(Ok(false), |sender| reaches(tx, &sender, recipient))
}

fn reaches(tx: &Tx<'_>, sender: &Principal, recipient: &AgentRow) -> Sql<bool> {
    if sender.authority.addresses(recipient.member.name.as_str()) {
        return Ok(true);
    }
    Ok(principal_of(tx, recipient)?
        .is_some_and(|recipient| recipient.creators.iter().any(|(key, _)| *key == sender.id.key)))
}

/// The sender's half of rule 4, for a recipient on another node that it called `typed`.
pub(super) fn may_address_remote(tx: &Tx<'_>, sender: PublicKey, typed: &str, recipient: Identity) -> Sql<bool> {
    let Some(Principal { authority, .. }) = principal(tx, sender)? else { return Ok(false) };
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
        && is_named(tx.settings.node)?
    {
        return Ok(vec![agent.member.id]);
    }
    let candidates = tx.remote_members(Some(name))?.into_iter();
    candidates.filter_map(|member| is_named(member.id.node).map(|is| is.then_some(member.id)).transpose()).collect()
}

pub(super) fn resolve(tx: &Tx<'_>, sender: Identity, typed: &str) -> Sql<Result<Identity, Error>> {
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
pub(super) fn members(tx: &Tx<'_>, sender: PublicKey) -> Sql<Vec<Member>> {
    let Some(sender) = principal(tx, sender)? else { return Ok(Vec::new()) };
    let mut members = Vec::new();
    for agent in tx.agents()? {
        if agent.member.id != tx.settings.operator && !agent.absent && reaches(tx, &sender, &agent)? {
            let input = tx.memory.fleet.templates.get(&agent.template).and_then(|template| template.input.clone());
            members.push(Member { name: agent.member.name.to_string(), description: agent.member.description, input });
        }
    }
    for member in tx.remote_members(None)? {
        if may_address_remote(tx, sender.id.key, member.name.as_str(), member.id)? {
            members.push(Member { name: tx.label(member.id)?, description: member.description, input: None });
        }
    }
    Ok(members)
}

/// Refuses a name under which a sender would find no agent.
pub struct CheckRecipient {
    pub sender: Identity,
    pub to: String,
}

impl Query for CheckRecipient {
    type Answer = Result<(), Error>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        Ok(resolve(tx, self.sender, &self.to)?.map(drop))
    }
}
