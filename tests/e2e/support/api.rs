//! A client of the HTTP API, on a bare socket so that it can also send what a library would not.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    time::Duration,
};

use serde_json::Value;

use super::Project;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) host: String,
    pub(crate) token: String,
}

/// A server-sent event.
#[derive(Debug, Default)]
pub(crate) struct Sent {
    pub(crate) name: String,
    pub(crate) id: Option<u64>,
    pub(crate) data: Value,
}

impl Api {
    /// That of a project's running service.
    pub(crate) fn of(project: &Project) -> Self {
        let host = project.report(&["api"])["url"].as_str().unwrap().trim_start_matches("http://").into();
        Self { host, token: project.report(&["api", "token"])["token"].as_str().unwrap().into() }
    }

    /// That of the dashboard with this address.
    pub(crate) fn at(url: &str) -> Self {
        let [_, _, host, token, _] = url.split('/').collect::<Vec<_>>()[..] else { panic!("{url}") };
        Self { host: host.into(), token: token.into() }
    }

    /// HTTP/1.0, so that no reply comes in chunks.
    fn request(&self, line: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.host).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        let request = format!("{line} HTTP/1.0\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    pub(crate) fn headers(&self) -> String {
        format!("Host: {}\r\nAuthorization: Bearer {}", self.host, self.token)
    }

    /// Returns the status, and the whole response.
    pub(crate) fn raw(&self, line: &str, headers: &str, body: &str) -> (u16, String) {
        let mut response = String::new();
        self.request(line, headers, body).read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response)
    }

    #[track_caller]
    pub(crate) fn expect(&self, status: u16, line: &str, body: &str) -> Value {
        let (got, response) = self.raw(line, &self.headers(), body);
        assert_eq!(got, status, "{line}: {response}");
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.expect(200, &format!("GET /v1/{path}"), "")
    }

    #[track_caller]
    pub(crate) fn post(&self, path: &str, body: Value) -> Value {
        self.expect(200, &format!("POST /v1/{path}"), &body.to_string())
    }

    /// Returns the error's message.
    #[track_caller]
    pub(crate) fn refuses(&self, status: u16, path: &str, body: Value) -> String {
        self.expect(status, &format!("POST /v1/{path}"), &body.to_string())["error"]["message"].as_str().unwrap().into()
    }

    /// Sends a task, and returns its id.
    #[track_caller]
    pub(crate) fn send(&self, body: Value) -> String {
        self.post("tasks", body)["task"].as_str().unwrap().into()
    }

    pub(crate) fn stream(&self, query: &str, last_id: Option<u64>) -> impl Iterator<Item = Sent> + use<> {
        let resume = last_id.map(|id| format!("\r\nLast-Event-ID: {id}")).unwrap_or_default();
        let stream = self.request(&format!("GET /v1/stream?{query}"), &(self.headers() + &resume), "");
        let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
        std::iter::from_fn(move || {
            let mut sent = Sent::default();
            loop {
                match lines.next()?.split_once(": ") {
                    Some(("event", name)) => sent.name = name.into(),
                    Some(("id", id)) => sent.id = id.parse().ok(),
                    Some(("data", data)) => sent.data = serde_json::from_str(data).unwrap(),
                    None if !sent.name.is_empty() => return Some(sent),
                    _ => {}
                }
            }
        })
    }
}
