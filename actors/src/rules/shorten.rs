//! Fits a JSON value into so many bytes. It keeps the value's shape and both ends of what is long, and marks each cut.

use serde_json::{Map, Value};

use rhizo_ledger::rules::json;

/// Stands where the middle of a string was.
pub(crate) const CUT: &str = "[… cut …]";

/// Any value can be fitted into this, if only as a mark.
pub(crate) const MIN_ROOM: usize = 64;

/// The length of a value's JSON text.
pub(super) fn size(value: &Value) -> usize {
    json::size(value) as usize
}

/// The value within `room`, which must be at least [`MIN_ROOM`] unless the value fits as it is.
pub(crate) fn value(value: &Value, room: usize) -> Value {
    match value {
        _ if size(value) <= room => value.clone(),
        Value::String(string) => text(string, room).into(),
        // Items tend to be alike, so a few that can be read say more than many stumps.
        Value::Array(items) => list(items, room, room / 16, items_cut).into(),
        Value::Object(fields) => object(fields, room).into(),
        _ => value.clone(),
    }
}

pub(super) fn items_cut(count: usize) -> String {
    format!("[… {count} items cut …]")
}

/// The string, or its start and its end, within `room` once it is quoted and escaped.
pub(crate) fn text(text: &str, room: usize) -> String {
    if json::text(text).len() <= room {
        return text.into();
    }
    let half = room.saturating_sub(CUT.len() + 2) / 2;
    let start = bytes_within(text.chars(), half);
    let end = text.len() - bytes_within(text.chars().rev(), half);
    format!("{}{CUT}{}", &text[..start], &text[end..])
}

/// How many bytes of these characters fit into `room` once they are escaped.
fn bytes_within(characters: impl Iterator<Item = char>, room: usize) -> usize {
    let mut bytes = 0;
    let mut escaped = 0;
    for character in characters {
        escaped += match character {
            '"' | '\\' | '\n' | '\r' | '\t' => 2,
            ..' ' => 6,
            _ => character.len_utf8(),
        };
        if escaped > room {
            break;
        }
        bytes += character.len_utf8();
    }
    bytes
}

/// The items of an array within `room`. None is shortened below `least`: the middle ones give way to a `mark` first.
pub(super) fn list(items: &[Value], room: usize, least: usize, mark: impl Fn(usize) -> String) -> Vec<Value> {
    let parts: Vec<Part> = items.iter().map(|item| Part { frame: ",".len(), size: size(item) }).collect();
    let plan = Plan::new(&parts, room, least, json::text(&mark(items.len())).len());
    let mut kept: Vec<Value> = plan.kept.iter().map(|&(place, room)| value(&items[place], room)).collect();
    if kept.len() < items.len() {
        kept.insert(plan.gap, mark(items.len() - kept.len()).into());
    }
    kept
}

fn object(fields: &Map<String, Value>, room: usize) -> Map<String, Value> {
    let fields: Vec<(&String, &Value)> = fields.iter().collect();
    let mark = |count: usize| format!("[… {count} fields cut …]");
    let part = |(key, field): &(&String, &Value)| Part { frame: json::text(key).len() + ":,".len(), size: size(field) };
    let parts: Vec<Part> = fields.iter().map(part).collect();
    let plan = Plan::new(&parts, room, room / 64, format!(r#""…":"{}""#, mark(fields.len())).len());
    let mut kept: Vec<(String, Value)> =
        plan.kept.iter().map(|&(place, room)| (fields[place].0.clone(), value(fields[place].1, room))).collect();
    if kept.len() < fields.len() {
        kept.insert(plan.gap, ("…".into(), mark(fields.len() - kept.len()).into()));
    }
    kept.into_iter().collect()
}

/// An item of an array, or a field of an object.
struct Part {
    /// What cannot be shortened: its comma, and its key.
    frame: usize,
    size: usize,
}

struct Plan {
    /// The place of each part that stays, and the room for its value.
    kept: Vec<(usize, usize)>,
    /// How many of those come before the parts that are left out.
    gap: usize,
}

impl Plan {
    fn new(parts: &[Part], room: usize, least: usize, mark: usize) -> Self {
        let cost = |part: &Part| part.frame + part.size.min(least.max(MIN_ROOM));
        // There are two brackets, and the last part has no comma.
        let mut room = room.saturating_sub(1);
        if parts.iter().map(cost).sum::<usize>() > room {
            room = room.saturating_sub(mark + 1);
        }
        // The part that is left out shrinks from each end in turn.
        let mut middle = 0..parts.len();
        let mut left = room;
        loop {
            let before = middle.len();
            if !middle.is_empty() && cost(&parts[middle.start]) <= left {
                left -= cost(&parts[middle.start]);
                middle.start += 1;
            }
            if !middle.is_empty() && cost(&parts[middle.end - 1]) <= left {
                left -= cost(&parts[middle.end - 1]);
                middle.end -= 1;
            }
            if middle.len() == before {
                break;
            }
        }
        let places: Vec<usize> = (0..middle.start).chain(middle.end..parts.len()).collect();
        let frames: usize = places.iter().map(|&place| parts[place].frame).sum();
        let sizes: Vec<usize> = places.iter().map(|&place| parts[place].size).collect();
        Self { kept: places.into_iter().zip(fair_shares(&sizes, room - frames)).collect(), gap: middle.start }
    }
}

/// Max-min fair shares of `room`: what is small gets all that it needs, and the rest get equal parts of what is left.
pub(super) fn fair_shares(sizes: &[usize], mut room: usize) -> Vec<usize> {
    let mut smallest_first: Vec<usize> = (0..sizes.len()).collect();
    smallest_first.sort_by_key(|&place| sizes[place]);
    let mut shares = vec![0; sizes.len()];
    for (served, place) in smallest_first.into_iter().enumerate() {
        shares[place] = sizes[place].min(room / (sizes.len() - served));
        room -= shares[place];
    }
    shares
}
