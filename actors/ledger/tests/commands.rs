//! Commands on a real ledger, with no runtime: each goes in, and its answer and effects come out.

#![allow(clippy::unwrap_used)]

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    time::Duration,
};

use rhizo_ledger::{
    Command, Effect, Entropy, FleetSettings, Job, Ledger, Moment, Reader, Request, Settings, Store, Template,
    TemplateKind, UndoCall, Unsynced,
    commands::*,
    queries::{TaskFilter, TaskState},
    rules::spending::Need,
};
use rhizo_schemas::{
    Approval, ApprovalId, Decision, Digest, Error, ErrorCode, Kind, MailId, Message, Name, Outcome, SecretKey, TaskId,
    TaskOptions, TaskReport, Timestamp,
    fleet::{Allowance, Limits},
};
use serde_json::json;

struct Counter(AtomicU64);

impl Entropy for Counter {
    fn fill(&self, bytes: &mut [u8]) {
        let digest = Digest::of(&[&self.0.fetch_add(1, Ordering::Relaxed).to_le_bytes()]).to_string();
        bytes.copy_from_slice(&digest.as_bytes()[..bytes.len()]);
    }
}

/// A node's ledger on disk, with the one agent `worker`.
struct Bench {
    ledger: Ledger,
    settings: Arc<Settings>,
    fleet: Arc<FleetSettings>,
    store: Store,
    reader: Reader,
    now: Timestamp,
    /// The effects of the latest commit.
    effects: Vec<Effect>,
    folder: tempfile::TempDir,
}

fn template(name: &str) -> (String, Box<Template>) {
    let template = Template {
        kind: TemplateKind::Model,
        description: String::new(),
        input: None,
        remote: false,
        grants: BTreeMap::new(),
        folder: None,
        workspace: Default::default(),
        delegates_to: None,
        limits: Default::default(),
    };
    (name.into(), Box::new(template))
}

impl Bench {
    fn new() -> Self {
        Self::within(Limits::default())
    }

    fn within(limits: Limits) -> Self {
        let owner = SecretKey::from_seed([1; 32]);
        let mut settings = Settings::new(owner.public(), SecretKey::from_seed([2; 32]), Arc::new(Counter(0.into())));
        settings.owner = Some(owner);
        let settings = Arc::new(settings);
        let templates = [template("operator"), template("worker")].into();
        let fleet = Arc::new(FleetSettings { templates, limits, ..FleetSettings::default() });
        let folder = tempfile::tempdir().unwrap();
        let store = Store::file(&folder.path().join("ledger.db")).unwrap();
        let (ledger, _) = Ledger::open(store.clone(), settings.clone(), fleet.clone()).unwrap();
        let reader = Reader::of(&store).unwrap();
        let now = Timestamp::from(1_800_000_000_000);
        let mut bench = Self { ledger, settings, fleet, store, reader, now, effects: Vec::new(), folder };
        bench.commit(Recover { name: Name::local(), joined: None });
        bench
    }

    fn restart(&mut self) -> Recovered {
        self.ledger = Ledger::open(self.store.clone(), self.settings.clone(), self.fleet.clone()).unwrap().0;
        self.commit(Recover { name: Name::local(), joined: None })
    }

    fn commit<C: Command>(&mut self, command: C) -> C::Answer {
        let (sender, answer) = mpsc::channel();
        let mut batch = self.ledger.begin(Moment { needs_sync: C::NEEDS_SYNC, ..Moment::at(self.now) }).unwrap();
        batch.apply(Request::new(command, move |answer| sender.send(answer).unwrap())).unwrap();
        let committed = batch.commit().unwrap();
        self.effects = committed.effects;
        for answer in committed.answers {
            answer.deliver();
        }
        answer.try_recv().unwrap()
    }

    fn mail(&self, to: &str, input: &str, options: TaskOptions) -> SendMail {
        let id = MailId::new(self.now, self.settings.random());
        let request = TaskRequest::new(Sender::Operator(id), Kind::Task, to.into(), &json!(input), options);
        let key = Arc::new(self.settings.key.derive(b"operator"));
        SendMail { from: self.settings.operator, key, request: Arc::new(request), presigned: None }
    }

    fn send_with(&mut self, to: &str, input: &str, options: TaskOptions) -> Result<TaskId, Error> {
        self.commit(self.mail(to, input, options)).map(|sent| sent.task)
    }

    fn send(&mut self) -> TaskId {
        self.send_with("worker", "work", TaskOptions::default()).unwrap()
    }

    fn start(&mut self, task: TaskId) -> Option<Arc<Job>> {
        let worker =
            Worker { name: "worker".parse().unwrap(), grants: template("worker").1.authority("worker").grants };
        match self.commit(StartJob { task, worker, may_lease: true }) {
            JobStart::Started(job) => Some(job.into()),
            _ => None,
        }
    }

    fn running(&mut self) -> Arc<Job> {
        let task = self.send();
        self.start(task).unwrap()
    }

    fn finish(&mut self, task: TaskId, result: &str) {
        self.commit(FinishJob { task, ending: Ending::of(Ok(json!(result))), presigned: None });
    }

    fn state(&self, task: TaskId) -> TaskState {
        self.reader.summary(self.reader.locate(task).unwrap()).unwrap().unwrap().state
    }

    /// The report that the latest commit has for a task's sender.
    fn reported(&self) -> Option<&TaskReport> {
        self.effects.iter().find_map(|effect| match effect {
            Effect::TaskEnded { report, .. } => Some(&**report),
            _ => None,
        })
    }

    fn has_queued(&self, task: TaskId) -> bool {
        self.effects.iter().any(|effect| matches!(effect, Effect::QueueJob(job) if job.task == task))
    }

    fn begin_call(&mut self, task: TaskId, replay_safe: bool, approval: Option<ApprovalRequest>) -> CallStart {
        self.commit(BeginCall { call: payment(task), admitted: Ok(CallConditions { replay_safe, approval }) })
    }
}

fn payment(task: TaskId) -> CallId {
    CallId { root: task, task, key: "1".into(), operation: "bank.pay".into(), has_effects: true, is_resumed: false }
}

#[test]
fn a_task_is_queued_started_and_answered() {
    let mut bench = Bench::new();
    let task = bench.send();
    assert!(bench.has_queued(task));
    assert_eq!(bench.state(task), TaskState::Queued);

    assert_eq!(bench.start(task).unwrap().input, "work");
    assert_eq!(bench.state(task), TaskState::Running);

    bench.finish(task, "done");
    assert_eq!(bench.reported().unwrap().result, "done");
    assert_eq!(bench.state(task), TaskState::Ended(Outcome::Completed));
    assert!(bench.reader.audit(bench.settings.mesh).unwrap().problems.is_empty());
}

#[test]
fn a_mailbox_holds_its_limit_of_open_jobs_also_after_a_restart() {
    let mut limits = Limits::default();
    limits.mailbox = 2;
    let mut bench = Bench::within(limits);
    let is_full = |bench: &mut Bench| {
        bench
            .send_with("worker", "more", TaskOptions::default())
            .is_err_and(|error| error.code == ErrorCode::MailboxFull)
    };
    let first = bench.send();
    let second = bench.send();
    assert!(is_full(&mut bench));
    bench.finish(first, "done");
    bench.send();
    assert!(is_full(&mut bench));

    bench.restart();
    bench.finish(second, "done");
    bench.send();
    assert!(is_full(&mut bench));
    let agents = bench.reader.agents(None).unwrap();
    assert_eq!(agents.iter().find(|agent| agent.name == "worker").unwrap().open, 2);
}

#[test]
fn a_batch_is_seen_by_nobody_before_its_commit_and_is_undone_if_dropped() {
    let mut bench = Bench::new();
    let mail = bench.mail("worker", "work", TaskOptions::default());
    let mut batch = bench.ledger.begin(Moment::at(bench.now)).unwrap();
    batch.apply(Request::new(mail, |_| panic!("an answer was given without a commit"))).unwrap();
    assert!(batch.has_changes());
    // The reader has a connection of its own, so it answers while the writer is in its transaction.
    assert!(bench.reader.tasks(TaskFilter::default()).unwrap().is_empty());
    drop(batch);
    assert!(bench.restart().busy_agents.is_empty());
    assert!(bench.reader.tasks(TaskFilter::default()).unwrap().is_empty());
}

#[test]
fn a_key_sends_one_task_and_refuses_another_input() {
    let mut bench = Bench::new();
    let keyed = || TaskOptions { key: Some("k".into()), ..TaskOptions::default() };
    let task = bench.send_with("worker", "a", keyed()).unwrap();
    assert_eq!(bench.send_with("worker", "a", keyed()), Ok(task));
    assert_eq!(bench.send_with("worker", "b", keyed()).unwrap_err().code, ErrorCode::KeyConflict);
    assert_eq!(bench.reader.tasks(TaskFilter::default()).unwrap().len(), 1);
}

#[test]
fn mail_for_nobody_is_refused_and_stores_no_task() {
    let mut bench = Bench::new();
    assert_eq!(bench.send_with("wroker", "a", TaskOptions::default()).unwrap_err().code, ErrorCode::UnknownAgent);
    assert!(bench.reader.tasks(TaskFilter::default()).unwrap().is_empty());
}

#[test]
fn a_cancel_ends_the_job_and_a_late_result_changes_nothing() {
    let mut bench = Bench::new();
    let task = bench.running().task();
    bench.commit(Cancel { by: bench.settings.operator, task }).unwrap();
    assert_eq!(bench.reported().unwrap().outcome, Outcome::Cancelled);
    assert!(bench.effects.iter().any(|effect| matches!(effect, Effect::JobEnded(job) if job.task == task)));

    bench.finish(task, "late");
    assert!(bench.reported().is_none());
    assert_eq!(bench.state(task), TaskState::Ended(Outcome::Cancelled));
}

#[test]
fn a_task_expires_at_its_deadline_and_not_before() {
    let mut bench = Bench::new();
    let options = TaskOptions { timeout: Some(Duration::from_secs(60)), ..TaskOptions::default() };
    let task = bench.send_with("worker", "a", options).unwrap();
    bench.start(task).unwrap();
    bench.now = bench.now + Duration::from_secs(59);
    bench.commit(Expire);
    assert_eq!(bench.state(task), TaskState::Running);

    bench.now = bench.now + Duration::from_secs(1);
    bench.commit(Expire);
    assert_eq!(bench.reported().unwrap().error.as_ref().unwrap().code, ErrorCode::DeadlineExceeded);
}

#[test]
fn a_paused_tree_starts_nothing_until_it_is_resumed_also_after_a_restart() {
    let mut bench = Bench::new();
    let task = bench.send();
    bench.commit(Pause(task));
    bench.restart();
    assert!(bench.start(task).is_none());
    assert_eq!(bench.state(task), TaskState::Paused);

    bench.commit(Resume(task)).unwrap();
    assert!(bench.has_queued(task));
    assert!(bench.start(task).is_some());
}

#[test]
fn a_restart_wakes_only_the_agents_with_open_work() {
    let mut bench = Bench::new();
    let job = bench.running();
    assert_eq!(bench.restart().busy_agents, [job.row.id.agent]);
    bench.finish(job.task(), "done");
    assert!(bench.restart().busy_agents.is_empty());
}

#[test]
fn a_call_that_has_ended_is_answered_from_its_record() {
    let mut bench = Bench::new();
    let task = bench.running().task();
    assert!(matches!(bench.begin_call(task, false, None), CallStart::Run(None)));
    bench.commit(FinishCall { call: payment(task), end: CallEnd::ran(Ok(json!("paid"))) });
    bench.restart();
    let CallStart::Replayed(end) = bench.begin_call(task, false, None) else { panic!("it was not replayed") };
    assert_eq!(end.answer, Ok(json!("paid")));
}

#[test]
fn a_call_that_was_cut_off_runs_again_only_if_it_is_replay_safe() {
    let again = |replay_safe| {
        let mut bench = Bench::new();
        let task = bench.running().task();
        bench.begin_call(task, replay_safe, None);
        bench.restart();
        bench.begin_call(task, replay_safe, None)
    };
    assert!(matches!(again(true), CallStart::Run(None)));
    let CallStart::Ended(end) = again(false) else { panic!("it did not end") };
    assert_eq!(end.answer.unwrap_err().code, ErrorCode::OutcomeUnknown);
}

#[test]
fn a_call_waits_for_its_approval_and_runs_only_if_that_is_given() {
    let after = |decision: Decision| {
        let mut bench = Bench::new();
        let task = bench.running().task();
        let id: ApprovalId = "ab".repeat(16).parse().unwrap();
        let approval = Approval::new(id, bench.now, (task, task), vec!["worker".into()], "bank.pay".into(), json!(5));
        let request = || Some(ApprovalRequest { approval: approval.clone(), rule: None, summary: "5".into() });
        assert!(matches!(bench.begin_call(task, false, request()), CallStart::Wait(_)));
        assert_eq!(bench.reader.approvals().unwrap().len(), 1);

        bench.commit(Decide { id, decision: decision.clone(), shown: None }).unwrap();
        assert!(
            bench.effects.iter().any(|effect| matches!(effect, Effect::ApprovalChanged(changed) if *changed == id))
        );
        assert_eq!(bench.commit(Decide { id, decision, shown: None }).unwrap_err().code, ErrorCode::UnknownApproval);
        bench.begin_call(task, false, request())
    };
    assert!(matches!(after(Decision::Allow), CallStart::Run(Some(Decision::Allow))));
    let CallStart::Ended(end) = after(Decision::Deny) else { panic!("it did not end") };
    assert_eq!(end.answer.unwrap_err().may_have_run, Some(false));
}

#[test]
fn a_reservation_gets_only_the_tokens_that_are_left() {
    let mut limits = Limits::default();
    limits.tokens = 1000;
    let reserve = |input| {
        let mut bench = Bench::within(limits);
        let job = bench.running();
        let wanted = Wanted::Request(Need { input, output: 500, enough: 100, least: 100, price: None });
        bench.commit(Reserve { job, template: "worker".into(), allowance: Allowance::default(), wanted })
    };
    assert!(matches!(reserve(100), Reserved::Output(500)));
    assert!(matches!(reserve(700), Reserved::Output(300)));
    assert!(matches!(reserve(950), Reserved::Refused(error) if error.code == ErrorCode::BudgetExceeded));
}

#[test]
fn a_note_reaches_a_running_model_and_not_one_that_has_ended() {
    let mut bench = Bench::new();
    let job = bench.running();
    let steer = || Steer { task: job.task(), text: "use tabs".into() };
    assert!(matches!(bench.commit(steer()), Steered::Taken));
    assert!(json!(bench.commit(TakeNotices(job.clone()))).to_string().contains("use tabs"));
    bench.finish(job.task(), "done");
    assert!(matches!(bench.commit(steer()), Steered::TaskHasEnded));
}

#[test]
fn removing_an_agent_makes_its_tasks_undeliverable() {
    let mut bench = Bench::new();
    let spawn = Spawn { job: None, name: "helper".parse().unwrap(), template: "worker".into(), request: "r".into() };
    bench.commit(spawn).unwrap();
    let task = bench.send_with("helper", "a", TaskOptions::default()).unwrap();
    bench.commit(RemoveAgent("helper".into())).unwrap();
    assert_eq!(bench.state(task), TaskState::Ended(Outcome::Undeliverable));
}

#[test]
fn pruning_forgets_only_old_finished_trees_that_are_not_kept() {
    let mut bench = Bench::new();
    let [old, kept, open] = [(); 3].map(|()| bench.running().task());
    bench.finish(old, "done");
    bench.finish(kept, "done");
    let before = bench.now + Duration::from_secs(1);
    bench.now = bench.now + Duration::from_secs(2);
    let recent = bench.running().task();
    bench.finish(recent, "done");

    let prune = PruneTrees { after: TaskId::from_bytes([0; 16]), before, keep: Arc::new([kept].into()) };
    assert_eq!(bench.commit(prune).0, 1);
    let left: BTreeSet<_> = bench.reader.tasks(TaskFilter::default()).unwrap().iter().map(|it| it.task).collect();
    assert_eq!(left, [kept, open, recent].into());
}

fn wait(task: TaskId, signal: Option<&str>, seconds: u64) -> Wait {
    Wait { task, key: "wait".into(), signal: signal.map(String::from), delay: Some(Duration::from_secs(seconds)) }
}

fn park(task: TaskId) -> Park {
    Park { task, waits: vec!["wait".into()], timer: None }
}

#[test]
fn a_parked_job_stays_out_of_its_agent_across_a_restart_until_its_first_due_time() {
    let mut bench = Bench::new();
    let task = bench.running().task();
    let due = bench.now + Duration::from_secs(100);
    assert_eq!(bench.commit(wait(task, None, 100)), Ok(WaitState::Open(Some(due))));
    assert!(bench.commit(park(task)));
    assert!(bench.restart().busy_agents.is_empty() && bench.start(task).is_none());

    bench.now = due;
    bench.commit(Expire);
    assert!(bench.has_queued(task) && bench.start(task).is_some());
    assert_eq!(bench.commit(wait(task, None, 999)), Ok(WaitState::Elapsed));
}

#[test]
fn a_job_whose_signal_has_come_is_not_parked_and_an_abandoned_wait_gives_the_signal_back() {
    let mut bench = Bench::new();
    let task = bench.running().task();
    bench.commit(wait(task, Some("paid"), 100)).unwrap();
    let by = bench.settings.operator;
    bench.commit(SendSignal { by, job: None, key: "one".into(), task, name: "paid".into(), value: json!(7) }).unwrap();
    assert!(!bench.commit(park(task)));

    let next = || Wait { key: "next".into(), ..wait(task, Some("paid"), 0) };
    assert_eq!(bench.commit(wait(task, Some("paid"), 100)), Ok(WaitState::Signalled(json!(7))));
    assert_eq!(bench.commit(next()), Ok(WaitState::Elapsed));
    bench.commit(AbandonWait { task, key: "wait".into() });
    assert_eq!(bench.commit(next()), Ok(WaitState::Signalled(json!(7))));
}

#[test]
fn a_result_that_comes_after_the_deadline_is_compensated_and_cancelling_the_runner_skips_the_rest() {
    let mut bench = Bench::new();
    let job = bench.running();
    let task = job.task();
    for operation in ["bank.first", "bank.second", "bank.third"] {
        let call = UndoCall { operation: operation.into(), input: json!({}), retry: None };
        bench.commit(AddCompensation { task, key: operation.into(), call }).unwrap();
    }
    bench.now = job.row.deadline;
    bench.finish(task, "too late");
    assert!(bench.reported().is_none());

    let runner = bench.reader.activities().unwrap()[0].task;
    assert_eq!(bench.start(runner).unwrap().options.compensates, Some(task));
    let (number, _) = bench.commit(NextCompensation(task)).unwrap();
    bench.commit(EndCompensation { task, number, error: None });
    bench.commit(Cancel { by: bench.settings.operator, task: runner }).unwrap();
    let ended = json!(bench.reported().unwrap().compensations);
    let outcomes =
        [0, 1, 2].map(|place| format!("{} {}", ended[place]["operation"], ended[place]["outcome"]).replace('"', ""));
    assert_eq!(outcomes, ["bank.third completed", "bank.second failed", "bank.first skipped"]);
}

#[test]
fn pruning_keeps_of_a_sessions_conversation_only_what_follows_its_last_summary() {
    let mut bench = Bench::new();
    let mut options = TaskOptions::default();
    options.mail.session = Some("ann".into());
    let say = |bench: &mut Bench, words: &str| {
        let task = bench.send_with("worker", words, options.clone()).unwrap();
        let job = bench.start(task).unwrap();
        let opening = OpenConversation { job: job.clone(), task: words.into(), interrupted: String::new() };
        let messages = bench.commit(opening).unwrap().messages;
        if words == "two" {
            bench.commit(Compact { job, summary: Message::user("summary") });
        }
        bench.finish(task, "");
        messages
    };
    for words in ["one", "two", "three"] {
        say(&mut bench, words);
    }
    let everything = PruneTrees { after: TaskId::from_bytes([0; 16]), before: Timestamp::MAX, keep: Arc::default() };
    assert_eq!(bench.commit(everything).0, 3);
    assert_eq!(say(&mut bench, "four"), ["summary", "three", "four"].map(Message::user));
    let ledger = rusqlite::Connection::open(bench.folder.path().join("ledger.db")).unwrap();
    let first = ledger.query_row("SELECT min(place) FROM transcript", [], |row| row.get::<_, u32>(0));
    assert_eq!(first, Ok(2));
}

#[test]
fn a_commit_that_stores_what_was_there_still_takes_unsynced_ones_to_the_disk() {
    let mut bench = Bench::new();
    let conversation = TaskId::from_bytes([7; 16]);
    let remember = || Remember { conversation, key: "file".into(), value: "hash".into() };
    let log = bench.folder.path().join("ledger.db-wal");
    bench.commit(Unsynced(remember()));
    let before = log.metadata().unwrap().len();
    bench.commit(remember());
    // SQLite syncs its log only with a commit that adds to it.
    assert!(log.metadata().unwrap().len() > before);
}
