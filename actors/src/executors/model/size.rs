//! How many tokens a request takes, and how much room its response gets.

use rhizo_schemas::fleet::Reasoning;

use rhizo_ledger::rules::json;

use crate::ports::{Message, ModelInfo, ModelRequest, ModelResponse};

/// Rough rules, where no provider has counted yet. A reservation errs on the dear side.
pub(super) const BYTES_PER_TOKEN: usize = 4;
pub(super) const BYTES_PER_RESERVED_TOKEN: usize = 3;
const CALL_BYTES: usize = 40;
const IMAGE_BYTES: usize = 1600 * BYTES_PER_TOKEN;

/// Few responses are longer, and all of a cap is reserved. So a model whose limit is higher starts with this.
const USUAL_OUTPUT: u32 = 32_000;

/// For a model whose limit is not known. Most take this much.
const UNKNOWN_OUTPUT: u32 = 16_384;

/// The more of two estimates: by size alone, and by the provider's last count and the size of what came after.
pub(super) fn input_tokens(request: &ModelRequest, bytes_per_token: usize) -> u64 {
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

fn size(message: &Message) -> usize {
    match message {
        Message::Tool { call, text, images, .. } => call.len() + text.len() + images.len() * IMAGE_BYTES,
        Message::Assistant(response) => {
            let calls =
                response.calls.iter().map(|call| CALL_BYTES + call.id.len() + call.name.len() + call.arguments.len());
            response.text.len() + calls.sum::<usize>()
        }
        Message::User { text, .. } => text.len(),
        _ => 0,
    }
}

/// The caps on one response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Room {
    /// What is asked for at first.
    pub(super) usual: u32,
    /// What is asked for after that was too little.
    pub(super) most: u32,
    /// Whether the conversation leaves so little of the window that it should be summarised.
    pub(super) is_crowded: bool,
}

impl Room {
    /// `None` if the request by itself does not fit the window.
    pub(super) fn of(model: &ModelInfo, request: &ModelRequest) -> Option<Self> {
        let window = model.context_window.unwrap_or(u32::MAX);
        let free = u64::from(window).checked_sub(input_tokens(request, BYTES_PER_TOKEN))? as u32;
        let most = model.max_output_tokens.or(model.output_limit).unwrap_or(UNKNOWN_OUTPUT).min(free).max(1);
        let first = model.max_output_tokens.unwrap_or_else(|| {
            let usual = if model.reasoning > Some(Reasoning::High) { 2 * USUAL_OUTPUT } else { USUAL_OUTPUT };
            model.output_limit.unwrap_or(UNKNOWN_OUTPUT).min(usual).min(window / 4)
        });
        // A model that has written at length will do so again, and a response that is cut is wasted.
        let usual = first.max(longest_response(&request.messages).saturating_mul(2)).clamp(1, most);
        Some(Self { usual, most, is_crowded: free < first.min(window / 4) })
    }
}

fn longest_response(messages: &[Message]) -> u32 {
    let lengths = messages.iter().filter_map(|message| match message {
        Message::Assistant(response) => response.cut_at.or(u32::try_from(response.tokens?.output).ok()),
        _ => None,
    });
    lengths.max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ports::TokenCount;

    fn room(window: u32, limit: Option<u32>, input: u64, output: u64) -> Option<(u32, u32, bool)> {
        let model = ModelInfo { context_window: Some(window), output_limit: limit, ..ModelInfo::default() };
        let mut last = ModelResponse::default();
        last.tokens = Some(TokenCount::new(input, output));
        let request = ModelRequest { messages: vec![Message::Assistant(last)], ..ModelRequest::default() };
        Room::of(&model, &request).map(|room| (room.usual, room.most, room.is_crowded))
    }

    #[test]
    fn a_response_gets_the_usual_room_more_after_a_long_one_and_never_more_than_the_window_has() {
        assert_eq!(room(1_000_000, Some(128_000), 1000, 100), Some((32_000, 128_000, false)));
        assert_eq!(room(1_000_000, Some(128_000), 1000, 30_000), Some((60_000, 128_000, false)));
        assert_eq!(room(8192, None, 3000, 0), Some((2048, 5192, false)));
        assert_eq!(room(8192, None, 7000, 0), Some((1192, 1192, true)));
        assert_eq!(room(8192, None, 9000, 0), None);
    }
}
