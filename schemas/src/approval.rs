//! What is put to a person, and how they answer.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Digest, Error, ErrorCode, TaskId, Timestamp, id::hex_id};

const MAX_ANSWER_BYTES: usize = 64 * 1024;

hex_id!(
    /// Names one approval, the same after a restart.
    ApprovalId,
    16
);

/// A call that waits for a person.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Approval {
    /// Its id.
    pub id: ApprovalId,
    /// What is wanted of the person.
    pub kind: ApprovalKind,
    /// When it was first asked.
    pub asked_at: Timestamp,
    /// The root of its tree of tasks.
    pub root: TaskId,
    /// The task that the call is made for.
    pub task: TaskId,
    /// The agents from the root down. The last one makes the call.
    pub chain: Vec<String>,
    /// What it calls.
    pub operation: String,
    /// Exactly what the operation will be given.
    pub input: Value,
    /// For an escape, the host's account of it.
    pub review: Option<Review>,
}

impl Approval {
    /// Describes a call to confirm.
    pub fn new(
        id: ApprovalId,
        asked_at: Timestamp,
        (root, task): (TaskId, TaskId),
        chain: Vec<String>,
        operation: String,
        input: Value,
    ) -> Self {
        Self { id, kind: ApprovalKind::Confirm, asked_at, root, task, chain, operation, input, review: None }
    }

    /// A hash of all that a person is shown of it. After a restart the same id may stand for another review.
    pub fn fingerprint(&self) -> Digest {
        let shown = serde_json::json!([self.id, self.kind, self.chain, self.operation, self.input, self.review]);
        Digest::of(&[shown.to_string().as_bytes()])
    }

    /// Fails unless it can be ended with this decision.
    pub fn accepts(&self, decision: &Decision) -> Result<(), Error> {
        let problem = match (self.kind, decision, &self.review) {
            (_, Decision::Answer(text) | Decision::DenyBecause(text), _) if text.len() > MAX_ANSWER_BYTES => {
                "an answer or a reason may be at most 64 KiB".into()
            }
            (ApprovalKind::Question, Decision::Answer(text), _) if text.trim().is_empty() => {
                "the answer is empty; say something, or deny the question".into()
            }
            (_, Decision::Deny | Decision::DenyBecause(_), _) | (ApprovalKind::Question, Decision::Answer(_), _) => {
                return Ok(());
            }
            (ApprovalKind::Question, ..) => "it is a question; answer it or deny it".into(),
            (_, Decision::Answer(_), _) => "it is no question; approve it or deny it".into(),
            (ApprovalKind::Install | ApprovalKind::Notice, Decision::AllowForTask | Decision::AllowAlways, _) => {
                "it can be approved only this once".into()
            }
            (_, Decision::AllowAlways, None) => "only a command can be allowed always".into(),
            (_, Decision::AllowAlways, Some(Review { why_not_always: Some(reason), .. })) => {
                format!("it cannot be allowed always: {reason}")
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorCode::InvalidInput, problem))
    }
}

/// What is wanted of a person.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ApprovalKind {
    /// To allow a call of a tool that needs confirming.
    Confirm,
    /// To allow a command outside the sandbox.
    Escape,
    /// To answer the `question` in the input.
    Question,
    /// To allow this one install of an extension.
    Install,
    /// To read the `text` of an extension, or of an agent's note. Nothing waits for it, and either answer dismisses it.
    Notice,
}

/// A command that is to run outside the sandbox. The host writes all of this but the justification.
///
/// Except in `argv`, `env` and `cwd`, characters that cannot be seen are shown as escapes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Review {
    /// The command, quoted as for a shell.
    pub command: String,
    /// The folder that it runs in.
    pub folder: String,
    /// Whether it is text for a shell, and not a program that is started directly.
    pub is_shell_text: bool,
    /// The agent's own words.
    pub justification: String,
    /// The risk, in a sentence.
    pub risk: String,
    /// The risk in full.
    pub risk_detail: String,
    /// The words that "always" would save as a rule.
    pub always_prefix: Option<Vec<String>>,
    /// Exactly what that rule would cover.
    pub always_covers: Option<String>,
    /// Why "always" is not offered.
    pub why_not_always: Option<String>,
    /// What is run, word for word.
    pub argv: Vec<String>,
    /// The variables that are set for it, besides the usual ones.
    pub env: BTreeMap<String, String>,
    /// Its folder, byte for byte.
    pub cwd: String,
}

/// A person's answer to an [`Approval`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decision {
    /// Run this one call.
    Allow,
    /// Also run the same operation for the rest of the root task. For an escape, that means the very same command.
    AllowForTask,
    /// Also save the rule that the review offers.
    AllowAlways,
    /// Do not run it, or do not answer.
    Deny,
    /// Deny it, and tell the agent why, or what to do instead.
    DenyBecause(String),
    /// The answer to a question.
    Answer(String),
}

impl Decision {
    /// A denial, with its reason unless that is blank.
    pub fn denial(reason: &str) -> Self {
        if reason.trim().is_empty() { Self::Deny } else { Self::DenyBecause(reason.trim().into()) }
    }
}

/// How an approval ended, without anything that was said.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ApprovalEnd {
    /// A person allowed it once.
    Allowed,
    /// A person allowed it, or an earlier one like it, for the root task.
    AllowedForTask,
    /// A person allowed it, or another that waited with it, and saved a rule.
    AllowedAlways,
    /// A saved rule allowed it.
    AllowedByRule,
    /// A person answered it.
    Answered,
    /// A person denied it.
    Denied,
    /// Nobody could be asked, so it was denied.
    Unattended,
    /// Its call was cancelled.
    Withdrawn,
}

impl From<&Decision> for ApprovalEnd {
    fn from(decision: &Decision) -> Self {
        match decision {
            Decision::Allow => Self::Allowed,
            Decision::AllowForTask => Self::AllowedForTask,
            Decision::AllowAlways => Self::AllowedAlways,
            Decision::Deny | Decision::DenyBecause(_) => Self::Denied,
            Decision::Answer(_) => Self::Answered,
        }
    }
}
