//! A response, as far as its stream has come.

use rhizo_actors::ports::{ModelError, ModelResponse, Piece, Progress, TokenCount, ToolCall};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Ask, Dialect, ask::AFRESH, text};
use crate::model::{bounds::values_in, providers::Vendor};

/// Why a response ended.
#[derive(PartialEq, Eq)]
pub(in crate::model) enum End {
    Whole,
    AtOutputLimit,
    Overflow,
    /// For this reason, which another try may not meet.
    Spoilt(String),
    /// For this reason.
    Refused(String),
}

pub(in crate::model) struct Reading {
    pub(super) vendor: Vendor,
    progress: Progress,
    pub(super) response: ModelResponse,
    pub(in crate::model) end: Option<End>,
    /// Nothing more will come.
    pub(in crate::model) is_closed: bool,
    /// Whether there is anything to bill, seen or not.
    pub(in crate::model) has_generated: bool,
    /// The response in the API's own parts. They are kept only if `must_return`.
    pub(super) parts: Vec<Value>,
    pub(super) must_return: bool,
    /// The words with which the model has declined the task.
    pub(super) refusal: String,
    /// The `index` that each call came with.
    pub(super) indexes: Vec<Option<u64>>,
}

impl Reading {
    pub(in crate::model) fn new(vendor: Vendor, progress: Progress) -> Self {
        Self {
            vendor,
            progress,
            response: ModelResponse::default(),
            end: None,
            is_closed: false,
            has_generated: false,
            parts: Vec::new(),
            must_return: false,
            refusal: String::new(),
            indexes: Vec::new(),
        }
    }

    /// Passes on a piece that the model has generated.
    pub(super) fn report(&mut self, kind: fn(&str) -> Piece<'_>, words: &str) {
        if !words.is_empty() {
            self.has_generated = true;
            self.progress.report(kind(words));
        }
    }

    pub(super) fn add_text(&mut self, words: &str) {
        self.response.text += words;
        self.report(|words| Piece::Text(words), words);
    }

    pub(super) fn report_reasoning(&mut self, words: &str) {
        self.report(|words| Piece::Reasoning(words), words);
    }

    pub(super) fn report_arguments(&mut self, words: &str) {
        self.report(|words| Piece::Arguments(words), words);
    }

    pub(super) fn add_call(&mut self, id: &Value, name: &Value, arguments: String) {
        let mut call = ToolCall::new(text(name), arguments);
        call.id = text(id).into();
        self.response.calls.push(call);
        self.has_generated = true;
    }

    /// Adds a call whose arguments have come whole, as JSON.
    pub(super) fn add_whole_call(&mut self, id: &Value, name: &Value, arguments: &Value) {
        let arguments = if arguments.is_null() { "{}".into() } else { arguments.to_string() };
        self.report_arguments(&arguments);
        self.add_call(id, name, arguments);
    }

    /// A later count replaces an earlier one. Zeros are how some gateways say that they have none.
    pub(super) fn count(&mut self, tokens: TokenCount) {
        if tokens == TokenCount::default() {
            return;
        }
        self.response.tokens = Some(tokens);
        self.progress.report(Piece::Counted(tokens));
    }

    /// The provider's count, unless the response broke off before its last one.
    pub(in crate::model) fn final_count(&self) -> Option<TokenCount> {
        self.end.as_ref().and(self.response.tokens)
    }

    /// About how many JSON values it holds. A call weighs as much as twenty.
    pub(in crate::model) fn values(&self) -> usize {
        let calls = &self.response.calls;
        let kept = self.parts.iter().chain(calls.iter().flat_map(|call| call.opaque.values()));
        20 * calls.len() + kept.map(values_in).sum::<usize>()
    }

    pub(in crate::model) fn finish(self, dialect: &dyn Dialect, ask: &Ask<'_>) -> Result<ModelResponse, ModelError> {
        let Self { mut response, mut end, parts, must_return, refusal, has_generated, .. } = self;
        if must_return {
            response.opaque.insert(ask.opaque_key(dialect), parts.into());
        }
        if ask.concessions.is_afresh {
            response.opaque.insert(AFRESH.into(), true.into());
        }
        // Some servers say that a response ended in calls, though the cap has cut the last one.
        let is_at_cap = response.tokens.is_some_and(|tokens| tokens.output >= ask.cap().into());
        let is_broken = |call: &ToolCall| serde_json::from_str::<IgnoredAny>(&call.arguments).is_err();
        if end == Some(End::Whole) && is_at_cap && response.calls.last().is_some_and(is_broken) {
            end = Some(End::AtOutputLimit);
        }
        if !refusal.is_empty() {
            end = Some(End::Refused(refusal));
        }
        let mut error = match &end {
            None | Some(End::Whole) => return Ok(response),
            Some(End::AtOutputLimit) => ModelError::permanent("its response was cut at the limit on output"),
            Some(End::Overflow) => ModelError::permanent("its window filled before the response ended"),
            Some(End::Spoilt(reason)) => ModelError::temporary(format!("its response was spoilt: {reason}")),
            Some(End::Refused(reason)) => {
                ModelError::permanent(format!("the provider stopped its response: {reason:.1000}"))
            }
        };
        error.overflow = end == Some(End::Overflow);
        error.truncated = end == Some(End::AtOutputLimit);
        error.accepted = has_generated || error.truncated || response.tokens.is_some_and(|tokens| tokens.output > 0);
        if error.accepted {
            error.tokens = response.tokens;
        }
        if error.truncated {
            error.partial = Some(Box::new(response));
        }
        Err(error)
    }
}

/// A count from an API whose `input` includes what was read from a cache.
pub(super) fn inclusive_count(
    input: &Value,
    output: Option<u64>,
    cached: &Value,
    written: &Value,
) -> Option<TokenCount> {
    let input = input.as_u64()?;
    let cached = cached.as_u64().unwrap_or(0).min(input);
    let mut tokens = TokenCount::new(input - cached, output?);
    tokens.cached = cached;
    tokens.cache_written = written.as_u64().unwrap_or(0);
    Some(tokens)
}
