//! Server-sent events: the ledger's events, which have ids, and between them what is under way, which has none.

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    sync::Arc,
};

use axum::{
    extract::State,
    http::request::Parts,
    response::{
        IntoResponse, Sse,
        sse::{self, KeepAlive},
    },
    routing,
};
use futures_util::stream;
use rhizo_schemas::{Error, Event, EventKind, Live, OpenCall, OpenResponse, TaskId};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Site,
    refusal::{Refusal, invalid},
    route::{Input, Reply, Route, read_query},
    tasks::{TaskView, has_ended},
};
use crate::{Records, TaskRef, service::Watcher};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Following {
    /// Only the tree of this task. The stream then ends with the task.
    task: Option<String>,
    /// Go on after the event with this id. The header `Last-Event-ID` takes its place. Default: the start of the
    /// task's tree or, without a task, now.
    after: Option<u64>,
}

/// One server-sent event: its name, and its data.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "event", content = "data", rename_all = "snake_case")]
#[schemars(rename = "StreamEvent", transform = with_data_as_text)]
enum Item {
    /// An event of the ledger. Its `seq` is the id to resume from.
    Event(Event),
    /// More of what a model says.
    Text {
        task: TaskId,
        /// The response's place in its conversation.
        turn: u32,
        text: String,
        /// Whether `text` begins the response, so that whatever was had of this turn is dropped.
        restart: bool,
        /// Whether the response is whole.
        done: bool,
    },
    /// What a task has under way, in place of what was last said of it.
    Doing { task: TaskId, thinking: bool, calls: Vec<OpenCall> },
    /// Whether a node is running. It comes first, and at each change.
    Node { running: bool },
    /// The followed task has ended. Nothing comes after this.
    End(Box<TaskView>),
}

/// On the wire an event's data is text, which holds JSON.
fn with_data_as_text(schema: &mut Schema) {
    for variant in schema.get_mut("oneOf").and_then(Value::as_array_mut).into_iter().flatten() {
        let data = &mut variant["properties"]["data"];
        *data = json!({ "type": "string", "contentMediaType": "application/json", "contentSchema": data });
    }
}

pub(super) fn route() -> Route {
    Route {
        path: "/v1/stream",
        name: "stream",
        summary: "Follow events, text and running commands",
        input: Input::Query(Following::json_schema),
        reply: Reply::Events(SchemaGenerator::subschema_for::<Item>),
        handler: routing::get(open),
    }
}

async fn open(State(site): State<Arc<Site>>, parts: Parts) -> Result<impl IntoResponse, Refusal> {
    let Following { task, mut after } = read_query(&parts)?;
    if let Some(header) = parts.headers.get("last-event-id") {
        let id = header.to_str().ok().and_then(|text| text.parse().ok());
        after = Some(id.ok_or_else(|| invalid("`Last-Event-ID` must be the id of an event"))?);
    }
    let followed = task.map(|typed| site.read(|records| records.find(&typed))).transpose()?;
    let last = site.read(Records::last_event)?;
    let after = after.unwrap_or(if followed.is_some() { 0 } else { last }).min(last);
    let follower = Follower {
        watcher: site.watcher(),
        site,
        followed,
        after,
        told: Told::default(),
        ready: VecDeque::new(),
        is_over: false,
    };
    let events = stream::unfold(follower, async |mut follower| {
        let event = follower.next().await?.into_event();
        Some((Ok::<_, Infallible>(event), follower))
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()))
}

impl Item {
    fn into_event(self) -> sse::Event {
        let tagged = json!(self);
        let event =
            sse::Event::default().event(tagged["event"].as_str().unwrap_or_default()).data(tagged["data"].to_string());
        match self {
            Self::Event(logged) => event.id(logged.seq.to_string()),
            _ => event,
        }
    }
}

/// One client's place. It reads only as fast as the client does, so a slow one costs no memory.
struct Follower {
    site: Arc<Site>,
    watcher: Watcher,
    followed: Option<TaskRef>,
    after: u64,
    told: Told,
    ready: VecDeque<Item>,
    is_over: bool,
}

impl Follower {
    /// A ledger that cannot be read ends the stream, and the client's next try is told why.
    async fn next(&mut self) -> Option<Item> {
        while self.ready.is_empty() && !self.is_over {
            self.look().ok()?;
            if self.ready.is_empty() {
                self.watcher.changed().await;
            }
        }
        self.ready.pop_front()
    }

    fn look(&mut self) -> Result<(), Error> {
        let live = if self.site.is_simulated() { None } else { self.watcher.latest() };
        if self.told.running != Some(live.is_some()) {
            self.told.running = Some(live.is_some());
            self.ready.push_back(Item::Node { running: live.is_some() });
        }
        let is_caught_up = live.as_ref().is_some_and(|live| live.version.last_event < self.told.read_before);
        if !is_caught_up && self.site.clone().read(|records| self.read_ledger(records))? {
            return Ok(());
        }
        let root = self.followed.map(|found| found.root);
        self.ready.extend(self.told.news(live.as_deref().unwrap_or(&Live::default()), root));
        Ok(())
    }

    /// Takes a page of events, or the followed task's end. Returns whether there was either.
    fn read_ledger(&mut self, records: &Records) -> Result<bool, Error> {
        // Both before the page, so that no event up to them is left out.
        let last = records.last_event()?;
        let ended = match self.followed {
            Some(found) if has_ended(&records.status(found.task)?) => Some(found),
            _ => None,
        };
        let page = records.page_of_events(self.followed.map(|found| found.root), self.after)?;
        if page.is_empty() {
            self.told.read_before = last + 1;
            let Some(found) = ended else { return Ok(false) };
            self.ready.push_back(Item::End(Box::new(TaskView::read(records, found)?)));
            self.is_over = true;
        }
        for event in page {
            self.after = event.seq;
            if let Some(task) = event.task {
                match event.kind {
                    EventKind::ModelResponded { turn: Some(turn), .. } => {
                        let whole = records.reader.words(task, turn)?;
                        self.ready.extend(self.told.finish_words(task, turn, whole));
                    }
                    EventKind::TaskEnded { .. } | EventKind::WorkEnded { .. } => {
                        self.told.words.remove(&task);
                    }
                    _ => {}
                }
            }
            self.ready.push_back(Item::Event(event));
        }
        Ok(true)
    }
}

/// What a client has been told of the work under way.
#[derive(Default)]
struct Told {
    running: Option<bool>,
    /// Every event with a lower id has been read.
    read_before: u64,
    /// Each open response, as far as it was sent.
    words: BTreeMap<TaskId, OpenResponse>,
    /// The turn that each task has last finished. The node's view may lag behind the ledger, and still show it.
    finished: BTreeMap<TaskId, u32>,
    doing: BTreeMap<TaskId, (bool, Vec<OpenCall>)>,
}

impl Told {
    /// What has changed since the client was last told.
    fn news(&mut self, live: &Live, root: Option<TaskId>) -> Vec<Item> {
        let mut news = Vec::new();
        let mut gone = std::mem::take(&mut self.doing);
        for doing in live.tasks.iter().filter(|doing| root.is_none_or(|root| root == doing.root)) {
            let task = doing.task;
            if let Some(response) = &doing.response {
                news.extend(self.more_words(task, response));
            }
            let now = (doing.response.as_ref().is_some_and(|response| response.is_thinking), doing.calls.clone());
            if gone.remove(&task).unwrap_or_default() != now {
                news.push(Item::Doing { task, thinking: now.0, calls: now.1.clone() });
            }
            self.doing.insert(task, now);
        }
        gone.retain(|_, (was_thinking, calls)| *was_thinking || !calls.is_empty());
        news.extend(gone.into_keys().map(|task| Item::Doing { task, thinking: false, calls: Vec::new() }));
        self.finished.retain(|task, _| live.of(*task).is_some());
        news
    }

    fn more_words(&mut self, task: TaskId, response: &OpenResponse) -> Option<Item> {
        if response.text.is_empty() || self.finished.get(&task).is_some_and(|turn| *turn >= response.turn) {
            return None;
        }
        let sent = self.words.insert(task, response.clone()).filter(|sent| sent.id == response.id);
        let item = text_after(sent, task, response.turn, &response.text, false);
        if matches!(&item, Item::Text { text, .. } if text.is_empty()) { None } else { Some(item) }
    }

    /// The rest of a response, from the ledger. So no word is lost, however fast it came or late the client.
    fn finish_words(&mut self, task: TaskId, turn: u32, whole: String) -> Option<Item> {
        self.finished.insert(task, turn);
        let sent = self.words.remove(&task).filter(|sent| sent.turn == turn);
        if sent.is_none() && whole.is_empty() { None } else { Some(text_after(sent, task, turn, &whole, true)) }
    }
}

fn text_after(sent: Option<OpenResponse>, task: TaskId, turn: u32, all: &str, done: bool) -> Item {
    match sent.and_then(|sent| all.strip_prefix(&sent.text)) {
        Some(more) => Item::Text { task, turn, text: more.into(), restart: false, done },
        None => Item::Text { task, turn, text: all.into(), restart: true, done },
    }
}
