//! The text that a person is typing. It only draws itself as lines, so that it can share the screen with live work.

use console::measure_text_width;
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use unicode_segmentation::UnicodeSegmentation;

use super::{History, screen};
use crate::text::harmless;

/// Only so much on each side of the cursor is laid out, which is more than fits on a screen.
const SHOWN_BYTES: usize = 8 * 1024;

#[derive(Default)]
pub(in crate::cli) struct Editor {
    text: String,
    /// A byte offset, between two graphemes.
    cursor: usize,
    pub(in crate::cli) history: History,
    /// The entry of the history that is shown, and the draft that it has replaced.
    recalled: Option<(usize, String)>,
}

impl Editor {
    pub(in crate::cli) fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    /// Empties the editor, and returns its text.
    pub(in crate::cli) fn take(&mut self) -> String {
        self.cursor = 0;
        self.recalled = None;
        std::mem::take(&mut self.text)
    }

    pub(in crate::cli) fn paste(&mut self, text: &str) {
        self.insert(&text.replace("\r\n", "\n").replace('\r', "\n"));
    }

    /// Applies a key, as readline would. Returns the text once it is entered.
    pub(in crate::cli) fn press(&mut self, key: KeyEvent) -> Option<String> {
        use KeyCode::{Backspace, Char, Delete, Down, End, Enter, Home, Left, Right, Tab, Up};
        const CONTROL: KeyModifiers = KeyModifiers::CONTROL;
        const ALT: KeyModifiers = KeyModifiers::ALT;
        match (key.code, key.modifiers) {
            (Enter, ALT | KeyModifiers::SHIFT) => self.insert("\n"),
            (Enter, _) if self.before().ends_with('\\') => {
                self.delete_to(self.cursor - 1);
                self.insert("\n");
            }
            (Enter, _) | (Char('j'), CONTROL) => return Some(self.take()),
            (Backspace, ALT) | (Char('w'), CONTROL) => self.delete_to(self.word_start()),
            (Backspace, _) | (Char('h'), CONTROL) => self.delete_to(self.left()),
            (Delete, _) | (Char('d'), CONTROL) => self.delete_to(self.right()),
            (Char('d'), ALT) => self.delete_to(self.word_end()),
            (Char('u'), CONTROL) => self.delete_to(self.line_start()),
            (Char('k'), CONTROL) => self.delete_to(self.line_end()),
            (Left, CONTROL | ALT) | (Char('b'), ALT) => self.cursor = self.word_start(),
            (Right, CONTROL | ALT) | (Char('f'), ALT) => self.cursor = self.word_end(),
            (Left, _) | (Char('b'), CONTROL) => self.cursor = self.left(),
            (Right, _) | (Char('f'), CONTROL) => self.cursor = self.right(),
            (Home, _) | (Char('a'), CONTROL) => self.cursor = self.line_start(),
            (End, _) | (Char('e'), CONTROL) => self.cursor = self.line_end(),
            (Up, _) | (Char('p'), CONTROL) => self.up(),
            (Down, _) | (Char('n'), CONTROL) => self.down(),
            (Tab, _) => self.insert("\t"),
            (Char(character), KeyModifiers::NONE | KeyModifiers::SHIFT) => self.insert(&character.to_string()),
            _ => {}
        }
        None
    }

    /// The rows around the cursor, at most `height` of them. The first of all begins with `prompt`.
    pub(in crate::cli) fn lines(&self, prompt: &str, width: usize, height: usize) -> Vec<String> {
        let indent = " ".repeat(measure_text_width(prompt));
        let width = width.saturating_sub(indent.len() + 1).max(2);
        let wrap = |text: &str| text.split('\n').flat_map(|line| screen::wrap(line, width)).collect::<Vec<_>>();
        let before =
            harmless(&self.text[self.text.ceil_char_boundary(self.cursor.saturating_sub(SHOWN_BYTES))..self.cursor]);
        let after = harmless(&self.after()[..self.after().floor_char_boundary(SHOWN_BYTES)]);
        let mut rows = wrap(&format!("{before}{after}"));

        let rows_before = wrap(&before);
        let mut row = rows_before.len() - 1;
        let mut column = rows_before[row].len();
        let is_at_wrap = column == rows[row].len() && !after.is_empty() && !after.starts_with('\n');
        if is_at_wrap && row + 1 < rows.len() {
            row += 1;
            column = 0;
        }
        rows[row] = with_cursor(&rows[row], column);

        let first = (row + 1).saturating_sub(height);
        let lead = |index: usize| if index == first { prompt } else { &indent };
        rows.iter().enumerate().skip(first).take(height).map(|(index, text)| format!("{}{text}", lead(index))).collect()
    }

    fn before(&self) -> &str {
        &self.text[..self.cursor]
    }

    fn after(&self) -> &str {
        &self.text[self.cursor..]
    }

    fn insert(&mut self, text: &str) {
        self.text.insert_str(self.cursor, text);
        self.cursor += text.len();
    }

    fn delete_to(&mut self, place: usize) {
        self.text.replace_range(place.min(self.cursor)..place.max(self.cursor), "");
        self.cursor = place.min(self.cursor);
    }

    fn left(&self) -> usize {
        self.cursor - self.before().graphemes(true).next_back().map_or(0, str::len)
    }

    fn right(&self) -> usize {
        self.cursor + self.after().graphemes(true).next().map_or(0, str::len)
    }

    fn word_start(&self) -> usize {
        self.before().trim_end().trim_end_matches(|character: char| !character.is_whitespace()).len()
    }

    fn word_end(&self) -> usize {
        self.text.len()
            - self.after().trim_start().trim_start_matches(|character: char| !character.is_whitespace()).len()
    }

    fn line_start(&self) -> usize {
        self.before().rfind('\n').map_or(0, |at| at + 1)
    }

    fn line_end(&self) -> usize {
        self.after().find('\n').map_or(self.text.len(), |at| self.cursor + at)
    }

    /// Moves to the line that holds `place`, in the same column as far as it has one.
    fn move_to_line_at(&mut self, place: usize) {
        let column = self.text[self.line_start()..self.cursor].graphemes(true).count();
        self.cursor = place;
        self.cursor = self.line_start();
        self.cursor +=
            self.text[self.cursor..self.line_end()].graphemes(true).take(column).map(str::len).sum::<usize>();
    }

    fn up(&mut self) {
        if self.line_start() > 0 {
            return self.move_to_line_at(self.line_start() - 1);
        }
        let shown = self.recalled.as_ref().map_or(self.history.entries.len(), |(index, _)| *index);
        if shown > 0 {
            self.recall(shown - 1);
        }
    }

    fn down(&mut self) {
        if self.line_end() < self.text.len() {
            return self.move_to_line_at(self.line_end() + 1);
        }
        if let Some((index, _)) = self.recalled {
            self.recall(index + 1);
        }
    }

    /// Shows an entry of the history or, past its end, the draft again.
    fn recall(&mut self, index: usize) {
        let draft = self.recalled.take().map_or_else(|| self.text.clone(), |(_, draft)| draft);
        match self.history.entries.get(index) {
            Some(entry) => {
                self.text.clone_from(entry);
                self.recalled = Some((index, draft));
            }
            None => self.text = draft,
        }
        self.cursor = self.text.len();
    }
}

/// The cursor is reverse video, which is no colour, so it shows under `NO_COLOR` too.
fn with_cursor(row: &str, column: usize) -> String {
    let (before, after) = row.split_at(row.floor_char_boundary(column));
    let under = after.graphemes(true).next().unwrap_or_default();
    format!("{before}\x1b[7m{}\x1b[27m{}", if under.is_empty() { " " } else { under }, &after[under.len()..])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Capitals stand for keys: Left, Right, Up, Down, Backspace, and Ctrl with A, K or W.
    fn typed(editor: &mut Editor, keys: &str) {
        for key in keys.chars() {
            editor.press(match key {
                'L' => KeyCode::Left.into(),
                'R' => KeyCode::Right.into(),
                'U' => KeyCode::Up.into(),
                'D' => KeyCode::Down.into(),
                'B' => KeyCode::Backspace.into(),
                'A' | 'K' | 'W' => KeyEvent::new(KeyCode::Char(key.to_ascii_lowercase()), KeyModifiers::CONTROL),
                '\r' => KeyCode::Enter.into(),
                other => KeyCode::Char(other).into(),
            });
        }
    }

    #[test]
    fn keys_edit_whole_characters_words_and_lines() {
        for (keys, text) in [
            ("e\u{301}👩‍👩‍👧xLBB", "x"),
            ("one two  W3", "one 3"),
            ("abcARK!", "a!"),
            ("first\\\rabU-D+", "fi-rst\nab+"),
            ("draftUU", "older"),
            ("draftUUUDD", "draft"),
        ] {
            let mut editor = Editor::default();
            editor.history.add("older");
            editor.history.add("newer");
            typed(&mut editor, keys);
            assert_eq!(editor.take(), text, "{keys}");
        }
    }

    #[test]
    fn the_rows_fit_and_follow_the_cursor_wherever_it_is() {
        let mut editor = Editor::default();
        editor.paste("漢字\tと é\u{1b}[2J\r\n\r\n0123456789abcdefghij\rend");
        for _ in 0..50 {
            let lines = editor.lines("> ", 10, 3);
            assert!(lines.len() <= 3 && lines.iter().all(|line| measure_text_width(line) <= 10), "{lines:?}");
            assert_eq!(lines.concat().matches('\x1b').count(), 2, "only the cursor is an escape in {lines:?}");
            typed(&mut editor, "L");
        }
    }
}
