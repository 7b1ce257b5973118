//! The HTTP API. It has no login, so keep it on loopback or behind your own.

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{
        IntoResponse, Response, Sse,
        sse::{self, Event},
    },
    routing::{get, post, put},
};
use futures_util::{Stream, StreamExt};
use rhizo::{Approval, ApprovalId, Decision, Error, ErrorCode, Mesh, Task, TaskId, model::DeltaKind};
use serde_json::{Value, json};

use crate::tickets::{TICKETS, Ticket};

pub(crate) fn routes(mesh: Mesh) -> Router {
    Router::new()
        .route("/tickets/{ticket}", put(open).get(status).delete(cancel))
        .route("/tickets/{ticket}/parcel", post(parcel))
        .route("/approvals", get(approvals))
        .route("/approvals/{id}", post(approve))
        .route("/chat/{customer}", post(chat))
        .with_state(mesh)
}

struct Refusal(Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            ErrorCode::UnknownTask | ErrorCode::UnknownApproval => StatusCode::NOT_FOUND,
            ErrorCode::Undeliverable => StatusCode::GONE,
            code if code.is_bad_request() => StatusCode::BAD_REQUEST,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, Json(self.0)).into_response()
    }
}

/// The ticket's name is its task's key, so the same request again opens no second one.
async fn open(
    State(mesh): State<Mesh>,
    Path(name): Path<String>,
    Json(ticket): Json<Ticket>,
) -> Result<Json<TaskId>, Refusal> {
    Ok(Json(mesh.delegate(TICKETS, ticket).key(name).start().await?.id()))
}

fn find(mesh: &Mesh, ticket: &str) -> Result<Task, Error> {
    let task = mesh.records().keyed(ticket)?;
    task.map(|id| mesh.task(id)).ok_or_else(|| Error::new(ErrorCode::UnknownTask, "there is no such ticket"))
}

async fn status(State(mesh): State<Mesh>, Path(ticket): Path<String>) -> Result<Json<Value>, Refusal> {
    let task = find(&mesh, &ticket)?;
    if mesh.records().is_open(task.id())? {
        return Ok(Json(json!({ "task": task.id(), "outcome": "open" })));
    }
    Ok(Json(json!(task.wait().await?)))
}

async fn cancel(State(mesh): State<Mesh>, Path(ticket): Path<String>) -> Result<(), Refusal> {
    Ok(find(&mesh, &ticket)?.cancel().await?)
}

/// The carrier's webhook. Carriers repeat themselves, so the event's id is the signal's key.
async fn parcel(
    State(mesh): State<Mesh>,
    Path(ticket): Path<String>,
    headers: HeaderMap,
    place: String,
) -> Result<(), Refusal> {
    let event = headers.get("event-id").and_then(|id| id.to_str().ok()).unwrap_or("the only event");
    Ok(find(&mesh, &ticket)?.signal("parcel", place).key(event).await?)
}

async fn approvals(State(mesh): State<Mesh>) -> Result<Json<Vec<Approval>>, Refusal> {
    Ok(Json(mesh.approvals().await?))
}

async fn approve(State(mesh): State<Mesh>, Path(id): Path<ApprovalId>) -> Result<(), Refusal> {
    Ok(mesh.decide(id, Decision::Allow).await?)
}

/// Each customer has one conversation. A message that comes during a reply waits its turn.
async fn chat(
    State(mesh): State<Mesh>,
    Path(customer): Path<String>,
    message: String,
) -> Result<Sse<impl Stream<Item = Result<Event, axum::Error>>>, Refusal> {
    let task = mesh.delegate("chat", message).session(customer).start().await?;
    let events = mesh.text(task.id()).map(|piece| match piece {
        Ok(DeltaKind::Text(words)) => Event::default().event("text").json_data(words),
        Ok(DeltaKind::Discarded) => Event::default().event("discarded").json_data(()),
        Ok(_) => Event::default().event("ended").json_data(()),
        Err(error) => Event::default().event("error").json_data(error.code),
    });
    Ok(Sse::new(events).keep_alive(sse::KeepAlive::default()))
}
