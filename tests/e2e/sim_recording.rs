//! A real run, recorded and replayed.

use std::time::Duration;

use rhizo::{
    Access, Agent, Context, Fleet, Tool,
    sim::{self, Fault, FaultKind},
};
use serde_json::{Value, json};

use crate::support::{
    Project,
    embedded::{Scripted, start},
    model_server::{ModelServer, answer, calls},
    wait_until,
};

const SCENARIO: &str = "tests/job/scenario.toml";

impl Project {
    /// Records the task with the key `job`, which must then replay.
    #[track_caller]
    pub(crate) fn record_job(&self) {
        self.rhizo(&["sim", "--from", "job", "--out", "tests/job"]).exits(0).prints(&format!("rhizo sim {SCENARIO}"));
    }

    /// Why the recorded job fails without any fault.
    #[track_caller]
    fn first_difference(&self) -> String {
        let failure = self.rhizo(&["sim", SCENARIO, "--json"]).exits(1).json()["failures"][0].take();
        assert_eq!(failure["faults"], json!([]));
        failure["detail"].as_str().unwrap().into()
    }
}

const LEAD: &str = "const [{text}] = await Promise.all([files.read({path: 'notes'}), files.glob({pattern: 'none'})]);
const {task: asked} = await mesh.start({to: 'writer', input: text});
const {result} = await mesh.wait({task: asked});
await files.write({path: 'one', text: result + crypto.randomUUID()});
await files.write({path: 'two', text: asked});
return {result}";

/// The head of a fleet file in which this agent has the server for its model.
fn model_agent(name: &str, server: &ModelServer) -> String {
    let url = &server.url;
    format!(
        "entry = 'lead'\n[models.m]\napi = 'openai-chat'\nname = 'x'\nbase_url = '{url}'\n[agents.{name}]\nmodel = 'm'"
    )
}

/// A script that reads, asks a model, and writes. The model reads too.
fn recorded() -> (Project, ModelServer) {
    let server = ModelServer::start([calls(&[("files_read", json!({ "path": "notes" }))]), answer("Summary")]);
    let model = model_agent("writer", &server);
    let project = Project::of_scripts(&model, &[("lead", "tools = { files = 'write' }", LEAD)]);
    project.write("notes", "Buy milk");
    project.run(&["--id", "job", "go"]).exits(0);
    project.record_job();
    (project, server)
}

#[test]
fn a_run_replays_whose_model_was_steered_away_from_a_delegate_that_never_ends() {
    let direct = ("mesh_delegate", json!({ "to": "worker", "input": "go" }));
    let in_code = ("execute", json!({ "code": "await mesh.delegate({to: 'worker', input: 'go'})" }));
    for call in [direct, in_code] {
        let server = ModelServer::start([calls(&[call]), answer("Stopped")]);
        let model = model_agent("lead", &server);
        let endless = "await files.write({path: 'began', text: ''}); await mesh.receive({name: 'never'})";
        let project = Project::of_scripts(&model, &[("worker", "tools = { files = 'write' }", endless)]);
        let _service = project.up();
        let task = project.detach(&["--id", "job", "go"]);
        wait_until(|| project.root().join("began").exists());
        assert_eq!(project.report(&["send", &task, "Stop"])["sent"], "steer");
        assert_eq!(project.report(&["wait", &task])["result"], "Stopped");
        project.record_job();
        let sweep = project.report(&["sim", SCENARIO]);
        assert!(sweep["outcomes"]["completed"].as_u64() > Some(10), "{sweep}");
    }
}

#[test]
fn a_file_that_quotes_a_steered_wait_is_not_recorded_as_one() {
    let server = ModelServer::start([calls(&[("files_read", json!({ "path": "notes" }))]), answer("Read")]);
    let project = Project::of_scripts(&model_agent("lead", &server), &[]);
    project.write("notes", "The wait was ended early, since the operator has sent you a note.");
    project.run(&["--id", "job", "go"]).exits(0);
    project.record_job();
    let recording = project.read("tests/job/recording.json");
    assert!(recording.contains("ended early") && !recording.contains("steered"), "{recording}");
}

#[test]
fn a_recorded_run_replays_without_its_files_or_its_model_and_counts_the_seeds_that_it_does_not_cover() {
    let (project, server) = recorded();
    for file in ["notes", "one", "two"] {
        std::fs::remove_file(project.root().join(file)).unwrap();
    }
    assert!(project.read(SCENARIO).contains("input = \"go\"\nresult = { result = \"Summary\" }"));
    let sweep = project.report(&["sim", SCENARIO]);
    assert!((1..60).contains(&sweep["not_covered"].as_u64().unwrap()), "{sweep}");
    assert!(sweep["outcomes"]["completed"].as_u64() > Some(20) && sweep["stand_ins"] == json!([]), "{sweep}");
    assert!(server.requests().len() == 2 && !project.root().join("one").exists());

    let from_rust = rhizo::Project::open_with_state(project.root(), project.root().join("unused")).unwrap();
    let sim = from_rust.simulation(project.root().join(SCENARIO), None).unwrap().random_faults([]);
    sim.check(0..2);
    let struck = sim.fault(Duration::from_millis(10), Fault::Next(FaultKind::FailingTool)).run(0).unwrap();
    assert!(struck.not_covered().unwrap().starts_with("the model of `writer` never learnt that `files.read` gave"));
    project.rhizo(&["sim", "--from", "job", "--out", "tests/job"]).exits(2).says("exists already");
}

#[test]
fn a_changed_script_or_grant_fails_at_the_first_step_that_differs() {
    let (project, _server) = recorded();
    let first_write = "await files.write({path: 'one', text: result + crypto.randomUUID()});\n";
    for (changed, says) in [
        (
            LEAD.replace("'notes'", "'nodes'"),
            r#"`files.read` with {"path":"nodes"}, and the recording has {"path":"notes"}"#,
        ),
        (
            LEAD.replace("input: text", "input: text + '!'"),
            r#"`writer` was sent "Buy milk!", and the recording has "Buy milk""#,
        ),
        (
            LEAD.replace("await files.write({path: 'two', text: asked});", ""),
            "ended without the recorded call `files.write`",
        ),
        (
            LEAD.replace(first_write, "").replace("return", &format!("{first_write}return")),
            "the recording first has `files.write`",
        ),
        (LEAD.replace("return", "await files.list(); return"), "`files.list` with {}, which the recording lacks"),
        (LEAD.replace("text: asked", "text: task.id"), "`lead` called `files.write` with"),
        (LEAD.replace("return {result}", "return result"), r#"gave "Summary" instead of"#),
    ] {
        project.write("lead.js", &changed);
        let difference = project.first_difference();
        assert!(difference.contains(says), "{changed}\n{difference}");
    }
    project.write("lead.js", format!("// Reworded.\n{}", LEAD.replace("asked", "sent")));
    project.rhizo(&["sim", SCENARIO, "--seeds", "5"]).exits(0);
    project.write("rhizo.toml", project.read("rhizo.toml").replace("files = 'write'", "files = 'read'"));
    assert!(project.first_difference().starts_with("`files.write` gave Denied"));
    project.write(
        "rhizo.toml",
        project.read("rhizo.toml").replace("[agents.writer]", "[agents.writer]\nfolder = 'tests'"),
    );
    project.rhizo(&["sim", "tests/job"]).exits(2).says("agents.writer.folder").says("has changed since the recording");
}

#[test]
fn a_recording_holds_no_secret_even_if_it_is_made_where_the_secret_is_unknown() {
    const SECRET: &str = "sk-very-secret";
    let server =
        ModelServer::start([calls(&[("mesh_send", json!({ "to": "operator", "text": SECRET }))]), answer(SECRET)]);
    let model = model_agent("writer", &server).replace("[agents.", "api_key_env = 'MY_KEY'\n[agents.");
    let lead = "const {text} = await files.read({path: 'notes'}); return [task.input, await mesh.delegate({to: 'writer', input: text})]";
    let project = Project::of_scripts(&model, &[("lead", "", lead)]);
    project.write("notes", format!("key: {SECRET}"));
    let ran = project.command(&["run", "--trust", "--id", "job", SECRET]).env("MY_KEY", SECRET).output().unwrap();
    assert!(ran.status.success(), "{ran:?}");
    project.record_job();
    let written = project.read(SCENARIO) + &project.read("tests/job/recording.json");
    assert!(!written.contains(SECRET) && written.contains("key: [redacted]"), "{written}");
}

#[test]
fn what_the_person_said_a_signal_and_a_failure_are_replayed() {
    let lead = "const {answer} = await user.ask({question: 'Which?'});
                const denied = await user.ask({question: 'Sure?'}).catch((error) => error.code);
                const {value} = await mesh.receive({name: 'go'});
                await mesh.compensate({operation: 'files.write', input: {path: 'undone', text: answer + denied + value}});
                await mesh.delegate({to: 'slow', timeout_ms: 50}).catch(() => null);
                throw new Error('no')";
    let project =
        Project::of_scripts("", &[("lead", "tools = { files = 'write' }", lead), ("slow", "", "await sleep(9e5)")]);
    let _service = project.up();
    project.detach(&["--id", "job", "go"]);
    let asked = |question: &str| {
        let mut id = String::new();
        crate::support::wait_until(|| {
            let waiting = project.report(&["approvals"])["approvals"][0].clone();
            id = waiting["id"].as_str().unwrap_or_default().into();
            waiting["input"]["question"] == question
        });
        id
    };
    project.rhizo(&["answer", &asked("Which?"), "blue"]).exits(0);
    project.rhizo(&["deny", &asked("Sure?")]).exits(0);
    project.rhizo(&["sim", "--from", "job", "--out", "early"]).exits(2).says("`lead` is still at work on it");
    project.rhizo(&["signal", "job", "go", "7"]).exits(0);
    project.rhizo(&["wait", "job"]).exits(1);
    project.record_job();
    project.write(SCENARIO, format!("random_faults = []\n{}", project.read(SCENARIO)));
    let replayed = project.rhizo(&["sim", SCENARIO, "--seed", "0"]).exits(0).stdout;
    assert!(replayed.contains(r#"files.write {"path":"undone","text":"blueDenied7"}, to undo"#), "{replayed}");
    project.write(SCENARIO, project.read(SCENARIO).replace("random_faults = []", ""));
    project.rhizo(&["sim", SCENARIO]).exits(0);
}

#[test]
fn a_task_that_cannot_be_recorded_or_replayed_says_why() {
    let lead = "if (task.input === 'wait') await sleep(9e5);
                if (task.input === 'time') return files.write({path: 'log', text: String(Date.now())});
                return (await files.read({path: 'large'})).text.length";
    let project = Project::of_scripts("[limits]\nrecording = '2KiB'", &[("lead", "tools = { files = 'write' }", lead)]);
    project.write("large", "x".repeat(3000));
    let record = |key: &str| project.rhizo(&["sim", "--from", key, "--out", key]);
    project.run(&["--id", "much", "read"]).exits(0);
    record("much").exits(2).says("took more than `limits.recording`");
    assert_eq!(project.ledger().query_row("SELECT count(*) FROM recorded", [], |row| row.get::<_, u32>(0)).unwrap(), 0);
    project.run(&["--id", "late", "--timeout", "50ms", "wait"]);
    record("late").exits(2).says("was cancelled or ran out of time");
    record("absent").exits(2).says("no task has this id or key");
    assert!(!project.root().join("much").exists());

    project.run(&["--id", "timed", "time"]).exits(0);
    record("timed").exits(1).prints("it does not replay: `lead` called `files.write` with");
    let mut recording: Value = serde_json::from_str(&project.read("timed/recording.json")).unwrap();
    recording["task"]["calls"][0].as_object_mut().unwrap().remove("input");
    project.write("timed/recording.json", format!("\u{feff}{recording:#}").replace('\n', "\r\n"));
    project.rhizo(&["sim", "timed/scenario.toml", "--seeds", "5"]).exits(0);
}

#[tokio::test]
async fn an_embedded_fleets_task_replays_without_its_tools_and_shows_a_blind_retry() {
    let fleet = |pay: Tool| {
        let payer = Agent::handler("payer", async |cx: Context, cents: u32| {
            cx.delegate("a", "Plan").await?;
            match cx.call::<String>("t.pay", cents).await {
                Err(_) => cx.call("t.pay", cents).await,
                paid => paid,
            }
        });
        Fleet::new().tool(pay).agent(payer.grant("t", Access::Write).replay_safe()).agent(Scripted::new([]).agent())
    };
    let mesh = start(fleet(Tool::new("t.pay", "", async |_, _: u32| Ok("receipt 81")))).await;
    let task = mesh.delegate("payer", 5).start().await.unwrap();
    assert_eq!(task.result::<String>().await.unwrap(), "receipt 81");
    let saved = json!(mesh.records().recording(task.id()).unwrap()).to_string();

    let unreachable =
        Tool::new("t.pay", "", async |_, _: u32| -> Result<(), rhizo::Error> { panic!("it is recorded") });
    let sim = sim::new(fleet(unreachable)).replay(serde_json::from_str(&saved).unwrap());
    sim.check(0..50);
    let mut confirmed: Value = serde_json::from_str(&saved).unwrap();
    confirmed["tools"]["t.pay"]["confirm"] = true.into();
    let unasked = sim.clone().replay(serde_json::from_value(confirmed).unwrap()).sweep(0..1).unwrap();
    assert!(unasked.failures[0].violation.detail.ends_with("in the recording it needed a person"));
    let once = sim.invariant("once", |run| if run.effects("t.pay").len() > 1 { Err("twice".into()) } else { Ok(()) });
    assert_eq!(once.sweep(0..50).unwrap().failures[0].violation.invariant, "once");
}
