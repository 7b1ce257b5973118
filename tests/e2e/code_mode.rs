//! What a model is told of `execute`, and what it is shown of a pass.

use std::future::pending;

use rhizo::{
    Agent, Context, Error, EventKind, Expose, Fleet, Module, Outcome, Tool,
    model::{ToolCall, ToolSpec},
};
use serde_json::{Value, json};

use crate::support::{
    Project, Ran,
    embedded::{Scripted, eval, execute, report, start},
    model_server::{ModelServer, answer, calls},
};

fn tool(name: &str) -> Tool {
    Tool::new(name, "Does a thing.", async |_, input: Value| Ok(input))
}

#[tokio::test]
async fn a_failure_shows_the_write_that_took_effect_before_any_read_or_log() {
    let code = "for (let n = 0; n < 300; n++) { console.log('line', n); await t.read() } await t.pay(); await t.nope()";
    let model = Scripted::new([vec![execute(code)]]);
    let fleet = Fleet::new().tool(tool("t.read").read_only().replay_safe()).tool(tool("t.pay")).agent(model.agent());
    eval(&start(fleet.limits(|limits| limits.pass.output = 600)).await, "go").await.unwrap();
    let (shown, text) = (model.results().remove(0), model.texts().remove(0));
    let listed = json!([
        {"operation": "t.read", "ended": "ok", "count": 300},
        {"operation": "t.pay", "ended": "ok"},
        {"operation": "t.nope", "ended": "UnknownOperation", "may_have_run": false},
    ]);
    assert!(text.len() <= 600 && shown["calls"] == listed, "{text}");
    assert_eq!((&shown["error"]["may_have_run"], &shown["calls_omitted"]), (&json!(true), &json!(0)));
    assert!(shown["logs"].as_array().unwrap().contains(&json!("[the middle of the log was cut]")), "{text}");
}

#[tokio::test]
async fn a_long_line_is_cut_between_characters() {
    let model = Scripted::new([vec![execute("console.log('€'.repeat(20000))")]]);
    eval(&start(Fleet::new().tool(tool("t.pay")).agent(model.agent())).await, "go").await.unwrap();
    let half = "€".repeat(7995);
    assert_eq!(model.results()[0], json!({ "result": null, "logs": [format!("{half}[… cut …]{half}")] }));
}

#[tokio::test]
async fn secrets_are_masked_in_results_logs_messages_and_thrown_values_but_not_between_tools() {
    let leak = Tool::new("t.leak", "", async |_, _: Value| Ok("hunter2-key at 555-0100"));
    let check = Tool::new("t.check", "", async |_, key: String| {
        Err::<(), _>(Error::failed(format!("{} bytes: {key}", key.len())))
    });
    let model = Scripted::new([vec![
        execute("const key = await t.leak(); console.log({key}); return {[key]: [key]}"),
        execute("throw {key: await t.leak()}"),
        execute("await t.check(await t.leak())"),
        execute("await t[await t.leak()]()"),
        ToolCall::new("t_leak", "{}"),
    ]]);
    let fleet =
        Fleet::new().tool(leak).tool(check).secret("hunter2-key").redact(|text| text.replace("555-0100", "[phone]"));
    let mesh = start(fleet.agent(model.agent())).await;
    eval(&mesh, "use hunter2-key").await.unwrap();
    assert!(model.texts().iter().all(|text| text.contains("[redacted] at [phone]")), "{:?}", model.texts());
    assert!(model.texts()[2].contains("23 bytes"), "the script had the real value");
    let everything = format!("{:?} {:?}", model.requests.all(), report(&mesh).await);
    assert!(!everything.contains("hunter2") && !everything.contains("555-0100"), "{everything}");
}

#[test]
fn a_models_key_is_masked_without_asking() {
    let server = ModelServer::start([calls(&[("files_read", json!({ "path": "notes" }))]), answer("ok")]);
    let project = Project::new();
    let model =
        format!("[models.m]\napi = 'openai-chat'\nbase_url = '{}'\nname = 'm'\napi_key_env = 'KEY'", server.url);
    project.write("rhizo.toml", model + "\n[agents.a]\nmodel = 'm'");
    project.write("notes", "the key is sk-very-secret");
    Ran::from(project.command(&["run", "--trust", "go"]).env("KEY", "sk-very-secret").output().unwrap()).exits(0);
    assert!(server.results(1)[0].contains("the key is [redacted]"));
}

#[tokio::test]
async fn a_small_catalogue_is_declared_in_the_prompt_and_a_large_one_only_named() {
    let offered = async |count: usize, expose| {
        let model = Scripted::new([]);
        let module = (0..count)
            .fold(Module::new("t").description("Many things"), |module, n| module.tool(tool(&format!("op{n}"))));
        eval(&start(Fleet::new().module(module).agent(model.agent().expose(expose))).await, "go").await.unwrap();
        model.requests.all().remove(0).tools
    };
    let (small, large) = (offered(2, Expose::Both).await, offered(500, Expose::Both).await);
    for lesson in ["`return`", "No variable survives", "Promise.all", "check before you repeat a write"] {
        assert!(small[0].description.contains(lesson), "{lesson}: {}", small[0].description);
    }
    assert!(small.iter().any(|tool| tool.name == "t_op1") && !small[0].description.contains("op1"));
    assert!(
        large[0].description.contains("catalog.search({query})") && large[0].description.contains("- t: Many things")
    );
    assert!(!large[0].description.contains("op1") && large.iter().all(|tool| tool.name != "t_op1"));
    let finds = |tools: &[ToolSpec]| tools.iter().any(|tool| tool.name == "catalog_search");
    assert!(finds(&large) && !finds(&small));
    let only_code = offered(2, Expose::Code).await;
    assert!(only_code.len() == 1 && only_code[0].description.contains("op1(input: any)"));
}

#[tokio::test]
async fn a_delegation_that_a_pass_leaves_behind_is_cancelled_with_it() {
    let race = "return Promise.race([mesh.delegate({to: 'slow'}), mesh.delegate({to: 'quick'})])";
    let model = Scripted::new([vec![execute(race)]]);
    let slow = Agent::handler("slow", async |_: Context, _: Value| pending::<Result<(), Error>>().await);
    let fleet =
        Fleet::new().module(Module::new("t")).agent(model.agent()).agent(slow).agent(Agent::script("quick", "1"));
    let mesh = start(fleet).await;
    eval(&mesh, "go").await.unwrap();
    let (mut events, mut responses) = (mesh.events(), 0);
    loop {
        match events.next().await.unwrap().kind {
            EventKind::ModelResponded { .. } => responses += 1,
            EventKind::TaskEnded { outcome: Outcome::Cancelled, .. } => break,
            _ => {}
        }
    }
    assert_eq!(
        (responses, &model.results()[0]),
        (
            1,
            &json!({ "result": 1, "logs": ["[of the calls that were not awaited, `mesh.delegate` ended with Cancelled]"] })
        ),
        "before the model is asked again"
    );
}

#[test]
fn an_engine_fault_goes_to_the_operator_with_the_build_and_the_model_gets_plain_words() {
    let server = ModelServer::start([
        calls(&[("execute", json!({ "code": "Math.ceil = () => 'x'; await sleep(1)" }))]),
        answer("ok"),
    ]);
    let project = Project::new();
    project.write(
        "rhizo.toml",
        format!("[models.m]\napi = 'openai-chat'\nbase_url = '{}'\nname = 'm'\n[agents.a]\nmodel = 'm'", server.url),
    );
    project.run(&["go"]).exits(0).says("quickjs").says("an unreadable `timer`");
    let shown = server.results(1).remove(0);
    assert!(shown.contains("the sandbox failed") && !shown.contains("timer") && !shown.contains("quickjs"), "{shown}");
}
