//! Tracing, through OpenTelemetry's own exporter to a collector on loopback.

use std::{io::Write, net::TcpStream};

use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::trace::SdkTracerProvider;
use rhizo::{
    Access, Agent, Error, Fleet, Tool,
    model::{Api, HttpModel, async_trait},
};
use serde_json::{Value, json};
use tracing::Instrument;
use tracing_subscriber::{filter::LevelFilter, layer::SubscriberExt};

use crate::support::{
    embedded::start,
    model_server::{ModelServer, answer, calls},
    wait_until,
};

/// The exporter has a thread of its own, with no runtime.
#[derive(Debug)]
struct Blocking;

#[async_trait]
impl HttpClient for Blocking {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let mut stream = TcpStream::connect(request.uri().authority().unwrap().as_str())?;
        write!(stream, "POST {} HTTP/1.1\r\ncontent-length: {}\r\n\r\n", request.uri().path(), request.body().len())?;
        stream.write_all(request.body())?;
        std::io::copy(&mut stream, &mut std::io::sink())?;
        Ok(Response::new(Bytes::new()))
    }
}

fn attribute(span: &Value, key: &str) -> String {
    let found = span["attributes"].as_array().unwrap().iter().find(|it| it["key"] == key);
    let value =
        found.unwrap_or_else(|| panic!("no {key} in {span}"))["value"].as_object().unwrap().values().next().unwrap();
    value.as_str().map_or(value.to_string(), String::from)
}

#[tokio::test]
async fn a_task_is_traced_under_its_caller_by_the_conventions_and_without_content() {
    let collector = ModelServer::with(|_| "HTTP/1.1 200 OK\r\n\r\n".into());
    let exporter = SpanExporter::builder().with_http().with_http_client(Blocking).with_protocol(Protocol::HttpJson);
    let exporter = exporter.with_endpoint(format!("{}/traces", collector.url)).build().unwrap();
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("shop"));
    let _subscribed =
        tracing::subscriber::set_default(tracing_subscriber::registry().with(LevelFilter::INFO).with(layer));

    let asked =
        [("t_look", json!({ "for": "PRIVATE" })), ("mesh_delegate", json!({ "to": "clerk", "input": "PRIVATE" }))];
    let model = ModelServer::start([calls(&asked), answer("PRIVATE")]);
    let fleet = Fleet::new()
        .tool(Tool::new("t.look", "", async |_, _: Value| Err::<(), _>(Error::failed("PRIVATE"))))
        .agent(HttpModel::new(Api::OpenaiChat, &model.url, "m").unwrap().agent("lead").grant("t", Access::Write))
        .agent(Agent::handler("clerk", async |_, text: String| Ok(text)));
    let mesh = start(fleet).await;
    mesh.delegate("lead", "PRIVATE").result::<String>().instrument(tracing::info_span!("request")).await.unwrap();
    mesh.shutdown().await.unwrap();

    let mut spans = Vec::new();
    wait_until(|| {
        provider.force_flush().unwrap();
        let batches = collector.requests().into_iter();
        spans = batches
            .flat_map(|it| it["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap().clone())
            .collect();
        spans.iter().any(|span| span["name"] == "request")
    });
    let named = |name: &str| spans.iter().find(|span| span["name"] == name).unwrap_or_else(|| panic!("no {name}"));
    for (child, parent) in [
        ("invoke_agent lead", "request"),
        ("chat m", "invoke_agent lead"),
        ("execute_tool t.look", "invoke_agent lead"),
        ("execute_tool mesh.delegate", "invoke_agent lead"),
        ("invoke_agent clerk", "invoke_agent lead"),
    ] {
        assert_eq!(named(child)["parentSpanId"], named(parent)["spanId"], "{child}");
        assert_eq!(named(child)["traceId"], named("request")["traceId"], "{child}");
    }
    let of_chat = ["operation.name", "request.model", "usage.input_tokens", "usage.output_tokens"];
    assert_eq!(of_chat.map(|key| attribute(named("chat m"), &format!("gen_ai.{key}"))), ["chat", "m", "100", "10"]);
    let of_tool = ["gen_ai.tool.name", "gen_ai.tool.call.id", "error.type"];
    assert_eq!(of_tool.map(|key| attribute(named("execute_tool t.look"), key)), ["t.look", "c0", "OperationFailed"]);
    assert_eq!(named("execute_tool t.look")["status"]["code"], 2);
    assert!(!json!(spans).to_string().contains("PRIVATE"));
}
