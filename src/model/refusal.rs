//! What a provider's error means: whether it will pass, how long to wait, and whether the conversation is too long.

use std::time::{Duration, SystemTime};

use reqwest::{StatusCode, header::HeaderMap};
use rhizo_actors::ports::ModelError;
use rhizo_schemas::text::clip;
use serde_json::Value;

/// The model generated a call that its server could not parse. Another sample may do.
const SPOILT: [&str; 3] = ["error parsing tool call", "output_parse_failed", "tool_use_failed"];

/// No wait mends these, though some come as a 429 or a 500. "billing" is not here, since ordinary rate limits mention it.
const LASTING: [&str; 18] = [
    "_policy",
    "content_filter",
    "credit_balance",
    "credits are depleted",
    "free-models-per-day",
    "insufficient balance",
    "insufficient_quota",
    "is not supported - hint",
    "limit: 0,",
    "perday",
    "requires --jinja",
    "requires more system memory",
    "spend_limit",
    "spending cap",
    "spending limit",
    "usage limits",
    "usage_limit",
    "usage_not_included",
];

/// Parts of the types and codes that blame the provider, whatever else the error is called.
const OF_THE_PROVIDER: [&str; 4] = ["overloaded", "rate_limit", "server_error", "slow_down"];

/// For an error in a stream that has no status: parts of the types and codes that blame the request or the account.
const OF_THE_REQUEST: [&str; 10] = [
    "authentication",
    "billing_error",
    "data_residency",
    "image",
    "invalid",
    "not_found",
    "payment",
    "permission",
    "refusal",
    "unprocessable",
];

/// How providers say that a conversation is too long.
const OVERFLOW: [&str; 16] = [
    "cannot be greater than max_model_len",
    "context length",
    "context limit",
    "context size",
    "context window",
    "context_length",
    "exceeded model token limit",
    "exceeds the maximum number of tokens",
    "input is too long",
    "input tokens exceed the configured limit",
    "maximum model length",
    "maximum prompt length",
    "prompt is too long",
    "reduce the length of the messages",
    "request too large",
    "request_too_large",
];

/// What stands before the size of the window in such an error. A limit for each minute bounds a request as a window does.
const BEFORE_WINDOW: [&str; 9] = [
    "maximum context length is ",
    "maximum prompt length is ",
    "model token limit: ",
    "available context size (",
    "context length of only ",
    "max_total_tokens=",
    "max_model_len=",
    " tokens > ",
    "(tpm): limit ",
];

/// A smaller number than this is not a window or a cap.
pub(super) const FEWEST_TOKENS: u32 = 512;

/// An error from a provider, in a response or in a stream.
pub(super) struct Refusal {
    status: Option<u16>,
    /// For the user: what happened, and the provider's own words.
    message: String,
    /// Its types and codes, in lower case.
    codes: String,
    /// Those and its message, in lower case, without any output of the model that it quotes.
    pub(super) words: String,
    hint: Option<Duration>,
    should_retry: Option<bool>,
}

impl Refusal {
    pub(super) fn of_response(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let json = serde_json::from_str(body).unwrap_or_else(|_| Value::from(body));
        let mut refusal =
            Self::new(&format!("HTTP {}", status.to_string().trim_end_matches(" <unknown status code>")), &json);
        let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
        let seconds = |text: &str, unit: f64| Duration::try_from_secs_f64(text.parse::<f64>().ok()? * unit).ok();
        let until = |text: &str| httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        let in_millis = header("retry-after-ms").and_then(|text| seconds(text, 0.001));
        // A LiteLLM gateway renames its provider's headers.
        let plain = header("retry-after").or(header("llm_provider-retry-after"));
        let in_header = in_millis.or(plain.and_then(|text| seconds(text, 1.0).or(until(text))));
        refusal.status = Some(status.as_u16());
        refusal.hint = in_header.or(refusal.hint);
        refusal.should_retry = header("x-should-retry").and_then(|text| text.parse().ok());
        refusal
    }

    /// The error that an event of a stream holds, if it is one.
    pub(super) fn of_event(event: &Value) -> Option<Self> {
        let places =
            [&event["error"], &event["response"]["error"], &event["choices"][0]["error"], &event["x_groq"]["error"]];
        let is_flat = event["type"] == "error" || event["object"] == "error" || event["type"] == "response.failed";
        let error = places.into_iter().find(|error| !error.is_null()).or(is_flat.then_some(event))?;
        Some(Self::new("its stream reported", error))
    }

    fn new(what: &str, json: &Value) -> Self {
        // Gemini may wrap its error in a list.
        let json = json.get(0).unwrap_or(json);
        let error = json.get("error").filter(|error| error.is_object()).unwrap_or(json);
        let places = [&error["message"], &error["error"], &error["detail"], error];
        let mut said = places.into_iter().find_map(Value::as_str).map_or_else(|| error.to_string(), str::to_owned);
        // OpenRouter has the words of the provider behind it here.
        match &error["metadata"]["raw"] {
            Value::Null => {}
            Value::String(raw) => said += &format!(": {raw}"),
            raw => said += &format!(": {raw}"),
        }
        let details = error["details"].as_array().map_or(&[][..], Vec::as_slice);
        let quotas = details.iter().filter_map(|detail| detail["violations"].as_array()).flatten();
        let own = [
            &error["type"],
            &error["code"],
            &error["status"],
            &error["details"]["error_code"],
            &error["metadata"]["error_type"],
        ];
        let codes: Vec<&str> =
            own.into_iter().chain(quotas.map(|quota| &quota["quotaId"])).filter_map(Value::as_str).collect();
        let codes = codes.join(" ").to_lowercase();
        let unquoted = said.split("raw='").next().unwrap_or_default().to_lowercase();
        let words = format!("{codes} {} {unquoted}", error["param"].as_str().unwrap_or_default());
        let delay = details.iter().find_map(|detail| humantime::parse_duration(detail["retryDelay"].as_str()?).ok());
        let number = [&error["code"], &error["status_code"]].into_iter().find_map(Value::as_u64);
        Self {
            status: number.and_then(|code| u16::try_from(code).ok()).filter(|code| (400..600).contains(code)),
            message: format!("{what}: {}", said.trim()),
            hint: delay.or(hint_in(&unquoted)),
            should_retry: None,
            codes,
            words,
        }
    }

    pub(super) fn says(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.words.contains(phrase))
    }

    fn has_code(&self, parts: &[&str]) -> bool {
        parts.iter().any(|part| self.codes.contains(part))
    }

    /// The whole number that follows one of these phrases.
    pub(super) fn number_after(&self, phrases: &[&str]) -> Option<u32> {
        phrases.iter().find_map(|phrase| {
            let (_, rest) = self.words.split_once(phrase)?;
            rest.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
        })
    }

    /// Whether the model had to generate something for this error to arise.
    pub(super) fn is_spoilt(&self) -> bool {
        self.says(&SPOILT)
    }

    fn is_overflow(&self) -> bool {
        // A rate limit may advise a shorter prompt too.
        let is_rate_limit = self.status == Some(429) || self.has_code(&["rate_limit"]);
        let may_be = !is_rate_limit || self.says(&["request too large"]);
        self.status == Some(413) || may_be && self.says(&OVERFLOW)
    }

    pub(super) fn is_passing(&self) -> bool {
        if self.is_spoilt() {
            return true;
        }
        if self.says(&LASTING) || self.is_overflow() {
            return false;
        }
        self.should_retry.unwrap_or_else(|| match self.status {
            // OpenRouter's, while other requests hold the account's credit.
            Some(402) => self.hint.is_some(),
            Some(501 | 505) => false,
            Some(status) => status >= 500 || [408, 409, 429, 498].contains(&status),
            None => self.has_code(&OF_THE_PROVIDER) || !self.has_code(&OF_THE_REQUEST),
        })
    }

    /// `secrets` are masked, since some servers quote the key that they refuse.
    pub(super) fn into_error(self, secrets: &[String]) -> ModelError {
        let mut message = self.message.clone();
        for secret in secrets.iter().filter(|secret| secret.len() > 3) {
            message = message.replace(secret, "[key]");
        }
        let mut error = ModelError::permanent(clip(&message, 1000));
        error.temporary = self.is_passing();
        error.retry_after = self.hint;
        error.overflow = self.is_overflow();
        if error.overflow {
            error.context_window = self.number_after(&BEFORE_WINDOW).filter(|window| *window >= 2 * FEWEST_TOKENS);
        }
        error
    }
}

/// The time in words such as "Please try again in 1m20.5s. Visit…".
fn hint_in(words: &str) -> Option<Duration> {
    let (_, rest) =
        ["try again in ", "retry in ", "retry after "].iter().find_map(|phrase| words.split_once(phrase))?;
    let next: Vec<&str> = rest.split_whitespace().take(2).collect();
    let parse =
        |count: usize| humantime::parse_duration(next.get(..count)?.concat().trim_end_matches(['.', ',', '"'])).ok();
    parse(2).or(parse(1))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `passing`, `lasting` or `overflow`, and then the hint in seconds or the window.
    fn verdict(refusal: Refusal) -> String {
        let error = refusal.into_error(&[]);
        let kind = if error.overflow {
            "overflow"
        } else if error.temporary {
            "passing"
        } else {
            "lasting"
        };
        let seconds = error.retry_after.filter(|_| error.temporary).map(|time| time.as_secs_f64());
        seconds.or(error.context_window.map(f64::from)).map_or(kind.into(), |number| format!("{kind} {number}"))
    }

    fn of(status: u16, headers: &[(&'static str, &str)], error: Value) -> String {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        verdict(Refusal::of_response(status.try_into().unwrap(), &headers, &json!({ "error": error }).to_string()))
    }

    #[test]
    fn a_message_decides_where_a_status_misleads() {
        for (status, message, expected) in [
            (529, "Overloaded", "passing"),
            (
                429,
                "Rate limit reached for gpt on tokens per min (TPM). Please try again in 11.054s. Visit…",
                "passing 11.054",
            ),
            (
                429,
                "Rate limit reached on tokens per day (TPD). Please try again in 7m59.5s. See /billing",
                "passing 479.5",
            ),
            (429, "Please try again in 28ms.", "passing 0.028"),
            (429, "Please retry after 20 seconds. Reduce the length of the messages", "passing 20"),
            (429, "Too many tokens, please wait before trying again.", "passing"),
            (429, "Your team has either used all available credits or reached its monthly spending limit.", "lasting"),
            (429, "Your project has exceeded its monthly spending cap.", "lasting"),
            (429, "Quota exceeded for metric: requests, limit: 0, model: x. Please retry in 3s.", "lasting"),
            (400, "Your credit balance is too low to access the Anthropic API.", "lasting"),
            (402, "Insufficient Balance", "lasting"),
            (500, "tools param requires --jinja flag", "lasting"),
            (500, "error parsing tool call: raw='{\"text\": \"the context length\"', err=EOF", "passing"),
            (
                400,
                "This model's maximum prompt length is 131072 but the request contains 140000 tokens.",
                "overflow 131072",
            ),
            (
                400,
                "Invalid request: Your request exceeded model token limit: 262144 (requested: 300000)",
                "overflow 262144",
            ),
            (400, "Input is too long for requested model.", "overflow"),
            (400, "prompt is too long: 210000 tokens > 200000 maximum", "overflow 200000"),
            (400, "max_tokens=16384 cannot be greater than max_model_len=max_total_tokens=8192.", "overflow 8192"),
            (400, "request (9000 tokens) exceeds the available context size (4096 tokens)", "overflow 4096"),
            (429, "Request too large for gpt on tokens per min (TPM): Limit 30000, Requested 41000.", "overflow 30000"),
            (413, "", "overflow"),
        ] {
            assert_eq!(of(status, &[], json!({ "message": message })), expected, "{message}");
        }
    }

    #[test]
    fn headers_codes_and_details_are_read() {
        let busy = || json!({ "message": "busy" });
        assert_eq!(of(503, &[("retry-after", "7"), ("retry-after-ms", "1500")], busy()), "passing 1.5");
        assert_eq!(of(429, &[("llm_provider-retry-after", "4")], busy()), "passing 4");
        assert_eq!(of(503, &[("retry-after", "-3")], busy()), "passing");
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(7000));
        assert!(of(503, &[("retry-after", &date)], busy()).starts_with("passing 69"));
        assert_eq!(of(503, &[("x-should-retry", "false")], busy()), "lasting");
        assert_eq!(of(400, &[("x-should-retry", "true")], busy()), "passing");
        assert_eq!(of(402, &[("retry-after", "2")], busy()), "passing 2");
        assert_eq!(of(429, &[], json!({ "details": { "error_code": "enforced_spend_limit_reached" } })), "lasting");
        let quota = |id: &str| {
            let details = json!([{ "violations": [{ "quotaId": id }] }, { "retryDelay": "34.07s" }]);
            of(429, &[], json!({ "message": "Please check your plan and billing details.", "details": details }))
        };
        assert_eq!(
            [quota("RequestsPerMinutePerProject"), quota("RequestsPerDayPerProject")],
            ["passing 34.07", "lasting"]
        );
        let raw = json!({ "message": "Provider returned error", "metadata": { "raw": "prompt is too long" } });
        assert_eq!(of(400, &[], raw), "overflow");
    }

    #[test]
    fn an_error_in_a_stream_is_judged_by_its_code() {
        for (event, expected) in [
            (json!({ "type": "error", "error": { "type": "overloaded_error", "message": "Overloaded" } }), "passing"),
            (json!({ "type": "error", "error": { "type": "billing_error", "message": "No" } }), "lasting"),
            (json!({ "type": "error", "code": "cyber_policy", "message": "Flagged" }), "lasting"),
            (json!({ "response": { "error": { "code": "invalid_image", "message": "No" } } }), "lasting"),
            (
                json!({ "response": { "error": { "code": "rate_limit_exceeded", "message": "Try again in 2s." } } }),
                "passing 2",
            ),
            (json!({ "error": { "code": 403, "message": "Budget limit exceeded" } }), "lasting"),
            (
                json!({ "error": { "type": "invalid_request_error", "code": "tool_use_failed", "message": "Failed" } }),
                "passing",
            ),
            (json!({ "error": "the runner has stopped" }), "passing"),
            (json!({ "error": { "type": "invalid_request_error", "code": "rate_limit_exceeded" } }), "passing"),
        ] {
            assert_eq!(verdict(Refusal::of_event(&event).unwrap()), expected, "{event}");
        }
        assert!(Refusal::of_event(&json!({ "type": "response.completed", "response": { "error": null } })).is_none());
    }
}
