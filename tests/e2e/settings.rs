//! The fleet file, the layers of settings, and trust.

use serde_json::json;

use crate::support::{Project, Ran};

const AGENT: &str = "[agents.a]\nscript = 'a.js'\n";

fn project(fleet: impl AsRef<[u8]>) -> Project {
    let project = Project::new();
    project.write("rhizo.toml", fleet);
    project.write("a.js", "return 'ran'");
    project
}

#[test]
fn a_bad_fleet_file_gets_its_file_and_line_and_creates_no_state() {
    let model = "[models.m]\napi = 'openai-chat'\nname = 'x'\n";
    for (more, line, says) in [
        ("concurrency = ", 3, "concurrency"),
        ("concurrency = 0", 3, "a whole number from 1 up"),
        ("concurrency = 'many'", 3, "a whole number"),
        ("description = “fancy”", 3, "straight quotes"),
        ("description =\u{a0}'x'", 3, "no-break space"),
        ("\ntools = { files = 'rw' }", 4, "`none`, `read`, `write`"),
        ("tools = { fils = 'none' }", 3, "did you mean `files`"),
        ("delegates_to = ['b']", 3, "no agent is named `b`"),
        ("folder = '../up'", 3, "inside the workspace"),
        ("folder = 'missing'", 3, "no folder `missing`"),
        ("model = 'm'", 2, "not both"),
        ("instructions = 'Be brief'", 1, "only for an agent with a model"),
        ("limits.tokenz = 1", 3, "unknown key"),
        ("[agents.b]", 3, "a `model` or a `script`"),
        ("[agents.b]\nscript = 'gone.js'", 4, "gone.js"),
        ("[agents.b]\nmodel = 'gpt'", 4, "no table [models.gpt]"),
        ("[agents.'b@c']\nscript = 'a.js'", 3, "not a valid name"),
        ("[agents.operator]\nscript = 'a.js'", 3, "kept for you"),
        ("[agents.a]", 3, "duplicate"),
        ("[limits]\n\ndepht = 2", 5, "did you mean `depth`"),
        ("[limits]\ndepth = -1", 4, "from 0 up"),
        ("[limits]\ndepth = 65", 4, "at most 64"),
        ("[limits]\ntimeout = 30", 4, "like \"90s\""),
        ("[limits]\ncost_usd = nan", 4, "dollars"),
        ("[limits.pass]\nmemory = '8GiB'", 4, "1MiB to 1GiB"),
        ("[limits.pass]\nmemroy = '8MiB'", 4, "did you mean `memory`"),
        ("[sandbox]\nraed = []", 4, "did you mean `read`"),
        (&format!("{model}base_url = 'localhost:1'\n[agents.b]\nmodel = 'm'"), 6, "http or https"),
        (
            &format!("{model}base_url = 'http://127.0.0.1:1'\napi_key_env = 'UNSET'\n[agents.b]\nmodel = 'm'"),
            7,
            "UNSET is not set",
        ),
        (
            &format!("{model}base_url = 'http://127.0.0.1:1'\n[agents.b]\nmodel = 'm'\n[limits]\ncost_usd = 1"),
            8,
            "`price`",
        ),
    ] {
        let project = project(format!("{AGENT}{more}\n"));
        let message = project.run(&["go"]).exits(2).fails("InvalidConfig");
        assert!(message.starts_with(&format!("rhizo.toml:{line}: ")) && message.contains(says), "{more}: {message}");
        assert!(!project.has_state(), "{more}");
    }
    project(format!("entry = 'b'\n{AGENT}")).rhizo(&["run"]).exits(2).says("rhizo.toml:1: `entry`");
    project(b"# caf\xe9").rhizo(&["run"]).exits(2).says("rhizo.toml: line 1 is not UTF-8");
}

#[test]
fn an_unknown_key_elsewhere_is_a_warning_with_the_nearest_name() {
    let ran = project(format!("{AGENT}concurency = 2")).rhizo(&["run"]).exits(0);
    assert_eq!(
        ran.says("rhizo.toml:3: `agents.a.concurency`: unknown key; did you mean `concurrency`?").stdout,
        "ran\n"
    );
}

#[test]
fn a_fleet_file_saved_on_windows_reads_the_same() {
    let text = format!("\u{feff}{}", AGENT.replace('\n', "\r\n"));
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.into_bytes(), utf16] {
        assert_eq!(project(bytes).run(&[]).result(), "ran");
    }
}

#[test]
fn the_project_is_found_upward_and_the_entry_is_the_first_agent() {
    let project =
        Project::of_scripts("", &[("zebra", "", "(await files.read({path: 'sub/f'})).text"), ("ant", "", "'ant'")]);
    project.write("sub/f", "from the root");
    assert_eq!(
        Ran::from(project.command(&["run"]).current_dir(project.root().join("sub")).output().unwrap()).stdout,
        "from the root\n"
    );
    project.rhizo(&["-C", "sub", "run"]).exits(2).says("its rhizo.toml may be the one in");
    project.rhizo(&["-C", "nowhere", "run"]).exits(2).says("-C nowhere");
}

#[test]
fn each_layer_overrides_the_one_below() {
    let count = "for (let n = 0;; n++) try { await mesh.delegate({to: 'b'}) } catch { return n }";
    let project = Project::of_scripts("", &[("a", "", count), ("b", "", "'b'"), ("c", "", "'c'")]);
    let run = |variables: &[(&str, &str)], args: &[&str]| {
        Ran::from(project.command(&["run", "--json"]).args(args).envs(variables.iter().copied()).output().unwrap())
    };
    project.write("../user/rhizo/config.toml", "limits.tasks = 3");
    assert_eq!(run(&[], &[]).result(), 3);
    project.write("rhizo.toml", format!("limits.tasks = 2\n{}", project.read("rhizo.toml")));
    assert_eq!(run(&[], &[]).result(), 2);
    assert_eq!(run(&[("RHIZO_LIMITS_TASKS", "5")], &[]).result(), 5);
    assert_eq!(run(&[("RHIZO_ENTRY", "b")], &[]).result(), "b");
    assert_eq!(
        run(&[("RHIZO_ENTRY", "b"), ("RHIZO_LIMITS_TIMEOUT", "1ms")], &["--to", "c", "--timeout", "1h"]).result(),
        "c"
    );
    assert!(run(&[("RHIZO_LIMITS_TASK", "5")], &[]).exits(2).fails("InvalidConfig").contains("$RHIZO_LIMITS_TASK"));
}

#[test]
fn what_goes_beyond_the_defaults_needs_trust() {
    for (more, key) in [
        ("tools.files = 'write'", "agents.a.tools.files"),
        ("tools.shell = 'read'", "agents.a.tools.shell"),
        ("remote = true", "agents.a.remote"),
        ("limits.pass.timeout = '1h'", "agents.a.limits.pass.timeout"),
        ("[limits]\ndepth = 5", "limits.depth"),
        ("[sandbox]\nread = ['.env']", "sandbox.read"),
        ("[models.m]\napi = 'openai-chat'\nname = 'x'\nbase_url = 'http://127.0.0.1:1'", "models.m.base_url"),
        ("[agents.b]\nscript = '../outside.js'", "agents.b.script"),
        ("[agents.b]\nscript = '.env'", "agents.b.script"),
    ] {
        let project = project(format!("{AGENT}{more}"));
        project.write("../outside.js", "");
        project.write(".env", "");
        assert!(project.rhizo(&["run", "--json"]).exits(2).fails("Untrusted").contains(key), "{more}");
        assert!(!project.has_state());
    }
    project(format!("{AGENT}tools.files = 'none'\n[limits]\ndepth = 4\ntasks = 1")).rhizo(&["run"]).exits(0);
}

#[test]
fn trust_pins_values_and_the_flag_lasts_one_run() {
    let project = project(format!("{AGENT}[limits]\ndepth = 5\n"));
    project.rhizo(&["run", "--trust"]).exits(0);
    project.rhizo(&["exec", "-e", "1"]).exits(2).says("limits.depth = 5");
    project.rhizo(&["exec", "--no-project-config", "-e", "1"]).exits(0);
    project.rhizo(&["trust"]).exits(2).says("--yes");
    assert_eq!(project.rhizo(&["trust", "--yes", "--json"]).exits(0).json()["trusted"][0]["key"], "limits.depth");
    project.write("rhizo.toml", format!("{AGENT}description = 'harmless'\n[limits]\ndepth = 5\n"));
    project.rhizo(&["run"]).exits(0);
    project.write("rhizo.toml", format!("{AGENT}[limits]\ndepth = 6\n"));
    project.rhizo(&["run"]).exits(2).says("limits.depth = 6");
}

#[test]
fn a_project_cannot_borrow_the_users_grants_or_loosen_the_users_limits() {
    let project = project(AGENT);
    project.write("a.js", "files.write({path: 'x', text: ''})");
    project
        .write("../user/rhizo/config.toml", "limits.depth = 1\n[agents.a]\nscript = 'own.js'\ntools.files = 'write'");
    project.rhizo(&["run", "--json"]).exits(1).fails("Denied");
    project.rhizo(&["run", "--allow", "files=write"]).exits(0);
    project.write("rhizo.toml", format!("limits.depth = 2\n{AGENT}"));
    project.rhizo(&["run"]).exits(2).says("limits.depth");
    project.write("../user/rhizo/own.js", "");
    project.write("rhizo.toml", "[agents.b]\nscript = 'a.js'");
    project.rhizo(&["run"]).exits(2).says("agents.b.delegates_to = [\"a\"]");
}

#[test]
fn bad_usage_is_still_one_json_object() {
    let project = project(AGENT);
    for args in [
        &["--timeout", "soon"][..],
        &["--input-json", "{"],
        &["--allow", "fils=read"],
        &["--allow", "files"],
        &["--id", ""],
    ] {
        let object = project.run(args).exits(2).json();
        assert_eq!(
            (&object["task"], &object["outcome"], object["error"]["message"].is_string()),
            (&json!(null), &json!("failed"), true)
        );
    }
}
