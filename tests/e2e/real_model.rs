//! A real model drives a delegation. docs/testing.md says how to serve one and run this.

use crate::support::Project;

#[test]
#[ignore = "needs a tool-calling model at RHIZO_TEST_MODEL_URL"]
fn a_real_model_delegates_and_answers_from_the_reply() {
    let apis = std::env::var("RHIZO_TEST_APIS").unwrap_or("openai-chat openai-responses anthropic ollama".into());
    apis.split(' ').for_each(delegates_over);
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
    println!("{api}: {}{}", ran.stdout, project.rhizo(&["trace"]).stdout);
    assert!(ran.result().as_str().unwrap().replace(',', "").contains(&stock.to_string()));
    assert!(project.tasks().iter().any(|task| task["to"] == "warehouse" && task["outcome"] == "completed"));
}
