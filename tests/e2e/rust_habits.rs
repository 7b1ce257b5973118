//! What a Rust user expects of the API: `?`, shared state, typed handles, `.await`, streams, and tools that do it all.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use futures_util::{StreamExt, TryStreamExt};
use rhizo::{
    Agent, AgentRef, CallContext, Context, Decision, ErrorCode, EventKind, Fleet, Mesh, Module, Tool,
    model::ToolCall,
    schemars::JsonSchema,
    serde_json::{Value, json},
    tool::ApprovalNeed,
};
use serde::{Deserialize, Serialize};

use crate::support::embedded::{Log, Scripted, eval, evaluator, start};

#[derive(Debug, thiserror::Error)]
#[error("the order cannot be read")]
struct BadOrder(#[source] std::num::ParseIntError);

#[tokio::test]
async fn a_question_mark_works_on_any_error_and_keeps_its_causes() {
    let parser = Agent::fallible("parser", async |_, text: String| Ok(text.parse::<u32>().map_err(BadOrder)?));
    let tool = Tool::fallible("t.parse", "", async |_, input: Value| {
        Ok(input["text"].as_str().unwrap_or_default().parse::<u32>().map_err(BadOrder)?)
    });
    let relay = Agent::fallible("relay", async |cx: Context, to: String| Ok(cx.delegate(to, "1").await?));
    let mesh = start(Fleet::new().agent(parser).agent(relay).agent(evaluator()).tool(tool)).await;

    assert_eq!(mesh.delegate("parser", "17").await.unwrap(), 17);
    let error = mesh.delegate("parser", "x").await.unwrap_err();
    assert!(error.message.ends_with("the order cannot be read: invalid digit found in string"), "{error}");
    assert_eq!(error.origin().message, "invalid digit found in string");
    let caught =
        eval(&mesh, "try { await t.parse({text: 'x'}) } catch (error) { return error.message }").await.unwrap();
    assert!(caught.as_str().unwrap().contains("invalid digit"), "{caught}");
    // Rhizo's own errors pass through with their codes.
    assert_eq!(mesh.delegate("relay", "nobody").await.unwrap_err().origin().code, ErrorCode::UnknownAgent);
}

#[tokio::test]
async fn handlers_and_tools_share_the_state_of_their_fleet() {
    struct Visits(Arc<AtomicU32>);
    fn visit(visits: Arc<Visits>) -> u32 {
        visits.0.fetch_add(1, Ordering::Relaxed) + 1
    }
    let counter = Agent::handler("counter", async |cx: Context, (): ()| Ok(visit(cx.state()?)));
    let tool = Tool::new("t.visit", "", async |call: CallContext, _: Value| Ok(visit(call.state()?)));
    let lost = Agent::handler("lost", async |cx: Context, (): ()| cx.state::<String>().map(drop));
    let count = Arc::new(AtomicU32::new(0));
    let fleet = Fleet::new().state(Visits(count.clone())).agent(counter).agent(lost).agent(evaluator()).tool(tool);
    let mesh = start(fleet).await;

    assert_eq!(mesh.delegate("counter", ()).await.unwrap(), 1);
    assert_eq!(eval(&mesh, "return t.visit({})").await.unwrap(), 2);
    assert_eq!(count.load(Ordering::Relaxed), 2);
    assert!(mesh.delegate("lost", ()).await.unwrap_err().message.contains("String"));
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(crate = "rhizo::schemars")]
struct Refund {
    order_number: u32,
}

const CLERK: AgentRef<Refund, String> = AgentRef::new("clerk");

#[tokio::test]
async fn a_typed_agent_is_awaited_for_its_type_and_a_model_is_shown_its_input() {
    let clerk = Agent::typed(CLERK, async |_, refund: Refund| Ok(format!("refunded {}", refund.order_number)));
    let model =
        Scripted::new([vec![ToolCall::new("mesh_delegate", json!({ "to": "clerk", "input": { "order_number": 4 } }))]]);
    let mesh = start(
        Fleet::new()
            .agent(clerk)
            .agent(evaluator())
            .module(Module::new("t"))
            .agent(Agent::model("lead", model.clone())),
    )
    .await;

    let answer: String = mesh.delegate(CLERK, Refund { order_number: 17 }).await.unwrap();
    assert_eq!(answer, "refunded 17");
    mesh.delegate("lead", "Refund order 4").await.unwrap();
    assert!(format!("{:?}", model.requests.all()[0]).contains("order_number"));
    assert!(model.texts()[0].contains("refunded 4"));

    // An input that does not fit is refused before it is sent, and the error names the field.
    let error = mesh.delegate("clerk", json!({ "order_number": "four" })).await.unwrap_err();
    assert_eq!((error.code, error.may_have_run), (ErrorCode::InvalidInput, Some(false)));
    assert!(error.message.contains("order_number"), "{error}");
    let wrong = "try { await mesh.delegate({to: 'clerk', input: {}}) } catch (error) { return error.may_have_run }";
    assert_eq!(eval(&mesh, wrong).await.unwrap(), false);
}

#[tokio::test]
async fn events_are_a_stream_of_one_tree_that_ends_with_the_mesh() {
    let echo = Agent::handler("echo", async |_, number: u32| Ok(number));
    let lead = Agent::handler("lead", async |cx: Context, number: u32| cx.delegate("echo", number).await);
    let mesh = start(Fleet::new().agent(echo).agent(lead)).await;
    mesh.delegate("lead", 1).await.unwrap();
    let second = mesh.delegate("lead", 2).start().await.unwrap();

    let ends = mesh
        .events()
        .of_tree(second.id())
        .try_filter(|event| std::future::ready(matches!(event.kind, EventKind::TaskEnded { .. })));
    let ends: Vec<_> = ends.take(2).try_collect().await.unwrap();
    assert!(ends.iter().all(|event| event.root == Some(second.id())));
    assert_eq!(ends[1].task, Some(second.id()));

    let rest = tokio::spawn(mesh.events().collect::<Vec<_>>());
    mesh.shutdown().await.unwrap();
    assert_eq!(rest.await.unwrap().pop().unwrap().unwrap_err().code, ErrorCode::Stopped);
}

#[tokio::test]
async fn a_users_tool_asks_about_some_calls_keeps_session_state_and_briefs_the_model() {
    let pay = Tool::new("pay", "Pays", async |call: CallContext, _: Value| {
        Ok(call.session_state::<AtomicU32>().fetch_add(1, Ordering::Relaxed) + 1)
    });
    let pay = pay
        .approval_policy(|_, input| Ok(if input["cents"] == 1 { ApprovalNeed::None } else { ApprovalNeed::Confirm }))
        .plain(|input, count| format!("payment {count}, of {} cents", input["cents"]))
        .in_order();
    let module = Module::new("t").tool(pay).briefing(|_| vec!["The bank closes at five.".into()]);
    let model = Scripted::new([1, 500].map(|cents| vec![ToolCall::new("t_pay", json!({ "cents": cents }))]));
    let asked = Log::new();
    let asking = asked.clone();
    let builder = Mesh::builder(Fleet::new().agent(model.agent()).module(module)).on_approval(move |approval| {
        asking.push(approval.input);
        async { Decision::Allow }
    });
    let mesh = builder.in_memory().start().await.unwrap();

    mesh.delegate("a", "Pay").await.unwrap();
    assert_eq!(model.texts(), ["payment 1, of 1 cents", "payment 2, of 500 cents"]);
    assert_eq!(asked.all(), [json!({ "cents": 500 })]);
    assert!(format!("{:?}", model.requests.all()[0]).contains("The bank closes at five."));
}
