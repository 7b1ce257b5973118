//! A scenario's `[[expect]]` tables, as a simulation's invariants.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{scenario::ExpectTable, text::suggest};
use serde_json::Value;

use crate::sim::{Run, Sim};

/// Adds a table that has an `effect`. `writers` are the tools with effects. The error says what is wrong with the table.
pub(super) fn add_for_effect(sim: Sim, table: &ExpectTable, effect: &str, writers: &[String]) -> Result<Sim, String> {
    if !writers.iter().any(|writer| writer == effect) {
        return Err(format!(
            "`{effect}` is no tool with effects; {}",
            suggest(effect, writers.iter().map(String::as_str))
        ));
    }
    let effect = effect.to_owned();
    let ExpectTable { name, sometimes, unique, at_most, .. } = table.clone();
    match (sometimes, unique.is_some() || at_most.is_some()) {
        (true, false) => {
            let name = name.unwrap_or_else(|| format!("`{effect}` takes effect"));
            Ok(sim.sometimes(name, move |run| !run.effects(&effect).is_empty()))
        }
        (false, true) => {
            let name = name.unwrap_or_else(|| format!("the effects of `{effect}`"));
            Ok(sim.invariant(name, move |run| holds(run, &effect, unique.as_deref(), at_most)))
        }
        (true, true) => Err("`sometimes` needs a table of its own".into()),
        (false, false) => Err("give it `unique` or `at_most`, or else `sometimes`".into()),
    }
}

fn holds(run: &Run, tool: &str, unique: Option<&str>, at_most: Option<u32>) -> Result<(), String> {
    let inputs: BTreeMap<String, Value> =
        run.effects(tool).into_iter().map(|effect| (effect.key, effect.input)).collect();
    if let Some(most) = at_most.filter(|most| inputs.len() > *most as usize) {
        return Err(format!("`{tool}` took effect {} times, and {most} is the most", inputs.len()));
    }
    let Some(field) = unique else { return Ok(()) };
    let mut seen = BTreeSet::new();
    for input in inputs.values() {
        let Some(value) = input.get(field) else {
            return Err(format!("`{tool}` was called without `{field}`: {input}"));
        };
        if !seen.insert(value.to_string()) {
            return Err(format!("`{tool}` took effect twice with {field} = {value}"));
        }
    }
    Ok(())
}
