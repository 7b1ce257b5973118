//! Masking secrets in what leaves a pass or goes to a model.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use rhizo_schemas::Error;
use serde_json::Value;

use rhizo_ledger::rules::json;

const MASK: &str = "[redacted]";

/// Masking anything shorter would spoil ordinary text.
const MIN_SECRET_BYTES: usize = 6;

type Hook = Arc<dyn Fn(&str) -> String + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Redactor {
    /// Longest first, so that one which holds another is masked whole.
    secrets: Vec<String>,
    hooks: Vec<Hook>,
}

impl Redactor {
    pub(crate) fn add_secret(&mut self, secret: String) {
        if secret.len() >= MIN_SECRET_BYTES {
            // A logged object shows its strings escaped.
            let quoted = json::text(&secret);
            self.add_secrets_of(Self {
                secrets: vec![quoted[1..quoted.len() - 1].to_owned(), secret],
                ..Self::default()
            });
        }
    }

    pub(crate) fn add_secrets_of(&mut self, other: Self) {
        self.secrets.extend(other.secrets);
        self.secrets.sort_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
        self.secrets.dedup();
    }

    pub(crate) fn add_hook(&mut self, hook: Hook) {
        self.hooks.push(hook);
    }

    /// Whether there is nothing to mask.
    pub(crate) fn is_idle(&self) -> bool {
        self.secrets.is_empty() && self.hooks.is_empty()
    }

    pub(crate) fn text(&self, mut text: String) -> String {
        for secret in &self.secrets {
            if text.contains(secret) {
                text = text.replace(secret, MASK);
            }
            // Text that was cut short may end in the start of one.
            if text.contains('…') {
                let masked = |piece: &str| {
                    let kept = piece.strip_suffix('…')?;
                    let start =
                        (MIN_SECRET_BYTES..secret.len()).rev().find_map(|end| kept.strip_suffix(secret.get(..end)?))?;
                    Some(format!("{start}{MASK}…"))
                };
                text = text.split_inclusive('…').map(|piece| masked(piece).unwrap_or_else(|| piece.into())).collect();
            }
        }
        let rewrite = |text: String, hook: &Hook| catch_unwind(AssertUnwindSafe(|| hook(&text))).unwrap_or(MASK.into());
        self.hooks.iter().fold(text, rewrite)
    }

    /// Takes from text that is still arriving the part that later text cannot turn into a secret, and masks it.
    pub(crate) fn take_settled(&self, arriving: &mut String) -> String {
        for secret in &self.secrets {
            *arriving = arriving.replace(secret, MASK);
        }
        let longest = self.secrets.first().map_or(0, String::len);
        let may_be_secret = |start: &usize| {
            arriving.get(*start..).is_some_and(|tail| self.secrets.iter().any(|secret| secret.starts_with(tail)))
        };
        let mut end =
            (arriving.len().saturating_sub(longest)..arriving.len()).find(may_be_secret).unwrap_or(arriving.len());
        // Nothing says what a hook looks for, so it is given whole lines.
        if !self.hooks.is_empty() {
            end = arriving[..end].rfind('\n').map_or(0, |newline| newline + 1);
        }
        if end == 0 { String::new() } else { self.text(arriving.drain(..end).collect()) }
    }

    pub(crate) fn value(&self, value: Value) -> Value {
        match value {
            _ if self.is_idle() => value,
            Value::String(text) => self.text(text).into(),
            Value::Number(number) if self.secrets.contains(&number.to_string()) => MASK.into(),
            Value::Array(items) => items.into_iter().map(|item| self.value(item)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, field)| (self.text(key), self.value(field))).collect()
            }
            _ => value,
        }
    }

    pub(crate) fn error(&self, error: Error) -> Error {
        let mut masked = Error::new(error.code, self.text(error.message));
        masked.may_have_run = error.may_have_run;
        masked.cause = error.cause.map(|cause| Box::new(self.error(*cause)));
        masked
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn masking(secrets: &[&str]) -> Redactor {
        let mut redactor = Redactor::default();
        secrets.iter().for_each(|secret| redactor.add_secret((*secret).into()));
        redactor
    }

    #[test]
    fn a_secret_is_masked_as_a_key_a_number_escaped_and_cut_short() {
        let redactor = masking(&["123456", "pa\"ss€word-1", "abc"]);
        let value = json!({ "123456": [123_456, "abc", json!("pa\"ss€word-1").to_string(), "is pa\"ss€wo… or"] });
        assert_eq!(redactor.value(value), json!({ MASK: [MASK, "abc", "\"[redacted]\"", "is [redacted]… or"] }));
    }

    #[test]
    fn a_secret_is_masked_wherever_a_stream_splits_it() {
        let redactor = masking(&["sk-€secret"]);
        let text = "a sk-€secret, sk-€ and sk-€secret.";
        for split in (0..text.len()).filter(|split| text.is_char_boundary(*split)) {
            let mut arriving = text[..split].to_owned();
            let first = redactor.take_settled(&mut arriving);
            arriving += &text[split..];
            assert_eq!(first + &redactor.take_settled(&mut arriving), "a [redacted], sk-€ and [redacted].");
        }
    }

    #[test]
    fn a_secret_that_holds_another_is_masked_whole() {
        assert_eq!(masking(&["secret", "secret-two"]).text("secret-two".into()), MASK);
    }

    #[test]
    fn a_hook_that_panics_lets_nothing_through() {
        let mut redactor = Redactor::default();
        redactor.add_hook(Arc::new(|_| panic!("oops")));
        assert_eq!(redactor.text("anything".into()), MASK);
    }
}
