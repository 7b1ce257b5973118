//! The model loop as a state machine: it sees each message of a conversation, and says what is to be done next.
//!
//! It does no I/O. After a restart it is rebuilt from the transcript.
//!
//! | state | entered by | step |
//! |---|---|---|
//! | `Asking` | a task, a note, or the last result of a response's calls | ask the model |
//! | `Calling` | a response with calls | run them |
//! | `Repeating` | results that the model has had too often | tell it so, and later fail |
//! | `Spoke` | a response without calls | answer; or correct it, and later fail |

use std::{collections::BTreeMap, time::Duration};

use rhizo_ledger::rules::transcript::EMPTY_RESPONSE;
use rhizo_schemas::ErrorCode;
use serde_json::Value;

use super::{
    repeats::{Repeat, Repeats},
    written_call::is_call_in_text,
};
use crate::ports::{Message, ModelResponse, ToolCall, ToolSpec};

/// How the note begins with which a fallback takes over from a model that could not be corrected.
pub(super) const TAKEOVER: &str = "Note from Rhizo: you take over from another model";

/// The ways in which a response without calls can fail to be an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    CutAnswer,
    CutThought,
    Empty,
    CallInText,
    Misfit,
}

impl Fault {
    const ALL: [Self; 5] = [Self::CutAnswer, Self::CutThought, Self::Empty, Self::CallInText, Self::Misfit];

    /// How its correction begins. The transcript's corrections are counted by this.
    fn opening(self) -> &'static str {
        match self {
            Self::CutAnswer => "Note from Rhizo: your answer was cut off at the cap on output",
            Self::CutThought => "Note from Rhizo: you reached the cap on output before you had said anything",
            Self::Empty => "Note from Rhizo: your response was empty",
            Self::CallInText => "Note from Rhizo: you wrote a tool call as text, so it did not run",
            Self::Misfit => "Note from Rhizo: that does not fit the schema",
        }
    }

    /// How often it is corrected in a row, before the task fails.
    fn corrections(self) -> u32 {
        if self == Self::CutAnswer { 3 } else { 2 }
    }
}

/// So many calls of one tool may be cut off, with none of its calls succeeding in between.
const MAX_CUT_CALLS: u32 = 3;

#[derive(Debug, Default)]
enum State {
    #[default]
    Asking,
    /// With the calls that have no result yet.
    Calling(Vec<ToolCall>),
    Repeating(Repeat),
    Spoke {
        text: String,
        cut_at: Option<u32>,
    },
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// With `answer_only`, the model has been asked for its answer alone.
    Ask {
        answer_only: bool,
    },
    RunCalls,
    /// Tell the model this.
    Correct(String),
    Answer(Value),
    /// With the end of a sentence about the agent's model.
    Fail(ErrorCode, String),
}

#[derive(Debug, Default)]
pub(super) struct Course {
    state: State,
    /// Since the last call, or the last word from anyone but Rhizo.
    corrections: BTreeMap<Fault, u32>,
    /// The start of an answer that is being continued.
    answer_so_far: String,
    /// By tool.
    cut_calls: BTreeMap<String, u32>,
    repeats: Repeats,
}

impl Course {
    /// Goes on from a stored conversation.
    pub(super) fn after(messages: &[Message]) -> Self {
        let mut course = Self::default();
        messages.iter().for_each(|message| course.see(message));
        // A transcript does not say how long its calls waited, so its polling would look like a loop.
        course.repeats = Repeats::default();
        if matches!(course.state, State::Repeating(_)) {
            course.state = State::Asking;
        }
        course
    }

    pub(super) fn see(&mut self, message: &Message) {
        match message {
            Message::User { text, .. } => self.see_note(text),
            Message::Assistant(response) => self.see_response(response),
            Message::Tool { call, text, failed, .. } => self.see_result(call, text, *failed),
            _ => {}
        }
    }

    /// Sees the results of a response's calls, which took so long together.
    pub(super) fn see_results(&mut self, results: &[Message], took: Duration) {
        self.repeats.round_took(took);
        results.iter().for_each(|result| self.see(result));
    }

    /// The conversation has been replaced by a summary, which a model that is stuck does not escape by.
    pub(super) fn see_summary(&mut self) {
        self.state = State::Asking;
        // The model no longer sees what it had begun, and must give its whole answer.
        self.answer_so_far.clear();
    }

    fn see_note(&mut self, text: &str) {
        let corrected = Fault::ALL.into_iter().find(|fault| text.starts_with(fault.opening()));
        let left = std::mem::take(&mut self.state);
        if let State::Spoke { text: said, .. } = left {
            match corrected {
                Some(Fault::CutAnswer) => self.answer_so_far += &said,
                // The model has added nothing, and may yet go on with what it began.
                Some(Fault::CutThought | Fault::Empty) => {}
                _ => self.answer_so_far.clear(),
            }
        }
        if let Some(fault) = corrected {
            *self.corrections.entry(fault).or_default() += 1;
        } else if text.starts_with("Task from ") || text.starts_with(TAKEOVER) {
            *self = Self::default();
        } else if !text.starts_with("Note from Rhizo") {
            *self = Self { answer_so_far: std::mem::take(&mut self.answer_so_far), ..Self::default() };
        }
    }

    fn see_response(&mut self, response: &ModelResponse) {
        let Some(last) = response.calls.last() else {
            self.state = State::Spoke { text: response.text.clone(), cut_at: response.cut_at };
            return;
        };
        if response.cut_at.is_some() {
            *self.cut_calls.entry(last.name.clone()).or_default() += 1;
        }
        self.corrections.clear();
        self.answer_so_far.clear();
        self.state = State::Calling(response.calls.clone());
    }

    fn see_result(&mut self, id: &str, text: &str, failed: bool) {
        let State::Calling(open) = &mut self.state else { return };
        let Some(place) = open.iter().position(|call| call.id == id) else { return };
        let call = open.remove(place);
        if !failed {
            self.cut_calls.remove(&call.name);
        }
        self.repeats.see(&call, text, failed);
        if open.is_empty() {
            self.state = self.repeats.end_round().map_or(State::Asking, State::Repeating);
        }
    }

    /// `read` turns a final text into the task's result, or says how it misses the task's schema.
    pub(super) fn step(
        &self,
        tools: &[ToolSpec],
        has_schema: bool,
        read: impl Fn(&str) -> Result<Value, String>,
    ) -> Step {
        match &self.state {
            State::Calling(_) => Step::RunCalls,
            State::Repeating(repeat) if repeat.is_hopeless() => Step::Fail(ErrorCode::ModelFailed, repeat.verdict()),
            State::Repeating(repeat) => Step::Correct(repeat.warning()),
            State::Asking => match self.cut_calls.iter().find(|(_, count)| **count >= MAX_CUT_CALLS) {
                Some((tool, count)) => {
                    let reason = format!("had {count} calls of `{tool}` cut off at its cap on output; {MORE_ROOM}");
                    Step::Fail(ErrorCode::ModelFailed, reason)
                }
                None => Step::Ask { answer_only: self.corrections.contains_key(&Fault::Misfit) },
            },
            State::Spoke { text, cut_at } => self.judge(text, *cut_at, tools, has_schema, read),
        }
    }

    /// Whether the next response goes on with an answer that was cut off.
    pub(super) fn is_continuing(&self) -> bool {
        !self.answer_so_far.is_empty()
    }

    fn judge(
        &self,
        text: &str,
        cut_at: Option<u32>,
        tools: &[ToolSpec],
        has_schema: bool,
        read: impl Fn(&str) -> Result<Value, String>,
    ) -> Step {
        let is_empty = text.trim() == EMPTY_RESPONSE;
        let whole = format!("{}{text}", self.answer_so_far);
        let answer = read(&whole);
        let fits_schema = has_schema && answer.is_ok();
        let (fault, advice, failure) = match (cut_at, answer) {
            (Some(cap), _) if is_empty => (
                Fault::CutThought,
                format!(", {cap} tokens. Think less, and take one small step."),
                format!(
                    "used its {cap} tokens of output before it had said anything; lower its `reasoning`, or {MORE_ROOM}"
                ),
            ),
            (Some(cap), _) => (
                Fault::CutAnswer,
                format!(
                    ", {cap} tokens. Go on from exactly where it stopped, and repeat nothing: the parts will be joined."
                ),
                format!("did not finish its answer, which was cut off again and again at {cap} tokens; {MORE_ROOM}"),
            ),
            _ if is_empty => (
                Fault::Empty,
                ". Go on with the task or, if it is done, give your final report. Only your last message is passed on."
                    .into(),
                "gave only empty responses".into(),
            ),
            _ if !fits_schema && is_call_in_text(&whole, tools) => (
                Fault::CallInText,
                ". Make it as a real tool call. To only quote one in your answer, put it in backticks.".into(),
                "writes its tool calls as text, so none can run; check that its server parses this model's calls"
                    .into(),
            ),
            (None, Ok(result)) => return Step::Answer(result),
            (None, Err(problem)) => (
                Fault::Misfit,
                format!(": {problem}. Answer again, with only the JSON."),
                format!("gave an answer that does not fit the schema: {problem}"),
            ),
        };
        if self.corrections.get(&fault).copied().unwrap_or(0) < fault.corrections() {
            return Step::Correct(format!("{}{advice}", fault.opening()));
        }
        Step::Fail(if fault == Fault::Misfit { ErrorCode::InvalidOutput } else { ErrorCode::ModelFailed }, failure)
    }
}

const MORE_ROOM: &str = "raise `max_output_tokens`, or ask for less";

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Drives a course as the loop does, and checks at each step that a restart would take the same one.
    struct Run {
        course: Course,
        messages: Vec<Message>,
        /// What each round of calls takes.
        took: Duration,
    }

    impl Run {
        fn new() -> Self {
            let messages = vec![Message::user("Task from operator:\ngo")];
            Self { course: Course::after(&messages), messages, took: Duration::ZERO }
        }

        fn add(&mut self, message: Message) {
            self.course.see(&message);
            self.messages.push(message);
        }

        fn step(&self) -> Step {
            let tools = [ToolSpec { name: "files_read".into(), description: String::new(), schema: json!({}) }];
            let step = self.course.step(&tools, false, |text| Ok(text.into()));
            if !matches!(self.course.state, State::Repeating(_)) {
                assert_eq!(Course::after(&self.messages).step(&tools, false, |text| Ok(text.into())), step);
            }
            step
        }

        /// Returns the last step and the number of requests. A call's result is its `result`, and fails if it starts with "Error".
        fn play(&mut self, responses: impl IntoIterator<Item = ModelResponse>) -> (Step, usize) {
            let mut responses = responses.into_iter();
            let mut requests = 0;
            loop {
                match self.step() {
                    Step::Ask { .. } => {
                        requests += 1;
                        self.add(Message::Assistant(responses.next().unwrap()));
                    }
                    Step::Correct(text) => self.add(Message::user(text)),
                    Step::RunCalls => {
                        let Some(Message::Assistant(response)) = self.messages.last() else { unreachable!() };
                        let result = |call: &ToolCall| {
                            let text = call.opaque["result"].as_str().unwrap().to_owned();
                            Message::tool(&call.id, &text, text.starts_with("Error"), Vec::new())
                        };
                        let results: Vec<_> = response.calls.iter().map(result).collect();
                        self.course.see_results(&results, self.took);
                        self.messages.extend(results);
                    }
                    end => return (end, requests),
                }
            }
        }

        fn notes(&self) -> usize {
            self.messages[1..].iter().filter(|message| matches!(message, Message::User { .. })).count()
        }
    }

    fn call(name: &str, arguments: Value, result: &str) -> ModelResponse {
        let mut call = ToolCall::new(name, arguments);
        call.opaque.insert("result".into(), result.into());
        ModelResponse::calls([call])
    }

    fn cut(mut response: ModelResponse) -> ModelResponse {
        response.cut_at = Some(100);
        response
    }

    fn text(text: &str) -> ModelResponse {
        ModelResponse::text(text)
    }

    fn fails_after(response: &ModelResponse) -> (usize, String) {
        match Run::new().play(std::iter::repeat(response.clone())) {
            (Step::Fail(ErrorCode::ModelFailed, reason), requests) => (requests, reason),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn each_fault_is_corrected_and_then_fails_the_task() {
        for (response, requests, words) in [
            (text(EMPTY_RESPONSE), 3, "only empty responses"),
            (cut(text(EMPTY_RESPONSE)), 3, "before it had said anything"),
            (cut(text("and on ")), 4, "cut off again and again"),
            (cut(call("files_write", json!({}), "Error (InvalidInput): cut")), 3, "3 calls of `files_write` cut off"),
            (text(r#"<tool_call>{"name": "files_read"}</tool_call>"#), 3, "calls as text"),
            (call("files_read", json!({ "path": "x" }), "Error (OperationFailed): no x"), 10, "no x"),
            (call("files_read", json!({ "path": "x" }), "the same"), 30, "the same result"),
        ] {
            let (asked, reason) = fails_after(&response);
            assert!(asked == requests && reason.contains(words), "{asked}: {reason}");
            let mut run = Run::new();
            assert_eq!(run.play([response, call("x", json!({}), "ok"), text("done")]).0, Step::Answer("done".into()));
        }
    }

    #[test]
    fn the_parts_of_a_cut_answer_are_joined_but_not_with_a_later_tasks() {
        let mut run = Run::new();
        let parts = [cut(text("Not ")), text(EMPTY_RESPONSE), cut(text("safe ")), text("to merge.")];
        assert_eq!(run.play(parts).0, Step::Answer("Not safe to merge.".into()));

        run.add(Message::user("Task from operator:\nagain"));
        run.add(Message::Assistant(cut(text("Half"))));
        let Step::Correct(text_of_note) = run.step() else { panic!() };
        run.add(Message::user(text_of_note));
        run.add(Message::user("Task from operator:\nanother"));
        assert_eq!(run.play([text("Whole")]).0, Step::Answer("Whole".into()));
    }

    #[test]
    fn a_loop_of_several_calls_is_told_and_stopped() {
        let read = call("files_read", json!({ "path": "x" }), "1 hello");
        let edit = call("files_edit", json!({ "path": "x" }), "Error (InvalidInput): no match");
        let mut run = Run::new();
        let (end, requests) = run.play([read, edit].into_iter().cycle());
        assert!(matches!(end, Step::Fail(..)) && requests == 20 && run.notes() >= 2, "{requests}: {end:?}");
    }

    #[test]
    fn polling_and_a_test_that_fails_between_edits_go_on() {
        let missing = call("execute", json!({ "code": "await sleep(2000); check()" }), "Error (GuestThrew): not yet");
        let mut run = Run::new();
        run.took = Duration::from_secs(2);
        assert_eq!(run.play(vec![missing.clone(); 100].into_iter().chain([text("up")])).1, 101);
        assert_eq!(run.notes(), 0);

        let edits = (0..100).flat_map(|number| [call("files_edit", json!({ "new": number }), "ok"), missing.clone()]);
        assert_eq!(Run::new().play(edits.chain([text("fixed")])).1, 201);
    }

    #[test]
    fn time_does_not_excuse_slow_work_or_a_call_that_can_never_succeed() {
        for (tool, input, error) in [
            ("shell_run", "sleep 1; rm x", "Error (Denied): no"),
            ("mesh_delegate", "wait for it", "Error (TaskFailed): no"),
            ("srv_build", "slow work", "Error (OperationFailed): no"),
        ] {
            let mut run = Run::new();
            run.took = Duration::from_secs(60);
            assert_eq!(run.play(std::iter::repeat(call(tool, json!({ "input": input }), error))).1, 10);
        }
    }
}
