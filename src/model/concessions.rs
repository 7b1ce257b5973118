//! How a request is changed after an endpoint has refused part of it. A refused request is free, so it is sent again at once.

use super::refusal::{FEWEST_TOKENS, Refusal};

/// What stands before the highest cap on output that a model takes.
const BEFORE_LIMIT: [&str; 5] = [
    "this model supports at most ",
    "valid range of max_tokens is [1, ",
    "must be less than or equal to `",
    "must be less than or equal to ",
    " > ",
];

const CAP_NAMES: [&str; 4] = ["max_tokens", "max_completion_tokens", "max_output_tokens", "maxoutputtokens"];

/// What an endpoint has shown that it does not take. That holds for every later request.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Habits {
    pub(super) wants_max_completion_tokens: bool,
    pub(super) refuses_stream_options: bool,
    pub(super) refuses_cache_key: bool,
    pub(super) refuses_summaries: bool,
    pub(super) cannot_reason: bool,
    pub(super) output_limit: Option<u32>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Concessions {
    pub(super) habits: Habits,
    /// The signed reasoning of earlier responses is left out. Its signatures no longer fit the conversation.
    pub(super) is_afresh: bool,
    /// The result's schema is only in the task's text.
    pub(super) omits_schema: bool,
    /// The output that the account has credit for.
    pub(super) affordable: Option<u32>,
}

impl Concessions {
    /// These with one more that may mend the refusal, or `None` if there is none. `cap` is the request's cap on output.
    pub(super) fn after(self, refusal: &Refusal, cap: u32) -> Option<Self> {
        let lower =
            |phrases: &[&str]| refusal.number_after(phrases).filter(|limit| (FEWEST_TOKENS..cap).contains(limit));
        let mut next = self;
        if refusal.is_passing() {
            return None;
        } else if refusal.says(&[
            "`signature` in `thinking`",
            "invalid_encrypted_content",
            "thought signature",
            "thought_signature",
        ]) || refusal.says(&[
            "`data` in `redacted_thinking`",
            "required reasoning item",
            "required following item",
        ]) {
            next.is_afresh = true;
        } else if let Some(limit) = lower(&["can only afford "]) {
            next.affordable = Some(limit);
        } else if refusal.says(&CAP_NAMES)
            && !refusal.says(&["context"])
            && let Some(limit) = lower(&BEFORE_LIMIT)
        {
            next.habits.output_limit = Some(limit);
        } else if refusal.says(&["max_completion_tokens"]) && !refusal.says(&["context", "too large"]) {
            next.habits.wants_max_completion_tokens = true;
        } else if refusal.says(&["prompt_cache_key"]) {
            next.habits.refuses_cache_key = true;
        } else if refusal.says(&["stream_options"]) {
            next.habits.refuses_stream_options = true;
        } else if refusal.says(&["reasoning.summary", "reasoning summaries", "thinking.display", "adaptive.display"]) {
            next.habits.refuses_summaries = true;
        } else if refusal.says(&["does not support thinking", "does not support parameter reasoningeffort"])
            || refusal.says(&["supplied: reasoning_effort", "unsupported parameter: 'reasoning"])
        {
            next.habits.cannot_reason = true;
        } else if refusal.says(&[
            "schema",
            "response_format",
            "output_config.format",
            "text.format",
            "json mode",
            "mime type",
            "grammar",
        ]) {
            next.omits_schema = true;
        }
        if next == self { None } else { Some(next) }
    }
}
