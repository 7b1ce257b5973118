//! Getting one response: a turn at a provider, a reservation, the request, and the charge.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use futures_util::future::OptionFuture;
use rhizo_ledger::{
    commands::{ChargeUnanswered, RecordResponse, Wanted},
    defects::{Defect, planted},
    rules::{
        spending::{Need, cost},
        transcript::EMPTY_RESPONSE,
    },
};
use rhizo_schemas::{
    Error, ErrorCode, Spend,
    fleet::{Cache, Price},
};
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    model_failed,
    relay::Relaying,
    size::{BYTES_PER_RESERVED_TOKEN, BYTES_PER_TOKEN, Room, input_tokens},
    waiting::{Models, Turn},
};
use crate::{
    fleet::Choice,
    ports::{Message, ModelError, ModelInfo, ModelRequest, ModelResponse, TokenCount, ToolSpec},
    session::{Session, recording, spans},
};

pub(super) struct Asker<'a> {
    pub(super) session: &'a Arc<Session>,
    pub(super) models: Models,
    pub(super) system: String,
    /// The place that the next response will have in the transcript.
    pub(super) turn: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The response goes into the transcript.
    Converse,
    /// The response is a summary, which the caller stores.
    Summarise,
}

pub(super) enum Failure {
    /// The conversation still fits the window, but should be summarised first.
    Crowded,
    /// The conversation does not fit. The error is for when it cannot be made shorter.
    Overflow(Error),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// How one try ended.
enum Attempt {
    Answered(ModelResponse),
    /// The response was cut at this cap, and is worth asking for again under a higher one.
    NeedsRoom(u32),
    Overflow(ModelError),
    /// It failed, or was not sent since its provider has just failed for another.
    Again,
}

/// Whether a conversation holds more than its task, so that a summary can shorten it.
pub(super) fn can_shrink(messages: &[Message]) -> bool {
    messages.iter().any(|message| matches!(message, Message::Assistant(_)))
}

impl Asker<'_> {
    pub(super) fn request(&self, messages: Vec<Message>, tools: Vec<ToolSpec>) -> ModelRequest {
        ModelRequest {
            system: self.system.clone(),
            messages,
            tools,
            task: Some(self.session.job.task()),
            conversation: Some(self.session.job.first),
            ..ModelRequest::default()
        }
    }

    /// One response, after any retries. It is charged by the time this returns.
    pub(super) async fn ask(&mut self, request: &mut ModelRequest, purpose: Purpose) -> Result<ModelResponse, Failure> {
        let mut cut_at = None;
        let mut asked = self.models.current().name.clone();
        loop {
            let turn = self.models.turn().await?;
            let choice = self.models.current().clone();
            if choice.name != asked {
                asked.clone_from(&choice.name);
                cut_at = None;
            }
            let room = self.room(&choice.info, request, purpose)?;
            let need = self.need(&choice.info, request, room, cut_at);
            match self.attempt(&choice, turn, request, need, room, purpose).await? {
                Attempt::Answered(response) => return Ok(response),
                Attempt::NeedsRoom(cap) => cut_at = Some(cap),
                Attempt::Again => {}
                Attempt::Overflow(error) => {
                    if !error.context_window.is_some_and(|window| self.models.narrow_window(window)) {
                        return Err(Failure::Overflow(model_failed(self.session, &format!("failed: {error}"))));
                    }
                    cut_at = None;
                }
            }
        }
    }

    fn room(&self, model: &ModelInfo, request: &ModelRequest, purpose: Purpose) -> Result<Room, Failure> {
        match Room::of(model, request) {
            Some(room) if room.is_crowded && purpose == Purpose::Converse && can_shrink(&request.messages) => {
                Err(Failure::Crowded)
            }
            Some(room) => Ok(room),
            None => {
                let window = model.context_window.unwrap_or_default();
                let sent = input_tokens(request, BYTES_PER_TOKEN);
                let reason =
                    format!("has a window of {window} tokens, and its task takes about {sent}; send a smaller one");
                Err(Failure::Overflow(model_failed(self.session, &reason)))
            }
        }
    }

    fn need(&self, model: &ModelInfo, request: &ModelRequest, room: Room, cut_at: Option<u32>) -> Need {
        let input = input_tokens(request, BYTES_PER_RESERVED_TOKEN);
        let mut price = model.price(self.session.env.clock.now(), input);
        if model.is_price_assumed {
            price = price.map(|price| as_last_billed(price, &request.messages));
        }
        if model.cache == Some(Cache::Hour) {
            price = price.map(|price| price.cached(price.cache_read, price.cache_write_1h));
        }
        match cut_at {
            None => Need::new(input, room.usual, price),
            Some(cap) => Need::new(input, room.most, price).longer_than(cap),
        }
    }

    async fn attempt(
        &mut self,
        choice: &Choice,
        turn: Turn,
        request: &mut ModelRequest,
        need: Need,
        room: Room,
        purpose: Purpose,
    ) -> Result<Attempt, Error> {
        let session = self.session;
        let task = session.job.task();
        session.slot.hold().await;
        let permits = choice.provider.as_ref().and_then(|name| session.env.fleet().provider_permits.get(name).cloned());
        let _permit =
            session.unless_cancelled(OptionFuture::from(permits.map(|permits| permits.acquire_owned()))).await?;
        let cap = match session.reserve(Wanted::Request(need)).await {
            // A fallback may be dearer than the model that it stands in for, which may yet come back.
            Err(error) if error.code == ErrorCode::BudgetExceeded && self.models.may_return() => {
                self.models.pass_over("too little of the budget is left for its price");
                return Ok(Attempt::Again);
            }
            reserved => reserved?,
        };
        if self.models.is_overtaken() {
            session.env.commit(ChargeUnanswered { task, spend: Some(Spend::default()) }).await?;
            return Ok(Attempt::Again);
        }

        let relay = Relaying::begin(session, self.turn, Need { output: cap, ..need });
        request.max_output_tokens = cap;
        request.reasoning = choice.info.reasoning;
        request.cache = choice.info.cache.unwrap_or_default();
        request.context_window = choice.info.context_window;
        request.progress = relay.progress(purpose == Purpose::Converse);
        let began = Instant::now();
        let sent_at = session.env.clock.now();
        let answer = session.unless_cancelled(respond(session, choice, request)).await?;
        let charge = |tokens: Option<TokenCount>| {
            let Some(tokens) = tokens else { return relay.cost_so_far() };
            let estimated = choice.info.is_price_assumed && tokens.nano_usd.is_none();
            Some(Spend { estimated, ..cost(tokens, choice.info.price(sent_at, tokens.prompt())) })
        };

        let response = match answer {
            Ok(response) => response,
            Err(error) if error.truncated => {
                let mut partial = error.partial.map(|it| *it).unwrap_or_default();
                partial.tokens = error.tokens;
                partial.cut_at = Some(cap);
                partial
            }
            Err(error) => {
                if !error.overflow {
                    self.models.fail(turn, &error, began.elapsed());
                }
                let is_billed = error.accepted || error.tokens.is_some() || planted(Defect::ChargeRefusals);
                let spend =
                    if is_billed { charge(error.tokens) } else { Some(Spend { requests: 1, ..Spend::default() }) };
                session.env.commit(ChargeUnanswered { task, spend }).await?;
                return Ok(if error.overflow { Attempt::Overflow(error) } else { Attempt::Again });
            }
        };
        self.models.succeed();
        let spend = charge(response.tokens);
        // Plain text can be continued. A call, a thought or JSON must be generated anew.
        let is_text = response.calls.is_empty() && !response.text.trim().is_empty() && request.schema.is_none();
        if response.cut_at.is_some() && cap < room.most && !(is_text && purpose == Purpose::Converse) {
            session.env.commit(ChargeUnanswered { task, spend }).await?;
            return Ok(Attempt::NeedsRoom(cap));
        }
        let response = self.record(tidy(response, request.messages.len()), spend, purpose).await?;
        if purpose == Purpose::Converse {
            relay.end(&response);
        }
        Ok(Attempt::Answered(response))
    }

    /// Charges a response and commits it.
    async fn record(
        &self,
        response: ModelResponse,
        spend: Option<Spend>,
        purpose: Purpose,
    ) -> Result<ModelResponse, Error> {
        let job = self.session.job.clone();
        let model = self.models.current().name.clone();
        for text in response.calls.iter().map(|call| &call.arguments).chain([&response.text]) {
            recording::mask(self.session, || text.as_str().into());
        }
        let kept = if purpose == Purpose::Converse { Some(response.clone()) } else { None };
        self.session.env.commit(RecordResponse { job, model, spend, response: kept }).await?;
        Ok(response)
    }
}

/// Sends one request, in a span of its own.
async fn respond(session: &Session, choice: &Choice, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
    let span = spans::of_request(session, choice, request.max_output_tokens);
    let answer = choice.model.respond(&fit_for(&choice.info, request)).instrument(span.clone()).await;
    if let Some(tokens) = answer.as_ref().map_or_else(|error| error.tokens, |response| response.tokens) {
        spans::record_usage(&span, tokens);
    }
    if answer.as_ref().is_err_and(|error| !error.truncated) {
        spans::record_failure(&span, ErrorCode::ModelFailed);
    }
    answer
}

/// Raises an assumed price by as much as the provider's last bill was above it.
fn as_last_billed(price: Price, messages: &[Message]) -> Price {
    let last = messages.iter().rev().find_map(|message| match message {
        Message::Assistant(response) => response.tokens,
        _ => None,
    });
    let Some(mut tokens) = last else { return price };
    let Some(billed) = tokens.nano_usd.take() else { return price };
    let assumed = cost(tokens, Some(price)).nano_usd;
    price.times((billed as f64 / assumed.max(1) as f64).max(1.0))
}

/// A fallback that takes no images is told of those that the conversation holds.
fn fit_for<'a>(model: &ModelInfo, request: &'a ModelRequest) -> Cow<'a, ModelRequest> {
    let has_images = |message: &Message| matches!(message, Message::Tool { images, .. } if !images.is_empty());
    if model.images || !request.messages.iter().any(has_images) {
        return Cow::Borrowed(request);
    }
    let mut request = request.clone();
    for message in &mut request.messages {
        if let Message::Tool { text, images, .. } = message
            && !images.is_empty()
        {
            images.clear();
            text.push_str("\n[The images are left out, since you cannot see images.]");
        }
    }
    Cow::Owned(request)
}

/// Makes a response fit to be sent back to any provider. `turn` is its place in the conversation.
fn tidy(mut response: ModelResponse, turn: usize) -> ModelResponse {
    let mut ids = BTreeSet::new();
    for (index, call) in response.calls.iter_mut().enumerate() {
        if call.id.is_empty() || !ids.insert(call.id.clone()) {
            call.id = format!("call_{turn}_{index}");
        }
        if call.name.is_empty() {
            call.name = "unnamed".into();
        }
    }
    if response.cut_at.is_some()
        && let Some(cut) = response.calls.last_mut()
    {
        cut.arguments = "{}".into();
    }
    if response.calls.is_empty() && response.text.trim().is_empty() {
        response.text = EMPTY_RESPONSE.into();
        response.opaque.clear();
    }
    response
}
