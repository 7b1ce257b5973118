//! The operator's handle on a running node.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use rhizo_ledger::{
    Denial, Reader,
    commands::{
        AcceptRollback, Attend, ChargeInterrupted, Decide, DeleteSession, DescribeNode, EnrolNode, FindAgent,
        GreetNode, InDoubt, IssueTicket, Member, MembersFor, NoteShutdown, Occasion, Pause, Presence, PruneLeftovers,
        PruneMail, PruneTrees, Reconfigure, Recover, RefuseNode, RemoveAgent, ReportOf, Resume, RevokeNode,
        RosterAfter, SetRoster, Spawn, Steer, Steered, TakeDenials, TakeRoster,
    },
};
use rhizo_schemas::{
    Approval, Capability, Error, ErrorCode, Frame, Greeting, Kind, Live, LiveVersion, Name, NodeId, Refusal, Roster,
    RosterNode, SecretKey, Signed, TaskId, TaskOptions, TaskReport, Ticket, Timestamp, Verdict, fleet::Access,
    text::suggest,
};
use serde::Serialize;
use serde_json::Value;

use super::{Deltas, Events, NodeConfig, TaskText, config::all_modules, operator::OperatorMail};
use crate::{
    actors::{NodeActor, flush_notifications, refuse_frame, spawn_root},
    catalog::Catalog,
    extensions::{Invocation, invoke},
    fleet::{Fleet, Module, Profile, assembly},
    handles::{Delegation, Recipient, Sender, Task},
    runtime::{ActiveFleet, Env, NodeMsg, RouterMsg},
    session::GRACE,
};

/// How long a shutdown waits for hooks. What they have not taken by then, they get after the next start.
const NOTIFYING: Duration = Duration::from_secs(5);

/// A running node. Clones are handles on the same one, which runs until it is stopped or killed.
#[derive(Clone)]
pub struct Node {
    env: Arc<Env>,
    operator: Arc<OperatorMail>,
    /// The agents of the fleet that live here, unless all do.
    hosts: Option<Arc<BTreeSet<String>>>,
}

/// Starting and stopping.
impl Node {
    /// Starts the actors on the current tokio runtime, and recovers from the ledger.
    pub async fn start(config: NodeConfig) -> Result<Self, Error> {
        let unsound = |refusal| {
            Error::new(ErrorCode::StorageFailed, format!("the roster that this node joined with is refused: {refusal}"))
        };
        let joined = config.roster.clone().map(|roster| roster.verify(config.mesh)).transpose().map_err(unsound)?;
        let recover = Recover { name: config.name.clone(), joined };
        let hosts = config.hosts.clone().map(Arc::new);
        let env = Arc::new(config.into_env()?);
        let restoring = env.clone();
        // Queued before the actors exist, so it is the first thing that the ledger does.
        let recovering = env.commit_then(recover, move |recovered| {
            restoring.providers.restore(recovered.outages, restoring.clock.now());
            recovered.busy_agents
        });
        let root = spawn_root(&env, NodeActor::default()).await?;
        let busy = recovering.await?;
        let _ = root.cast(NodeMsg::Wake([vec![env.settings.operator.key], busy].concat()));
        Ok(Self { operator: Arc::new(OperatorMail(env.clone())), env, hosts })
    }

    /// This node's key.
    pub fn id(&self) -> NodeId {
        self.env.settings.node
    }

    /// A view of the node's ledger, for which its writer never waits.
    pub fn reader(&self) -> &Reader {
        &self.env.reader
    }

    /// Puts another fleet in force, in one commit. A session that is running goes on as the agent that it began as.
    pub async fn reconfigure(&self, fleet: Fleet, built_ins: Vec<Module>) -> Result<(), Error> {
        assembly::check(&fleet, self.env.ports.engine.is_some())?;
        // Sessions that are running may still show the old secrets.
        self.env.change_redactor(|redactor| redactor.add_secrets_of(fleet.redactor()));
        let modules = all_modules(&fleet, built_ins);
        let operator = self.env.fleet().templates[Name::operator().as_str()].clone();
        let fleet = ActiveFleet::new(fleet, self.hosts.as_deref(), operator);
        let env = self.env.clone();
        let committing = self.env.commit_then(Reconfigure(fleet.settings.clone()), move |()| {
            env.library.replace(modules);
            env.set_fleet(fleet);
        });
        committing.await
    }

    /// Starts nothing new, gives running calls and handlers `grace` to end, stops, and closes the modules' sources.
    ///
    /// The error is that of a node which had already stopped by itself.
    pub async fn stop(&self, grace: Duration) -> Result<(), Error> {
        let env = &self.env;
        env.grace_ends.get_or_init(|| env.clock.now() + grace);
        env.draining.cancel();
        env.shutdown_guards.close();
        let _ = tokio::time::timeout(grace, env.shutdown_guards.wait()).await;
        let _ = tokio::time::timeout(NOTIFYING, flush_notifications(env)).await;
        env.submit(NoteShutdown(env.writer.signals.running()));
        let flushed = env.commit(ChargeInterrupted).await;
        self.kill();
        env.library.close(GRACE).await;
        flushed.or_else(|error| if error == shut_down() { Ok(()) } else { Err(error) })
    }

    /// Stops at once, as a crash would.
    pub fn kill(&self) {
        self.env.halt(shut_down());
    }

    /// Resolves when the node has stopped, with the reason.
    pub async fn stopped(&self) -> Error {
        self.env.halted.cancelled().await;
        self.env.stopped()
    }
}

/// Tasks.
impl Node {
    /// Prepares a task from the operator.
    pub fn delegate<I: Serialize, R: Recipient<I>>(&self, to: R, input: I) -> Delegation<R::Output> {
        Delegation::new(self.sender(), to.into_name(), &input)
    }

    /// Prepares a task whose options are known already, such as one from the command line.
    pub fn delegate_with(&self, to: String, input: &Value, options: TaskOptions) -> Delegation {
        Delegation::with_options(self.sender(), to, input, options)
    }

    /// Prepares one pass with an agent's tools, or with the operator's.
    pub fn exec(&self, agent: Option<&str>, source: &str) -> Delegation {
        let mut options = TaskOptions::default();
        options.mail.exec = true;
        self.delegate_with(agent.map_or_else(|| Name::operator().to_string(), str::to_owned), &source.into(), options)
    }

    /// A handle on a task that the operator sent earlier.
    pub fn task(&self, id: TaskId) -> Task {
        Task::new(self.sender(), id)
    }

    fn sender(&self) -> Sender {
        Sender::Operator(self.operator.clone())
    }

    /// Waits for the outcome of any task that this node has sent.
    pub async fn outcome(&self, task: TaskId) -> Result<TaskReport, Error> {
        match self.task(task).wait().await {
            Err(error) if error.code == ErrorCode::UnknownTask => {}
            own => return own,
        }
        let has_ended = || self.env.read(move |reader| Ok(if reader.is_open(task)? { None } else { Some(()) }));
        let report = || self.env.query(ReportOf { task, sender: None });
        let mut found = report().await?;
        if found == Ok(None) {
            self.env.when_logged(has_ended).await?;
            found = report().await?;
        }
        let message = format!("{task} is no task that this node has sent, or it has been pruned");
        found.ok().flatten().ok_or_else(|| Error::new(ErrorCode::UnknownTask, message))
    }

    /// Sends a note from the operator. It is the root of whatever it sets off.
    pub async fn note(&self, to: &str, text: &str) -> Result<TaskId, Error> {
        self.operator.post(Kind::Note, to.into(), &text.into(), TaskOptions::default()).await
    }

    /// Gives the model of an open task a note to read before it ends. Returns false if the task has ended.
    pub async fn steer(&self, task: TaskId, text: &str) -> Result<bool, Error> {
        let text = self.env.redactor().text(text.into());
        let attempt = || async {
            match self.env.commit(Steer { task, text: text.clone() }).await? {
                Steered::Taken => Ok(Some(true)),
                Steered::TaskHasEnded => Ok(Some(false)),
                Steered::TaskIsEnding => Ok(None),
                Steered::Refused(error) => Err(error),
            }
        };
        self.env.when_logged(attempt).await
    }

    /// Lets a paused or held tree go on.
    pub async fn resume(&self, root: TaskId) -> Result<(), Error> {
        self.env.commit(Resume(root)).await?
    }

    /// Keeps a tree from starting anything until it is resumed, also after a restart.
    pub async fn pause(&self, root: TaskId) -> Result<(), Error> {
        self.env.commit(Pause(root)).await
    }

    /// Waits until a tree has no open work on this node, and holds no workspace. Its notes can outlast its root.
    pub async fn quiet(&self, root: TaskId) -> Result<(), Error> {
        let look = || {
            let methods: Vec<String> = self.env.fleet().loaded_extensions().map(|it| it.name.clone()).collect();
            self.env.read(move |reader| Ok(if reader.is_quiet(root, &methods)? { Some(()) } else { None }))
        };
        self.env.when_logged(look).await
    }

    /// Follows the event log from its start.
    pub fn events(&self) -> Events {
        Events::new(self.env.clone(), None, 0)
    }

    /// Follows what models write from now on.
    pub fn deltas(&self) -> Deltas {
        Deltas::new(self.env.clone())
    }

    /// What the tasks of one tree, or of all, are doing. It waits for a moment that is not the one already `seen`.
    pub async fn live(&self, root: Option<TaskId>, seen: Option<LiveVersion>) -> Result<Live, Error> {
        let env = &self.env;
        loop {
            let logged = env.writer.signals.logged.notified();
            let changed = env.board.changed.notified();
            let version = LiveVersion { last_event: env.read(Reader::last_event).await?, changes: env.board.changes() };
            if seen != Some(version) {
                return Ok(Live::new(version, env.board.tasks(root, &env.redactor())));
            }
            tokio::select! {
                biased;
                () = env.halted.cancelled() => {}
                () = logged => {}
                () = changed => {}
            }
        }
    }

    /// Follows the text of any task that this node has sent.
    pub fn text(&self, task: TaskId) -> TaskText {
        let node = self.clone();
        TaskText::new(&self.env, task, Box::pin(async move { node.outcome(task).await }))
    }

    /// Deletes the keyed session with this id, unless it has an open task.
    pub async fn delete_session(&self, id: TaskId) -> Result<(), Error> {
        self.env.commit(DeleteSession(id)).await?
    }

    /// Forgets each tree, but those to `keep`, that has been finished for this long. Returns how many tasks that was.
    pub async fn prune(&self, age: Duration, keep: BTreeSet<TaskId>) -> Result<u64, Error> {
        let age = age.as_millis().try_into().unwrap_or(u64::MAX);
        let before = Timestamp::from(self.env.clock.now().millis().saturating_sub(age));
        let keep = Arc::new(keep);
        let mut pruned = 0;
        let mut next_root = Some(TaskId::from_bytes([0; 16]));
        while let Some(after) = next_root {
            let (tasks, last) = self.env.commit(PruneTrees { after, before, keep: keep.clone() }).await?;
            pruned += tasks;
            next_root = last;
        }
        let mut next_mail = Some(0);
        while let Some(after) = next_mail {
            next_mail = self.env.commit(PruneMail { after, before }).await?;
        }
        self.env.commit(PruneLeftovers(before)).await?;
        Ok(pruned)
    }

    /// Ends the hold that follows a restore from a backup. `in_doubt` is needed if any held work may have been done.
    pub async fn accept_rollback(&self, in_doubt: Option<InDoubt>, force: bool) -> Result<(), Error> {
        self.env.commit(AcceptRollback { in_doubt, force }).await?
    }
}

/// Agents, their tools and the inbox.
impl Node {
    /// The agents that the operator can give tasks.
    pub async fn members(&self) -> Result<Vec<Member>, Error> {
        self.env.query(MembersFor(self.env.settings.operator.key)).await
    }

    /// Creates an agent like `template`, once for each request id.
    pub async fn spawn(&self, name: &str, template: &str, request_id: &str) -> Result<(), Error> {
        let spawn = Spawn { job: None, name: name.parse()?, template: template.into(), request: request_id.into() };
        self.env.commit(spawn).await?
    }

    /// Removes an agent of this node, and those that it spawned.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        self.env.commit(RemoveAgent(name.into())).await?
    }

    /// Adds a module, or replaces the one with its id. Running passes keep what they had.
    pub fn install(&self, module: Module) -> Result<(), Error> {
        for secret in &module.secrets {
            self.env.change_redactor(|redactor| redactor.add_secret(secret.clone()));
        }
        self.env.library.install(module)
    }

    /// The command that prepares the workspaces of one of the fleet's agents.
    pub fn setup_of(&self, agent: &str) -> Vec<String> {
        self.env.fleet().templates.get(agent).map(|agent| agent.setup.clone()).unwrap_or_default()
    }

    /// The operations that an agent may call, or all that there are.
    pub async fn catalog(&self, agent: Option<&str>) -> Result<Catalog, Error> {
        let mut viewer: Option<Arc<Profile>> = None;
        if let Some(name) = agent {
            let principal = self.env.query(FindAgent(name.into())).await??;
            viewer = principal.and_then(|principal| self.env.fleet().profile(principal)).map(Arc::new);
        }
        let is_granted = |module: &Module| viewer.as_ref().is_none_or(|it| it.access_to(module) > Access::None);
        Ok(Catalog::new(self.env.snapshot(is_granted).await, viewer))
    }

    /// Runs a command of an extension's, and returns its result.
    pub async fn command(&self, name: &str, command: &str, args: Vec<String>) -> Result<Value, Error> {
        let invalid = |message| Err(Error::new(ErrorCode::InvalidInput, message));
        let fleet = self.env.fleet();
        let Some(extension) = fleet.extensions.iter().find(|it| it.name == name) else {
            return invalid(format!("no extension `{name}` is enabled; see `rhizo extension list`"));
        };
        extension.require(Capability::Commands)?;
        if let Ok((manifest, _)) = &extension.code
            && !manifest.commands.contains_key(command)
        {
            let advice = suggest(command, manifest.commands.keys().map(Name::as_str));
            return invalid(format!("`{name}` has no command `{command}`; {advice}"));
        }
        let path = &["commands", command];
        let args = vec![args.into()];
        invoke(&self.env, Invocation { extension, occasion: Occasion::Operator, path, args, call_files: None }).await
    }

    /// What waits for a person, oldest first.
    pub async fn approvals(&self) -> Result<Vec<Approval>, Error> {
        self.env.read(Reader::approvals).await
    }

    /// Ends an approval with the operator's decision.
    pub async fn decide(&self, decision: Decide) -> Result<(), Error> {
        self.env.decide(decision).await
    }

    /// Says whether a person can be asked about a tree's calls.
    pub async fn attend(&self, root: TaskId, presence: Presence) -> Result<(), Error> {
        self.env.commit(Attend { root, presence }).await
    }

    /// Takes the list of what a tree was denied because nobody could be asked.
    pub async fn take_denials(&self, root: TaskId) -> Result<Vec<Denial>, Error> {
        self.env.commit(TakeDenials(root)).await
    }
}

/// What a transport asks of its node, and what the owner decides of other nodes.
impl Node {
    /// Takes a frame from the transport. Returns each item's verdict, once that is committed.
    pub async fn receive(&self, frame: &[u8]) -> Result<Vec<Verdict>, Error> {
        match Frame::decode(frame) {
            Ok(frame) => self.env.router.ask(&self.env, |reply| RouterMsg::Arrived(frame.clone(), reply)).await,
            Err(refusal) => refuse_frame(&self.env, refusal).await,
        }
    }

    /// Says that there is a new way to this node, so that what waits for it goes at once.
    pub fn reached(&self, peer: NodeId) {
        self.env.router.cast(RouterMsg::Reached(peer));
    }

    /// The roster in force, once it is newer than this epoch.
    pub async fn roster_after(&self, epoch: u32) -> Result<Signed<Roster>, Error> {
        loop {
            let changed = self.env.writer.signals.roster_changed.notified();
            if let Some(roster) = self.env.query(RosterAfter(epoch)).await? {
                return Ok(roster);
            }
            self.env.halted.run_until_cancelled(changed).await;
        }
    }

    /// Puts a roster in force if it is the owner's and is newer.
    pub async fn take_roster(&self, roster: Signed<Roster>) -> Result<(), Error> {
        let Ok(roster) = self.env.settings.verifier.verify(roster) else { return Ok(()) };
        self.env.commit(TakeRoster(roster)).await
    }

    /// Answers the greeting of a node whose key the transport has seen proved, or of one behind a broker.
    pub async fn greet(&self, peer: Option<NodeId>, greeting: Greeting) -> Result<Greeting, Error> {
        match (greeting, peer) {
            (Greeting::Hello { roster, addresses }, Some(node)) => {
                self.take_roster(roster).await?;
                self.env.commit(GreetNode { node, addresses }).await
            }
            (Greeting::Join(asked), _) => match asked.verify(self.env.settings.mesh) {
                Ok(asked) if peer.is_none_or(|peer| peer == asked.node.id) => self.env.commit(EnrolNode(asked)).await,
                Ok(_) => self.refuse(peer, Refusal::BadSignature).await,
                Err(refusal) => self.refuse(peer, refusal).await,
            },
            _ => self.refuse(peer, Refusal::Malformed).await,
        }
    }

    /// Logs what a transport has refused. Returns what to answer.
    pub async fn refuse(&self, peer: Option<NodeId>, reason: Refusal) -> Result<Greeting, Error> {
        self.env.commit(RefuseNode { node: peer, reason }).await
    }

    /// Replaces the mesh's nodes. Only the owner's node can.
    pub async fn set_roster(&self, nodes: Vec<RosterNode>) -> Result<(), Error> {
        self.env.commit(SetRoster(nodes)).await?
    }

    /// On the owner's node, has the roster say what that node is called and where it listens.
    pub async fn describe(&self, name: Name, addresses: Vec<String>) -> Result<(), Error> {
        self.env.commit(DescribeNode { name, addresses }).await?
    }

    /// Issues a ticket that leads to these addresses.
    pub async fn invite(&self, addresses: Vec<String>, valid_for: Duration) -> Result<Ticket, Error> {
        let settings = &self.env.settings;
        let expires = self.env.clock.now() + valid_for;
        let ticket = Ticket { mesh: settings.mesh, node: settings.node, addresses, expires, seed: settings.random() };
        self.env.commit(IssueTicket { key: SecretKey::from_seed(ticket.seed).public(), expires }).await??;
        Ok(ticket)
    }

    /// Removes a node for good. Only the owner's node can.
    pub async fn revoke(&self, name: &str) -> Result<(), Error> {
        self.env.commit(RevokeNode(name.into())).await?
    }
}

fn shut_down() -> Error {
    Error::new(ErrorCode::Stopped, "the mesh was shut down; open tasks go on when it is started again")
}
