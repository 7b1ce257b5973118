//! A terminal: a few live lines under the normal scrollback, the keyboard, and a line to type in.

mod editor;
mod history;
mod keyboard;
pub(super) mod screen;

pub(super) use self::{
    editor::Editor,
    history::History,
    keyboard::{Keyboard, Pressed},
};
