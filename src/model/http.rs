//! A model behind an HTTP API: its settings, and the sending of one request.

use std::{
    sync::{Mutex, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use reqwest::{
    Client, Url,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use rhizo_actors::{
    Agent,
    ports::{Model, ModelError, ModelInfo, ModelRequest, ModelResponse, Piece},
};
use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{Api, Price, Reasoning},
};
use serde_json::{Value, json};

use super::{
    catalogue::{self, Known},
    concessions::{Concessions, Habits},
    dialects::{self, Ask, Dialect, Reading},
    providers::{ANTHROPIC_TOKEN, Provider, Vendor, variable},
    stream::{self, Break, Watchdog},
};
use crate::{
    net::{self, innermost},
    system::lock,
};

/// What a faster or regional tier is taken to cost, in list prices. Few cost more.
const TIER_FACTOR: f64 = 3.0;

/// Fields that the runtime must set itself, to keep a conversation whole and within its budget.
const RESERVED_FIELDS: [&str; 11] = [
    "/contents",
    "/generationConfig/maxOutputTokens",
    "/input",
    "/max_completion_tokens",
    "/max_output_tokens",
    "/max_tokens",
    "/messages",
    "/model",
    "/options/num_predict",
    "/stream",
    "/tools",
];

/// A model behind one of the [APIs](Api) that Rhizo speaks.
///
/// A model that is in the catalogue comes with its price, its window and its limit on output.
///
/// ```no_run
/// use rhizo::model::{HttpModel, Reasoning};
///
/// # fn main() -> Result<(), rhizo::Error> {
/// let lead = HttpModel::named("anthropic/claude-sonnet-5-5")?
///     .agent("lead")
///     .fallback(HttpModel::named("openai/gpt-6.2-sol")?.reasoning(Reasoning::High));
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct HttpModel {
    dialect: &'static dyn Dialect,
    vendor: Vendor,
    known: Option<Known>,
    /// Whether its price is still the catalogue's, which is for the usual tier of service.
    has_list_price: bool,
    url: Url,
    name: String,
    pub(crate) info: ModelInfo,
    key: Option<String>,
    headers: HeaderMap,
    /// The key, and whatever else came from the environment.
    pub(crate) secrets: Vec<String>,
    /// Why no request can be made, in a command that may never need one: the setting at fault, and the problem.
    pub(crate) missing: Option<(&'static str, String)>,
    body: Value,
    temperature: Option<f64>,
    concurrency: u32,
    idle_timeout: Duration,
    habits: Mutex<Habits>,
    /// Built on first use, since that reads the system's certificates.
    client: OnceLock<Result<Client, String>>,
}

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidConfig, message)
}

impl HttpModel {
    /// The model `name` at a URL such as `http://127.0.0.1:11434/v1`.
    pub fn new(api: Api, base_url: &str, name: impl Into<String>) -> Result<Self, Error> {
        Self::at(None, api, base_url, &name.into())
    }

    /// Such as `anthropic/NAME`, `openai/NAME`, `gemini/NAME` or `ollama/NAME`, with the key from the provider's usual variable.
    pub fn named(provider_and_name: &str) -> Result<Self, Error> {
        let (provider, name) = Provider::of(provider_and_name).map_err(invalid)?;
        let mut model = Self::at(Some(provider), provider.api, &provider.base_url(), name)?;
        model.info.name = Some(provider_and_name.into());
        if let Some(variable) = provider.key_variable() {
            model = model.api_key_from(variable);
        }
        model.missing.take().map_or(Ok(model), |(_, problem)| Err(invalid(problem)))
    }

    /// `provider` is the one that the model was named by, if any. Only then do its variables add headers.
    pub(crate) fn at(provider: Option<&Provider>, api: Api, base_url: &str, name: &str) -> Result<Self, Error> {
        let parsed = Url::parse(base_url.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = parsed.ok_or(invalid("it must be an http or https URL, such as http://127.0.0.1:11434/v1"))?;
        let named = provider.map(|provider| provider.vendor).or(Vendor::at(&url));
        let named = if api == Api::Ollama { Some(Vendor::Ollama) } else { named };
        let known = named.map_or_else(|| catalogue::find_closed(name), |vendor| catalogue::find(vendor, name));
        let vendor = named.unwrap_or(Vendor::Other);
        let mut info = known.map_or_else(|| catalogue::unlisted(vendor, name, &url), Known::info);
        if vendor == Vendor::OpenRouter && name.ends_with(":free") {
            info.tariffs = vec![Price::new(0.0, 0.0).into()];
        }
        info.name = Some(name.into());
        let dialect = dialects::of(api);
        dialect.locate(&mut url, name);
        let mut model = Self {
            dialect,
            vendor,
            known,
            has_list_price: known.is_some(),
            url,
            name: name.into(),
            info,
            key: None,
            headers: HeaderMap::new(),
            secrets: Vec::new(),
            missing: None,
            body: json!({}),
            temperature: None,
            concurrency: 8,
            // A local model on a small machine can take minutes over a prompt.
            idle_timeout: Duration::from_secs(600),
            habits: Mutex::default(),
            client: OnceLock::new(),
        };
        for (name, value) in provider.map(Provider::headers).unwrap_or_default() {
            match model.insert_header(&name, &value) {
                Ok(()) => model.secrets.push(value),
                Err(error) => {
                    model.missing = Some(("headers", format!("in the environment's custom headers, {}", error.message)))
                }
            }
        }
        Ok(model)
    }

    /// Sends this key, in the way of its API.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        let key = key.into();
        self.secrets.push(key.clone());
        Self { key: Some(key), ..self }
    }

    /// Takes its key from this variable. If that is not set, `missing` says so.
    pub(crate) fn api_key_from(mut self, name: &str) -> Self {
        let Some(key) = variable(name) else {
            self.missing =
                Some(("api_key_env", format!("the environment variable {name} is not set; put the model's key in it")));
            return self;
        };
        let Ok(mut bearer) = HeaderValue::from_str(&format!("Bearer {key}")) else {
            self.missing =
                Some(("api_key_env", format!("the environment variable {name} holds a character that no key has")));
            return self;
        };
        if name != ANTHROPIC_TOKEN {
            return self.api_key(key);
        }
        bearer.set_sensitive(true);
        self.headers.entry("authorization").or_insert(bearer);
        self.secrets.push(key);
        self
    }

    /// Adds a header to each request, in place of any of that name. Give a secret value to `Fleet::secret` too.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self, Error> {
        self.insert_header(name, value)?;
        Ok(self)
    }

    fn insert_header(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let header =
            HeaderName::try_from(name).map_err(|_| invalid(format!("{name:?} cannot be the name of a header")))?;
        let mut value = HeaderValue::from_str(value.trim()).map_err(|_| {
            invalid(format!("the value of the header {name:?} holds a line break or a control character"))
        })?;
        value.set_sensitive(true);
        self.headers.insert(header, value);
        Ok(())
    }

    /// Merges these fields into each request's JSON. The conversation, the tools and the cap on output cannot be among them.
    pub fn body(mut self, fields: Value) -> Result<Self, Error> {
        if !fields.is_object() {
            return Err(invalid("a request's extra fields must be a JSON object"));
        }
        if let Some(field) = RESERVED_FIELDS.into_iter().find(|field| fields.pointer(field).is_some()) {
            let field = field[1..].replace('/', ".");
            let is_cap = field.to_lowercase().ends_with("tokens") || field.ends_with("predict");
            return Err(invalid(format!(
                "Rhizo sets `{field}` itself{}",
                if is_cap { "; use `max_output_tokens`" } else { "" }
            )));
        }
        merge(&mut self.body, &fields);
        let tiers = ["inference_geo", "serviceTier", "service_tier", "speed"].map(|key| fields[key].as_str());
        let is_usual = |tier: &&str| ["auto", "default", "global", "standard", "standard_only"].contains(tier);
        if let Some(tier) = tiers.into_iter().flatten().find(|tier| !is_usual(tier))
            && self.has_list_price
        {
            let factor = if tier == "flex" { 1.0 } else { TIER_FACTOR };
            self.info.tariffs.iter_mut().for_each(|tariff| tariff.price = tariff.price.times(factor));
            self.info.is_price_assumed = true;
            self.has_list_price = false;
        }
        Ok(self)
    }

    /// How freely it samples. Default: as its provider sees fit. Many reasoning models refuse any other.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// How hard it thinks, unless its agent says.
    pub fn reasoning(mut self, reasoning: Reasoning) -> Self {
        self.info.reasoning = Some(reasoning);
        self
    }

    /// What it costs, in place of the catalogue's price.
    pub fn price(mut self, price: Price) -> Self {
        self.info.tariffs = vec![price.into()];
        self.info.is_price_assumed = false;
        self.has_list_price = false;
        self
    }

    /// The tokens that it can attend to.
    pub fn context_window(mut self, tokens: u32) -> Self {
        self.info.context_window = Some(tokens);
        self
    }

    /// The most tokens of one response.
    pub fn max_output_tokens(mut self, tokens: u32) -> Self {
        self.info.max_output_tokens = Some(tokens.max(1));
        self
    }

    /// The requests that the whole fleet may have at this host at once. Default 8.
    pub fn concurrency(self, concurrency: u32) -> Self {
        Self { concurrency, ..self }
    }

    /// The longest silence before a request is tried again. Keep-alives count as silence. Default 10 minutes.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// An agent that it drives.
    pub fn agent(self, name: impl Into<String>) -> Agent {
        Agent::model(name, self)
    }

    /// Whether its charges rest on a price that is only assumed. OpenRouter says what it has billed.
    #[cfg(feature = "cli")]
    pub(crate) fn is_charged_by_guess(&self) -> bool {
        self.info.is_price_assumed && self.vendor != Vendor::OpenRouter
    }

    fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    async fn exchange(&self, client: &Client, ask: &Ask<'_>, reading: &mut Reading) -> Result<(), Break> {
        let mut body = self.dialect.body(ask);
        merge(&mut body, &self.body);
        let post = self.dialect.authorise(client.post(self.url.clone()).json(&body), self.key.as_deref());
        let response = Watchdog::new(self.idle_timeout).over(post.headers(self.headers.clone()).send()).await?;
        stream::read(response, self.idle_timeout, self.dialect, reading).await
    }

    /// A request counts as billed only if the model has generated something.
    fn failure(&self, broken: Break, reading: &Reading) -> ModelError {
        let is_spoilt = matches!(&broken, Break::Refused(refusal) if refusal.is_spoilt());
        let mut error = match broken {
            Break::Refused(refusal) => refusal.into_error(&self.secrets),
            Break::Connection(error) if error.is_connect() || error.is_builder() => self.not_connected(error),
            Break::Connection(error) => {
                ModelError::temporary(format!("{} broke off: {}", self.origin(), innermost(&error.without_url())))
            }
            Break::Silence(time) => ModelError::temporary(format!("{} was silent for {time}", self.origin())),
            Break::Malformed(error) => error,
        };
        error.accepted = reading.has_generated || is_spoilt;
        if error.accepted {
            error.tokens = reading.final_count();
        }
        error
    }

    fn not_connected(&self, error: reqwest::Error) -> ModelError {
        let is_unsendable = error.is_builder();
        let reason = innermost(&error.without_url());
        let mut error = ModelError::temporary(format!("{} cannot be reached: {reason}", self.origin()));
        error.unreachable = true;
        // Such as one signed by an authority that this machine does not know.
        error.temporary = !is_unsendable && !reason.contains("certificate");
        error
    }
}

/// Objects are merged key by key, and anything else is replaced.
fn merge(body: &mut Value, fields: &Value) {
    match (body.as_object_mut(), fields.as_object()) {
        (Some(body), Some(fields)) => {
            for (key, value) in fields {
                merge(body.entry(key).or_insert(Value::Null), value);
            }
        }
        _ => *body = fields.clone(),
    }
}

#[async_trait]
impl Model for HttpModel {
    async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
        if let Some((_, problem)) = &self.missing {
            return Err(ModelError::permanent(problem));
        }
        let client =
            self.client.get_or_init(|| net::build(net::client(&self.url))).as_ref().map_err(ModelError::permanent)?;
        let mut ask = Ask {
            model: &self.name,
            vendor: self.vendor,
            known: self.known,
            temperature: self.temperature,
            request,
            concessions: Concessions { habits: *lock(&self.habits), ..Concessions::default() },
        };
        request.progress.report(Piece::Sent);
        loop {
            let mut reading = Reading::new(self.vendor, request.progress.clone());
            let mut exchanged = self.exchange(client, &ask, &mut reading).await;
            if exchanged.is_ok() {
                self.dialect.close(&mut reading);
                if reading.end.is_none() {
                    exchanged = Err(ModelError::temporary("its stream ended before the response did").into());
                }
            }
            let Err(broken) = exchanged else {
                *lock(&self.habits) = ask.concessions.habits;
                return reading.finish(self.dialect, &ask);
            };
            let concessions = match &broken {
                Break::Refused(refusal) if !reading.has_generated => ask.concessions.after(refusal, ask.cap()),
                _ => None,
            };
            // A concession that changes nothing would only repeat the request.
            let sent = self.dialect.body(&ask);
            ask.concessions = concessions.unwrap_or(ask.concessions);
            if concessions.is_none() || self.dialect.body(&ask) == sent {
                return Err(self.failure(broken, &reading));
            }
        }
    }

    fn info(&self) -> ModelInfo {
        self.info.clone()
    }

    fn secrets(&self) -> Vec<String> {
        self.secrets.clone()
    }

    fn provider(&self) -> Option<(String, u32)> {
        Some((self.origin(), self.concurrency))
    }

    fn identity(&self) -> Option<(String, String)> {
        let provider = match self.vendor {
            Vendor::Gemini => "gcp.gemini",
            Vendor::Mistral => "mistral_ai",
            Vendor::Xai => "x_ai",
            Vendor::Other => self.url.host_str().unwrap_or_default(),
            vendor => vendor.name(),
        };
        Some((provider.into(), self.name.clone()))
    }
}

impl std::fmt::Debug for HttpModel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HttpModel").field("name", &self.name).finish_non_exhaustive()
    }
}
