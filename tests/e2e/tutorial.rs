//! The tutorial's commands, as they stand in the manual.

use std::path::Path;

use serde_json::json;

use crate::{
    starter::{Turn, after, local_model},
    support::{
        Project, RHIZO, Ran,
        model_server::{answer, calls},
        shell::backend,
    },
};

fn respond(turn: Turn) -> String {
    match (turn.agent.as_str(), turn.number) {
        ("lead", 0) => calls(&[("mesh_delegate", json!({ "to": "coder", "input": "Make the test pass" }))]),
        ("lead", 1) => {
            let workspace = after(&turn.results[0], "to task ", ',');
            calls(&[("mesh_delegate", json!({ "to": "reviewer", "input": "Is it right?", "workspace": workspace }))])
        }
        ("coder", 0) => {
            calls(&[("files_edit", json!({ "path": "greet.js", "old": "+ name", "new": "+ name + \"!\"" }))])
        }
        ("coder", 1) => calls(&[("shell_run", json!({ "command": "npm test && git commit -qam 'End with a mark'" }))]),
        ("reviewer", _) => answer("APPROVED"),
        _ => answer("The greeting has its mark."),
    }
}

#[test]
fn the_tutorial_leads_from_init_to_a_merged_change_and_a_recorded_test() {
    let blocks = include_str!("../../docs/tutorial.md").split("```sh\n").skip(1);
    let commands: String = blocks.map(|block| block.split_once("```").unwrap().0).collect();
    let server = local_model(respond);
    let project = Project::new();
    project.write("../user/.gitconfig", "[user]\nname = Reader\nemail = reader@example.com\n");
    project
        .write("../user/rhizo/config.toml", format!("[sandbox]\nbackend = '{}'\nallow_unprotected = true", backend()));
    // `init` would prefer a coding agent that this machine has.
    let path = std::env::var_os("PATH").unwrap();
    let has_no_agent = |folder: &std::path::PathBuf| {
        ["claude-agent-acp", "codex-acp", "opencode"].iter().all(|name| !folder.join(name).exists())
    };
    let folders = Path::new(RHIZO)
        .parent()
        .map(Path::to_owned)
        .into_iter()
        .chain(std::env::split_paths(&path).filter(has_no_agent));
    let path = std::env::join_paths(folders).unwrap();
    let follow = |commands: &str| {
        let mut shell = project.program("bash", &["-euc", &commands.replace(" && ", "\n")]);
        shell.env("PATH", &path).env("RHIZO_LOCAL_SERVERS", server.url.trim_end_matches("/v1"));
        Ran::from(shell.output().unwrap())
    };
    follow(&commands).exits(0).prints("The greeting has its mark.");
    assert_eq!(project.read("greeter/greet.js"), "exports.greet = (name) => \"Hello, \" + name + \"!\";\n");

    project.write("greeter/rhizo.toml", project.read("greeter/rhizo.toml").replace("files = \"write\", ", ""));
    let ran = follow("cd greeter && rhizo sim tests/fix/scenario.toml").exits(1);
    assert!((ran.stdout + &ran.stderr).contains("the run is as recorded"));
}
