//! The providers that can be named without a table, and what is known of their models.

use std::env;

use rhizo_schemas::{
    fleet::{Api, ModelTable, Price},
    text::suggest,
};

/// Each provider's name, API, URL, the variable that replaces that, and the variables for its key.
const PROVIDERS: [(&str, Api, &str, &str, &[&str]); 5] = [
    ("anthropic", Api::Anthropic, "https://api.anthropic.com", "ANTHROPIC_BASE_URL", &["ANTHROPIC_API_KEY"]),
    (
        "gemini",
        Api::Gemini,
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        &["GEMINI_API_KEY", "GOOGLE_API_KEY"],
    ),
    ("ollama", Api::Ollama, "http://127.0.0.1:11434", "OLLAMA_HOST", &[]),
    ("openai", Api::OpenaiResponses, "https://api.openai.com/v1", "OPENAI_BASE_URL", &["OPENAI_API_KEY"]),
    ("openrouter", Api::OpenaiChat, "https://openrouter.ai/api/v1", "OPENROUTER_BASE_URL", &["OPENROUTER_API_KEY"]),
];

/// List prices on 2026-12-25, by LiteLLM 1.114.2: dollars per million tokens of input, output, cache reads and cache
/// writes. Then the window in thousands of tokens, or the size above which a prompt costs more.
const MODELS: [(&str, [f64; 4], u32); 21] = [
    ("claude-fable-5", [10.0, 50.0, 1.0, 12.5], 1000),
    ("claude-fable-5-1", [10.0, 50.0, 0.25, 12.5], 1000),
    ("claude-fable-5-2", [8.0, 40.0, 0.2, 10.0], 1000),
    ("claude-haiku-4-5", [1.0, 5.0, 0.1, 1.25], 200),
    ("claude-haiku-5-5", [0.1, 0.5, 0.01, 0.125], 100),
    ("claude-opus-4-5", [5.0, 25.0, 0.5, 6.25], 200),
    ("claude-opus-4-6 claude-opus-4-7 claude-opus-4-8 claude-opus-5", [5.0, 25.0, 0.5, 6.25], 1000),
    ("claude-opus-5-5", [4.0, 20.0, 0.2, 5.0], 1000),
    ("claude-sonnet-4-5", [3.0, 15.0, 0.3, 3.75], 200),
    ("claude-sonnet-4-6", [3.0, 15.0, 0.3, 3.75], 1000),
    ("claude-sonnet-5", [2.0, 10.0, 0.2, 2.5], 1000),
    ("claude-sonnet-5-5", [2.0, 10.0, 0.1, 2.5], 1000),
    ("gemini-3.5-flash-lite", [0.3, 2.5, 0.03, 0.3], 1048),
    ("gemini-3.6-flash gemini-3.7-flash gemini-3.8-flash", [0.75, 3.75, 0.075, 0.75], 1048),
    ("gpt-5.4", [2.5, 15.0, 0.25, 2.5], 272),
    ("gpt-5.4-mini", [0.75, 4.5, 0.075, 0.75], 272),
    ("gpt-5.5", [5.0, 30.0, 0.5, 5.0], 272),
    ("gpt-6-luna", [0.1, 0.5, 0.01, 0.125], 272),
    ("gpt-6.1-sol gpt-6.2-sol", [2.0, 10.0, 0.1, 2.5], 272),
    ("gpt-6.1-terra", [1.0, 5.0, 0.05, 1.25], 272),
    ("gpt-6.2-astra", [8.0, 40.0, 0.4, 10.0], 272),
];

/// The price and window of a well-known model, also under a name that ends in a date.
pub(crate) fn facts(name: &str) -> Option<(Price, u32)> {
    let is_date = |rest: &str| rest.starts_with("-20") && rest.chars().all(|c| c.is_ascii_digit() || c == '-');
    let is_named = |known: &str| name.strip_prefix(known).is_some_and(|rest| rest.is_empty() || is_date(rest));
    let (_, [input, output, read, write], window) =
        MODELS.iter().find(|(names, ..)| names.split_whitespace().any(is_named))?;
    Some((Price::new(*input, *output).cached(*read, *write), window * 1000))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The table that `provider/name` stands for.
pub(crate) fn table(provider_and_name: &str) -> Result<ModelTable, String> {
    let (provider, name) = provider_and_name
        .split_once('/')
        .filter(|(_, name)| !name.is_empty())
        .ok_or("write a model as `provider/name`")?;
    let unknown =
        || format!("there is no provider `{provider}`; {}", suggest(provider, PROVIDERS.map(|known| known.0)));
    let (_, api, usual, url_variable, keys) =
        PROVIDERS.into_iter().find(|known| known.0 == provider).ok_or_else(unknown)?;
    let base_url = variable(url_variable).map_or(usual.into(), |url| match (url.contains("://"), url.contains(':')) {
        (true, _) => url,
        (false, true) => format!("http://{url}"),
        (false, false) => format!("http://{url}:11434"),
    });
    Ok(ModelTable {
        api,
        base_url,
        name: name.into(),
        api_key_env: keys.iter().find(|name| variable(name).is_some()).or(keys.first()).map(|&name| name.into()),
        // Left to itself, Ollama keeps a few thousand tokens and drops the rest without a word.
        context_window: std::num::NonZero::new(32_768).filter(|_| api == Api::Ollama),
        max_output_tokens: None,
        images: (api != Api::Ollama && api != Api::OpenaiChat).then_some(true),
        reasoning: None,
        concurrency: None,
        idle_timeout: None,
        price: None,
    })
}

pub(crate) fn key(table: &ModelTable) -> Result<Option<String>, String> {
    let read = |name: &String| {
        variable(name).ok_or_else(|| format!("the environment variable {name} is not set; put the model's key in it"))
    };
    table.api_key_env.as_ref().map(read).transpose()
}
