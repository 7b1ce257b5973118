//! A program loads a project, and gets what the command line would.

use std::{env, path::Path};

use rhizo::{
    ErrorCode,
    project::{Console, EnableOptions, LoadOptions},
};
use serde_json::json;

use crate::support::{Project, RHIZO, Ran, embedded::Log};

const IS_CHILD: &str = "RHIZO_TEST_IS_CHILD";

/// Runs the current test again in a process that has the project's folder and home, and there runs `program`.
///
/// Returns the project in the first process, and nothing in the second.
fn as_program(prepare: impl FnOnce() -> Project, program: impl AsyncFnOnce()) -> Option<Project> {
    if env::var_os(IS_CHILD).is_some() {
        tokio::runtime::Runtime::new().unwrap().block_on(program());
        return None;
    }
    let project = prepare();
    let test = std::thread::current().name().unwrap().to_owned();
    let mut again = project.program(env::current_exe().unwrap().to_str().unwrap(), &["--exact", &test]);
    let ran = Ran::from(again.env(IS_CHILD, "1").output().unwrap());
    assert!(ran.stdout.contains("1 passed"), "{}{}", ran.stdout, ran.stderr);
    Some(project)
}

#[test]
fn a_project_runs_under_its_layers_and_its_trust_on_the_state_that_the_command_line_reads() {
    let prepare = || {
        let lead = "await files.write({path: 'out.txt', text: 'x'}); return mesh.delegate({to: 'mine', input: ''})";
        let project = Project::of_scripts("", &[("lead", "tools.files = 'write'", lead)]);
        std::fs::write(project.home().join("config.toml"), "[agents.mine]\nscript = 'mine.js'").unwrap();
        std::fs::write(project.home().join("mine.js"), "return 'from the user'").unwrap();
        project
    };
    let program = async || {
        let project = rhizo::Project::open(".").unwrap();
        assert_eq!(project.mesh(&LoadOptions::default()).unwrap_err().code, ErrorCode::Untrusted);
        assert!(!project.state_dir().exists());
        let keys: Vec<_> = project.untrusted().unwrap().into_iter().map(|claim| claim.key).collect();
        assert_eq!(keys, ["agents.lead.delegates_to", "agents.lead.tools.files"]);

        project.trust().unwrap();
        let mesh = project.mesh(&LoadOptions::default()).unwrap().start().await.unwrap();
        assert_eq!(mesh.delegate(project.entry().unwrap(), "").key("k").await.unwrap(), "from the user");
        mesh.shutdown().await.unwrap();
    };
    let Some(project) = as_program(prepare, program) else { return };
    assert_eq!(project.read("out.txt"), "x");
    assert_eq!(project.rhizo(&["run", "--json", "--id", "k"]).result(), "from the user");
    assert_eq!(project.report(&["tasks"])["tasks"].as_array().unwrap().len(), 1);
}

/// Says yes to everything, and notes what it is told.
struct Agreeable(Log<String>);

impl Console for Agreeable {
    fn warn(&self, text: &str) {
        self.0.push(text.into());
    }

    fn confirm(&self, what: &str, _: &str) -> Option<bool> {
        self.0.push(what.into());
        Some(true)
    }
}

#[test]
fn a_program_gets_the_projects_skills_extensions_and_outside_agents() {
    let prepare = || {
        let outside = "colour = 'red'\n[agents.coder]\nacp = ['node', 'agent.mjs']";
        let reader = "return [await skills.load({name: 'tides'}), await todo.add({steps: ['Moor the boat']})]";
        let agents = [("reader", "tools.todo = 'write'", reader), ("echo", "", "return task.from")];
        let project = Project::of_scripts(outside, &agents);
        project.write("agent.mjs", include_str!("support/acp-agent.mjs"));
        project.write(
            ".agents/skills/tides/SKILL.md",
            "---\nname: tides\ndescription: Reads tide tables\n---\nLook at the moon.",
        );
        project
    };
    let program = async || {
        // Without a console nobody would see the warning about the unknown key.
        let unseen = rhizo::Project::open(".").unwrap().mesh(&LoadOptions { trust: true, ..LoadOptions::default() });
        assert!(unseen.unwrap_err().message.contains("colour"));

        let told = Log::new();
        let project = rhizo::Project::open(".").unwrap().with_console(Agreeable(told.clone()));
        let project = project.with_rhizo_command(Path::new(RHIZO));
        project.install_extension(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/extensions/todo")).unwrap();
        project.enable_extension("todo", &EnableOptions::default()).unwrap();
        assert!(project.extensions().unwrap()[0].enabled.is_some());

        let mesh = project.mesh(&LoadOptions::default()).unwrap().start().await.unwrap();
        let told = told.all().join("\n");
        assert!(told.contains("colour") && told.contains("agents.coder.acp"), "{told}");
        let read = mesh.delegate("reader", "").await.unwrap().to_string();
        assert!(read.contains("Look at the moon.") && read.contains("Moor the boat"), "{read}");
        let asking = "return (await fleet('delegate', {to: 'echo', input: ''})).result";
        assert_eq!(mesh.delegate("coder", asking).await.unwrap(), json!("\"coder\""));
        mesh.shutdown().await.unwrap();
    };
    as_program(prepare, program);
}
