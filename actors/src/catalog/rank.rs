//! Ranking operations for a plain query: BM25 over stemmed words, where a name counts for more than a description.

use std::collections::{BTreeMap, BTreeSet};

use rust_stemmers::{Algorithm, Stemmer};

use super::Operation;

/// BM25's usual constants: how soon repeats stop counting, and how much a long text is discounted.
const SATURATION: f64 = 1.2;
const LENGTH_DISCOUNT: f64 = 0.75;

const NAME_WEIGHT: f64 = 3.0;

/// A word that only starts like the query's, such as `repository` for `repo`, counts for this much.
const PREFIX_WEIGHT: f64 = 0.5;
const MIN_PREFIX: usize = 3;

const FILLERS: [&str; 24] = [
    "a", "an", "and", "are", "at", "by", "can", "do", "for", "from", "how", "i", "in", "is", "it", "me", "my", "of",
    "on", "or", "that", "the", "to", "with",
];

/// An operation's words, each with its weighted count.
pub(super) struct SearchTerms {
    counts: BTreeMap<String, f64>,
    length: f64,
}

impl SearchTerms {
    pub(super) fn of(operation: &Operation) -> Self {
        let fields =
            [(&operation.tool.name, NAME_WEIGHT), (&operation.module.name, 1.0), (&operation.tool.description, 1.0)];
        let mut counts = BTreeMap::new();
        for (text, weight) in fields {
            stems(text).into_iter().for_each(|stem| *counts.entry(stem).or_default() += weight);
        }
        Self { length: counts.values().sum(), counts }
    }

    fn count(&self, wanted: &str) -> f64 {
        let shares_start = |stem: &str| {
            stem.len().min(wanted.len()) >= MIN_PREFIX && (stem.starts_with(wanted) || wanted.starts_with(stem))
        };
        let by_prefix = || self.counts.keys().any(|stem| shares_start(stem)).then_some(PREFIX_WEIGHT);
        self.counts.get(wanted).copied().or_else(by_prefix).unwrap_or(0.0)
    }
}

/// Splits at anything but letters and digits, and inside camelCase.
fn stems(text: &str) -> Vec<String> {
    let mut spaced = String::with_capacity(text.len());
    for (before, character) in [' '].into_iter().chain(text.chars()).zip(text.chars()) {
        spaced.extend((before.is_lowercase() && character.is_uppercase()).then_some(' '));
        spaced.extend(character.to_lowercase());
    }
    let stemmer = Stemmer::create(Algorithm::English);
    let words = spaced.split(|character: char| !character.is_alphanumeric());
    words.filter(|word| !word.is_empty() && !FILLERS.contains(word)).map(|word| stemmer.stem(word).into()).collect()
}

/// Those that match the query at all, the best first. One that it names exactly comes before all others.
pub(super) fn rank<'a>(query: &str, operations: &[&'a Operation]) -> Vec<&'a Operation> {
    let total = operations.len() as f64;
    let usual_length = operations.iter().map(|operation| operation.terms().length).sum::<f64>() / total;
    let is_named =
        |operation: &Operation| [&operation.path, &operation.tool.name].iter().any(|name| *name == query.trim());
    let mut scores: Vec<f64> = operations.iter().map(|operation| if is_named(operation) { 1e6 } else { 0.0 }).collect();
    for wanted in stems(query).into_iter().collect::<BTreeSet<_>>() {
        let counts: Vec<f64> = operations.iter().map(|operation| operation.terms().count(&wanted)).collect();
        let holders: f64 = counts.iter().map(|count| count.min(1.0)).sum();
        let rarity = ((total - holders + 0.5) / (holders + 0.5)).ln_1p();
        for ((score, count), operation) in scores.iter_mut().zip(counts).zip(operations) {
            let length = 1.0 - LENGTH_DISCOUNT + LENGTH_DISCOUNT * operation.terms().length / usual_length;
            *score += rarity * count * (SATURATION + 1.0) / (count + SATURATION * length);
        }
    }
    let mut ranked: Vec<_> = scores.into_iter().zip(operations).filter(|(score, _)| *score > 0.0).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked.into_iter().map(|(_, operation)| *operation).collect()
}
