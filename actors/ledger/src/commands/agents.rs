//! Agents joining and leaving this node.

use std::sync::Arc;

use rhizo_schemas::{
    Error, ErrorCode, EventKind, Identity, Item, MemberRecord, Name, Outcome, PublicKey, Signed, Timestamp,
    text::{clip, suggest},
};

use super::{
    directory::{self, Principal},
    end::{self, Ending},
};
use crate::{
    command::Command,
    effect::Effect,
    job::Job,
    rules::{
        budget::{Account, show_chain},
        outcome,
    },
    settings::{OPERATOR_SALT, TemplateKind},
    tables::{AgentRow, MemberRow, Sql, Tx},
};

/// Brings the members into line with the fleet. An agent that the fleet lacks is absent, not removed: it keeps its
/// key, its conversations and its open work, since another checkout or a rollback may bring it back.
pub(super) fn sync(tx: &mut Tx<'_>) -> Sql<()> {
    let fleet = tx.fleet();
    let templates = &fleet.templates;
    // A node without agents is only passing through.
    if templates.len() > 1 {
        tx.keep_extension_statuses(&fleet.publishers)?;
    }
    for agent in tx.agents()? {
        if agent.creator.is_some() && templates.contains_key(agent.member.name.as_str()) {
            remove(tx, agent.member.id.key)?;
        }
    }
    for agent in tx.agents()? {
        let key = agent.member.id.key;
        if directory::principal(tx, key)?.is_none() {
            leave(tx, agent)?;
        } else if agent.absent {
            come_back(tx, agent)?;
        }
    }
    for (name, template) in templates {
        let description = template.description.clone();
        let remote = template.remote;
        match (tx.agent_named(name)?, name.parse::<Name>()) {
            (Some(AgentRow { member, .. }), _) if (&member.description, member.remote) != (&description, remote) => {
                publish(tx, MemberRow { description, remote, ..member })?;
            }
            (None, Ok(parsed)) => add(tx, parsed, name, None)?,
            _ => {}
        }
    }
    Ok(())
}

fn leave(tx: &mut Tx<'_>, AgentRow { member, absent, .. }: AgentRow) -> Sql<()> {
    if absent {
        return Ok(());
    }
    tx.set_absent(member.id.key, true)?;
    tx.emit(Effect::AgentLeft(member.id.key));
    tx.log_about(None, EventKind::AgentRemoved { agent: member.name.clone() })?;
    // Other nodes stop offering it work.
    if member.remote { publish(tx, MemberRow { remote: false, ..member }) } else { Ok(()) }
}

fn come_back(tx: &mut Tx<'_>, AgentRow { member, .. }: AgentRow) -> Sql<()> {
    let key = member.id.key;
    tx.set_absent(key, false)?;
    tx.emit(Effect::AgentReturned(key));
    for job in tx.runnable_jobs_of(key)? {
        tx.emit(Effect::QueueJob(job));
    }
    tx.log_about(None, EventKind::AgentAdded { agent: member.name, creator: None, session: None })
}

/// Creates an agent like another, once for each request id of its creator.
pub struct Spawn {
    /// The job whose session asks, or none for the operator.
    pub job: Option<Arc<Job>>,
    pub name: Name,
    pub template: String,
    pub request: String,
}

impl Command for Spawn {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let Some(job) = &self.job else { return spawn(tx, tx.settings.operator.key, None, &self) };
        if tx.open_job(job.task())?.is_none() {
            return Ok(Err(outcome::task_has_ended().ran(job.row.started)));
        }
        spawn(tx, job.row.id.agent, Some(job), &self)
    }
}

fn spawn(tx: &mut Tx<'_>, creator: PublicKey, job: Option<&Job>, spawn: &Spawn) -> Sql<Result<(), Error>> {
    let fail = |code, message: String| Ok(Err(Error::new(code, message).ran(false)));
    let Some(creator) = directory::principal(tx, creator)? else {
        return fail(ErrorCode::Denied, "an agent that has been removed cannot spawn".into());
    };
    let Some(template) =
        tx.agent_named(&spawn.template)?.filter(|it| it.member.id != tx.settings.operator && !it.absent)
    else {
        let fleet = tx.fleet();
        let names = fleet.templates.keys().map(String::as_str).filter(|name| *name != "operator");
        let advice = suggest(&spawn.template, names);
        return fail(
            ErrorCode::UnknownAgent,
            format!("no agent of this node is named `{}`; {advice}", clip(&spawn.template, 80)),
        );
    };
    let template = template.template;
    if let Some(earlier) = tx.agent_requested(creator.id.key, &spawn.request)? {
        if (&earlier.member.name, &earlier.template) == (&spawn.name, &template) {
            return Ok(Ok(()));
        }
        let message = format!(
            "that request id already made `{}` from `{}`; use a new one",
            earlier.member.name, earlier.template
        );
        return fail(ErrorCode::KeyConflict, message);
    }
    if template != creator.template && !creator.authority.addresses(&template) {
        return fail(
            ErrorCode::Denied,
            format!("`{}` may not address `{template}`, so it may not copy it", creator.name),
        );
    }
    if job.is_some() && tx.fleet().templates.get(&template).is_some_and(|it| it.kind == TemplateKind::Outside) {
        return fail(
            ErrorCode::Denied,
            format!("no grant binds `{template}`, an outside agent, so only the operator may copy it"),
        );
    }
    if let Some(namesake) = tx.agent_named(spawn.name.as_str())?
        && namesake.absent
        && tx.first_open_job_of(namesake.member.id.key)?.is_none()
    {
        remove(tx, namesake.member.id.key)?;
    }
    if spawn.name.is_operator() || tx.agent_named(spawn.name.as_str())?.is_some() {
        return fail(ErrorCode::InvalidInput, format!("the name `{}` is taken; choose another", spawn.name));
    }
    if let Some(job) = job
        && let Some(mut account) = tx.account(job.row.root)?
    {
        if let Err(error) = check_room(&account, &creator, job, &spawn.name) {
            return Ok(Err(error.ran(false)));
        }
        account.agents += 1;
        tx.store_account(job.row.root, &account)?;
    }
    add(tx, spawn.name.clone(), &template, Some((&creator, job, &spawn.request))).map(Ok)
}

fn check_room(account: &Account, creator: &Principal, job: &Job, name: &Name) -> Result<(), Error> {
    let depth = account.share.depth;
    let agents = account.share.agents;
    if creator.creators.len() >= depth as usize {
        let lineage: Vec<&str> =
            creator.creators.iter().map(|(_, name)| name).chain([&creator.name, name]).map(Name::as_str).collect();
        let message =
            format!("agents may spawn agents only {depth} deep; raise `limits.depth`. Chain: {}", lineage.join(" → "));
        return Err(Error::new(ErrorCode::DepthExceeded, message));
    }
    if account.agents >= agents {
        let chain = show_chain(&job.chain, Some(name.as_str()));
        let message = format!(
            "this root task has spawned its {agents} agents; reuse them, or raise `limits.agents`. Chain: {chain}"
        );
        return Err(Error::new(ErrorCode::BudgetExceeded, message));
    }
    Ok(())
}

fn add(tx: &mut Tx<'_>, name: Name, template: &str, spawned: Option<(&Principal, Option<&Job>, &str)>) -> Sql<()> {
    let salt = if name.is_operator() { OPERATOR_SALT.to_vec() } else { tx.settings.random::<16>().to_vec() };
    let id = Identity { node: tx.settings.node, key: tx.settings.key.derive(&salt).public() };
    let job = spawned.and_then(|(_, job, _)| job);
    let session = job.map(|job| job.row.session);
    tx.insert_agent(id.key, salt, template, spawned.map(|(creator, _, request)| (creator.id.key, session, request)))?;
    let fleet = tx.fleet();
    let template = fleet.templates.get(template);
    let description = template.map(|template| template.description.clone()).unwrap_or_default();
    // Only the fleet can open an agent to other nodes.
    let remote = spawned.is_none() && template.is_some_and(|template| template.remote);
    publish(tx, MemberRow { id, version: 0, name: name.clone(), description, remote, removed: false })?;
    let creator = spawned.map(|(creator, ..)| creator.name.clone());
    tx.log_about(job.map(|job| (job.row.root, job.task())), EventKind::AgentAdded { agent: name, creator, session })
}

/// Removes the agent of this name, and those that it spawned.
pub struct RemoveAgent(pub String);

impl Command for RemoveAgent {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let name = self.0;
        // An absent agent answers to its name for nothing else.
        let found = match tx.agent_named(&name)? {
            Some(agent) => Ok(agent.member.id),
            None => directory::resolve(tx, tx.settings.operator, &name)?,
        };
        match found {
            Ok(id) if id.node == tx.settings.node && id != tx.settings.operator => remove(tx, id.key).map(Ok),
            Ok(_) => Ok(Err(Error::new(ErrorCode::Denied, format!("`{name}` is not an agent of this node")))),
            Err(unknown) => Ok(Err(unknown)),
        }
    }
}

/// Removes an agent and those that it spawned. Their open tasks end as undeliverable.
pub(super) fn remove(tx: &mut Tx<'_>, key: PublicKey) -> Sql<()> {
    let Some(AgentRow { member, absent, .. }) = tx.agent(key)? else { return Ok(()) };
    while let Some(job) = tx.first_open_job_of(key)? {
        let error = Error::new(
            ErrorCode::Undeliverable,
            format!("`{}` was removed; send the task to another agent", member.name),
        );
        end::finish(tx, &job, Ending::error(Outcome::Undeliverable, error.ran(job.started)))?;
    }
    for session in tx.sessions_of(key)? {
        tx.delete_session(session)?;
    }
    for child in tx.agents_spawned_by(key)? {
        remove(tx, child.member.id.key)?;
    }
    if !absent {
        tx.log_about(None, EventKind::AgentRemoved { agent: member.name.clone() })?;
    }
    publish(tx, MemberRow { removed: true, ..member })
}

/// Signs the next version of a member's record, and sends it to every other node.
pub(super) fn publish(tx: &mut Tx<'_>, member: MemberRow) -> Sql<()> {
    let MemberRow { id, version, name, description, remote, removed } = member;
    let record =
        MemberRecord { mesh: tx.settings.mesh, member: id, version: version + 1, name, description, remote, removed };
    let record =
        Signed::new(&record, &tx.settings.key).verify(tx.settings.mesh).map_err(|refusal| tx.impossible(refusal))?;
    tx.store_member(&record)?;
    let item = Item::Member(record.signed().clone());
    tx.peers()?.into_iter().try_for_each(|peer| tx.enqueue(peer, &item, None, Timestamp::MAX))
}
