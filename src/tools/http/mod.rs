//! The `http` module. Each address is checked as it is connected to, and each redirect as a request of its own.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use reqwest::{
    Client, Method, Response, Url,
    dns::{Addrs, Name, Resolve, Resolving},
    header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, LOCATION},
};
use rhizo_actors::{CallContext, Module, Tool};
use rhizo_schemas::{Error, ErrorCode, fleet::Access, text::clip};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{hosts::Policy, page::Page};
use crate::net::{self, innermost};
use crate::system::lock;

const MAX_REDIRECTS: usize = 5;
const MAX_HEADER_BYTES: usize = 16 * 1024;
const MAX_CLIENTS: usize = 16;

/// These say where a request goes or where it ends, so a script must not set them.
const OWN_HEADERS: [&str; 5] = ["connection", "content-length", "host", "transfer-encoding", "upgrade"];

/// What `http.request` may reach, and how much it may take. By default it reaches nothing.
#[derive(Clone, Debug)]
#[must_use]
pub struct HttpAccess {
    allow: Vec<String>,
    timeout: Duration,
    max_size: u64,
}

impl Default for HttpAccess {
    fn default() -> Self {
        Self { allow: Vec::new(), timeout: Duration::from_secs(30), max_size: 512 * 1024 }
    }
}

impl HttpAccess {
    /// Allows hosts such as `example.com`, `*.example.com` or `*`, and addresses such as `10.0.0.0/8`.
    ///
    /// A host or a single address may have a port. A private, loopback or link-local address is reached only if
    /// it is listed itself, or through `localhost`.
    pub fn to(hosts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { allow: hosts.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// The longest that a request may take, with its redirects. Default 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The bytes that are read of a response's body: by default 512 KiB, and at most 1 MiB.
    pub fn max_size(self, max_size: u64) -> Self {
        Self { max_size, ..self }
    }

    /// The error names the setting that is wrong, and says why.
    pub(crate) fn module(&self) -> Result<Module, (&'static str, String)> {
        if self.max_size > 1 << 20 {
            return Err(("max_size", "must be at most 1MiB".into()));
        }
        let policy =
            Arc::new(Policy::parse(&self.allow, "`allow` under [http]").map_err(|problem| ("allow", problem))?);
        let http = Arc::new(Http { policy, max_size: self.max_size as usize, clients: Mutex::default() });
        let request = move |call: CallContext, input| {
            let http = http.clone();
            async move {
                tokio::select! {
                    reply = http.request(input, &call) => reply,
                    () = call.cancelled() => Err(Error::new(ErrorCode::Cancelled, "the request was cancelled")),
                }
            }
        };
        let description = "Send an HTTP request. Any status resolves, so check it. Methods other than GET and HEAD need a write grant.";
        let tool = Tool::new("request", description, request).returns::<Reply>().read_only().timeout(self.timeout);
        let tool = tool.for_readers("Send an HTTP GET or HEAD request. Any status resolves, so check it.", "body");
        Ok(Module::new("http").tool(tool.plain(|_, reply| show_reply(reply))))
    }
}

/// A response much as it was sent.
fn show_reply(reply: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut shown = format!("{} from {}\n", reply["status"], text(&reply["url"]));
    for (name, value) in reply["headers"].as_object().into_iter().flatten() {
        shown += &format!("{name}: {}\n", text(value));
    }
    let cut = if reply["truncated"] == true { "\n[the rest is cut]" } else { "" };
    format!("{shown}\n{}{cut}", text(&reply["text"]))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HttpInput {
    url: String,
    /// Default GET
    method: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    body: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Reply {
    status: u16,
    /// After any redirects
    url: String,
    headers: BTreeMap<String, String>,
    text: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    truncated: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    lossy: bool,
}

struct Http {
    policy: Arc<Policy>,
    max_size: usize,
    /// By port and use of TLS. A resolver is not told the port, so each has its own.
    clients: Mutex<BTreeMap<(u16, bool), Client>>,
}

impl Http {
    async fn request(
        &self,
        HttpInput { url, method, headers, mut body }: HttpInput,
        call: &CallContext,
    ) -> Result<Reply, Error> {
        let mut url = Url::parse(url.trim()).map_err(|error| invalid(format!("`url` is not a URL: {error}")))?;
        let mut method: Method = method
            .as_deref()
            .unwrap_or("GET")
            .to_uppercase()
            .parse()
            .map_err(|_| invalid("`method` is not a method".into()))?;
        let mut headers = header_map(headers.unwrap_or_default())?;
        if method == Method::CONNECT {
            return Err(invalid("`method` cannot be CONNECT".into()));
        }
        if call.granted() < Access::Write && ![Method::GET, Method::HEAD].contains(&method) {
            return Err(
                Error::new(ErrorCode::Denied, format!("{method} takes the grant `http = \"write\"`")).ran(false)
            );
        }
        for hop in 0..=MAX_REDIRECTS {
            let denied = |reason: &String| match hop {
                0 => Error::new(ErrorCode::Denied, reason).ran(false),
                _ => Error::new(ErrorCode::Denied, format!("the request was redirected, and {reason}")).ran(true),
            };
            let port = self.policy.check_url(&url).map_err(|reason| denied(&reason))?;
            let request = self.client(port, &url)?.request(method.clone(), url.clone()).headers(headers.clone());
            let sent = body.iter().fold(request, |request, body| request.body(body.clone())).send().await;
            let response = sent.map_err(|error| match refusal_in(&error) {
                Some(Refused(reason)) => denied(reason),
                None => failed(&url, &error).ran(hop > 0 || !error.is_connect()),
            })?;
            let status = response.status().as_u16();
            let location = response.headers().get(LOCATION).filter(|_| matches!(status, 301..=303 | 307 | 308));
            let Some(next) = location.and_then(|location| url.join(str::from_utf8(location.as_bytes()).ok()?).ok())
            else {
                return self.read(response, call.max_result_bytes()).await;
            };
            if status == 303 && method != Method::HEAD || status < 303 && method == Method::POST {
                method = Method::GET;
                body = None;
            }
            // Any other header may be a credential that was meant for the first host alone.
            if next.origin() != url.origin() {
                headers = headers.remove(CONTENT_TYPE).map(|kind| (CONTENT_TYPE, kind)).into_iter().collect();
            }
            url = next;
        }
        Err(Error::failed(format!("the request was redirected more than {MAX_REDIRECTS} times")))
    }

    fn client(&self, port: u16, url: &Url) -> Result<Client, Error> {
        let mut clients = lock(&self.clients);
        let key = (port, url.scheme() == "https");
        if let Some(client) = clients.get(&key) {
            return Ok(client.clone());
        }
        // A proxy would resolve names itself, out of the policy's sight.
        let builder = net::client(url).no_proxy().dns_resolver(Resolver { policy: self.policy.clone(), port });
        let client = net::build(builder).map_err(|problem| Error::failed(problem).ran(false))?;
        if clients.len() == MAX_CLIENTS {
            clients.clear();
        }
        Ok(clients.entry(key).or_insert(client).clone())
    }

    async fn read(&self, mut response: Response, whole: usize) -> Result<Reply, Error> {
        let mut headers = BTreeMap::<String, String>::new();
        let mut room = MAX_HEADER_BYTES.min(whole / 8);
        let mut truncated = false;
        for (name, value) in response.headers() {
            let Some(left) = room.checked_sub(name.as_str().len() + value.len() + 6) else {
                truncated = true;
                continue;
            };
            let all = headers.entry(name.to_string()).or_default();
            let value = String::from_utf8_lossy(value.as_bytes());
            all.extend([if all.is_empty() { "" } else { ", " }, &value]);
            room = left;
        }
        let url = response.url().clone();
        let mut bytes = Vec::new();
        while bytes.len() <= self.max_size
            && let Some(chunk) = response.chunk().await.map_err(|error| failed(&url, &error))?
        {
            bytes.extend(chunk);
        }
        let for_text = whole.saturating_sub(serde_json::json!([&headers, url.as_str()]).to_string().len() + 128);
        let Page { text, used, lossy } =
            Page::decode(&bytes[..bytes.len().min(self.max_size)], bytes.len() > self.max_size, for_text);
        let status = response.status().as_u16();
        let url = clip(url.as_str(), 8192).into_owned();
        Ok(Reply { status, url, headers, text, truncated: truncated || used < bytes.len(), lossy })
    }
}

fn header_map(headers: BTreeMap<String, String>) -> Result<HeaderMap, Error> {
    let header = |(name, value): (String, String)| {
        let parsed = HeaderName::try_from(&name).ok().filter(|name| !OWN_HEADERS.contains(&name.as_str()));
        parsed
            .zip(HeaderValue::try_from(value).ok())
            .ok_or_else(|| invalid(format!("the header {:?} cannot be set to that", clip(&name, 80))))
    };
    headers.into_iter().map(header).collect()
}

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidInput, message).ran(false)
}

fn failed(url: &Url, error: &reqwest::Error) -> Error {
    Error::failed(format!("{}: {}", url.origin().ascii_serialization(), innermost(error)))
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refused(String);

fn refusal_in<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a Refused> {
    error.downcast_ref().or_else(|| refusal_in(error.source()?))
}

/// Gives the client only addresses that the policy allows, so what was checked is what is connected to.
struct Resolver {
    policy: Arc<Policy>,
    port: u16,
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let policy = self.policy.clone();
        let port = self.port;
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), port)).await?.collect();
            let allowed = policy.allowed_of(name.as_str(), found).map_err(Refused)?;
            Ok(Box::new(allowed.into_iter()) as Addrs)
        })
    }
}
