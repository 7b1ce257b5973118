//! A request, with all that decides its form at one endpoint.

use rhizo_actors::ports::{Message, ModelRequest, ToolSpec};
use rhizo_schemas::{TaskId, fleet::Reasoning};
use serde_json::Value;

use super::{Dialect, Said, Turn, results, schema};
use crate::model::{catalogue::Known, concessions::Concessions, providers::Vendor};

/// Marks a response that was given without the signed reasoning before it, which must then stay out.
pub(super) const AFRESH: &str = "afresh";

pub(in crate::model) struct Ask<'a> {
    pub(in crate::model) model: &'a str,
    pub(in crate::model) vendor: Vendor,
    pub(in crate::model) known: Option<Known>,
    pub(in crate::model) temperature: Option<f64>,
    pub(in crate::model) request: &'a ModelRequest,
    pub(in crate::model) concessions: Concessions,
}

impl<'a> Ask<'a> {
    /// The cap on output.
    pub(in crate::model) fn cap(&self) -> u32 {
        let limits = [self.concessions.habits.output_limit, self.concessions.affordable];
        limits.into_iter().flatten().fold(self.request.max_output_tokens, u32::min)
    }

    /// Whose model it is. Behind a gateway, only its name can tell.
    pub(super) fn maker(&self) -> Vendor {
        match self.known {
            Some(known) if self.vendor == Vendor::Other => known.vendor,
            _ => self.vendor,
        }
    }

    /// What names the conversation for the provider's cache.
    pub(super) fn cache_key(&self) -> Option<TaskId> {
        if self.concessions.habits.refuses_cache_key { None } else { self.request.conversation }
    }

    /// The key under which a response keeps its own parts.
    pub(super) fn opaque_key(&self, dialect: &dyn Dialect) -> String {
        format!("{} {}", dialect.name(), self.model)
    }

    pub(super) fn turns(&self, dialect: &dyn Dialect) -> Vec<Turn<'a>> {
        let messages = &self.request.messages;
        let key = self.opaque_key(dialect);
        let is_afresh = |message: &Message| matches!(message, Message::Assistant(it) if it.opaque.contains_key(AFRESH));
        let signed_from = match self.concessions.is_afresh {
            true => messages.len(),
            false => messages.iter().rposition(is_afresh).unwrap_or(0),
        };
        let mut turns = Vec::new();
        for (place, message) in messages.iter().enumerate() {
            match message {
                Message::User { text, .. } => turns.push(Turn::User(text)),
                Message::Assistant(response) => {
                    let stored = if place < signed_from { None } else { response.opaque.get(&key) };
                    let own_parts = stored.and_then(Value::as_array).map(Vec::as_slice);
                    turns.push(Turn::Assistant(Said { text: &response.text, calls: &response.calls, own_parts }));
                    if !response.calls.is_empty() {
                        turns.extend(results(&messages[place + 1..], &response.calls));
                    }
                }
                _ => {}
            }
        }
        turns
    }

    /// The level of reasoning to ask for: of those that the model takes, the nearest to what is wanted.
    ///
    /// `usual` stands for the model's levels where the catalogue lacks them. Empty, it means all.
    pub(super) fn effort(&self, usual: &[Reasoning]) -> Option<Reasoning> {
        let wanted = self.request.reasoning?;
        if self.concessions.habits.cannot_reason {
            return None;
        }
        // OpenRouter maps each level itself.
        let listed = if self.vendor == Vendor::OpenRouter { None } else { self.efforts() };
        if listed.is_none() && usual.is_empty() {
            return Some(wanted);
        }
        // From the top, so that a tie goes to the higher level.
        let levels = listed.unwrap_or(usual).iter().rev();
        levels.min_by_key(|level| (**level as u8).abs_diff(wanted as u8)).copied()
    }

    fn efforts(&self) -> Option<&'static [Reasoning]> {
        self.known?.entry.efforts.as_deref()
    }

    /// Whether to ask for a summary of the reasoning. Besides being shown, one keeps a long thought from seeming a silence.
    pub(super) fn wants_summary(&self) -> bool {
        let can_reason = self.efforts().is_some_and(|levels| !levels.is_empty());
        let habits = self.concessions.habits;
        can_reason && !habits.refuses_summaries && !habits.cannot_reason
    }

    /// The schema for the provider to enforce. Unless it can do that `beside_tools`, it does so only where no call is wanted.
    pub(super) fn schema(&self, beside_tools: bool) -> Option<&'a Value> {
        let request = self.request;
        let may = !self.concessions.omits_schema && (beside_tools || request.answer_only || request.tools.is_empty());
        if may { request.schema.as_ref() } else { None }
    }

    /// A tool's schema in a form that this endpoint takes.
    pub(super) fn parameters(&self, tool: &ToolSpec) -> Value {
        schema::of_tool(&tool.schema, self.vendor)
    }
}
