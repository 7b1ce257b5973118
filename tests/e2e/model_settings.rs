//! The catalogue, and the settings of a model.

use std::fs;

use serde_json::json;

use crate::{
    providers::team,
    support::{
        Project, Ran,
        model_server::failure,
        provider::{
            Provider,
            Reply::{Call, Raw, Text},
        },
    },
};

fn run(project: &Project, provider: &Provider, args: &[&str]) -> Ran {
    let mut command = project.command(&[&["run", "--json"], args].concat());
    provider.serve(&mut command).env("GATE_KEY", "gate-secret").output().unwrap().into()
}

fn after_init() -> Project {
    let project = Project::new();
    project.commit_once();
    Ran::from(project.command(&["init"]).env("GEMINI_API_KEY", "k").output().unwrap()).exits(0);
    project
}

#[test]
fn after_init_any_model_runs_and_an_unknown_one_is_given_the_lines_to_add() {
    let project = after_init();
    for provider in Provider::each(&[Text("ok")]) {
        let ran = provider.run(&project, &["go"]).exits(0);
        let is_local = provider.model.starts_with("ollama") || provider.model.starts_with("lmstudio");
        assert_eq!(ran.json()["usage"]["cost_usd"] == 0.0, is_local, "{}", provider.model);
        assert!(!ran.stderr.contains("catalogue"), "{}", ran.stderr);
    }
    let routed = Provider::start("openrouter", [Text("ok")]);
    assert_eq!(run(&project, &routed, &["--model", "openrouter/any/thing", "go"]).result(), "ok");

    let anthropic = Provider::with("anthropic", |_| Text("ok"));
    let newer =
        run(&project, &anthropic, &["--model", "anthropic/claude-sonnet-9-6", "go"]).says("is not in the catalogue");
    assert!(newer.json()["usage"]["estimated"] == true && newer.result() == "ok");
    assert_eq!(run(&project, &anthropic, &["--model", "anthropic/claude-sonnet-5-6", "go"]).result(), "ok");

    let unknown = ["--trust", "--model", "anthropic/claude-ballad-1", "go"];
    let message = run(&project, &anthropic, &unknown).exits(2).fails("InvalidConfig");
    project.write("rhizo.toml", project.read("rhizo.toml") + &message[message.find('\n').unwrap()..]);
    assert_eq!(run(&project, &anthropic, &unknown).json()["usage"]["cost_usd"], 0.000225);
}

#[test]
fn a_table_changes_single_fields_of_a_named_model() {
    let settings = "model = 'fast'\n[models.fast]\nmodel = 'groq/openai/gpt-oss-120b'\ntemperature = 0.2\nmax_output_tokens = 999\n\
                    headers = { X-Gate = 'Key ${GATE_KEY}' }\nbody = { top_p = 0.5, stream_options.more = true }";
    let project = team(settings);
    project.write("notes", "the gate takes gate-secret");
    let provider = Provider::start("groq", [Call("files_read", json!({ "path": "notes" })), Text("ok")]);
    let refused = run(&project, &provider, &["go"]).fails("Untrusted");
    assert!(
        ["models.fast.model", "models.fast.headers", "models.fast.body"].iter().all(|key| refused.contains(key)),
        "{refused}"
    );
    assert!(run(&project, &provider, &["--trust", "go"]).json()["usage"]["cost_usd"].as_f64() > Some(0.0));
    let sent = provider.requests().remove(1);
    assert_eq!([&sent["temperature"], &sent["top_p"], &sent["max_tokens"]], [&json!(0.2), &json!(0.5), &json!(999)]);
    assert_eq!(sent["stream_options"], json!({ "include_usage": true, "more": true }));
    assert!(
        provider.server.head().contains("x-gate: Key gate-secret") && sent.to_string().contains("takes [redacted]")
    );
    assert!(!project.rhizo(&["config"]).exits(0).stdout.contains("GATE_KEY"));
}

#[test]
fn tables_for_one_named_model_merge_across_files_and_into_its_variants() {
    let (gateway, direct) = (Provider::with("anthropic", |_| Text("ok")), Provider::start("anthropic", []));
    let own = format!(
        "[models.'{}']\nbase_url = '{}'\nprice = {{ input = 100, output = 0 }}",
        gateway.model, gateway.server.url
    );
    for (model, table) in [(gateway.model, "retry_for = '8h'"), ("variant", "model = 'anthropic/claude-sonnet-5-5'")] {
        let project = team(&format!("model = '{model}'\n[models.'{model}']\n{table}"));
        fs::write(project.home().join("config.toml"), &own).unwrap();
        assert_eq!(run(&project, &direct, &["--trust", "go"]).exits(0).json()["usage"]["cost_usd"], 0.01);
    }
    let project = team(&format!("model = '{}'\n[models.'anthropic/claude-sonnet-5.5']", gateway.model));
    run(&project, &gateway, &["--trust", "go"]).says("no agent uses it; did you mean `anthropic/claude-sonnet-5-5`?");
}

#[test]
fn a_dearer_tier_of_service_is_not_charged_at_the_list_price() {
    let provider = Provider::with("openai", |_| Text("ok"));
    let usage = |more: &str| {
        let project =
            team(&format!("model = '{0}'\n[models.'{0}']\nbody.service_tier = 'priority'\n{more}", provider.model));
        let usage = run(&project, &provider, &["--trust", "go"]).exits(0).json()["usage"].take();
        (usage["cost_usd"].as_f64().unwrap(), usage["estimated"] == true)
    };
    assert_eq!([usage(""), usage("price = { input = 4, output = 20 }")], [(0.0009, true), (0.0006, false)]);
}

#[test]
fn a_default_fallback_goes_only_with_the_default_model() {
    let provider =
        Provider::with(
            "xai",
            |request| if request["model"] == "grok-4.6" { Text("ok") } else { Raw(failure(404, "", "no")) },
        );
    for (own, status) in [("", 0), ("model = 'xai/grok-4.7'", 1)] {
        let project = team(own);
        fs::write(project.home().join("config.toml"), "model = 'xai/grok-4.7'\nfallback = ['xai/grok-4.6']").unwrap();
        run(&project, &provider, &["--trust", "go"]).exits(status);
    }
}

#[test]
fn a_wrong_setting_is_refused_with_its_line() {
    let provider = Provider::start("groq", []);
    for (table, words) in [
        ("name = 'x'", "rhizo.toml:3: `models.m.api`: it is missing"),
        ("model = 'grok/x'", "rhizo.toml:4: `models.m.model`: there is no provider `grok`"),
        ("model = 'groq/x'\nbody.max_tokens = 5", "rhizo.toml:5: `models.m.body`: Rhizo sets `max_tokens` itself; use"),
        ("model = 'groq/x'\ntemperature = 7", "rhizo.toml:5: `models.m.temperature`"),
        ("model = 'groq/x'\nheaders = { 'A B' = 'c' }", "cannot be the name of a header"),
        ("model = 'groq/x'\nheaders.a = \"b\\nc: d\"", "holds a line break"),
        ("model = 'groq/x'\nheaders.a = '${UNSET}'", "`models.m.headers`: the environment variable UNSET is not set"),
        (
            "model = 'groq/x'\n[agents.b]\nfallback = ['n']\nmodel = 'm'",
            "`agents.b.fallback`: there is no table [models.n]",
        ),
    ] {
        let project = Project::new();
        project.write("rhizo.toml", format!("[agents.a]\nmodel = 'm'\n[models.m]\n{table}"));
        let message = run(&project, &provider, &["--trust", "go"]).exits(2).fails("InvalidConfig");
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn the_users_default_model_serves_every_project() {
    let (project, provider) = (Project::new(), Provider::with("mistral", |_| Text("ok")));
    fs::write(project.home().join("config.toml"), format!("model = '{}'", provider.model)).unwrap();
    assert_eq!(run(&project, &provider, &["go"]).result(), "ok");
    project.commit_once();
    assert!(project.rhizo(&["init"]).exits(0).stdout.contains("your default model"));
    assert!(!project.read("rhizo.toml").contains("model = "));
    assert_eq!(run(&project, &provider, &["go"]).result(), "ok");
    assert!(provider.requests()[1].to_string().contains("the agent `lead`"));
}

#[test]
fn a_project_cannot_spend_or_redirect_a_key_untrusted() {
    let provider = Provider::start("xai", []);
    for (settings, key) in [
        ("model = 'xai/grok-4.7'\n[agents.a]", "model = "),
        ("[agents.a]\nmodel = 'ollama/m'\nfallback = ['xai/grok-4.7']", "agents.a.fallback"),
        ("[agents.a]\nmodel = 'xai/grok-4.7'\n[models.'xai/grok-4.7']", "spends with your key"),
        ("[agents.a]\n[models.'xai/grok-4.7']\nbase_url = 'http://127.0.0.1:1'\n[agents.b]", "sends your key"),
    ] {
        let project = Project::new();
        let has_model = settings.contains("model = ");
        fs::write(project.home().join("config.toml"), if has_model { "" } else { "model = 'xai/grok-4.7'" }).unwrap();
        project.write("rhizo.toml", settings);
        let message = run(&project, &provider, &["go"]).fails("Untrusted");
        assert!(message.contains(key), "{message}");
    }
    assert!(provider.requests().is_empty());
}
