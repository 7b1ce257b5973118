//! Printing a task's transcript as it grows. A model's words are printed as they come, a line at a time.

use console::style;
use serde_json::Value;

use super::{
    entries::{self, Detail},
    output,
};
use crate::{
    Entry, Error, Records, TaskId,
    service::{Doing, OpenResponse},
    text::harmless,
};

pub(super) struct Feed {
    pub(super) task: TaskId,
    detail: Detail,
    /// How many entries are printed.
    shown: usize,
    /// What the entries were last read at: the latest event, and the ids of what was under way.
    read_at: Option<Vec<u64>>,
    /// The place of the latest response that the ledger has.
    last_turn: Option<u32>,
    /// The response that is being written, and how many of its bytes are printed.
    open: Option<(OpenResponse, usize)>,
    /// The model's latest words, if nothing has been printed after them.
    pub(super) last_words: Option<String>,
    /// Whether words were printed last, and not a call. A blank line sets the two apart.
    was_speaking: Option<bool>,
}

impl Feed {
    /// Under [`Detail::Brief`] it prints only the model's words and calls, and the caller tells the rest.
    pub(super) fn new(task: TaskId, detail: Detail) -> Self {
        Self {
            task,
            detail,
            shown: 0,
            read_at: None,
            last_turn: None,
            open: None,
            last_words: None,
            was_speaking: None,
        }
    }

    /// Leaves out what the task has done so far.
    pub(super) fn skip_known(&mut self, records: &Records) {
        let entries = records.entries(self.task).unwrap_or_default();
        self.shown = entries.iter().take_while(|entry| is_settled(entry)).count();
    }

    /// Prints what is new. `doing` must be no newer than the ledger, so it is taken first.
    pub(super) fn update(&mut self, records: &Records, doing: Option<&Doing>, last_event: u64) -> Result<(), Error> {
        let response = doing.and_then(|doing| doing.response.as_ref());
        let mut moment = vec![last_event];
        moment.extend(response.map(|response| response.id));
        moment.extend(doing.iter().flat_map(|doing| &doing.calls).map(|call| call.id));
        if self.read_at.as_ref() != Some(&moment) {
            self.read_at = Some(moment);
            let entries = records.entries(self.task)?;
            for entry in entries.iter().skip(self.shown).take_while(|entry| is_settled(entry)) {
                self.print_entry(entry);
            }
        }
        if let Some(response) = response
            && self.last_turn.is_none_or(|turn| turn < response.turn)
        {
            self.stream(response);
        }
        Ok(())
    }

    /// Prints all that is left, also the calls that have no result.
    pub(super) fn finish(&mut self, records: &Records) -> Result<(), Error> {
        let mut rest = records.entries(self.task)?.into_iter().skip(self.shown).peekable();
        while let Some(entry) = rest.next_if(|entry| !matches!(entry, Entry::Failure { .. })) {
            self.print_entry(&entry);
        }
        self.break_off();
        for entry in rest {
            self.print_entry(&entry);
        }
        Ok(())
    }

    /// The line that the model is writing.
    pub(super) fn unfinished_line(&self) -> String {
        self.open.as_ref().map(|(response, printed)| harmless(&response.text[*printed..])).unwrap_or_default()
    }

    pub(super) fn print_entry(&mut self, entry: &Entry) {
        self.shown += 1;
        if let Entry::Words { turn, text } = entry {
            return self.finish_words(*turn, text);
        }
        if let Entry::Call(call) = entry {
            self.last_turn = Some(call.turn);
        } else if self.detail == Detail::Brief {
            return;
        }
        let is_speaking = matches!(entry, Entry::Mail { .. } | Entry::Result { .. } | Entry::Failure { .. });
        if is_speaking && self.was_speaking == Some(true) {
            output::print_styled(&[String::new()]);
        }
        self.print(is_speaking, &entries::lines(entry, self.detail));
        self.last_words = None;
    }

    fn stream(&mut self, response: &OpenResponse) {
        if self.open.as_ref().is_some_and(|(open, _)| open.id != response.id) {
            self.break_off();
        }
        let printed = self.open.take().map_or(0, |(_, printed)| printed);
        // A break at the very end may be the response's last, and then begins no line.
        let whole_lines = response.text.trim_end().rfind('\n').map_or(0, |at| at + 1).max(printed);
        self.print_words(&response.text, printed, whole_lines);
        self.open = Some((response.clone(), whole_lines));
    }

    fn finish_words(&mut self, turn: u32, text: &str) {
        let is_streamed =
            |(open, printed): &(OpenResponse, usize)| open.turn == turn && text.starts_with(&open.text[..*printed]);
        if !self.open.as_ref().is_some_and(is_streamed) {
            self.break_off();
        }
        let printed = self.open.take().map_or(0, |(_, printed)| printed);
        self.print_words(text, printed, text.trim_end().len().max(printed));
        self.last_turn = Some(turn);
        self.last_words = Some(text.into());
    }

    /// Ends a response that the ledger will never have.
    fn break_off(&mut self) {
        if let Some((response, printed)) = self.open.take()
            && !response.text.trim().is_empty()
        {
            self.print_words(&response.text, printed, response.text.len());
            self.print(true, &[style("(that broke off)").dim().to_string()]);
        }
    }

    fn print_words(&mut self, text: &str, from: usize, to: usize) {
        if from == 0 && to > 0 && self.was_speaking == Some(true) {
            output::print_styled(&[String::new()]);
        }
        self.print(true, &harmless(&text[from..to]).lines().map(String::from).collect::<Vec<_>>());
    }

    fn print(&mut self, is_speaking: bool, lines: &[String]) {
        if lines.is_empty() {
            return;
        }
        if self.was_speaking == Some(!is_speaking) {
            output::print_styled(&[String::new()]);
        }
        self.was_speaking = Some(is_speaking);
        output::print_styled(lines);
    }
}

/// A call is printed once, with its result.
pub(super) fn is_settled(entry: &Entry) -> bool {
    !matches!(entry, Entry::Call(call) if call.result.is_none())
}

/// Whether a result is on the screen already, as the model's last words.
pub(super) fn is_said(result: &Value, last_words: Option<&str>) -> bool {
    result.as_str().is_some_and(|text| Some(text.trim()) == last_words.map(str::trim))
}
