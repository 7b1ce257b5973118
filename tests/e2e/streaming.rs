//! What models write reaches observers as it arrives.

use std::time::Duration;

use futures_util::TryStreamExt;
use rhizo::{
    Agent, Fleet,
    model::{Api, DeltaKind, Deltas, HttpModel, Model, ModelError, ModelRequest, ModelResponse, Piece, async_trait},
};
use serde_json::json;
use tokio::time::timeout;

use crate::support::{
    embedded::start,
    model_server::{ModelServer, answer, delta, stream, unfinished},
    provider::{Provider, Reply::Text, THOUGHT},
};

/// All up to the end of the next whole response.
async fn response(deltas: &mut Deltas) -> Vec<DeltaKind> {
    let mut kinds = Vec::new();
    while kinds.last() != Some(&DeltaKind::Ended) {
        // The limit only keeps a broken build from hanging.
        kinds.push(timeout(Duration::from_secs(60), deltas.next()).await.unwrap().unwrap().kind);
    }
    kinds
}

fn text(words: &str) -> DeltaKind {
    DeltaKind::Text(words.into())
}

fn agent(api: Api, url: &str) -> Fleet {
    Fleet::new().agent(HttpModel::new(api, url, "m").unwrap().agent("a"))
}

#[tokio::test]
async fn each_api_streams_its_reasoning_and_text() {
    for (name, api) in [
        ("anthropic", Api::Anthropic),
        ("gemini", Api::Gemini),
        ("ollama", Api::Ollama),
        ("openai", Api::OpenaiResponses),
        ("deepseek", Api::OpenaiChat),
        ("openrouter", Api::OpenaiChat),
    ] {
        let provider = Provider::start(name, [Text("ok")]);
        let mesh = start(agent(api, &provider.server.url)).await;
        let mut deltas = mesh.deltas();
        mesh.delegate("a", "go").start().await.unwrap();
        assert_eq!(
            response(&mut deltas).await,
            [DeltaKind::Reasoning(THOUGHT.into()), text("ok"), DeltaKind::Ended],
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_piece_arrives_before_its_response_has_ended() {
    let server = ModelServer::start([unfinished(&[delta(json!({ "content": "So far" }))])]);
    let mesh = start(agent(Api::OpenaiChat, &server.url)).await;
    let mut deltas = mesh.deltas();
    let task = mesh.delegate("a", "go").start().await.unwrap();
    let first = deltas.next().await.unwrap();
    assert_eq!((first.task, first.agent.as_str(), first.kind), (task.id(), "a", text("So far")));
    task.cancel().await.unwrap();
    assert_eq!(deltas.next().await.unwrap().kind, DeltaKind::Discarded);
}

#[tokio::test]
async fn a_stream_that_breaks_is_withdrawn_and_a_secret_in_pieces_is_masked() {
    let broken = stream(&[delta(json!({ "content": "It is hun" })), delta(json!({ "content": "ter2, or" }))]);
    let server = ModelServer::start([broken, answer("a hunt")]);
    let mesh = start(agent(Api::OpenaiChat, &server.url).secret("hunter2")).await;
    let mut deltas = mesh.deltas();
    mesh.delegate("a", "go").start().await.unwrap();
    let expected =
        [text("It is "), text("[redacted], or"), DeltaKind::Discarded, text("a "), text("hunt"), DeltaKind::Ended];
    assert_eq!(response(&mut deltas).await, expected);
}

/// Reports so many pieces of its answer.
struct Own(usize);

#[async_trait]
impl Model for Own {
    async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
        (0..self.0).for_each(|_| request.progress.report(Piece::Text("x")));
        Ok(ModelResponse::text("whole"))
    }
}

#[tokio::test]
async fn a_model_that_reports_nothing_is_shown_whole_and_a_slow_reader_learns_what_it_missed() {
    let mesh = start(Fleet::new().agent(Agent::model("plain", Own(0))).agent(Agent::model("wordy", Own(5000)))).await;
    let mut deltas = mesh.deltas();
    mesh.delegate("plain", "go").result::<String>().await.unwrap();
    assert_eq!(response(&mut deltas).await, [text("whole"), DeltaKind::Ended]);
    mesh.delegate("wordy", "go").result::<String>().await.unwrap();
    let missed = deltas.next().await.unwrap().missed;
    assert!(missed > 0 && missed + response(&mut deltas).await.len() as u64 == 5000, "{missed}");
}

#[tokio::test]
async fn a_tasks_text_is_whole_for_a_late_reader_and_ends_with_the_task() {
    let server = ModelServer::start([answer("Hello there"), unfinished(&[delta(json!({ "content": "So far" }))])]);
    let mesh = start(agent(Api::OpenaiChat, &server.url)).await;
    let first = mesh.delegate("a", "go").start().await.unwrap();
    for _ in ["as it is written", "after its end"] {
        let pieces: Vec<_> = mesh.text(first.id()).try_collect().await.unwrap();
        let words = pieces
            .iter()
            .filter_map(|piece| if let DeltaKind::Text(words) = piece { Some(words.as_str()) } else { None });
        assert_eq!((words.collect::<String>().as_str(), pieces.last()), ("Hello there", Some(&DeltaKind::Ended)));
    }

    let mut deltas = mesh.deltas();
    let second = mesh.delegate("a", "go").start().await.unwrap();
    assert_eq!(deltas.next().await.unwrap().kind, text("So far"));
    let mut late = mesh.text(second.id());
    assert_eq!(late.next().await, Some(Ok(text("So far"))));
    second.cancel().await.unwrap();
    assert_eq!(late.try_collect::<Vec<_>>().await.unwrap_err().code, rhizo::ErrorCode::Cancelled);
}
