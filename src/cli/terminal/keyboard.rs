//! Reading keys. The terminal is put back when this is dropped, and while the process is suspended.

use std::io::{self, Write};

use crossterm::{
    event::{Event, EventStream, KeyCode, KeyEvent, KeyModifiers},
    terminal::{disable_raw_mode, enable_raw_mode},
};
use futures_util::StreamExt;
use rustix::{
    process::{self, Signal},
    termios::{self, OptionalActions, OutputModes, QueueSelector},
};
use tokio::signal::unix::{self, SignalKind};

use super::screen;

/// Marks pasted text, and hides the cursor, which the editor draws itself.
const TAKE: &str = "\x1b[?2004h\x1b[?25l";
const GIVE_BACK: &str = "\x1b[?2004l\x1b[?25h";

pub(in crate::cli) struct Keyboard {
    events: EventStream,
    hangup: unix::Signal,
    quit: unix::Signal,
}

pub(in crate::cli) enum Pressed {
    Key(KeyEvent),
    Paste(String),
    /// The screen must be drawn again.
    Redraw,
    /// The terminal has gone, or the process is told to quit.
    Gone,
}

impl Keyboard {
    /// Takes the keyboard, unless the shell has it because this is a job in the background.
    pub(in crate::cli) fn take() -> Option<Self> {
        if termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != process::getpgrp()) {
            return None;
        }
        let hangup = unix::signal(SignalKind::hangup()).ok()?;
        let quit = unix::signal(SignalKind::quit()).ok()?;
        enter_raw_mode().ok()?;
        Some(Self { events: EventStream::new(), hangup, quit })
    }

    /// As [`take`](Self::take), without what was typed earlier: that was meant for the shell.
    pub(in crate::cli) fn take_afresh() -> Option<Self> {
        let keyboard = Self::take()?;
        let _ = termios::tcflush(io::stdin(), QueueSelector::IFlush);
        Some(keyboard)
    }

    /// Safe to cancel.
    pub(in crate::cli) async fn next(&mut self) -> Pressed {
        let event = tokio::select! {
            biased;
            _ = self.hangup.recv() => None,
            _ = self.quit.recv() => None,
            event = self.events.next() => event,
        };
        match event {
            Some(Ok(Event::Key(key))) if key.code == KeyCode::Char('z') && key.modifiers == KeyModifiers::CONTROL => {
                leave_raw_mode();
                let _ = process::kill_current_process_group(Signal::TSTP);
                if enter_raw_mode().is_ok() { Pressed::Redraw } else { Pressed::Gone }
            }
            Some(Ok(Event::Key(key))) => Pressed::Key(key),
            Some(Ok(Event::Paste(text))) => Pressed::Paste(text),
            Some(Ok(_)) => Pressed::Redraw,
            Some(Err(_)) | None => Pressed::Gone,
        }
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        leave_raw_mode();
    }
}

fn enter_raw_mode() -> io::Result<()> {
    enable_raw_mode()?;
    // Output stays as usual, so that a line break from anywhere in the program begins a new line.
    let mut modes = termios::tcgetattr(io::stdin())?;
    modes.output_modes |= OutputModes::OPOST;
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes)?;
    io::stderr().write_all(TAKE.as_bytes())
}

fn leave_raw_mode() {
    screen::clear();
    let _ = io::stderr().write_all(GIVE_BACK.as_bytes());
    let _ = disable_raw_mode();
}
