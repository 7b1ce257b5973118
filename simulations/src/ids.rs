//! A replay's tasks have other ids than the recorded ones, and its scripts draw other UUIDs. This pairs them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

/// An `x` stands for a hexadecimal digit.
const SHAPES: [&str; 2] = ["xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx", "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"];

/// The ids in a text, in order.
pub(crate) fn ids_in(text: &str) -> Vec<&str> {
    split(text).into_iter().skip(1).step_by(2).collect()
}

/// A text's pieces: what comes before its first id, that id, what comes before the next, and so on.
fn split(text: &str) -> Vec<&str> {
    let mut pieces = Vec::new();
    let mut done = 0;
    let mut at = 0;
    while at < text.len() {
        match SHAPES.iter().find(|shape| fits(&text.as_bytes()[at..], shape)) {
            Some(shape) => {
                pieces.extend([&text[done..at], &text[at..at + shape.len()]]);
                at += shape.len();
                done = at;
            }
            None => at += 1,
        }
    }
    pieces.push(&text[done..]);
    pieces
}

/// Whether the bytes begin with an id of this shape, and no further digit follows it.
fn fits(bytes: &[u8], shape: &str) -> bool {
    let is_digit = |byte: &u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    let is_right = |(byte, wanted): (&u8, u8)| if wanted == b'x' { is_digit(byte) } else { *byte == wanted };
    bytes.len() >= shape.len()
        && bytes.iter().zip(shape.bytes()).all(is_right)
        && !bytes.get(shape.len()).is_some_and(is_digit)
}

/// JSON text in which the order of fields makes no difference.
pub(crate) fn sorted(value: &Value) -> String {
    let mut value = value.clone();
    value.sort_all_objects();
    value.to_string()
}

/// The live id for each recorded one that has been met.
#[derive(Default)]
pub(crate) struct Ids(BTreeMap<String, String>);

impl Ids {
    pub(crate) fn pair(&mut self, recorded: impl ToString, live: impl ToString) {
        self.0.insert(recorded.to_string(), live.to_string());
    }

    /// Whether two values are the same but for ids. If so, it pairs the new ones, unless the live one is `known` to
    /// the recording, and so was copied from the wrong place.
    pub(crate) fn unify(&mut self, recorded: &Value, live: &Value, known: &BTreeSet<String>) -> bool {
        let texts = [sorted(recorded), sorted(live)];
        let [recorded, live] = [split(&texts[0]), split(&texts[1])];
        if recorded.len() != live.len() || !recorded.iter().step_by(2).eq(live.iter().step_by(2)) {
            return false;
        }
        let mut paired = self.0.clone();
        for (&recorded, &live) in recorded.iter().zip(&live).skip(1).step_by(2) {
            let is_taken = known.contains(live) || paired.values().any(|other| other == live);
            match paired.get(recorded) {
                Some(other) if other == live => {}
                None if recorded == live => {}
                None if !is_taken => _ = paired.insert(recorded.into(), live.into()),
                _ => return false,
            }
        }
        self.0 = paired;
        true
    }

    /// A recorded text, with live ids.
    pub(crate) fn text(&self, recorded: &str) -> String {
        split(recorded).into_iter().map(|piece| self.0.get(piece).map_or(piece, String::as_str)).collect()
    }

    /// A recorded value, with live ids.
    pub(crate) fn value(&self, recorded: &Value) -> Value {
        serde_json::from_str(&self.text(&recorded.to_string())).unwrap_or_else(|_| recorded.clone())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_id_keeps_its_partner_and_one_from_elsewhere_in_the_recording_is_no_partner() {
        let [a, b, x, y] = ["a", "b", "1", "2"].map(|digit| digit.repeat(32));
        let known = BTreeSet::from([a.clone(), b.clone()]);
        let mut ids = Ids::default();
        assert!(!ids.unify(&json!(a), &json!(b), &known));
        assert!(!ids.unify(&json!([a, 1]), &json!([y, 2]), &known));
        assert!(ids.unify(
            &json!({ "n": 1, "é": format!("to\n{a}.") }),
            &json!({ "é": format!("to\n{x}."), "n": 1 }),
            &known
        ));
        assert!(!ids.unify(&json!(a), &json!(y), &known) && !ids.unify(&json!(b), &json!(x), &known));
        assert_eq!(ids.value(&json!([format!("coder-{a}"), b])), json!([format!("coder-{x}"), b]));
    }
}
