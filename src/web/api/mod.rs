//! Version 1 of the HTTP API. One table gives both its router and its OpenAPI file, so the two cannot differ.

mod changes;
mod document;
mod fleet;
mod inbox;
mod refusal;
mod route;
mod site;
mod stream;
mod tasks;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    http::{StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
};
use rhizo_schemas::ErrorCode;
use serde_json::Value;

pub(super) use self::{
    fleet::Simulation,
    site::{Site, Source},
};
use self::{
    refusal::Refusal,
    route::{Call, Nothing, Route, get, post},
};
use super::door::Door;

fn routes() -> Vec<Route> {
    vec![
        post("/v1/tasks", "sendTask", "Send a task", tasks::send),
        get("/v1/tasks", "listTasks", "List root tasks, the latest first", tasks::list),
        get("/v1/tasks/{task}", "getTask", "Read a task and its result, or wait for it", tasks::read),
        post("/v1/tasks/{task}/cancel", "cancelTask", "End a task and all that it delegated", tasks::cancel),
        post("/v1/tasks/{task}/signals/{name}", "signalTask", "Send an open task a named value", tasks::signal),
        post(
            "/v1/tasks/{task}/messages",
            "messageTask",
            "Steer an open task, or follow up an ended one",
            tasks::message,
        ),
        get(
            "/v1/tasks/{task}/transcript",
            "getTranscript",
            "Read a task's words, calls and commands",
            tasks::transcript,
        ),
        get("/v1/tasks/{task}/tree", "getTree", "Read the tree that a task is part of", tasks::tree),
        get("/v1/tasks/{task}/events", "getTaskEvents", "Read a task's own events", tasks::events),
        get("/v1/tasks/{task}/cost", "getTaskCost", "Read what a task and its delegates have cost", fleet::task_cost),
        get("/v1/tasks/{task}/diff", "getDiff", "Read the changes that have yet to land", changes::diff),
        post("/v1/tasks/{task}/merge", "mergeTask", "Land those changes on the project's branch", changes::merge),
        get("/v1/approvals", "listApprovals", "List what waits for a person", inbox::list),
        post("/v1/approvals/{id}", "decide", "Allow, deny or answer what waits", inbox::decide),
        get("/v1/overview", "getOverview", "Read the agents, and what each open task waits for", fleet::overview),
        get("/v1/totals", "getTotals", "Count the root tasks of a period, and their cost", fleet::totals),
        get("/v1/cost", "getCost", "Read what each agent has spent, and the limits in force", fleet::cost),
        stream::route(),
        get("/v1/openapi.json", "getOpenApi", "Read this description", |_: Call<Nothing>| async { Ok(openapi()) }),
    ]
}

/// The API's OpenAPI description.
pub(crate) fn openapi() -> Value {
    document::describe(&routes())
}

pub(super) fn router(site: Arc<Site>, door: Arc<Door>) -> Router {
    let mut router = Router::new();
    for route in routes() {
        router = router.route(route.path, route.handler);
    }
    let unknown = |status, problem: &str| {
        Refusal::new(status, ErrorCode::InvalidInput, format!("{problem}; /v1/openapi.json lists the routes"))
    };
    router
        .method_not_allowed_fallback(async move || {
            unknown(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method")
        })
        .fallback(async move || unknown(StatusCode::NOT_FOUND, "there is no such path"))
        .layer(middleware::from_fn_with_state(door, admit))
        .with_state(site)
}

/// The token comes first, so that a stranger cannot use up the allowance.
async fn admit(State(door): State<Arc<Door>>, request: Request, next: Next) -> Response {
    let authorization = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let (scheme, token) = authorization.and_then(|value| value.split_once(' ')).unwrap_or_default();
    if !scheme.eq_ignore_ascii_case("bearer") || !door.opens_to(token.trim()) {
        let advice = "send `Authorization: Bearer TOKEN`, with the token that `rhizo api token` prints";
        let refusal = Refusal::new(StatusCode::UNAUTHORIZED, ErrorCode::Denied, advice);
        return ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response();
    }
    if !door.try_admit() {
        let problem = format!("more than {} requests in a second; slow down, or raise `rate` under [api]", door.rate);
        let refusal = Refusal::new(StatusCode::TOO_MANY_REQUESTS, ErrorCode::CallLimit, problem);
        return ([(header::RETRY_AFTER, "1")], refusal).into_response();
    }
    next.run(request).await
}
