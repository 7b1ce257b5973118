//! A service, or a dashboard, that ends with its test.

use std::{
    io::{BufRead, BufReader},
    process::Child,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{Project, is_running, wait_until};

pub(crate) struct Service(pub(crate) Value);

impl Service {
    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.0.as_i64().unwrap() as i32).unwrap(), signal).unwrap();
    }
}

/// As `kill -9`.
impl Drop for Service {
    fn drop(&mut self) {
        if is_running(&self.0) {
            self.signal(Signal::KILL);
            wait_until(|| !is_running(&self.0));
        }
    }
}

/// A command that does not end by itself.
pub(crate) struct Lasting(pub(crate) Child);

impl Lasting {
    pub(crate) fn first_line(&mut self) -> String {
        BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }
}

impl Drop for Lasting {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Project {
    pub(crate) fn up(&self) -> Service {
        Service(self.report(&["up", "-d", "--trust"])["pid"].take())
    }

    /// What a command that must succeed prints with `--json`.
    #[track_caller]
    pub(crate) fn report(&self, args: &[&str]) -> Value {
        self.rhizo(&[&["--json"], args].concat()).exits(0).json()
    }

    /// Sends a task and does not wait. Returns its id.
    #[track_caller]
    pub(crate) fn detach(&self, args: &[&str]) -> String {
        self.run(&[&["--detach"], args].concat()).exits(0).json()["task"].as_str().unwrap().into()
    }

    /// Waits until a session waits for this, and returns it.
    #[track_caller]
    pub(crate) fn waiting_for(&self, what: &str) -> Value {
        let mut found = None;
        wait_until(|| {
            found =
                self.report(&["ps"])["sessions"].as_array().unwrap().iter().find(|it| it["waits_for"] == what).cloned();
            found.is_some()
        });
        found.unwrap()
    }
}
