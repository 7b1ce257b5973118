//! A response that is no answer is corrected, and never passes for one.

use serde_json::json;

use crate::{
    models::{fleet, plain},
    providers::team,
    support::{
        Project, kill,
        model_server::{ModelServer, SILENCE, answer, calls, delta, finish, stream},
        provider::{
            Provider,
            Reply::{self, Call, Text},
        },
        wait_until,
    },
};

fn write() -> Reply {
    Call("files_write", json!({ "path": "big.txt", "text": "a long text" }))
}

#[test]
fn a_cut_write_is_asked_for_again_with_the_models_full_output() {
    for (name, caps) in [("anthropic", [32_000, 128_000]), ("openai", [32_000, 128_000]), ("gemini", [32_000, 65_536])]
    {
        let provider = Provider::start(name, [write().cut(), write(), Text("done")]);
        let project = team("tools.files = 'write'\n[limits]\ncost_usd = 5");
        let ran = provider.run(&project, &["go"]).exits(0);
        assert_eq!((&provider.caps()[..2], project.read("big.txt").as_str()), (&caps[..], "a long text"));
        assert_eq!(ran.json()["usage"]["output_tokens"], 30, "the cut response is charged too");
    }
}

#[test]
fn a_write_that_is_cut_at_the_most_room_is_told_of_the_cap_and_then_fails() {
    for provider in Provider::each(&vec![write().cut(); 9]) {
        let project = team(&format!("tools.files = 'write'\n[models.'{}']\nmax_output_tokens = 2000", provider.model));
        assert!(provider.run(&project, &["go"]).fails("ModelFailed").contains("`max_output_tokens`"));
        let requests = provider.requests();
        assert!(
            requests.len() == 3 && requests[1].to_string().contains("2000 tokens"),
            "{}: {requests:?}",
            provider.model
        );
        assert!(!project.root().join("big.txt").exists());
    }
}

#[test]
fn a_cut_that_the_server_calls_whole_is_noticed_and_broken_arguments_do_not_go_on_for_ever() {
    for (output, requests, words) in [(2000, 3, "cut off"), (10, 10, "10 times")] {
        let mut turn = 0;
        let server = ModelServer::with(move |_| {
            turn += 1;
            let function = json!({ "name": "files_read", "arguments": format!("{{\"path\": \"{turn}") });
            stream(&[delta(json!({ "tool_calls": [{ "function": function }] })), finish("tool_calls", 1, output)])
        });
        let message = fleet(&server, "max_output_tokens = 2000", "", "").run(&["go"]).fails("ModelFailed");
        assert!(message.contains(words) && server.requests().len() == requests, "{message}");
    }
}

#[test]
fn a_cut_answer_is_continued() {
    for provider in Provider::each(&[Text("Not safe").cut(), Text(" to merge.")]) {
        assert_eq!(provider.run(&team(""), &["go"]).result(), "Not safe to merge.", "{}", provider.model);
        assert_eq!(provider.requests().len(), 2);
    }
}

#[test]
fn the_parts_of_a_cut_answer_are_joined_across_a_kill() {
    let cut = stream(&[delta(json!({ "content": "Not safe" })), finish("length", 1, 1)]);
    let server = ModelServer::start([cut, SILENCE.into(), answer(" to merge.")]);
    let project = plain(&server);
    let child = project.spawn(&["run", "--trust", "--id", "k", "go"]);
    wait_until(|| server.requests().len() == 2);
    kill(child);
    assert_eq!(project.run(&["--id", "k", "go"]).result(), "Not safe to merge.");
}

#[test]
fn the_same_failing_call_is_pointed_out_and_then_stopped() {
    let server = ModelServer::with(|_| calls(&[("files_read", json!({ "file": "notes.txt" }))]));
    let message = plain(&server).run(&["go"]).says("3 times").fails("ModelFailed");
    assert!(message.contains("`files_read` 10 times") && message.contains("InvalidInput"), "{message}");
    let is_told: Vec<_> = server.requests().iter().map(|it| it.to_string().contains("Try another way")).collect();
    assert_eq!((is_told.len(), is_told[2], is_told[3]), (10, false, true));
}

#[test]
fn polling_is_not_stopped() {
    let look = calls(&[("execute", json!({ "code": "await sleep(1000); await files.read({path: 'ready'})" }))]);
    let server = ModelServer::start(vec![look; 11].into_iter().chain([answer("it is not there yet")]));
    let project = plain(&server);
    assert_eq!((project.run(&["go"]).exits(0).stderr.as_str(), project.count_events("model_corrected")), ("", 0));
}

#[test]
fn a_call_in_the_text_is_corrected_or_fails_the_task() {
    let written = || answer(r#"<tool_call>{"name": "files_read", "arguments": {"path": "worker.js"}}</tool_call>"#);
    let server =
        ModelServer::start([written(), calls(&[("files_read", json!({ "path": "worker.js" }))]), answer("read")]);
    assert_eq!(plain(&server).run(&["go"]).result(), "read");
    let server = ModelServer::with(move |_| written());
    assert!(plain(&server).run(&["go"]).fails("ModelFailed").contains("calls as text"));
    assert_eq!(server.requests().len(), 3);
}

#[test]
fn an_empty_response_after_results_gets_one_nudge_and_the_sender_gets_the_report() {
    let server = ModelServer::start([calls(&[("mesh_members", json!({}))]), answer(""), answer("the report")]);
    let project = fleet(&server, "", "", "mesh.delegate({to: 'lead', input: 'go'})");
    assert_eq!(project.run(&["--to", "worker"]).result(), "the report");
    assert_eq!(server.requests()[2].to_string().matches("your response was empty").count(), 1);
    let server = ModelServer::with(|_| answer(" \n"));
    assert!(plain(&server).run(&["go"]).fails("ModelFailed").ends_with("gave only empty responses"));
}

#[test]
fn a_models_refusal_is_no_result() {
    let server = ModelServer::start([stream(&[delta(json!({ "refusal": "I cannot help." })), finish("stop", 1, 1)])]);
    assert!(plain(&server).run(&["go"]).fails("ModelFailed").ends_with("I cannot help."));
}

#[test]
fn six_coders_with_a_dear_model_all_have_requests_under_way_within_five_dollars() {
    let provider = Provider::with("anthropic", |_| Reply::Raw(SILENCE.into()));
    let fleet = "[limits]\ncost_usd = 5.0\n[agents.coder]\nmodel = 'anthropic/claude-fable-5-2'\nconcurrency = 6";
    let lead = "Promise.all([1, 2, 3, 4, 5, 6].map((input) => mesh.delegate({to: 'coder', input})))";
    let project = Project::of_scripts(fleet, &[("lead", "", lead)]);
    let child = provider.serve(&mut project.command(&["run", "--trust", "--to", "lead"])).spawn().unwrap();
    wait_until(|| provider.requests().len() == 6);
    kill(child);
    let caps = provider.caps();
    assert!(caps.iter().all(|cap| *cap >= 8192) && caps.iter().sum::<u64>() * 40 < 5_000_000, "{caps:?}");
}
