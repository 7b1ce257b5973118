//! A real model drives a delegation, and works as the starter's coder. docs/testing.md says how to serve one and run this.

use crate::support::{Project, Ran};

#[test]
#[ignore = "needs a tool-calling model at RHIZO_TEST_MODEL_URL"]
fn a_real_model_delegates_and_answers_from_the_reply() {
    let apis = std::env::var("RHIZO_TEST_APIS").unwrap_or("openai-chat openai-responses anthropic ollama".into());
    apis.split(' ').for_each(delegates_over);
}

#[test]
#[ignore = "needs a tool-calling model at RHIZO_TEST_MODEL_URL"]
fn a_real_model_makes_a_change_as_the_coder_that_init_writes() {
    let url = std::env::var("RHIZO_TEST_MODEL_URL").expect("set RHIZO_TEST_MODEL_URL");
    let project = Project::new();
    project.write("README.md", "# Greetings\n");
    project.commit_once();
    // Without the user's PATH, so that no outside agent becomes the coder.
    let mut init = project.command(&["init"]);
    Ran::from(
        init.env("PATH", "/usr/bin:/bin").env("RHIZO_LOCAL_SERVERS", url.trim_end_matches("/v1")).output().unwrap(),
    )
    .exits(0);
    let word = format!("hello-{}", std::process::id());
    let task = format!("Create the file greeting.txt, with the text: {word}");
    let ran = project.run(&["--id", "k", "--to", "coder", "--timeout", "30m", &task]);
    println!("{}{}{}", ran.stdout, ran.stderr, project.rhizo(&["logs", "k"]).stdout);
    ran.exits(0);
    project.rhizo(&["merge", "k"]).exits(0);
    assert!(project.read("greeting.txt").contains(&word));
}

fn delegates_over(api: &str) {
    let url = std::env::var("RHIZO_TEST_MODEL_URL").expect("set RHIZO_TEST_MODEL_URL");
    let name = std::env::var("RHIZO_TEST_MODEL").unwrap_or("smol".into());
    let preamble = format!(
        "[models.real]\napi = '{api}'\nbase_url = '{url}'\nname = '{name}'\n\
         [agents.lead]\nmodel = 'real'\nexpose = 'direct'\ntools.files = 'none'\n\
         instructions = 'You do not know the answer yourself. Always call a function first.'"
    );
    // The model cannot guess this, so an answer that holds it came through the mesh.
    let stock = 1000 + std::process::id() % 9000;
    let worker = format!("return 'There are {stock} bolts in stock.'");
    let project = Project::of_scripts(&preamble, &[("warehouse", "description = 'Knows what is in stock'", &worker)]);
    let ran = project.run(&[
        "--timeout",
        "20m",
        "Call mesh_delegate with to \"warehouse\" and input \"How many bolts are in stock?\"",
    ]);
    println!("{api}: {}{}{}", ran.stdout, ran.stderr, project.rhizo(&["trace"]).stdout);
    assert!(ran.result().as_str().unwrap().replace(',', "").contains(&stock.to_string()));
    assert!(project.tasks().iter().any(|task| task["to"] == "warehouse" && task["outcome"] == "completed"));
}
