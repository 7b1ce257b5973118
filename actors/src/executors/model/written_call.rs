//! Noticing a tool call that a model wrote into its text, as happens when a server fails to parse one.

use serde_json::Value;

use crate::ports::ToolSpec;

/// How the chat templates of various models open a call.
const MARKS: [&str; 13] = [
    "<tool_call>",
    "<tool_calls>",
    "<tool_use>",
    "<function=",
    "<function_call",
    "<invoke name=",
    "[TOOL_CALLS]",
    "[TOOL_REQUEST]",
    "<|python_tag|>",
    "<|tool_call",
    "<｜tool▁call",
    "<｜DSML｜",
    " to=functions.",
];

pub(super) fn is_call_in_text(text: &str, tools: &[ToolSpec]) -> bool {
    !tools.is_empty() && (has_markup(text, tools) || ends_in_call(text, tools))
}

/// An answer may speak of such markup. So it counts only outside backticks, and before a tool's name or a `"name"`.
fn has_markup(text: &str, tools: &[ToolSpec]) -> bool {
    let prose: String = text.split('`').step_by(2).collect();
    let after_mark = MARKS.iter().filter_map(|mark| Some(prose.split_once(mark)?.1));
    after_mark.into_iter().any(|rest| {
        let near: String = rest.chars().take(120).collect();
        near.contains("\"name\"") || tools.iter().any(|tool| near.contains(&tool.name))
    })
}

/// Whether the text ends in the JSON of a call, or of a list of calls, on lines of its own. A fence around it changes nothing.
fn ends_in_call(text: &str, tools: &[ToolSpec]) -> bool {
    let text = text.trim().trim_end_matches('`');
    let starts = [0].into_iter().chain(text.match_indices('\n').map(|(place, _)| place + 1));
    let openings = starts.filter(|start| text[*start..].starts_with(['{', '[']));
    let Some(value) = openings.take(20).find_map(|start| serde_json::from_str::<Value>(&text[start..]).ok()) else {
        return false;
    };
    let first = value.get(0).unwrap_or(&value);
    let call = first.get("function").filter(|inner| inner.is_object()).unwrap_or(first);
    let has_arguments = ["arguments", "parameters", "input", "args"].iter().any(|key| call.get(key).is_some());
    has_arguments && tools.iter().any(|tool| call["name"] == tool.name.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_call(text: &str) -> bool {
        is_call_in_text(
            text,
            &[ToolSpec { name: "files_read".into(), description: String::new(), schema: Value::Null }],
        )
    }

    #[test]
    fn the_forms_of_several_templates_are_noticed() {
        for text in [
            r#"<tool_call>{"name": "read_file", "arguments": {"path": "a"}}</tool_call>"#,
            "Let me look at `a`.\n<function=files_read>\n<parameter=path>a</parameter>\n</function>",
            "<function_calls>\n<invoke name=\"files_read\">",
            r#"[TOOL_CALLS]files_read[ARGS]{"path": "a"}"#,
            r#"{"name": "files_read", "parameters": {"path": "a"}}"#,
            "I will read it.\n```json\n[{\n  \"name\": \"files_read\",\n  \"arguments\": {}\n}]\n```\n",
            r#"{"type": "function", "function": {"name": "files_read", "arguments": "{}"}}"#,
        ] {
            assert!(is_call(text), "{text}");
        }
    }

    #[test]
    fn an_answer_that_speaks_of_calls_is_an_answer() {
        for text in [
            r#"The parser now takes `<tool_call>{"name": "files_read"}</tool_call>` too."#,
            "It printed:\n```\n<tool_call>{\"name\": \"files_read\"}</tool_call>\n```\nThat is fixed.",
            "Qwen wraps each call in <tool_call> tags.",
            r#"{"name": "left-pad", "arguments": 2}"#,
            r#"{"name": "files_read", "lines": 120}"#,
        ] {
            assert!(!is_call(text), "{text}");
        }
    }
}
