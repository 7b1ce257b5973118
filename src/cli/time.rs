//! Times and spans, for people.

use std::time::{Duration, SystemTime};

use crate::Timestamp;

pub(super) fn now() -> Timestamp {
    SystemTime::now().into()
}

/// `45s`, `12m`, `3h 20m`, `4d`.
pub(super) fn roughly(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..10 => format!("{seconds}.{}s", time.subsec_millis() / 100),
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// `until 03:12:40 UTC (28s)`.
pub(super) fn next_try(until: Timestamp, now: Timestamp) -> String {
    let moment = until.to_string();
    format!("until {} UTC ({})", moment.get(11..19).unwrap_or(&moment), roughly(until.since(now)))
}
