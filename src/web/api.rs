//! What the dashboard's page asks for. These routes are the page's own, and may change in any release.

use std::{sync::Arc, time::SystemTime};

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use rhizo_ledger::queries::{Costs, TaskFilter, TaskRef};
use rhizo_schemas::{Approval, ApprovalId, Decision, Error, ErrorCode, TaskId, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::{
    ApprovalPrompt, Project, Records,
    project::{LoadOptions, Needs},
    service::{self, Hello, NewTask, Overview, Request},
    sim::Run,
};

const TASKS_IN_A_PAGE: u32 = 50;
const MAX_ROWS: usize = 2000;

pub(super) struct Board {
    pub(super) project: Project,
    pub(super) options: LoadOptions,
    pub(super) simulation: Option<Simulation>,
}

pub(super) struct Simulation {
    pub(super) run: Run,
    pub(super) ledgers: Vec<(String, Records)>,
}

#[derive(Deserialize)]
struct View {
    /// The node of a simulation. Default: the first.
    node: Option<String>,
    before: Option<TaskId>,
}

#[derive(Deserialize)]
struct Sending {
    to: Option<String>,
    input: Value,
}

struct Answer(Result<Value, Error>);

impl IntoResponse for Answer {
    fn into_response(self) -> Response {
        match self.0 {
            Ok(value) => Json(value).into_response(),
            Err(error) => {
                let is_refusal = error.code.is_bad_request();
                let status = if is_refusal { StatusCode::BAD_REQUEST } else { StatusCode::INTERNAL_SERVER_ERROR };
                (status, Json(json!({ "error": error }))).into_response()
            }
        }
    }
}

pub(super) fn routes(board: Board) -> Router {
    type On = State<Arc<Board>>;
    type Read = fn(&Board, &Records, TaskRef) -> Result<Value, Error>;
    let about = |read: Read| {
        get(move |State(board): On, Path(task): Path<String>, Query(view): Query<View>| async move {
            Answer(block_in_place(|| {
                board.records(view.node.as_deref()).and_then(|it| read(&board, &it, it.find(&task)?))
            }))
        })
    };
    Router::new()
        .route("/overview", get(async |State(board): On, Query(view): Query<View>| Answer(board.overview(view).await)))
        .route(
            "/spend",
            get(async |State(board): On, Query(view): Query<View>| Answer(block_in_place(|| board.spend(&view)))),
        )
        .route("/tasks/{task}", about(Board::tree))
        .route("/tasks/{task}/session", about(|_, records, found| Ok(json!(records.details(found.task)?))))
        .route("/tasks", post(async |State(board): On, Json(sending): Json<Sending>| Answer(board.send(sending).await)))
        .route(
            "/tasks/{task}/cancel",
            post(async |State(board): On, Path(task): Path<TaskId>| Answer(board.errand(Request::Cancel(task)).await)),
        )
        .route(
            "/approvals/{id}",
            post(async |State(board): On, Path(id): Path<ApprovalId>, Json(decision): Json<Decision>| {
                Answer(board.errand(Request::Decide(id, decision)).await)
            }),
        )
        .with_state(Arc::new(board))
}

impl Board {
    fn records(&self, node: Option<&str>) -> Result<Records, Error> {
        let Some(simulation) = &self.simulation else { return self.project.records_or_empty() };
        let found = simulation.ledgers.iter().find(|(name, _)| node.is_none_or(|node| node == name));
        found
            .map(|(_, records)| records.clone())
            .ok_or_else(|| Error::new(ErrorCode::InvalidInput, "the simulation has no such node"))
    }

    fn costs(&self, records: &Records, task: Option<TaskRef>) -> Result<Costs, Error> {
        let mut costs = records.reader.costs(task)?;
        if self.simulation.is_none() {
            costs.limits.extend(self.project.allowances(records)?);
        }
        Ok(costs)
    }

    async fn overview(&self, view: View) -> Result<Value, Error> {
        let mut hello = None;
        if self.simulation.is_none() {
            hello = service::greet(&self.project).await?.map(|client| client.hello);
        }
        block_in_place(|| self.read_overview(&view, hello))
    }

    fn read_overview(&self, view: &View, hello: Option<Hello>) -> Result<Value, Error> {
        let records = self.records(view.node.as_deref())?;
        let mut overview = match &self.simulation {
            Some(simulation) => simulation.overview(&records)?,
            None => self.live_overview(&records, hello)?,
        };
        let mut filter = TaskFilter::default().limit(TASKS_IN_A_PAGE);
        if let Some(before) = view.before {
            filter = filter.before(before);
        }
        let folder = if self.project.has_embedded_state() { self.project.state_dir() } else { self.project.root() };
        overview["project"] = json!(folder.file_name().unwrap_or_default().to_string_lossy());
        overview["edges"] = json!(records.reader.edges()?);
        overview["tasks"] = json!(records.tasks(filter)?);
        overview["approvals"] = records.approvals()?.iter().map(request).collect();
        Ok(overview)
    }

    fn live_overview(&self, records: &Records, hello: Option<Hello>) -> Result<Value, Error> {
        let mut overview = json!(Overview::of(&self.project, records, hello)?);
        overview["now"] = json!(Timestamp::from(SystemTime::now()));
        overview["entry"] = json!(self.project.entry());
        overview["limits"] = json!(self.project.allowances(records)?);
        overview["simulation"] = Value::Null;
        Ok(overview)
    }

    fn spend(&self, view: &View) -> Result<Value, Error> {
        Ok(json!(self.costs(&self.records(view.node.as_deref())?, None)?))
    }

    /// The whole tree that a task is part of, parents first.
    fn tree(&self, records: &Records, TaskRef { task, root, .. }: TaskRef) -> Result<Value, Error> {
        let trace = records.trace(task)?;
        let rows = trace.rows();
        let shown = &rows[..rows.len().min(MAX_ROWS)];
        let costs = self.costs(records, Some(records.reader.locate(root)?))?;
        Ok(json!({ "task": task, "root": root, "rows": shown, "omitted": rows.len() - shown.len(), "costs": costs }))
    }

    fn check_is_live(&self) -> Result<(), Error> {
        match self.simulation {
            Some(_) => Err(Error::new(ErrorCode::InvalidInput, "a simulation cannot be steered")),
            None => Ok(()),
        }
    }

    async fn send(&self, Sending { to, input }: Sending) -> Result<Value, Error> {
        self.check_is_live()?;
        let options = LoadOptions { agent: to.clone(), needs: Needs::Agents, ..self.options.clone() };
        let started = service::detach(&self.project, &options, NewTask::new(to, input).into(), false).await?;
        Ok(json!({ "task": started.task() }))
    }

    async fn errand(&self, request: Request) -> Result<Value, Error> {
        self.check_is_live()?;
        self.project.records()?;
        Ok(json!({ "running": service::errand::<()>(&self.project, request).await?.is_running }))
    }
}

impl Simulation {
    fn overview(&self, records: &Records) -> Result<Value, Error> {
        let last = records.page_of_events(None, records.before_last(None, 1)?)?.pop();
        let mut overview = json!(Overview::of_simulation(records)?);
        overview["now"] = json!(last.map_or_else(|| SystemTime::now().into(), |event| event.at));
        overview["entry"] = Value::Null;
        overview["limits"] = json!([]);
        overview["simulation"] = json!({
            "seed": self.run.seed(),
            "nodes": self.ledgers.iter().map(|(name, _)| name).collect::<Vec<_>>(),
            "violation": self.run.violation().map(ToString::to_string),
            "timeline": self.run.timeline(),
        });
        Ok(overview)
    }
}

/// An approval as the terminal shows it, and the answers that it takes.
fn request(approval: &Approval) -> Value {
    let Approval { id, kind, asked_at, root, task, chain, .. } = approval;
    let ApprovalPrompt { wish, rows } = ApprovalPrompt::of(approval);
    let always = approval.accepts(&Decision::AllowAlways).is_ok();
    json!({ "id": id, "kind": kind, "asked_at": asked_at, "root": root, "task": task, "chain": chain, "wish": wish, "review": rows, "always": always })
}
