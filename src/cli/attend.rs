//! The person at the terminal: what they type, and the approvals that are put to them, one at a time.

use std::collections::BTreeSet;

use console::style;
use crossterm::event::{KeyCode, KeyModifiers};

use super::{
    inbox, output,
    terminal::{Editor, Keyboard, Pressed, screen},
};
use crate::{
    Approval, ApprovalId, ApprovalKind, Decision, Records, TaskId,
    service::{Decide, Presence},
    text::{clip, one_line},
};

/// What the person wants.
pub(super) enum Wish {
    Decide(Decide),
    Say(String),
    /// Escape.
    Interrupt,
    /// Ctrl-D.
    EndInput,
    /// Ctrl-C, or the terminal has gone.
    Leave,
    /// Only the screen has changed.
    Redraw,
}

pub(super) struct Attendant {
    pub(super) presence: Presence,
    pub(super) editor: Editor,
    /// What an empty line says that typing would do. Without it, a line is offered only for approvals.
    pub(super) hint: Option<String>,
    keyboard: Option<Keyboard>,
    prompting: Option<Approval>,
    /// An approval is held back while the person is typing, so that their words cannot become its answer.
    is_holding_one: bool,
    announced: BTreeSet<ApprovalId>,
}

impl Attendant {
    /// Without a `choice`, a person is asked if there is a way to reach one.
    pub(super) fn new(choice: Option<Presence>, has_service: bool) -> Self {
        let usual = if output::has_terminal() || has_service { Presence::There } else { Presence::Away };
        Self {
            presence: choice.unwrap_or(usual),
            editor: Editor::default(),
            hint: None,
            keyboard: None,
            prompting: None,
            is_holding_one: false,
            announced: BTreeSet::new(),
        }
    }

    pub(super) fn is_prompting(&self) -> bool {
        self.prompting.is_some()
    }

    /// Takes the keyboard if it is to be had, and says whether it has it.
    pub(super) fn listen(&mut self, take: fn() -> Option<Keyboard>) -> bool {
        if self.keyboard.is_none() && output::has_terminal() {
            self.keyboard = take();
        }
        self.keyboard.is_some()
    }

    /// Gives the terminal back, for a question that reads it by itself, or for good.
    pub(super) fn stop_listening(&mut self) {
        self.keyboard = None;
    }

    /// Drops the prompt of a task that is over.
    pub(super) fn stop_prompting(&mut self) {
        self.is_holding_one = false;
        if self.prompting.take().is_some() {
            self.editor.take();
        }
    }

    /// Shows what is new in a tree's part of the inbox.
    pub(super) fn look(&mut self, records: &Records, root: TaskId) {
        if matches!(self.presence, Presence::Away | Presence::NeverAsk) {
            return;
        }
        let mut waiting = records.approvals_blocking(root).unwrap_or_default();
        if self.prompting.as_ref().is_some_and(|shown| !waiting.contains(shown)) {
            self.stop_prompting();
            output::say("That was answered elsewhere, or is no longer wanted.");
        }
        self.is_holding_one = false;
        if waiting.is_empty() || self.is_prompting() {
            return;
        }
        if !self.listen(Keyboard::take_afresh) {
            waiting.iter().for_each(|approval| self.announce(approval));
        } else if self.editor.is_empty() {
            output::say(&format!("\n{}", inbox::describe(&waiting[0])));
            self.prompting = Some(waiting.swap_remove(0));
        } else {
            self.is_holding_one = true;
        }
    }

    /// Names an approval once, without its input: that may hold a secret, and this may be a log.
    fn announce(&mut self, approval: &Approval) {
        if self.announced.insert(approval.id) {
            let call = one_line(&format!("{}: {}", approval.chain.join(" → "), clip(&approval.operation, 300)));
            output::say(&format!("Waiting for you, as {:.8} in `rhizo approvals`: {call}", approval.id));
        }
    }

    /// Waits for a key. Safe to cancel.
    pub(super) async fn next(&mut self) -> Wish {
        let Some(keyboard) = &mut self.keyboard else { return std::future::pending().await };
        let key = match keyboard.next().await {
            Pressed::Key(key) => key,
            Pressed::Paste(text) => {
                self.editor.paste(&text);
                return Wish::Redraw;
            }
            Pressed::Redraw => return Wish::Redraw,
            Pressed::Gone => return Wish::Leave,
        };
        match (key.code, key.modifiers) {
            (KeyCode::Esc, _) => Wish::Interrupt,
            (KeyCode::Char('c'), KeyModifiers::CONTROL) if self.editor.is_empty() => Wish::Leave,
            (KeyCode::Char('d'), KeyModifiers::CONTROL) if self.editor.is_empty() => Wish::EndInput,
            (KeyCode::Char('c'), KeyModifiers::CONTROL) => {
                self.editor.take();
                Wish::Redraw
            }
            _ => self.editor.press(key).map_or(Wish::Redraw, |text| self.entered(text)),
        }
    }

    fn entered(&mut self, text: String) -> Wish {
        let Some(approval) = &self.prompting else {
            if text.trim().is_empty() {
                return Wish::Redraw;
            }
            self.editor.history.add(&text);
            return Wish::Say(text);
        };
        if approval.kind != ApprovalKind::Question && text.starts_with('/') {
            return Wish::Say(text);
        }
        let Some(decision) = read_decision(approval, text.trim()) else {
            self.editor.history.add(&text);
            output::say("That is none of the answers. The up arrow brings it back.");
            return Wish::Redraw;
        };
        output::say(&format!("{} {}\n", question(approval), if text.trim().is_empty() { "no" } else { &text }));
        let decide = Decide::on(approval, decision);
        self.prompting = None;
        Wish::Decide(decide)
    }

    /// The prompt and the line that is being typed.
    pub(super) fn lines(&self) -> Vec<String> {
        if self.keyboard.is_none() || (self.hint.is_none() && self.prompting.is_none() && self.editor.is_empty()) {
            return Vec::new();
        }
        let size = screen::size();
        let mut lines = Vec::new();
        if let Some(approval) = &self.prompting {
            lines = screen::wrap(&question(approval), size.width);
        } else if self.is_holding_one {
            lines.push(
                style("An approval waits. It is shown once this line is sent or cleared.")
                    .for_stderr()
                    .yellow()
                    .to_string(),
            );
        }
        let prompt = style("> ").for_stderr().cyan().bold().to_string();
        lines.extend(self.editor.lines(&prompt, size.width, (size.height / 3).max(1)));
        if let Some(hint) = &self.hint
            && let Some(last) = lines.last_mut()
            && self.editor.is_empty()
            && !self.is_prompting()
        {
            *last += &style(hint).for_stderr().dim().to_string();
        }
        lines
    }
}

fn question(asked: &Approval) -> String {
    let always = if asked.accepts(&Decision::AllowAlways).is_ok() { ", [a]lways" } else { "" };
    match asked.kind {
        ApprovalKind::Question => "Your answer, or nothing to decline:".into(),
        ApprovalKind::Install => "Allow it? [y]es, [N]o, or n and a reason:".into(),
        _ => format!("Allow it? [y]es, for this [t]ask{always}, [N]o, or n and a reason:"),
    }
}

fn read_decision(approval: &Approval, line: &str) -> Option<Decision> {
    let (word, reason) = line.split_once([' ', ',', ':', '\n']).unwrap_or((line, ""));
    let decision = match (approval.kind, word.to_lowercase().as_str(), reason.trim()) {
        _ if line.is_empty() => Decision::Deny,
        (ApprovalKind::Question, ..) => Decision::Answer(line.into()),
        (_, "y" | "yes", "") => Decision::Allow,
        (_, "t" | "task", "") => Decision::AllowForTask,
        (_, "a" | "always", "") => Decision::AllowAlways,
        (_, "n" | "no", reason) => Decision::denial(reason),
        _ => return None,
    };
    approval.accepts(&decision).ok().map(|()| decision)
}
