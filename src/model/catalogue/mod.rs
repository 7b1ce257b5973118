//! What is known of hosted models: prices, windows and limits. `update.py` generates the data.

use std::{
    collections::BTreeMap,
    sync::LazyLock,
    time::{Duration, UNIX_EPOCH},
};

use reqwest::Url;
use rhizo_actors::ports::{ModelInfo, Tariff};
use rhizo_schemas::{
    Timestamp,
    fleet::{Price, Reasoning},
};
use serde::{Deserialize, Deserializer};

use super::providers::Vendor;

/// Left to itself, Ollama keeps a few thousand tokens.
const OLLAMA_WINDOW: u32 = 32_768;

#[derive(Default, Deserialize)]
struct Catalogue {
    /// By `provider/name`.
    models: BTreeMap<String, Entry>,
}

// A test reads the same text, so this cannot fail.
static CATALOGUE: LazyLock<Catalogue> =
    LazyLock::new(|| serde_json::from_str(include_str!("models.json")).unwrap_or_default());

#[derive(Deserialize)]
pub(super) struct Entry {
    window: u32,
    output: Option<u32>,
    #[serde(default)]
    images: bool,
    /// The levels of reasoning that the model takes, if they are known.
    pub(super) efforts: Option<Vec<Reasoning>>,
    /// Whether a Claude model thinks without being asked to.
    #[serde(default)]
    pub(super) thinks: bool,
    prices: Vec<ListPrice>,
}

#[derive(Deserialize)]
struct ListPrice {
    #[serde(default, deserialize_with = "moment")]
    from: Timestamp,
    /// The size above which a prompt has this price.
    above: Option<u32>,
    /// Input, output, cache reads, cache writes, and cache writes for an hour.
    rates: [f64; 5],
}

fn moment<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    let time = humantime::parse_rfc3339(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
    Ok(Timestamp::default() + time.duration_since(UNIX_EPOCH).unwrap_or(Duration::ZERO))
}

/// A model's entry, or that of its nearest relative.
#[derive(Clone, Copy)]
pub(super) struct Known {
    pub(super) vendor: Vendor,
    pub(super) entry: &'static Entry,
    is_exact: bool,
}

impl Known {
    pub(super) fn info(self) -> ModelInfo {
        let Entry { window, output, images, prices, .. } = self.entry;
        let mut info = ModelInfo::default();
        for ListPrice { from, above, rates: [input, output, read, write, write_1h] } in prices {
            let mut tariff = Tariff::from(Price::new(*input, *output).cached(*read, *write));
            tariff.price.cache_write_1h = *write_1h;
            tariff.from = *from;
            tariff.least_prompt = above.map_or(0, |above| u64::from(above) + 1);
            info.tariffs.push(tariff);
        }
        info.is_price_assumed = !self.is_exact;
        // By default a conversation is summarised before it reaches a dearer rate.
        info.context_window = prices.iter().filter_map(|price| price.above).chain([*window]).min();
        info.output_limit = *output;
        info.images = *images;
        info
    }
}

/// Finds a model of this vendor.
pub(super) fn find(vendor: Vendor, name: &str) -> Option<Known> {
    let exact = exact(vendor, name);
    if vendor != Vendor::OpenRouter {
        return exact.or_else(|| relative(vendor, name));
    }
    // OpenRouter sells other vendors' models at about their own prices.
    exact.or_else(|| {
        let (maker, name) = name.split(':').next()?.trim_start_matches('~').split_once('/')?;
        let found = match maker {
            "anthropic" => find(Vendor::Anthropic, &name.replace('.', "-")),
            "google" => find(Vendor::Gemini, name),
            "openai" => find(Vendor::OpenAi, name),
            "x-ai" => find(Vendor::Xai, name),
            _ => None,
        };
        Some(Known { is_exact: false, ..found? })
    })
}

/// Finds a model at an endpoint of no known vendor, such as a gateway. Only one that nobody can run locally counts.
pub(super) fn find_closed(name: &str) -> Option<Known> {
    [Vendor::Anthropic, Vendor::OpenAi, Vendor::Gemini, Vendor::Xai]
        .into_iter()
        .find_map(|vendor| find(vendor, name))
        .filter(|_| !name.starts_with("gemma") && !name.starts_with("gpt-oss"))
}

/// What is known of a model that the catalogue lacks.
pub(super) fn unlisted(vendor: Vendor, name: &str, url: &Url) -> ModelInfo {
    let mut info = ModelInfo::default();
    let is_cloud = vendor == Vendor::Ollama
        && (name.ends_with("-cloud") || name.ends_with(":cloud") || url.host_str() == Some("ollama.com"));
    if is_cloud || vendor == Vendor::OpenRouter {
        // Dearer than any model with open weights, so that a budget errs on the safe side.
        info.tariffs = vec![Price::new(3.0, 15.0).into()];
        info.is_price_assumed = true;
    } else if matches!(vendor, Vendor::LmStudio | Vendor::Ollama) {
        info.tariffs = vec![Price::new(0.0, 0.0).into()];
    }
    if vendor == Vendor::Ollama {
        info.context_window = Some(OLLAMA_WINDOW);
    }
    info.images = matches!(vendor, Vendor::Anthropic | Vendor::Gemini | Vendor::OpenAi);
    info
}

fn exact(vendor: Vendor, name: &str) -> Option<Known> {
    let listed = |name: &str| CATALOGUE.models.get(&format!("{}/{name}", vendor.name()));
    let entry = listed(name).or_else(|| listed(undated(name)))?;
    Some(Known { vendor, entry, is_exact: true })
}

fn undated(name: &str) -> &str {
    match name.split_once("-20") {
        Some((stem, date)) if date.len() >= 6 && date.chars().all(|it| it.is_ascii_digit() || it == '-') => stem,
        _ => name,
    }
}

/// For a version that is newer than the catalogue: the latest earlier version of the same family.
fn relative(vendor: Vendor, name: &str) -> Option<Known> {
    let (family, version) = family_and_version(name);
    let prefix = format!("{}/", vendor.name());
    let of_vendor = CATALOGUE.models.iter().filter_map(|(id, entry)| Some((id.strip_prefix(&prefix)?, entry)));
    let members = of_vendor.map(|(name, entry)| (family_and_version(name), entry)).filter(|((it, _), _)| *it == family);
    let ((_, latest), entry) = members.max_by_key(|((_, version), _)| version.clone())?;
    if latest.is_empty() || latest >= version { None } else { Some(Known { vendor, entry, is_exact: false }) }
}

/// `["claude", "sonnet"]` and `[5, 6]` for `claude-sonnet-5-6`.
fn family_and_version(name: &str) -> (Vec<&str>, Vec<u32>) {
    let mut family = Vec::new();
    let mut version = Vec::new();
    for part in undated(name).split(['-', '.']) {
        match part.parse() {
            Ok(number) => version.push(number),
            Err(_) => family.push(part),
        }
    }
    (family, version)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn input_price(info: &ModelInfo, at: &str, prompt: u64) -> f64 {
        let at = moment(serde_json::Value::from(at)).unwrap();
        info.price(at, prompt).unwrap().input
    }

    #[test]
    fn every_entry_has_a_window_and_a_price_for_any_request() {
        let catalogue: Catalogue = serde_json::from_str(include_str!("models.json")).unwrap();
        assert!(catalogue.models.len() > 100);
        for (id, entry) in &CATALOGUE.models {
            let info = Known { vendor: Vendor::Other, entry, is_exact: true }.info();
            assert!(info.context_window > Some(1000) && info.price(Timestamp::default(), 0).is_some(), "{id}");
        }
    }

    #[test]
    fn a_price_is_that_of_the_day_and_of_the_prompts_size() {
        let flash = find(Vendor::Gemini, "gemini-3.8-flash").unwrap().info();
        assert_eq!(input_price(&flash, "2027-01-01T00:00:00Z", 1000), 1.5);
        let sol = find(Vendor::OpenAi, "gpt-6.2-sol").unwrap().info();
        let at = "2026-12-30T00:00:00Z";
        assert_eq!([input_price(&sol, at, 272_000), input_price(&sol, at, 272_001)], [2.0, 4.0]);
        assert_eq!(sol.context_window, Some(272_000));
    }

    #[test]
    fn only_a_later_version_of_a_known_family_borrows_its_facts() {
        let is_exact = |vendor, name| find(vendor, name).map(|known| known.is_exact);
        assert_eq!(is_exact(Vendor::Anthropic, "claude-sonnet-5-5-20260901"), Some(true));
        assert_eq!(is_exact(Vendor::Anthropic, "claude-sonnet-9-1"), Some(false));
        assert_eq!(is_exact(Vendor::OpenRouter, "anthropic/claude-sonnet-5.5:nitro"), Some(false));
        assert_eq!(is_exact(Vendor::Anthropic, "claude-opus-4-1"), None);
        assert_eq!(is_exact(Vendor::Anthropic, "claude-ballad-6"), None);
        assert!(find_closed("gpt-5.4").is_some() && find_closed("mistral-small").is_none());
    }
}
