//! Getting one response: a turn at a provider, a reservation, the request, and the charge.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use futures_util::future::OptionFuture;
use rhizo_schemas::{
    Error, ErrorCode, EventKind, Spend,
    fleet::{Cache, Price},
    text::clip,
};
use tokio::time::Instant;

use super::{
    course::EMPTY_RESPONSE,
    model_failed,
    relay::Relaying,
    size::{BYTES_PER_RESERVED_TOKEN, BYTES_PER_TOKEN, Room, input_tokens},
    waiting::{Models, Turn},
};
use crate::{
    calls::Work,
    defects::{Defect, planted},
    fleet::Choice,
    ports::{Message, ModelError, ModelInfo, ModelRequest, ModelResponse, TokenCount, ToolSpec},
    rules::spending::{Need, cost},
    transitions::spend::{self, Wanted},
};

pub(super) struct Asker<'a> {
    pub(super) work: &'a Arc<Work>,
    pub(super) models: Models,
    pub(super) system: String,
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
            task: Some(self.work.job.task()),
            conversation: Some(self.work.job.first),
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
                        return Err(Failure::Overflow(model_failed(self.work, &format!("failed: {error}"))));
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
                Err(Failure::Overflow(model_failed(self.work, &reason)))
            }
        }
    }

    fn need(&self, model: &ModelInfo, request: &ModelRequest, room: Room, cut_at: Option<u32>) -> Need {
        let input = input_tokens(request, BYTES_PER_RESERVED_TOKEN);
        let mut price = model.price(self.work.env.clock.now(), input);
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
        let work = self.work;
        let task = work.job.task();
        work.slot.hold().await;
        let places = choice.provider.as_ref().and_then(|name| work.env.in_force().places.get(name).cloned());
        let _place = work.unless_cancelled(OptionFuture::from(places.map(|places| places.acquire_owned()))).await?;
        let cap = match work.reserve(Wanted::Request(need)).await {
            // A fallback may be dearer than the model that it stands in for, which may yet come back.
            Err(error) if error.code == ErrorCode::BudgetExceeded && self.models.may_return() => {
                self.models.pass_over("too little of the budget is left for its price");
                return Ok(Attempt::Again);
            }
            reserved => reserved?,
        };
        if self.models.is_overtaken() {
            work.env.transact(move |tx| spend::settle(tx, task, Some(Spend::default()))).await?;
            return Ok(Attempt::Again);
        }

        let relay = Relaying::begin(work, Need { output: cap, ..need });
        request.max_output_tokens = cap;
        request.reasoning = choice.info.reasoning;
        request.cache = choice.info.cache.unwrap_or_default();
        request.context_window = choice.info.context_window;
        request.progress = relay.progress(purpose == Purpose::Converse);
        let began = Instant::now();
        let sent_at = work.env.clock.now();
        let answer = work.unless_cancelled(choice.model.respond(&fit_for(&choice.info, request))).await?;
        let charge = |tokens: Option<TokenCount>| {
            let Some(tokens) = tokens else { return relay.estimate() };
            let estimated = choice.info.is_price_assumed && tokens.nano_usd.is_none();
            Some(Spend { estimated, ..cost(tokens, choice.info.price(sent_at, tokens.prompt())) })
        };

        let response = match answer {
            Ok(response) => response,
            Err(error) if error.truncated => ModelResponse {
                tokens: error.tokens,
                cut_at: Some(cap),
                ..error.partial.map(|it| *it).unwrap_or_default()
            },
            Err(error) => {
                if !error.overflow {
                    self.models.fail(turn, &error, began.elapsed());
                }
                let is_billed = error.accepted || error.tokens.is_some() || planted(Defect::ChargeRefusals);
                let spend =
                    if is_billed { charge(error.tokens) } else { Some(Spend { requests: 1, ..Spend::default() }) };
                work.env.transact(move |tx| spend::charge_unanswered(tx, task, spend)).await?;
                return Ok(if error.overflow { Attempt::Overflow(error) } else { Attempt::Again });
            }
        };
        self.models.succeed();
        let spend = charge(response.tokens);
        // Plain text can be continued. A call, a thought or JSON must be generated anew.
        let is_text = response.calls.is_empty() && !response.text.trim().is_empty() && request.schema.is_none();
        if response.cut_at.is_some() && cap < room.most && !(is_text && purpose == Purpose::Converse) {
            work.env.transact(move |tx| spend::charge_unanswered(tx, task, spend)).await?;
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
        let job = self.work.job.clone();
        let model = Some(self.models.current().name.clone());
        let recording = self.work.env.transact(move |tx| {
            // A task that has ended was charged then.
            if let Some(spend) = spend::settle(tx, job.task(), spend)? {
                let mut calls = Vec::new();
                if purpose == Purpose::Converse {
                    calls.extend(response.calls.iter().map(|call| clip(&call.name, 200).into_owned()));
                    tx.append_transcript(job.row.session, &[Message::Assistant(response.clone())])?;
                }
                tx.log(job.row.root, job.task(), EventKind::ModelResponded { usage: spend.into(), model, calls })?;
            }
            Ok(response)
        });
        recording.await
    }
}

/// Raises an assumed price by as much as the provider's last bill was above it.
fn as_last_billed(price: Price, messages: &[Message]) -> Price {
    let last = messages.iter().rev().find_map(|message| match message {
        Message::Assistant(response) => response.tokens,
        _ => None,
    });
    let Some(tokens @ TokenCount { nano_usd: Some(billed), .. }) = last else { return price };
    let assumed = cost(TokenCount { nano_usd: None, ..tokens }, Some(price)).nano_usd;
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
