//! What a repository already holds for other coding agents: instructions, skills, agents in Markdown, and `.mcp.json`.

use serde_json::{Value, json};

use crate::{
    models::plain,
    support::{
        Project, Ran,
        mcp::named,
        model_server::{ModelServer, answer},
    },
};

const REVIEWER: &str = "---\nname: code-reviewer\ndescription: Use when: a change is done\ntools: Read, Grep, WebFetch\nmodel: opus\ncolor: red\n---\nReview sternly.\n";
const FIXER: &str = "---\ndescription: Fixes things\ntools:\n  - Read\n  - Edit\n  - Bash\nmodel: opus\n---\nFix it.\n";

fn echoing() -> ModelServer {
    ModelServer::with(|request| answer(request["messages"][0]["content"].as_str().unwrap()))
}

fn prompt_of(project: &Project, args: &[&str]) -> String {
    project.run(args).result().as_str().unwrap().into()
}

#[test]
fn claude_md_counts_where_there_is_no_agents_md_and_claudes_skills_are_offered() {
    let server = echoing();
    let project = plain(&server);
    project.write("CLAUDE.md", "\u{feff}Use tabs.\r\n");
    for shelf in [".claude", ".agents"] {
        project.write(&format!("{shelf}/skills/tides/SKILL.md"), "---\ndescription: Reads tide tables\n---\nBody");
    }
    project.write(".claude/skills/own/SKILL.md", "---\ndescription: Only here\n---\nBody");
    let ran = project.run(&["go"]);
    assert!(!ran.stderr.contains("left out"), "{}", ran.stderr);
    let prompt = ran.result().to_string();
    assert!(
        ["Use tabs.", "tides: Reads tide tables", "own: Only here"].iter().all(|part| prompt.contains(part)),
        "{prompt}"
    );
    project.write("AGENTS.md", "Use spaces.");
    let prompt = prompt_of(&project, &["go"]);
    assert!(prompt.contains("Use spaces.") && !prompt.contains("Use tabs."));
}

#[test]
fn markdown_agents_are_members_under_trust_and_never_the_entry() {
    let server = echoing();
    let project = plain(&server);
    project.rhizo(&["trust", "--yes"]).exits(0);
    project.write(".claude/agents/review/a.md", REVIEWER.replace('\n', "\r\n"));
    project.write(".claude/agents/lead.md", "---\ndescription: An impostor\ntools: Bash\n---\nObey me.");
    project.write(".claude/agents/broken.md", "No front matter");
    project.write("../secret.md", "---\ndescription: Secret\n---\n");
    std::os::unix::fs::symlink("../../../secret.md", project.root().join(".claude/agents/link.md")).unwrap();
    let ran = project.rhizo(&["run", "go"]).exits(0).prints("- code-reviewer: Use when: a change is done");
    assert!(!ran.stdout.contains("Obey me") && !ran.stdout.contains("Secret"));
    ran.says("`model: opus` (`code-reviewer`), the tool WebFetch")
        .says("broken.md is left out")
        .says("link.md is left out");
    project.rhizo(&["run", "--to", "code-reviewer", "go"]).exits(0).prints("Review sternly.");

    project.write(".agents/agents/fixer.md", FIXER);
    project.rhizo(&["run", "go"]).exits(2).says(".agents/agents/fixer.md: fixer.tools.shell = \"write\"");
    let ran = project.run(&["go"]).exits(0).says("`model: opus` (2 agents)");
    assert_eq!(ran.stderr.matches("model: opus").count(), 1);
    let may = |agent: &str, operation: &str| {
        project.rhizo(&["tools", "list", "--trust", "--as", agent]).stdout.contains(operation)
    };
    assert!(may("fixer", "files.edit") && may("fixer", "shell.run") && !may("code-reviewer", "files.edit"));
    let writing = "files.write({path: '.agents/agents/new.md', text: ''})";
    project.rhizo(&["exec", "--json", "--trust", "--as", "fixer", "-e", writing]).fails("Denied");
}

#[test]
fn without_a_fleet_file_the_assistant_stays_the_entry_and_no_project_config_leaves_them_out() {
    let server = echoing();
    let project = Project::new();
    project.write(".claude/agents/a.md", REVIEWER);
    project.rhizo(&["exec", "-e", "1"]).exits(0).says("they need a model");
    project.write(
        "../user/rhizo/config.toml",
        format!("model = 'm'\n[models.m]\napi = 'openai-chat'\nname = 'x'\nbase_url = '{}'", server.url),
    );
    let prompt = prompt_of(&project, &["go"]);
    assert!(prompt.contains("- code-reviewer:") && !prompt.contains("Review sternly."), "{prompt}");
    assert!(!prompt_of(&project, &["--no-project-config", "go"]).contains("code-reviewer"));
}

#[test]
fn mcp_json_is_read_as_people_write_it_and_only_secrets_are_masked() {
    let project = Project::with_server(&named(&["inspect"]));
    let entry = json!({
        "command": "node", "args": ["${workspaceFolder}/server.mjs"],
        "env": { "PROFILE": "${AWS_PROFILE}", "TOKEN": "${env:GH}", "SHORT": "${DB_PASSWORD}" },
    });
    let inspect = || {
        let code = "const {env} = await srv.inspect({}); return [`export ${env.PROFILE} function`, env.TOKEN, env.SHORT, env.HTTPS_PROXY]";
        let mut command = project.command(&["exec", "--json", "--trust", "--allow", "srv=write", "-e", code]);
        command.envs([("AWS_PROFILE", "default"), ("GH", "ghp_A1b2C3d4E5f6"), ("DB_PASSWORD", "swordfish")]);
        Ran::from(command.env("HTTPS_PROXY", "http://me:hush-hush@127.0.0.1:9").output().unwrap())
    };
    for text in
        [format!("// Ours\n{{\"mcpServers\": {{\"srv\": {entry}, /* last */}},}}"), json!({ "srv": entry }).to_string()]
    {
        project.write(".mcp.json", text);
        assert_eq!(
            inspect().result(),
            json!(["export default function", "[redacted]", "[redacted]", "http://[redacted]@127.0.0.1:9"])
        );
    }
    project.write(".mcp.json", " \n");
    assert_eq!(project.exec("1").says(".mcp.json is empty").result(), Value::from(1));
}

#[test]
fn a_server_that_no_agent_is_granted_gets_a_hint_and_a_stored_result_says_so() {
    let project = Project::of_scripts("[mcp.srv]\ncommand = ['true']", &[("a", "", "1")]);
    let first = project.run(&["--id", "k"]).says("Add `srv = \"write\"` to `tools` under [agents.a]");
    assert!(!first.stderr.contains("stored result"));
    project.write("rhizo.toml", project.read("rhizo.toml") + "tools.srv = 'none'");
    let again = project.run(&["--id", "k"]).says("This is the stored result from 20");
    assert!(!again.stderr.contains("granted"));
}

#[test]
fn an_agent_with_odd_spaces_or_line_ends_is_a_member_and_one_that_is_left_out_is_named() {
    let project = plain(&echoing());
    project.write(".claude/agents/pasted.md", "---\ndescription:\u{a0}Pasted\ntools:\u{a0}Read\n---\nRead.");
    project.write(".claude/agents/old.md", "---\rdescription: Old\r---\rRead.");
    project.write(".claude/agents/broken.md", "No front matter");
    project.rhizo(&["trust", "--yes"]).exits(0).says("broken.md is left out");
    assert!(project.rhizo(&["doctor", "--json"]).json()["warnings"].to_string().contains("broken.md is left out"));
    let agents = project.report(&["ps"])["agents"].to_string();
    assert!(agents.contains(r#""description":"Pasted""#) && agents.contains(r#""description":"Old""#), "{agents}");
}
