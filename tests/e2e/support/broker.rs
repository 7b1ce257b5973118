//! A NATS server on loopback.

use std::{
    net::{TcpListener, TcpStream},
    process::{Command, Stdio},
};

use tempfile::TempDir;

use super::{service::Lasting, wait_until};

pub(crate) struct Broker {
    port: u16,
    server: Option<Lasting>,
    pub(crate) folder: TempDir,
    pub(crate) storage: &'static str,
}

impl Broker {
    /// One that has yet to be started.
    pub(crate) fn new() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        Self { port, server: None, folder: TempDir::new().unwrap(), storage: "10GB" }
    }

    pub(crate) fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// Kills it if it runs, and starts it on the same store. Its messages are far smaller than mail.
    pub(crate) fn restart(&mut self, settings: &str) {
        self.server = None;
        let config = format!(
            "listen: 127.0.0.1:{}\nmax_payload: 65536\njetstream {{ store_dir: store, max_file_store: {} }}\n{settings}",
            self.port, self.storage
        );
        std::fs::write(self.folder.path().join("conf"), config).unwrap();
        let mut command = Command::new("nats-server");
        self.server = Some(Lasting(
            command.args(["-c", "conf"]).current_dir(&self.folder).stderr(Stdio::null()).spawn().unwrap(),
        ));
        wait_until(|| TcpStream::connect(("127.0.0.1", self.port)).is_ok());
    }
}
