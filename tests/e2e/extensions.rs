//! What an extension can do with each capability and without it, and methods.

use serde_json::{Value, json};

use crate::support::{
    Project,
    model_server::{ModelServer, answer, calls, failure},
    wait_until,
};

pub(crate) const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/extensions");
const EVAL: &str = "return await (async () => {}).constructor(task.input)()";

impl Project {
    /// Installs one, and enables it with these further arguments.
    pub(crate) fn extend(&self, source: &str, args: &[&str]) {
        let name = self.report(&["extension", "add", source])["name"].as_str().unwrap().to_owned();
        self.report(&[&["extension", "enable", &name, "--yes"], args].concat());
    }

    fn extend_with(&self, manifest: &str, main: &str, args: &[&str]) {
        self.write("ext/extension.toml", format!("name = 'ext'\n{manifest}"));
        self.write("ext/main.js", main);
        self.extend("ext", args);
    }
}

pub(crate) fn with_model(server: &ModelServer) -> Project {
    let model = format!(
        "[models.m]\napi = 'openai-chat'\nbase_url = '{}'\nname = 'm'\n[agents.a]\nmodel = 'm'\ntools.files = 'write'",
        server.url
    );
    Project::of_scripts(&model, &[("other", "", EVAL)])
}

#[test]
fn each_call_works_with_its_capability_and_is_denied_without() {
    let manifest = "capabilities = ['run_tools', 'state', 'timers', 'attention', 'send', 'projection', 'files']\ntools.eval.description = ''";
    for (capability, call, with) in [
        ("state", "await rhizo.state.set({key: 'k', value: [1]}); return rhizo.state.get({key: 'k'})", json!([1])),
        ("timers", "return rhizo.timers.set({name: 't', after_ms: 9e9})", json!(null)),
        ("attention", "return rhizo.notify({text: 'look'})", json!(null)),
        ("send", "return rhizo.send({text: 'hi'})", json!({ "sent": true })),
        ("projection", "return rhizo.status({text: 'fine'})", json!(null)),
        ("files", "return (await files.read({path: 'a.js'})).text", json!(EVAL)),
        ("run_tools", "return 1", json!(1)),
    ] {
        let project = Project::of_scripts("", &[("a", "", EVAL), ("b", "", EVAL)]);
        let main = "export default { tools: { eval: ({code}) => (async () => {}).constructor(code)() } }";
        let eval = |agent: &str, code: &str| {
            project.run(&["--to", agent, &format!("return ext.eval({})", json!({ "code": code }))])
        };
        project.extend_with(&manifest.replace(&format!("'{capability}'"), "'prompt'"), main, &["--agent", "a"]);
        eval("a", call).fails("Denied");
        project.extend_with(manifest, main, &[]);
        assert_eq!(eval("a", call).result(), with, "{capability}");
        eval("b", call).fails("Denied");
        match capability {
            "attention" => drop(project.decide("approve", &project.inbox(1)[0], &[]).exits(0)),
            "projection" => {
                assert!(project.rhizo(&["ps"]).stdout.contains("ext        fine"));
                project.report(&["extension", "disable", "ext"]);
                assert_eq!(project.report(&["ps"])["extensions"], json!([]));
            }
            "files" => ["files.write({path: 'x', text: ''})", "mesh.members()"]
                .into_iter()
                .for_each(|call| drop(eval("a", &format!("await {call}")).fails("Denied"))),
            _ => {}
        }
        project.inbox(0);
    }
}

#[test]
fn the_task_list_survives_compaction_and_follow_ups_given_its_capabilities() {
    for without in ["send", "prompt,compaction_handoff,commands"] {
        let overflow = failure(400, "", "context_length_exceeded");
        let server = ModelServer::start([
            calls(&[("todo_add", json!({ "steps": ["paint"] }))]),
            overflow,
            answer("A summary."),
            answer("ok"),
            answer("ok"),
        ]);
        let (project, has_all) = (with_model(&server), without == "send");
        project.extend(&format!("{EXAMPLES}/todo"), &["--without", without]);
        project.run(&["--id", "k", "go"]).exits(0);
        project.run(&["--continue", "k"]).exits(0);
        let has_list = |request: usize, message: usize| {
            server.requests()[request]["messages"][message].to_string().contains("1. [ ] paint")
        };
        assert_eq!([has_list(3, 0), has_list(3, 1), has_list(4, 0)], [false, has_all, has_all]);
        let shown = project.rhizo(&["extension", "run", "todo", "show", "--trust"]);
        assert_eq!(
            [shown.stdout.contains("1. [ ] paint"), !shown.stderr.contains("lacks the capability `commands`")],
            [has_all; 2]
        );
    }
}

#[test]
fn a_timer_fires_once_after_a_kill() {
    let project = Project::of_scripts("", &[("a", "", EVAL)]);
    let service = project.up();
    project.extend(&format!("{EXAMPLES}/todo"), &[]);
    project.run(&["await todo.add({steps: ['paint'], remind_ms: 1000})"]).exits(0);
    drop(service);
    let _service = project.up();
    let notice = project.inbox(1).remove(0);
    assert!(notice["kind"] == "notice" && notice["input"]["text"].as_str().unwrap().ends_with("1. [ ] paint"));
    assert_eq!(project.ledger().query_row("SELECT count(*) FROM alarms", [], |row| row.get::<_, u32>(0)), Ok(0));
}

#[test]
fn one_that_throws_or_loops_is_reported_changes_nothing_and_the_agent_goes_on() {
    let server = ModelServer::with(|_| answer("ok"));
    let project = with_model(&server);
    let manifest = "capabilities = ['prompt', 'settled', 'send', 'state', 'commands']\ncommands.keys = ''";
    for (hooks, report, requests) in [
        (
            "async prompt() { await rhizo.state.set({key: 'k', value: 1});\nthrow new Error('oops') }",
            "failed in `prompt`: Error: oops (line 2)",
            1,
        ),
        ("settled() { for (;;); }", "failed in `settled`: it computed for more than 2 seconds", 1),
        ("settled: () => rhizo.send({text: 'again'})", "16 notes for one task", 17),
    ] {
        project.extend_with(
            manifest,
            &format!("export default {{ {hooks}, commands: {{ keys: () => rhizo.state.list() }} }}"),
            &[],
        );
        let before = server.requests().len();
        assert_eq!(
            (project.run(&["go"]).says(report).result(), server.requests().len() - before),
            (json!("ok"), requests)
        );
        assert_eq!(project.report(&["extension", "run", "ext", "keys", "--trust"])["result"], json!([]));
    }
}

#[test]
fn a_method_is_only_recommended_by_a_file_and_once_chosen_has_the_plan_reviewed() {
    let planning = || calls(&[("files_write", json!({ "path": "PLAN.md", "text": "1. Paint" }))]);
    let server = ModelServer::start([
        answer("plain"),
        answer("hasty"),
        planning(),
        answer("done"),
        answer("checked"),
        answer("unsettled"),
    ]);
    let project = with_model(&server);
    project
        .write("rhizo.toml", project.read("rhizo.toml").replace("model = 'm'", "model = 'm'\nmethod = 'plan-review'"));
    project.run(&["--method", "plan-review", "go"]).exits(2);
    project.extend(&format!("{EXAMPLES}/plan-review"), &[]);
    assert_eq!(project.run(&["go"]).says("rhizo extension enable plan-review --agent a").result(), "plain");
    assert_eq!(project.run(&["--method", "plan-review", "go"]).result(), "checked");
    let last =
        server.requests()[4]["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap().to_owned();
    assert!(last.starts_with("Note from the extension plan-review:\nCheck your work") && last.ends_with("1. Paint"));
    assert_eq!(
        project.ledger().query_row("SELECT count(*) FROM extension_state", [], |row| row.get::<_, u32>(0)),
        Ok(0)
    );

    project.extend(&format!("{EXAMPLES}/plan-review"), &["--agent", "a", "--without", "settled"]);
    let adopted = project.run(&["go"]);
    assert!(!adopted.stderr.contains("recommends") && adopted.result() == "unsettled");
    let revision = project.report(&["extension", "list"])["extensions"][0]["enabled"]["revision"].take();
    std::fs::write(
        project.home().join("extensions/revisions").join(revision.as_str().unwrap()).join("main.js"),
        "export default {}",
    )
    .unwrap();
    assert!(project.run(&["go"]).fails("InvalidConfig").contains("have been changed"));
    assert_eq!(project.run(&["--to", "other", "return 1"]).says("cannot be loaded").result(), 1);
}

#[test]
fn a_method_is_deactivated_after_its_workspace_is_released_however_its_task_ends() {
    let project = Project::of_scripts("", &[("a", "workspace = 'fresh'", EVAL)]);
    project.extend_with(
        "method = true",
        "export default { activate: () => console.log('on'), deactivate: () => console.log('off') }",
        &["--agent", "a"],
    );
    let _service = project.up();
    let order = || -> Vec<Value> {
        let events = project.report(&["trace"])["events"].as_array().unwrap().clone();
        events
            .iter()
            .filter_map(|it| it.get("text").or(it.get("event").filter(|name| *name == "workspace_released")))
            .cloned()
            .collect()
    };
    project.run(&["throw 1"]).exits(1);
    assert_eq!(order(), ["on\n", "workspace_released", "off\n"]);
    let task = project.detach(&["await user.ask({question: '?'})"]);
    project.inbox(1);
    project.report(&["cancel", &task]);
    wait_until(|| order() == ["on\n", "workspace_released", "off\n"]);
}

#[test]
fn the_simulator_catches_timers_that_a_restart_forgets() {
    use rhizo::sim::{self, Fault, SimTask};
    use rhizo_ledger::defects::{Defect, plant};
    let manifest = rhizo_schemas::fleet::Source::new("", "name = 'ext'").parse().unwrap().value;
    let main = "export default { settled: () => rhizo.timers.set({name: 't', after_ms: 5000}) }";
    let capabilities = [rhizo_schemas::Capability::Settled, rhizo_schemas::Capability::Timers].into();
    let extension = rhizo_actors::Extension {
        name: "ext".into(),
        code: Ok((manifest, main.into())),
        is_method: false,
        capabilities,
        agents: None,
    };
    let fleet = rhizo::Fleet::new().agent(rhizo::Agent::script("a", "1"));
    let fleet = rhizo_actors::assembly::with_extension(fleet, extension);
    let second = std::time::Duration::from_secs(1);
    let sim = sim::new(fleet)
        .node("n", ["a"])
        .task(SimTask::new("a", 0))
        .random_faults([])
        .fault(second, Fault::Crash { node: "n".into(), lasting: second });
    assert_eq!(sim.run(0).unwrap().violation(), None);
    plant(Some(Defect::ForgetTimers));
    assert_eq!(sim.run(0).unwrap().violation().unwrap().detail, "the timer `t` of `ext` never fired");
}
