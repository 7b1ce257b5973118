//! Tells a model which of a pass's calls ran, which failed and which never began, by their inputs.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{CallSummary, CallVerdict, ErrorCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::shorten::{self, CUT, MIN_ROOM, size};

/// What is kept of one call's input: enough to know it by.
pub(crate) const INPUT_BYTES: usize = 320;

/// A call with its input, masked and shortened. Only the model that made the call is shown this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub(crate) call: CallSummary,
    /// Null if it is not known.
    pub(crate) input: Value,
}

/// The calls of one operation that ended alike.
struct Group<'a> {
    call: &'a CallSummary,
    inputs: Vec<Value>,
}

impl Group<'_> {
    /// The group without its inputs.
    fn heading(&self) -> Value {
        let mut heading = ending(self.call);
        if self.inputs.len() > 1 {
            heading["count"] = self.inputs.len().into();
        }
        heading
    }

    /// The bytes that its inputs would add to the heading.
    fn need(&self) -> usize {
        if self.inputs.iter().all(|input| input.is_null() || *input == json!({})) {
            return 0;
        }
        INPUTS_KEY.len() + size(&json!(self.inputs))
    }
}

const INPUTS_KEY: &str = r#","inputs":"#;

fn ending(call: &CallSummary) -> Value {
    let operation = &call.operation;
    match call.error {
        None => json!({ "operation": operation, "ended": "ok" }),
        Some(ErrorCode::Cancelled) if call.verdict == CallVerdict::Deny => {
            json!({ "operation": operation, "ended": "never began", "may_have_run": false })
        }
        Some(code) => json!({ "operation": operation, "ended": code, "may_have_run": call.may_have_run() }),
    }
}

/// Orders calls, the most telling first: what must not be repeated, and then what went wrong.
pub(crate) fn importance(call: &CallSummary) -> (bool, bool) {
    (!call.may_have_run(), call.error.is_none())
}

pub(super) struct Listed {
    /// In the order of each group's first call.
    pub(super) groups: Vec<Value>,
    /// How many calls they stand for.
    pub(super) calls: usize,
}

/// Lists the calls in groups, which take at most `room` between an array's brackets.
pub(super) fn list(attempts: &[Attempt], mut room: usize) -> Listed {
    let mut groups = group(attempts);
    let mut by_importance: Vec<usize> = (0..groups.len()).collect();
    by_importance.sort_by_key(|&place| importance(groups[place].call));
    let mut shown = BTreeMap::new();
    for place in by_importance {
        let heading = groups[place].heading();
        let Some(left) = room.checked_sub(size(&heading) + 1) else { break };
        room = left;
        shown.insert(place, heading);
    }
    if shown.keys().map(|&place| groups[place].need()).sum::<usize>() > room {
        for &place in shown.keys() {
            keep_telling_field(&mut groups[place], attempts);
        }
    }
    // Reads that succeeded get only the room that the others leave.
    let is_plain_read = |place: &usize| groups[*place].call.error.is_none() && !groups[*place].call.may_have_run();
    let (reads, others): (Vec<usize>, Vec<usize>) = shown.keys().copied().partition(is_plain_read);
    for places in [others, reads] {
        let needs: Vec<usize> = places.iter().map(|&place| groups[place].need()).collect();
        let shares = shorten::fair_shares(&needs, room);
        for ((place, need), share) in places.into_iter().zip(needs).zip(shares) {
            if need == 0 || share < need.min(INPUTS_KEY.len() + MIN_ROOM) {
                continue;
            }
            room -= share;
            let inputs =
                shorten::list(&groups[place].inputs, share - INPUTS_KEY.len(), INPUT_BYTES, shorten::items_cut);
            shown.entry(place).and_modify(|heading| heading["inputs"] = inputs.into());
        }
    }
    Listed { calls: shown.keys().map(|&place| groups[place].inputs.len()).sum(), groups: shown.into_values().collect() }
}

fn group(attempts: &[Attempt]) -> Vec<Group<'_>> {
    let mut groups = Vec::new();
    let mut places = BTreeMap::new();
    for Attempt { call, input } in attempts {
        let place = *places.entry(ending(call).to_string()).or_insert(groups.len());
        if place == groups.len() {
            groups.push(Group { call, inputs: Vec::new() });
        }
        groups[place].inputs.push(input.clone());
    }
    groups
}

/// Keeps of each input only the first field that tells all of the operation's calls apart, such as a path.
fn keep_telling_field(group: &mut Group, attempts: &[Attempt]) {
    let peers = attempts.iter().filter(|attempt| attempt.call.operation == group.call.operation);
    let inputs: Vec<&Value> = peers.map(|attempt| &attempt.input).collect();
    let [Value::Object(first), _, ..] = inputs[..] else { return };
    let tells = |key: &&String| {
        let texts = inputs.iter().filter_map(|input| input.get(key)).map(Value::to_string);
        texts.filter(|text| !text.contains(CUT)).collect::<BTreeSet<_>>().len() == inputs.len()
    };
    let Some(key) = first.keys().find(tells) else { return };
    for input in &mut group.inputs {
        *input = json!({ key: input[key] });
    }
}
