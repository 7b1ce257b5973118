//! The providers that can be named as `provider/name`, and what their own SDKs read from the environment.

use std::env;

use reqwest::Url;
use rhizo_schemas::{fleet::Api, text::suggest};

/// Who runs an endpoint. Those that share an API still differ in what they take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vendor {
    Anthropic,
    DeepSeek,
    Gemini,
    Groq,
    LmStudio,
    Mistral,
    Ollama,
    OpenAi,
    OpenRouter,
    Xai,
    Other,
}

impl Vendor {
    pub(super) fn name(self) -> &'static str {
        PROVIDERS.iter().find(|provider| provider.vendor == self).map_or("", |provider| provider.name)
    }

    /// The hosted provider that a URL belongs to.
    pub(super) fn at(url: &Url) -> Option<Self> {
        let is_there = |provider: &&Provider| {
            provider.needs_key && Url::parse(provider.url).is_ok_and(|own| own.host() == url.host())
        };
        PROVIDERS.iter().find(is_there).map(|provider| provider.vendor)
    }

    /// Whether it may be llama.cpp or a server like it, which turns each schema into a grammar.
    pub(super) fn may_be_local(self) -> bool {
        matches!(self, Self::LmStudio | Self::Ollama | Self::Other)
    }
}

pub(crate) struct Provider {
    pub(crate) vendor: Vendor,
    name: &'static str,
    pub(crate) api: Api,
    url: &'static str,
    /// The variable that replaces `url`.
    url_variable: &'static str,
    /// The variables for its key. The first that is set wins.
    keys: &'static [&'static str],
    pub(crate) needs_key: bool,
}

const fn hosted(
    vendor: Vendor,
    name: &'static str,
    api: Api,
    url: &'static str,
    url_variable: &'static str,
    keys: &'static [&'static str],
) -> Provider {
    Provider { vendor, name, api, url, url_variable, keys, needs_key: true }
}

/// This key goes as a bearer token, for gateways.
pub(super) const ANTHROPIC_TOKEN: &str = "ANTHROPIC_AUTH_TOKEN";

#[rustfmt::skip]
static PROVIDERS: [Provider; 10] = [
    hosted(Vendor::Anthropic, "anthropic", Api::Anthropic, "https://api.anthropic.com", "ANTHROPIC_BASE_URL", &["ANTHROPIC_API_KEY", ANTHROPIC_TOKEN]),
    hosted(Vendor::DeepSeek, "deepseek", Api::OpenaiChat, "https://api.deepseek.com", "DEEPSEEK_BASE_URL", &["DEEPSEEK_API_KEY"]),
    hosted(Vendor::Gemini, "gemini", Api::Gemini, "https://generativelanguage.googleapis.com", "GOOGLE_GEMINI_BASE_URL", &["GEMINI_API_KEY", "GOOGLE_API_KEY"]),
    hosted(Vendor::Groq, "groq", Api::OpenaiChat, "https://api.groq.com/openai/v1", "GROQ_BASE_URL", &["GROQ_API_KEY"]),
    hosted(Vendor::Mistral, "mistral", Api::OpenaiChat, "https://api.mistral.ai/v1", "MISTRAL_BASE_URL", &["MISTRAL_API_KEY"]),
    hosted(Vendor::OpenAi, "openai", Api::OpenaiResponses, "https://api.openai.com/v1", "OPENAI_BASE_URL", &["OPENAI_API_KEY"]),
    hosted(Vendor::OpenRouter, "openrouter", Api::OpenaiChat, "https://openrouter.ai/api/v1", "OPENROUTER_BASE_URL", &["OPENROUTER_API_KEY"]),
    hosted(Vendor::Xai, "xai", Api::OpenaiChat, "https://api.x.ai/v1", "XAI_BASE_URL", &["XAI_API_KEY"]),
    Provider { vendor: Vendor::LmStudio, name: "lmstudio", api: Api::OpenaiChat, url: "http://127.0.0.1:1234/v1", url_variable: "LM_STUDIO_BASE_URL", keys: &["LM_STUDIO_API_KEY"], needs_key: false },
    Provider { vendor: Vendor::Ollama, name: "ollama", api: Api::Ollama, url: "http://127.0.0.1:11434", url_variable: "OLLAMA_HOST", keys: &[], needs_key: false },
];

pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Provider {
    /// The provider and the model's name there.
    pub(crate) fn of(provider_and_name: &str) -> Result<(&'static Self, &str), String> {
        let Some((provider, name)) = provider_and_name.split_once('/').filter(|(_, name)| !name.is_empty()) else {
            return Err("write a model as `provider/name`".into());
        };
        match PROVIDERS.iter().find(|known| known.name == provider) {
            Some(known) => Ok((known, name)),
            None => Err(format!(
                "there is no provider `{provider}`; {}",
                suggest(provider, PROVIDERS.iter().map(|it| it.name))
            )),
        }
    }

    pub(crate) fn base_url(&self) -> String {
        let Some(mut url) = variable(self.url_variable) else { return self.url.into() };
        if !url.contains("://") {
            let port = if url.contains(':') || self.vendor != Vendor::Ollama { "" } else { ":11434" };
            url = format!("http://{url}{port}");
        }
        // These vendors' own clients take a bare host.
        let path = match self.vendor {
            Vendor::Groq => "/openai/v1",
            Vendor::LmStudio | Vendor::Mistral | Vendor::Xai => "/v1",
            _ => "",
        };
        if Url::parse(&url).is_ok_and(|it| it.path() == "/") {
            format!("{}{path}", url.trim_end_matches('/'))
        } else {
            url
        }
    }

    /// The variable that holds its key, or should.
    pub(crate) fn key_variable(&self) -> Option<&'static str> {
        let set = self.keys.iter().find(|name| variable(name).is_some());
        if self.needs_key { set.or(self.keys.first()).copied() } else { set.copied() }
    }

    /// The headers that the environment adds. Of two with one name, the later wins.
    pub(super) fn headers(&self) -> Vec<(String, String)> {
        let (single, list): (&[_], _) = match self.vendor {
            Vendor::Anthropic => (&[], "ANTHROPIC_CUSTOM_HEADERS"),
            Vendor::OpenAi => (
                &[("OpenAI-Organization", "OPENAI_ORG_ID"), ("OpenAI-Project", "OPENAI_PROJECT_ID")],
                "OPENAI_CUSTOM_HEADERS",
            ),
            _ => return Vec::new(),
        };
        let mut headers: Vec<_> =
            single.iter().filter_map(|(header, name)| Some(((*header).to_owned(), variable(name)?))).collect();
        for (name, value) in variable(list).unwrap_or_default().lines().filter_map(|line| line.split_once(':')) {
            headers.push((name.trim().into(), value.trim().into()));
        }
        headers
    }
}
