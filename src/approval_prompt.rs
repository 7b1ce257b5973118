//! Putting an approval to a person.

use std::fmt;

use rhizo_schemas::{Approval, ApprovalKind, Review};
use serde_json::Value;

use crate::text::{quoted, visible};

/// All that a person needs to decide on an [`Approval`], as the terminal and the dashboard show it.
///
/// An agent's words each stay on one labelled line, so none can pass for Rhizo's own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ApprovalPrompt {
    /// What is wanted, such as "wants to call bank.refund".
    pub wish: String,
    /// The details, each with its label.
    pub rows: Vec<(&'static str, String)>,
}

impl ApprovalPrompt {
    /// Describes an approval.
    pub fn of(Approval { kind, operation, input, review, .. }: &Approval) -> Self {
        if let Some(review) = review {
            return Self::new("wants to run a command outside the sandbox", command_rows(review, input));
        }
        let text = |key: &str| input[key].as_str().unwrap_or_default();
        match kind {
            ApprovalKind::Question => Self::new("asks", line_rows("question", text("question"))),
            ApprovalKind::Notice if operation == "note" => {
                Self::new("has left a note", line_rows("note", text("text")))
            }
            ApprovalKind::Notice => Self::new("(an extension) says", line_rows("notice", text("text"))),
            ApprovalKind::Install => {
                Self::new("wants to install an extension, which only you can enable", install_rows(input))
            }
            _ => {
                let wish = format!("wants to call {}", visible(operation));
                Self::new(&wish, vec![("input", visible(&input.to_string()))])
            }
        }
    }

    fn new(wish: &str, rows: Vec<(&'static str, String)>) -> Self {
        Self { wish: wish.into(), rows }
    }
}

/// A row for each line, so that every one of them carries the label.
fn line_rows(label: &'static str, text: &str) -> Vec<(&'static str, String)> {
    text.lines().map(|line| (label, visible(line))).collect()
}

fn command_rows(review: &Review, input: &Value) -> Vec<(&'static str, String)> {
    let form = if review.is_shell_text { "shell text" } else { "direct" };
    let mut rows = vec![("command", review.command.clone()), ("form", form.into())];
    if input["background"] == true {
        rows.push(("input", "it runs in the background, and the agent can write to it".into()));
    }
    let always = match (&review.always_prefix, &review.always_covers) {
        (Some(prefix), Some(covers)) => format!("saves `{}`, which covers {}", quoted(prefix), visible(covers)),
        _ => format!("is not offered: {}", review.why_not_always.as_deref().unwrap_or_default()),
    };
    rows.extend([
        ("folder", review.folder.clone()),
        ("it says", review.justification.clone()),
        ("risk", format!("{} {}", review.risk, review.risk_detail)),
        ("always", always),
    ]);
    rows
}

fn install_rows(input: &Value) -> Vec<(&'static str, String)> {
    let mut rows = Vec::new();
    for (label, key) in [("source", "source"), ("name", "name"), ("revision", "revision"), ("asks for", "capabilities")]
    {
        match input.get(key) {
            Some(Value::String(text)) => rows.push((label, visible(text))),
            Some(other) => rows.push((label, visible(&other.to_string()))),
            None => {}
        }
    }
    rows
}

impl fmt::Display for ApprovalPrompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.wish)?;
        self.rows.iter().try_for_each(|(label, value)| write!(f, "\n  {label:8}  {value}"))
    }
}
