//! Agents joining and leaving this node.

use rhizo_schemas::{
    Capability, Error, ErrorCode, EventKind, Identity, Item, MemberRecord, Name, Outcome, PublicKey, Signed, Timestamp,
    text::{clip, suggest},
};

use super::{
    directory::{self, Profile},
    end::{self, Ending},
    start::Job,
};
use crate::{
    env::lock,
    fleet::Executor,
    ledger::{AgentRow, Effect, MemberRow, Sql, Tx},
    rules::budget::{Account, show_chain},
};

/// The operator's key is derived from this, where an agent's is from a random salt.
pub(crate) const OPERATOR_SALT: &[u8] = b"operator";

/// Brings the members into line with the fleet. An agent that the fleet lacks is absent, not removed: it keeps its
/// key, its conversations and its open work, since another checkout or a rollback may bring it back.
pub(crate) fn sync(tx: &mut Tx<'_>) -> Sql<()> {
    let templates = &tx.env.in_force().templates;
    // A node without agents is only passing through.
    if templates.len() > 1 {
        let fleet = tx.env.in_force();
        let publishing = fleet.extensions.iter().filter(|it| it.may(Capability::Projection));
        tx.keep_extension_statuses(&publishing.map(|it| it.name.as_str()).collect::<Vec<_>>())?;
    }
    for agent in tx.agents()? {
        if agent.creator.is_some() && templates.contains_key(agent.member.name.as_str()) {
            remove(tx, agent.member.id.key)?;
        }
    }
    for agent in tx.agents()? {
        let key = agent.member.id.key;
        if directory::profile(tx, key)?.is_none() {
            leave(tx, agent)?;
        } else if agent.absent {
            come_back(tx, agent)?;
        }
    }
    for (name, template) in templates {
        let (description, remote) = (template.description.clone(), template.remote);
        match (tx.agent_named(name)?, name.parse::<Name>()) {
            (Some(AgentRow { member, .. }), _) if (&member.description, member.remote) != (&description, remote) => {
                publish(tx, MemberRow { description, remote, ..member })?;
            }
            (None, Ok(name)) => add(tx, name, &template.name, None)?,
            _ => {}
        }
    }
    Ok(())
}

fn leave(tx: &mut Tx<'_>, AgentRow { member, absent, .. }: AgentRow) -> Sql<()> {
    lock(&tx.env.absent).insert(member.id.key);
    if absent {
        return Ok(());
    }
    tx.set_absent(member.id.key, true)?;
    tx.log_about(None, EventKind::AgentRemoved { agent: member.name.clone() })?;
    // Other nodes stop offering it work.
    if member.remote { publish(tx, MemberRow { remote: false, ..member }) } else { Ok(()) }
}

fn come_back(tx: &mut Tx<'_>, AgentRow { member, .. }: AgentRow) -> Sql<()> {
    let key = member.id.key;
    tx.set_absent(key, false)?;
    lock(&tx.env.absent).remove(&key);
    tx.env.resumed.notify_waiters();
    let jobs = tx.runnable_jobs_of(key)?;
    tx.effects.extend(jobs.into_iter().map(Effect::Work));
    tx.log_about(None, EventKind::AgentAdded { agent: member.name, creator: None, session: None })
}

/// A request for a new agent.
pub(crate) struct Spawn {
    pub(crate) name: Name,
    pub(crate) template: String,
    pub(crate) request: String,
}

/// Creates an agent, once for each request id of its creator. `job` is the creator's, unless it is the operator.
pub(crate) fn spawn(tx: &mut Tx<'_>, creator: PublicKey, job: Option<&Job>, spawn: &Spawn) -> Sql<Result<(), Error>> {
    let fail = |code, message: String| Ok(Err(Error::new(code, message).ran(false)));
    let Some(creator) = directory::profile(tx, creator)? else {
        return fail(ErrorCode::Denied, "an agent that has been removed cannot spawn".into());
    };
    let Some(template) = tx.agent_named(&spawn.template)?.filter(|it| it.member.id != tx.env.operator && !it.absent)
    else {
        let fleet = tx.env.in_force();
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
    if template != creator.template.name && !creator.authority.addresses(&template) {
        return fail(
            ErrorCode::Denied,
            format!("`{}` may not address `{template}`, so it may not copy it", creator.name),
        );
    }
    if job.is_some()
        && tx.env.in_force().templates.get(&template).is_some_and(|it| matches!(it.executor, Executor::Outside(..)))
    {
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

fn check_room(account: &Account, creator: &Profile, job: &Job, name: &Name) -> Result<(), Error> {
    let (depth, agents) = (account.share.depth, account.share.agents);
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

fn add(tx: &mut Tx<'_>, name: Name, template: &str, spawned: Option<(&Profile, Option<&Job>, &str)>) -> Sql<()> {
    let salt = if name.is_operator() { OPERATOR_SALT.to_vec() } else { tx.env.random::<16>().to_vec() };
    let id = Identity { node: tx.env.node, key: tx.env.key.derive(&salt).public() };
    let job = spawned.and_then(|(_, job, _)| job);
    let session = job.map(|job| job.row.session);
    tx.insert_agent(id.key, salt, template, spawned.map(|(creator, _, request)| (creator.id.key, session, request)))?;
    let fleet = tx.env.in_force();
    let template = fleet.templates.get(template);
    let description = template.map(|template| template.description.clone()).unwrap_or_default();
    // Only the fleet can open an agent to other nodes.
    let remote = spawned.is_none() && template.is_some_and(|template| template.remote);
    publish(tx, MemberRow { id, version: 0, name: name.clone(), description, remote, removed: false })?;
    let creator = spawned.map(|(creator, ..)| creator.name.clone());
    tx.log_about(job.map(|job| (job.row.root, job.task())), EventKind::AgentAdded { agent: name, creator, session })
}

/// Removes an agent and those that it spawned. Their open tasks end as undeliverable.
pub(crate) fn remove(tx: &mut Tx<'_>, key: PublicKey) -> Sql<()> {
    let Some(AgentRow { member, absent, .. }) = tx.agent(key)? else { return Ok(()) };
    while let Some(job) = tx.first_open_job_of(key)? {
        let error = Error::new(
            ErrorCode::Undeliverable,
            format!("`{}` was removed; send the task to another agent", member.name),
        );
        end::finish(tx, &job, Ending::error(Outcome::Undeliverable, error.ran(job.started)))?;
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
        MemberRecord { mesh: tx.env.mesh, member: id, version: version + 1, name, description, remote, removed };
    let record = Signed::new(&record, &tx.env.key).verify(tx.env.mesh).map_err(|refusal| tx.impossible(refusal))?;
    tx.store_member(&record)?;
    let item = Item::Member(record.signed().clone());
    tx.peers()?.into_iter().try_for_each(|peer| tx.enqueue(peer, &item, None, Timestamp::MAX))
}
