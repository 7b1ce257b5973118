//! `rhizo sim`, and the scenarios that ship with Rhizo.

use crate::support::{Project, Ran, model_server::ModelServer};

fn scenario(name: &str) -> String {
    format!("{}/simulations/scenarios/{name}.toml", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn a_short_sweep_of_each_scenario_is_clean() {
    let project = Project::new();
    for name in [
        "fan-out",
        "deep-chain",
        "partition",
        "member-removed",
        "hostile-member",
        "refund",
        "model",
        "approvals",
        "extension",
        "durable",
    ] {
        let sweep = project.rhizo(&["sim", &scenario(name), "--seeds", "25", "--json"]).exits(0).json();
        assert!(sweep["seeds"] == 25 && sweep["faults"].as_object().unwrap().len() >= 7, "{name}: {sweep}");
    }
    assert!(!project.has_state());
}

#[test]
fn the_naive_refund_is_caught_and_the_printed_command_replays_it() {
    let project = Project::new();
    let first =
        project.rhizo(&["sim", &scenario("refund-naive"), "--seeds", "20", "--json"]).exits(1).json()["failures"][0]
            .take();
    assert_eq!(
        (&first["invariant"], first["faults"].as_array().unwrap().len()),
        (&"no refund is paid twice".into(), 1)
    );

    let replay = first["replay"].as_str().unwrap();
    let report = Ran::from(
        project.program("sh", &["-c", &replay.replacen("rhizo", "\"$0\"", 1), crate::support::RHIZO]).output().unwrap(),
    )
    .exits(1)
    .stdout;
    for part in ["detail", "replay", "timeline", "mermaid"] {
        assert!(report.contains(first[part].as_str().unwrap()), "{part} in {report}");
    }
    assert!(
        report.contains("\n\nFaults")
            && report.contains("sequenceDiagram")
            && report.contains("payer: bank.refund {\"order\":")
    );
}

#[test]
fn a_plain_fleet_file_runs_under_the_default_faults_with_one_hash_for_a_seed() {
    let project = Project::new();
    project.rhizo(&["init", "--scripts"]).exits(0);
    project.rhizo(&["sim", "rhizo.toml", "--seeds", "5"]).exits(0).prints("Stand-ins: the task");
    let hash = |seed| {
        project.rhizo(&["sim", "rhizo.toml", "--task", "*.toml", "--seed", seed, "--json"]).exits(0).json()["trace_hash"].take()
    };
    assert!(hash("1") == hash("1") && hash("1") != hash("2"));
    assert!(
        project
            .rhizo(&["sim", "rhizo.toml", "--task", "", "--seeds", "10"])
            .exits(0)
            .stdout
            .ends_with("10 seeds passed\n")
    );
}

#[test]
fn a_simulation_touches_nothing_real() {
    let server = ModelServer::start([]);
    let model =
        format!("[models.m]\napi = 'openai-chat'\nname = 'x'\nbase_url = '{}'\n[agents.lead]\nmodel = 'm'", server.url);
    let worker =
        "await files.write({path: 'made', text: ''}); return (await shell.run({command: 'touch made'})).exit_code";
    let project = Project::of_scripts(&model, &[("worker", "tools = { files = 'write', shell = 'write' }", worker)]);
    let run = |text: &str| {
        project.write("s.toml", format!("fleet = 'rhizo.toml'\n{text}"));
        project.rhizo(&["sim", "s.toml", "--seeds", "5", "--json"])
    };
    let stand_ins = |ran: Ran| ran.exits(0).json()["stand_ins"].to_string();
    assert!(stand_ins(run("[[tasks]]\ninput = 'go'")).contains("the model of `lead`"));
    assert_eq!(stand_ins(run("[[tasks]]\nto = 'worker'")), r#"["`shell.run`"]"#);

    project.write(
        "model.js",
        "task.input.length === 1 ? {calls: [{tool: 'mesh_delegate', input: {to: 'worker'}}]} : {answer: 'ok'}",
    );
    run("tasks = [{input = 'go', result = 'ok'}]\nmodels.lead.script = 'model.js'\ntools.'shell.run'.steps = [{result = {exit_code = 0}}]").exits(0);
    assert!(server.requests().is_empty() && !project.root().join("made").exists());
}

#[test]
fn a_bad_scenario_gets_its_file_and_line() {
    let project = Project::of_scripts("", &[("a", "", "1")]);
    for (more, line, says) in [
        ("setle = '1h'", 3, "unknown field `setle`; did you mean `settle`?"),
        ("random_faults = ['los']", 3, "did you mean `loss`?"),
        ("random_faults = ['loss']\nskip_faults = ['loss']", 4, "`loss` is also in `random_faults`"),
        ("[[faults]]\nkind = 'power_cut'", 3, "takes `node` and `for`"),
        ("settle = '100y'", 3, "at most a year"),
        ("[nodes]\nn = ['b']", 4, "no agent is named `b`"),
        ("[[faults]]\nkind = 'crash'", 3, "takes `node` and `for`"),
        ("[[faults]]\nkind = 'loss'\n[[faults]]\nkind = 'crash'\nnode = 'x'\nfor = '1s'", 5, "no node is named `x`"),
        ("[[faults]]\nkind = 'revoke_node'\nnode = 'local'", 3, "owns the mesh"),
        ("[tools.'bank.pay']", 3, "a `script` or `steps`"),
        ("[tools.'bank.pay']\nscript = 'rhizo.toml'", 4, "only from .js"),
        ("[models.a]\nsteps = []", 3, "no agent with a model"),
        ("[[expect]]\neffect = 'files.writ'\nat_most = 1", 3, "did you mean `files.write`"),
        ("[[expect]]\neffect = 'files.write'", 3, "`unique` or `at_most`"),
        ("[[expect]]\nsometimes = true", 3, "either an `effect`"),
        ("upgrade = 'next.toml'", 3, "there is no file"),
        ("recording = 'a.js'", 3, "`a.js`: invalid type"),
        ("[[faults]]\nkind = 'upgrade'\nnode = 'local'", 3, "needs a second version"),
        ("[tools.'http.requst']\nsteps = []", 3, "did you mean `http.request`"),
        ("[tools.'files.writ']\nsteps = []", 3, "did you mean `files.write`"),
    ] {
        project.write("s.toml", format!("\u{feff}fleet = 'rhizo.toml'\r\ntasks = [{{at = '0s'}}]\r\n{more}"));
        project.rhizo(&["sim", "s.toml"]).exits(2).says(&format!("s.toml:{line}: ")).says(says);
    }
}

#[test]
fn an_agents_text_stays_text_in_the_diagram() {
    let project = Project::of_scripts("", &[("a", "", "throw new Error('x;\\n```<b>#1 %%')")]);
    let mermaid =
        project.rhizo(&["sim", "rhizo.toml", "--task", "", "--json"]).exits(1).json()["failures"][0]["mermaid"].take();
    assert!(mermaid.as_str().unwrap().contains("x#59; #96;#96;#96;#60;b#62;#35;1 #37;#37;"), "{mermaid}");
}
