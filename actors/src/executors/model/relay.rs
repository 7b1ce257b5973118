//! A response that is under way: its pieces go to observers, and are measured in case the provider never counts them.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_ledger::rules::{
    spending::{Need, cost},
    transcript::EMPTY_RESPONSE,
};
use rhizo_schemas::{Spend, TaskId};
use tokio::time::Instant;

use super::size::BYTES_PER_RESERVED_TOKEN;
use crate::{
    live::Listed,
    ports::{ModelResponse, Piece, Progress, TokenCount},
    runtime::{Delta, DeltaKind, Env, Meter, TextSoFar},
    session::Session,
    sync::lock,
};

/// What a model is taken to generate until its first piece arrives, since some reason without showing it.
const HIDDEN_TOKENS_PER_SECOND: u64 = 50;

struct Relay {
    env: Arc<Env>,
    root: TaskId,
    task: TaskId,
    agent: String,
    text: Arc<TextSoFar>,
    /// The response on the board, until it has ended. A model may keep its `Progress` for longer.
    listed: Mutex<Option<Listed>>,
    need: Need,
    began: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    has_reported: bool,
    has_text: bool,
    /// Observers have had pieces, and not yet the end.
    is_open: bool,
    until_first_piece: Option<Duration>,
    bytes: usize,
    counted: Option<TokenCount>,
    /// What is held back, since it may be the start of a secret.
    text: String,
    reasoning: String,
}

/// Keeps a relay where the end of its task can find it. Observers are told how the response ended.
pub(super) struct Relaying(Arc<Relay>);

impl Relaying {
    /// `turn` is the response's place in the transcript, and `need.output` the cap that the request was given.
    pub(super) fn begin(session: &Session, turn: u32, need: Need) -> Self {
        let relay = Arc::new(Relay {
            env: session.env.clone(),
            root: session.job.row.root,
            task: session.job.task(),
            agent: session.profile.name.to_string(),
            text: session.text(),
            listed: Mutex::new(Some(session.env.board.list_response(session.job.row.root, session.job.task(), turn))),
            need,
            began: Instant::now(),
            state: Mutex::default(),
        });
        lock(&session.env.providers.responding).insert(relay.task, relay.clone());
        Self(relay)
    }

    /// With `is_shown`, observers get the pieces.
    pub(super) fn progress(&self, is_shown: bool) -> Progress {
        let relay = self.0.clone();
        Progress::new(move |piece| relay.take(piece, is_shown))
    }

    pub(super) fn cost_so_far(&self) -> Option<Spend> {
        self.0.cost_so_far()
    }

    /// The response is in the transcript. Observers get the whole text of a model that reported none.
    pub(super) fn end(self, response: &ModelResponse) {
        let relay = &self.0;
        let mut state = lock(&relay.state);
        if !state.has_text && response.text != EMPTY_RESPONSE {
            state.text.clone_from(&response.text);
        }
        let redactor = relay.env.redactor();
        relay.send_words(DeltaKind::Reasoning, redactor.text(std::mem::take(&mut state.reasoning)));
        relay.send_words(DeltaKind::Text, redactor.text(std::mem::take(&mut state.text)));
        relay.send(DeltaKind::Ended);
        state.is_open = false;
    }
}

impl Drop for Relaying {
    fn drop(&mut self) {
        let relay = &self.0;
        // The session that replaces a crashed one may have begun a request already.
        lock(&relay.env.providers.responding)
            .retain(|_, other| !std::ptr::addr_eq(Arc::as_ptr(other), Arc::as_ptr(relay)));
        lock(&relay.listed).take();
        if lock(&relay.state).is_open {
            relay.send(DeltaKind::Discarded);
        }
    }
}

impl Relay {
    fn take(&self, piece: Piece<'_>, is_shown: bool) {
        let mut state = lock(&self.state);
        state.has_reported = true;
        let words = match piece {
            Piece::Sent => return,
            Piece::Counted(tokens) => return state.counted = Some(tokens),
            Piece::Text(words) | Piece::Reasoning(words) | Piece::Arguments(words) => words,
        };
        if words.is_empty() {
            return;
        }
        state.bytes += words.len();
        state.until_first_piece.get_or_insert(self.began.elapsed());
        state.has_text |= matches!(piece, Piece::Text(_));
        if !is_shown {
            return;
        }
        let (kind, held): (fn(String) -> DeltaKind, _) = match piece {
            Piece::Text(_) => (DeltaKind::Text, &mut state.text),
            Piece::Reasoning(_) => (DeltaKind::Reasoning, &mut state.reasoning),
            _ => return,
        };
        held.push_str(words);
        self.send_words(kind, self.env.redactor().take_settled(held));
        state.is_open = true;
    }

    fn send_words(&self, kind: fn(String) -> DeltaKind, words: String) {
        if !words.is_empty() {
            self.send(kind(words));
        }
    }

    fn send(&self, kind: DeltaKind) {
        match (&kind, &*lock(&self.listed)) {
            (DeltaKind::Text(words), Some(listed)) => listed.add_words(words),
            (DeltaKind::Reasoning(_), Some(listed)) => listed.mark_thinking(),
            _ => {}
        }
        if !matches!(kind, DeltaKind::Reasoning(_)) {
            self.text.send_modify(|so_far| so_far.push(kind.clone()));
        }
        if let Some(observers) = self.env.deltas.get() {
            // Nobody may be listening.
            let _ =
                observers.send(Delta { root: self.root, task: self.task, agent: self.agent.clone(), kind, missed: 0 });
        }
    }
}

impl Meter for Relay {
    fn cost_so_far(&self) -> Option<Spend> {
        let state = lock(&self.state);
        if !state.has_reported {
            return None;
        }
        let hidden = state.until_first_piece.unwrap_or(self.began.elapsed()).as_secs() * HIDDEN_TOKENS_PER_SECOND;
        let generated = hidden + state.bytes.div_ceil(BYTES_PER_RESERVED_TOKEN) as u64;
        let counted = state.counted.filter(|tokens| tokens.prompt() > 0);
        let mut tokens = counted.unwrap_or(TokenCount::new(self.need.input, 0));
        tokens.output = tokens.output.max(generated.min(self.need.output.into()));
        Some(Spend { estimated: true, ..cost(tokens, self.need.price) })
    }
}
