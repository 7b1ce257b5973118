//! A route: a handler from a typed input to a typed reply, and the schemas of both.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::{
    Json,
    body::{Body, Bytes},
    extract::{FromRequestParts, Path, Query, Request, State},
    http::{StatusCode, request::Parts},
    routing::{self, MethodRouter},
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use rhizo_schemas::{Error, ErrorCode, MAX_MAIL_BYTES};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Site,
    refusal::{Refusal, invalid},
};
use crate::{Records, TaskRef};

/// Room for the largest mail, with escapes in its JSON.
const MAX_BODY_BYTES: usize = 2 * MAX_MAIL_BYTES;

/// A body that is too large is still read up to this size, since a client that is cut off sees no answer.
const MAX_DRAINED_BYTES: usize = 16 * MAX_MAIL_BYTES;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) type Describe = fn(&mut SchemaGenerator) -> Schema;

pub(super) struct Route {
    pub(super) path: &'static str,
    /// The name that generated clients give it.
    pub(super) name: &'static str,
    pub(super) summary: &'static str,
    pub(super) input: Input,
    pub(super) reply: Reply,
    pub(super) handler: MethodRouter<Arc<Site>>,
}

pub(super) enum Input {
    /// The query of a `GET`.
    Query(Describe),
    /// The JSON body of a `POST`.
    Body(Describe),
}

pub(super) enum Reply {
    Json(Describe),
    /// Server-sent events, each with data of this kind.
    Events(Describe),
}

/// The input of a route that takes none.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Nothing {}

/// One request, read.
pub(super) struct Call<I> {
    pub(super) site: Arc<Site>,
    pub(super) input: I,
    path: BTreeMap<String, String>,
}

impl<I> Call<I> {
    /// The part of the path that stands for `{name}`.
    pub(super) fn part(&self, name: &str) -> &str {
        self.path.get(name).map_or("", String::as_str)
    }

    /// Reads the ledger about the task that the path names.
    pub(super) fn read_task<T>(&self, read: impl FnOnce(&Records, TaskRef) -> Result<T, Error>) -> Result<T, Error> {
        self.site.read(|records| read(records, records.find(self.part("task"))?))
    }

    pub(super) fn task(&self) -> Result<TaskRef, Error> {
        self.read_task(|_, found| Ok(found))
    }

    async fn new(site: Arc<Site>, parts: &mut Parts, input: I) -> Result<Self, Error> {
        let Path(path) = Path::from_request_parts(parts, &()).await.map_err(invalid)?;
        Ok(Self { site, input, path })
    }
}

pub(super) fn read_query<I: DeserializeOwned>(parts: &Parts) -> Result<I, Error> {
    Query::try_from_uri(&parts.uri).map(|Query(input)| input).map_err(|rejection| invalid(rejection.body_text()))
}

pub(super) fn get<I, R, F>(
    path: &'static str,
    name: &'static str,
    summary: &'static str,
    answer: fn(Call<I>) -> F,
) -> Route
where
    I: DeserializeOwned + JsonSchema + Send + 'static,
    R: Serialize + JsonSchema + 'static,
    F: Future<Output = Result<R, Error>> + Send + 'static,
{
    let handler = routing::get(move |State(site), mut parts: Parts| async move {
        let input = read_query(&parts)?;
        Ok::<_, Refusal>(Json(answer(Call::new(site, &mut parts, input).await?).await?))
    });
    let reply = Reply::Json(SchemaGenerator::subschema_for::<R>);
    Route { path, name, summary, input: Input::Query(I::json_schema), reply, handler }
}

pub(super) fn post<I, R, F>(
    path: &'static str,
    name: &'static str,
    summary: &'static str,
    answer: fn(Call<I>) -> F,
) -> Route
where
    I: DeserializeOwned + JsonSchema + Send + 'static,
    R: Serialize + JsonSchema + Send + 'static,
    F: Future<Output = Result<R, Error>> + Send + 'static,
{
    let handler = routing::post(move |State(site), request: Request| async move {
        let (mut parts, body) = request.into_parts();
        let body = read_body(body).await?;
        read_query::<Nothing>(&parts)?;
        let input = parse_body(&body)?;
        // On a task of its own, so that a client who leaves does not cut a change in half.
        let answered = tokio::spawn(answer(Call::new(site, &mut parts, input).await?)).await;
        Ok::<_, Refusal>(Json(answered.map_err(|error| Error::new(ErrorCode::Stopped, error))??))
    });
    let reply = Reply::Json(SchemaGenerator::subschema_for::<R>);
    Route { path, name, summary, input: Input::Body(I::json_schema), reply, handler }
}

async fn read_body(body: Body) -> Result<Bytes, Refusal> {
    let too_large = || {
        let problem =
            "the request is over 2 MiB, and a task or a signal may be at most 1 MiB; name a file in its place";
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, ErrorCode::InvalidInput, problem)
    };
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, MAX_DRAINED_BYTES).collect()).await {
        Ok(Ok(whole)) => Some(whole.to_bytes()).filter(|bytes| bytes.len() <= MAX_BODY_BYTES).ok_or_else(too_large),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(invalid(format!("the body cannot be read: {error}")).into()),
        Err(_) => {
            Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, ErrorCode::InvalidInput, "the body took over 30s to arrive"))
        }
    }
}

/// No body is as good as an empty object.
fn parse_body<I: DeserializeOwned>(body: &[u8]) -> Result<I, Error> {
    let body = if body.trim_ascii().is_empty() { b"{}" } else { body.trim_ascii() };
    // serde would also take a list for an object.
    if !body.starts_with(b"{") {
        return Err(invalid("the body must be a JSON object"));
    }
    Json::from_bytes(body).map(|Json(input)| input).map_err(|rejection| invalid(rejection.body_text()))
}
