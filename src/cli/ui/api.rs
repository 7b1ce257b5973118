//! What the dashboard's page asks for. These routes are the page's own, and may change in any release.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use rhizo_actors::{Records, ports::Clock};
use rhizo_schemas::{Approval, ApprovalId, Decision, Error, ErrorCode, TaskId};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::{
    cli::{
        cost::Costs,
        follow, inbox,
        output::Status,
        project::Project,
        service::{Order, Owner, Request, Wishes, Work, greet},
        status::Standing,
        tree::Tree,
    },
    sim::Run,
    system::SystemClock,
};

const TASKS_IN_A_PAGE: u32 = 50;
const MAX_ROWS: usize = 2000;

pub(super) struct Board {
    pub(super) project: Project,
    pub(super) wishes: Wishes,
    pub(super) simulation: Option<Simulation>,
}

pub(super) struct Simulation {
    pub(super) run: Run,
    pub(super) ledgers: Vec<(String, Records)>,
}

#[derive(Deserialize)]
struct View {
    /// Of a simulation. Default: the first.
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
        let status = |error: &Error| match Status::of_refusal(error) {
            Status::BadUsage => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        self.0.map(Json).map_err(|error| (status(&error), Json(json!({ "error": error })))).into_response()
    }
}

pub(super) fn routes(board: Board) -> Router {
    type On = State<Arc<Board>>;
    type Read = fn(&Board, &Records, (TaskId, TaskId)) -> Result<Value, Error>;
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
        .route("/tasks/{task}/session", about(|_, records, (task, root)| Ok(json!(records.session(task, root)?))))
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
    pub(super) fn records(&self, node: Option<&str>) -> Result<Records, Error> {
        let Some(simulation) = &self.simulation else { return self.project.records_or_empty() };
        let found = simulation.ledgers.iter().find(|(name, _)| node.is_none_or(|node| node == name));
        found
            .map(|(_, records)| records.clone())
            .ok_or_else(|| Error::new(ErrorCode::InvalidInput, "the simulation has no such node"))
    }

    fn costs(&self, records: &Records, task: Option<(TaskId, TaskId)>) -> Result<Costs, Error> {
        let settings = self.simulation.is_none().then(|| self.project.quiet_settings()).flatten();
        Costs::of(records, settings.as_ref(), &self.project.fleet_name(false), task)
    }

    async fn overview(&self, view: View) -> Result<Value, Error> {
        let hello = if self.simulation.is_none() { greet(&self.project).await?.map(|guest| guest.hello) } else { None };
        block_in_place(|| {
            let (project, records) = (&self.project, self.records(view.node.as_deref())?);
            let (standing, settings) = match self.simulation {
                Some(_) => (Standing::of_simulation(&records)?, None),
                None => (Standing::of(project, &records, hello)?, project.quiet_settings()),
            };
            let simulation = self.simulation.as_ref().map(|Simulation { run, ledgers }| {
                let (nodes, violation): (Vec<_>, _) = (ledgers.iter().map(|node| &node.0).collect(), run.violation());
                json!({ "seed": run.seed(), "nodes": nodes, "violation": violation.map(ToString::to_string), "timeline": run.timeline() })
            });
            let last = records.page_of_events(None, records.before_last(None, 1)?)?.pop();
            let mut overview = json!(standing);
            let more = json!({
                "project": project.root.file_name().unwrap_or_default().to_string_lossy(),
                "now": last.filter(|_| simulation.is_some()).map_or_else(|| SystemClock.now(), |event| event.at),
                "entry": settings.as_ref().and_then(|settings| settings.entry()),
                "simulation": simulation,
                "edges": records.edges()?,
                "tasks": records.tasks(false, view.before, TASKS_IN_A_PAGE)?,
                "approvals": records.approvals()?.iter().map(request).collect::<Vec<_>>(),
                "limits": Costs::allowances(&records, settings.as_ref(), &project.fleet_name(false))?,
            });
            overview
                .as_object_mut()
                .into_iter()
                .for_each(|all| all.extend(more.as_object().cloned().unwrap_or_default()));
            Ok(overview)
        })
    }

    fn spend(&self, view: &View) -> Result<Value, Error> {
        Ok(json!(self.costs(&self.records(view.node.as_deref())?, None)?))
    }

    /// The whole tree that a task is part of, parents first.
    fn tree(&self, records: &Records, (task, root): (TaskId, TaskId)) -> Result<Value, Error> {
        let mut tree = Tree::default();
        records.events(Some(root), 0)?.iter().for_each(|event| tree.take(event));
        let rows: Vec<_> = tree.walk(None, &|_| true).into_iter().map(|(_, row)| row).collect();
        let (shown, costs) = (&rows[..rows.len().min(MAX_ROWS)], self.costs(records, Some((root, root)))?);
        Ok(json!({ "task": task, "root": root, "rows": shown, "omitted": rows.len() - shown.len(), "costs": costs }))
    }

    fn check_is_live(&self) -> Result<(), Error> {
        self.simulation
            .as_ref()
            .map_or(Ok(()), |_| Err(Error::new(ErrorCode::InvalidInput, "a simulation cannot be steered")))
    }

    async fn send(&self, Sending { to, input }: Sending) -> Result<Value, Error> {
        self.check_is_live()?;
        let wishes = Wishes { agent: to.clone(), runs_agents: true, ..self.wishes.clone() };
        let work = Work::Task(Box::new(Order { to, input, ..Order::default() }));
        let task = follow::detach(&self.project, &wishes, work, false).await?.task();
        Ok(json!({ "task": task }))
    }

    async fn errand(&self, request: Request) -> Result<Value, Error> {
        self.check_is_live().and_then(|()| self.project.records())?;
        Owner::errand(&self.project, request).await.map(|((), is_running)| json!({ "running": is_running }))
    }
}

/// An approval as the terminal shows it, and the answers that it takes.
fn request(approval: &Approval) -> Value {
    let ((wish, review), Approval { id, kind, asked_at, root, task, chain, .. }) = (inbox::review(approval), approval);
    let always = approval.accepts(&Decision::AllowAlways).is_ok();
    json!({ "id": id, "kind": kind, "asked_at": asked_at, "root": root, "task": task, "chain": chain, "wish": wish, "review": review, "always": always })
}
