//! The binary on a real pseudo-terminal, whose screen an emulator keeps.

use std::{
    fs::File,
    io::{Read, Write},
    num::NonZeroU16,
    os::unix::process::CommandExt,
    process::Child,
    sync::{Arc, Mutex},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use rustix::{
    process::{Pid, Signal, ioctl_tiocsctty, kill_process, setsid},
    pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt},
    termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize},
};

use super::{Project, wait_until};

pub(crate) const ESCAPE: &str = "\x1b";
pub(crate) const CTRL_C: &str = "\x03";
pub(crate) const CTRL_D: &str = "\x04";

const SCROLLBACK: usize = 2000;

pub(crate) struct Terminal {
    child: Child,
    keyboard: File,
    seen: Arc<Mutex<Seen>>,
    reading: JoinHandle<()>,
}

struct Seen {
    emulator: vt100::Parser,
    bytes: Vec<u8>,
}

fn cells(count: u16) -> NonZeroU16 {
    NonZeroU16::new(count).unwrap()
}

impl Terminal {
    /// Runs a command at 80 columns and 24 rows.
    pub(crate) fn run(project: &Project, args: &[&str]) -> Self {
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        tcsetwinsize(&master, Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let name = ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
        let end = || File::options().read(true).write(true).open(&name).unwrap();
        let mut command = project.command(args);
        command.env("TERM", "xterm").env("NO_COLOR", "1").stdin(end()).stdout(end()).stderr(end());
        // SAFETY: both are bare system calls, which may be made between fork and exec.
        unsafe {
            command.pre_exec(|| Ok(setsid().and_then(|_| ioctl_tiocsctty(std::os::fd::BorrowedFd::borrow_raw(0)))?));
        }
        let child = command.spawn().unwrap();
        let keyboard = File::from(master);
        let seen = Arc::new(Mutex::new(Seen {
            emulator: vt100::Parser::new(cells(24), cells(80), SCROLLBACK),
            bytes: Vec::new(),
        }));
        let mut output = keyboard.try_clone().unwrap();
        let shared = seen.clone();
        let reading = std::thread::spawn(move || {
            let mut buffer = [0; 16 * 1024];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                let mut seen = shared.lock().unwrap();
                seen.emulator.process(&buffer[..length]);
                seen.bytes.extend(&buffer[..length]);
            }
        });
        Self { child, keyboard, seen, reading }
    }

    /// The scrollback and the screen, a row on each line.
    pub(crate) fn text(&self) -> String {
        let mut screen = self.seen.lock().unwrap().emulator.screen().clone();
        let columns = screen.size().1.get();
        screen.set_scrollback(SCROLLBACK);
        let mut rows = Vec::new();
        for offset in (1..=screen.scrollback()).rev() {
            screen.set_scrollback(offset);
            rows.extend(screen.rows(0, columns).next());
        }
        screen.set_scrollback(0);
        rows.extend(screen.rows(0, columns));
        rows.iter().map(|row| row.trim_end()).collect::<Vec<_>>().join("\n").trim_end().into()
    }

    /// All that the program has written, escapes too.
    pub(crate) fn written(&self) -> String {
        String::from_utf8_lossy(&self.seen.lock().unwrap().bytes).into_owned()
    }

    /// Waits until the text is as wanted. The limit only keeps a broken build from hanging.
    #[track_caller]
    pub(crate) fn until(&self, wanted: &str, is_so: impl Fn(&str) -> bool) -> &Self {
        let began = Instant::now();
        loop {
            let is_over = self.reading.is_finished() || began.elapsed() > Duration::from_secs(60);
            let text = self.text();
            if is_so(&text) {
                return self;
            }
            assert!(!is_over, "the terminal never showed {wanted:?}:\n{text}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    #[track_caller]
    pub(crate) fn shows(&self, text: &str) -> &Self {
        self.until(text, |all| all.contains(text))
    }

    /// Waits for a line that has all of these parts.
    #[track_caller]
    pub(crate) fn shows_line(&self, parts: &[&str]) -> &Self {
        self.until(&parts.join(" … "), |all| all.lines().any(|line| parts.iter().all(|part| line.contains(part))))
    }

    /// Waits until these are the last lines.
    #[track_caller]
    pub(crate) fn ends_with(&self, text: &str) -> &Self {
        self.until(text, |all| all.ends_with(text))
    }

    pub(crate) fn types(&self, keys: &str) -> &Self {
        (&self.keyboard).write_all(keys.as_bytes()).unwrap();
        self
    }

    pub(crate) fn resize(&self, rows: u16, columns: u16) {
        self.seen.lock().unwrap().emulator.screen_mut().set_size(cells(rows), cells(columns));
        tcsetwinsize(&self.keyboard, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for the end, and checks that the terminal is as it was found.
    #[track_caller]
    pub(crate) fn exits(&mut self, status: i32) -> &Self {
        wait_until(|| self.reading.is_finished());
        assert_eq!(self.child.wait().unwrap().code(), Some(status), "{}", self.text());
        let modes = tcgetattr(&self.keyboard).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG));
        let screen = self.seen.lock().unwrap().emulator.screen().clone();
        assert!(!screen.hide_cursor() && !screen.bracketed_paste() && !screen.alternate_screen());
        self
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
