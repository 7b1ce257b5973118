//! One request to a model: a place at its provider, a reservation, retries, and the charge.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use rhizo_schemas::{Error, ErrorCode, EventKind, Spend, text::clip};

use crate::{
    calls::Work,
    ports::{Message, Model, ModelError, ModelRequest, ModelResponse, ToolSpec},
    rules::{
        json,
        spending::{Need, cost},
    },
    transitions::spend::{self, Wanted},
};

const MAX_ATTEMPTS: u32 = 6;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

const DEFAULT_MAX_OUTPUT: u32 = 16_384;

/// Rough rules, where no provider has counted yet. A reservation errs on the dear side.
pub(super) const BYTES_PER_TOKEN: usize = 4;
const BYTES_PER_RESERVED_TOKEN: usize = 3;
const CALL_BYTES: usize = 40;
const IMAGE_BYTES: usize = 1600 * BYTES_PER_TOKEN;

pub(super) struct Asker<'a> {
    pub(super) work: &'a Arc<Work>,
    pub(super) model: &'a dyn Model,
    pub(super) system: String,
}

pub(super) struct Failure {
    pub(super) error: Error,
    /// A shorter conversation may succeed.
    pub(super) overflow: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, overflow: false }
    }
}

/// Whether the longest response, or one of a quarter of the window, would no longer fit.
pub(super) fn is_crowded(request: &ModelRequest) -> bool {
    request.context_window.is_some_and(|window| {
        input_tokens(request, BYTES_PER_TOKEN) + u64::from(request.max_output_tokens.min(window / 4)) > window.into()
    })
}

/// The more of two estimates: by size alone, and by the provider's last count and the size of what came after.
fn input_tokens(request: &ModelRequest, bytes_per_token: usize) -> u64 {
    let size = |message: &Message| match message {
        Message::Tool { call, text, images, .. } => call.len() + text.len() + images.len() * IMAGE_BYTES,
        Message::Assistant(response) => response.calls.iter().fold(response.text.len(), |all, call| {
            all + CALL_BYTES + call.id.len() + call.name.len() + call.arguments.len()
        }),
        Message::User { text } => text.len(),
    };
    let tokens = |bytes: usize| bytes.div_ceil(bytes_per_token) as u64;
    let counted = request.messages.iter().enumerate().rev().find_map(|(place, message)| {
        let Message::Assistant(ModelResponse { tokens: Some(count), .. }) = message else { return None };
        let after = tokens(request.messages[place + 1..].iter().map(size).sum());
        Some([count.input, count.cached, count.output].into_iter().fold(after, u64::saturating_add))
    });
    let tools: usize =
        request.tools.iter().map(|tool| tool.description.len() + json::size(&tool.schema) as usize).sum();
    tokens(request.system.len() + tools + request.messages.iter().map(size).sum::<usize>())
        .max(counted.unwrap_or(0).min(u32::MAX.into()))
}

impl Asker<'_> {
    pub(super) fn request(&self, messages: Vec<Message>, tools: Vec<ToolSpec>) -> ModelRequest {
        let settings = &self.work.profile.template.model;
        let usual =
            settings.context_window.map_or(DEFAULT_MAX_OUTPUT, |window| (window / 4).clamp(1, DEFAULT_MAX_OUTPUT));
        ModelRequest {
            system: self.system.clone(),
            messages,
            tools,
            max_output_tokens: settings.max_output_tokens.unwrap_or(usual),
            reasoning: settings.reasoning,
            context_window: settings.context_window,
            task: Some(self.work.job.task()),
        }
    }

    /// One response, with retries. It is charged by the time this returns and, if `keep`, in the transcript.
    pub(super) async fn ask(&self, request: &mut ModelRequest, keep: bool) -> Result<ModelResponse, Failure> {
        let (work, env) = (self.work, &self.work.env);
        let failed = |reason: String| {
            Error::new(ErrorCode::ModelFailed, format!("the model of `{}` {reason}", work.profile.name))
        };
        let sent = input_tokens(request, BYTES_PER_TOKEN);
        if let Some(window) = request.context_window.filter(|window| sent > u64::from(*window)) {
            let error =
                failed(format!("has a window of {window} tokens, and its task takes about {sent}; send a smaller one"));
            return Err(Failure { error, overflow: true });
        }
        if let Some(window) = request.context_window {
            request.max_output_tokens = request.max_output_tokens.min(window - sent as u32).max(1);
        }
        let price = work.profile.template.model.price;
        let need =
            Need { input: input_tokens(request, BYTES_PER_RESERVED_TOKEN), output: request.max_output_tokens, price };
        let mut attempts = 0;
        loop {
            let error = match self.attempt(request, need, keep).await? {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            attempts += 1;
            if error.truncated && request.max_output_tokens < need.output {
                let (left, task) = (request.max_output_tokens, work.job.task());
                let message = format!(
                    "a limit on tokens or dollars left the response only {left} tokens; raise it, and continue task {task}"
                );
                return Err(Error::new(ErrorCode::BudgetExceeded, message).into());
            }
            if !error.temporary || attempts == MAX_ATTEMPTS {
                let times = if attempts > 1 { format!(" {attempts} times") } else { String::new() };
                return Err(Failure { error: failed(format!("failed{times}: {error}")), overflow: error.overflow });
            }
            let (root, task, reason) = (work.job.row.root, work.job.task(), clip(&error.message, 1024).into_owned());
            env.submit(move |tx| tx.log(root, task, EventKind::ModelRetried { reason }));
            // Jitter keeps the sessions that failed together from returning together.
            let backoff = (FIRST_RETRY * (1 << (attempts - 1))).mul_f64(0.5 + f64::from(env.random::<1>()[0]) / 512.0);
            self.work
                .unless_cancelled(tokio::time::sleep(error.retry_after.unwrap_or(backoff).min(LONGEST_RETRY)))
                .await?;
        }
    }

    async fn attempt(
        &self,
        request: &mut ModelRequest,
        need: Need,
        keep: bool,
    ) -> Result<Result<ModelResponse, ModelError>, Error> {
        let (work, env) = (self.work, &self.work.env);
        work.unless_held().await;
        work.slot.hold().await;
        let places = self.model.provider().and_then(|(name, _)| env.in_force().providers.get(&name).cloned());
        let _place =
            self.work.unless_cancelled(OptionFuture::from(places.map(|places| places.acquire_owned()))).await?;
        request.max_output_tokens = work.reserve(Wanted::Request(need)).await?;
        match self.work.unless_cancelled(self.model.respond(request)).await? {
            Ok(response) => self.record(response, request.messages.len(), keep).await,
            Err(error) => {
                let (task, refused) = (work.job.task(), Spend { requests: 1, ..Spend::default() });
                let reported =
                    error.tokens.map(|tokens| cost(tokens, need.price)).or((!error.accepted).then_some(refused));
                env.transact(move |tx| spend::charge_unanswered(tx, task, reported)).await.map(|()| Err(error))
            }
        }
    }

    /// Charges a response and commits it. An empty one is charged and not kept.
    async fn record(
        &self,
        mut response: ModelResponse,
        turn: usize,
        keep: bool,
    ) -> Result<Result<ModelResponse, ModelError>, Error> {
        let mut ids = BTreeSet::new();
        for (index, call) in response.calls.iter_mut().enumerate() {
            if call.id.is_empty() || !ids.insert(call.id.clone()) {
                call.id = format!("call_{turn}_{index}");
            }
        }
        let reported = response.tokens.map(|tokens| cost(tokens, self.work.profile.template.model.price));
        let is_empty = (response.calls.is_empty() || !keep) && response.text.trim().is_empty();
        let job = self.work.job.clone();
        let recording = self.work.env.transact(move |tx| {
            // A task that has ended was charged then.
            if let Some(spend) = spend::settle(tx, job.task(), reported)? {
                let calls = response.calls.iter().map(|call| clip(&call.name, 200).into_owned()).collect();
                tx.log(job.row.root, job.task(), EventKind::ModelResponded { usage: spend.into(), calls })?;
                if keep && !is_empty {
                    tx.append_transcript(job.row.session, &[Message::Assistant(response.clone())])?;
                }
            }
            Ok(if is_empty { Err(ModelError::temporary("its response was empty")) } else { Ok(response) })
        });
        recording.await
    }
}
