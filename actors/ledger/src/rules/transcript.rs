//! Whatever cut a conversation off, each call has exactly one result before the conversation is sent again.

use rhizo_schemas::{Message, ToolCall};

/// How a note from the operator to a model at work begins.
pub(crate) const STEERING: &str = "Note from operator:\n";

/// What a model is told of a wait that such a note has ended.
pub const WAIT_ENDED: &str = "The wait was ended early, since the operator has sent you a note.";

/// The key under which an outside agent's answer keeps what its next run needs.
pub const OUTSIDE_MEMENTO: &str = "outside";

/// Stands for an empty response in the transcript, since providers refuse an empty message.
pub const EMPTY_RESPONSE: &str = "(empty response)";

/// Names a model's call by the place of its response, and its index there. A provider's own ids may repeat.
pub fn call_key(turn: u32, index: usize) -> String {
    format!("turn:{turn}.{index}")
}

/// The calls of a conversation's latest response that have no result.
pub struct Unanswered {
    /// The index of that response among the messages.
    pub response: usize,
    /// Each call, with its index within the response.
    pub calls: Vec<(usize, ToolCall)>,
}

pub fn unanswered(messages: &[Message]) -> Option<Unanswered> {
    let index = messages.iter().rposition(|message| !matches!(message, Message::Tool { .. }))?;
    let Message::Assistant(response) = &messages[index] else { return None };
    let is_answered = |call: &ToolCall| messages[index..].iter().any(|message| answers(message, call));
    let calls: Vec<_> = response.calls.iter().cloned().enumerate().filter(|(_, call)| !is_answered(call)).collect();
    if calls.is_empty() { None } else { Some(Unanswered { response: index, calls }) }
}

/// Puts results in the order of their calls. They are stored as they come, and some APIs match them only by order.
pub fn order_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| matches!(next, Message::Tool { .. })) {
        if let [Message::Assistant(response), results @ ..] = turn {
            results.sort_by_key(|result| response.calls.iter().position(|call| answers(result, call)));
        }
    }
}

fn answers(message: &Message, asked: &ToolCall) -> bool {
    matches!(message, Message::Tool { call, .. } if *call == asked.id)
}
