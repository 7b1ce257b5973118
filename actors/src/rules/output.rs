//! What a model is shown of a pass: one JSON object within one budget.
//!
//! What is too long is cut and marked. Of a failure, the error comes first, then the calls, and the logs last.

use rhizo_ledger::rules::json;
use rhizo_schemas::{Error, PassReport};
use serde_json::{Value, json};

use super::{
    attempts::{self, Attempt},
    shorten::{self, CUT, size},
};

/// Stands in a log where lines are missing.
pub(crate) const LOGS_CUT: &str = "[the middle of the log was cut]";

const LOGS_KEY: &str = r#","logs":"#;

pub(crate) struct Shown {
    pub(crate) text: String,
    pub(crate) failed: bool,
}

/// `attempts` are all of the pass's calls, or none if the model need not see them.
pub(crate) fn of_pass(result: Result<Value, Error>, report: &PassReport, attempts: &[Attempt], budget: usize) -> Shown {
    let lines: Vec<Value> = report.logs.iter().map(|line| json!(line)).collect();
    // Beside a result the logs can count on a quarter, and beside an error only on saying that they were cut.
    let assured = if result.is_ok() { budget / 4 } else { LOGS_KEY.len() + size(&json!([LOGS_CUT])) };
    let for_logs = if lines.is_empty() { 0 } else { assured.min(LOGS_KEY.len() + size(&json!(lines))) };
    let mut object = match &result {
        Ok(value) => success(value, attempts, budget - for_logs),
        Err(error) => failure(error, report, attempts, budget - for_logs),
    };
    if !lines.is_empty() {
        let room = budget - size(&object) - LOGS_KEY.len();
        object["logs"] = shorten::list(&lines, room, room / 16, |_| LOGS_CUT.into()).into();
    }
    Shown { text: object.to_string(), failed: result.is_err() }
}

fn success(result: &Value, attempts: &[Attempt], budget: usize) -> Value {
    let mut object = json!({ "result": null });
    if !attempts.is_empty() {
        add_calls(&mut object, attempts, 0, budget / 2);
    }
    let room = |object: &Value| budget - (size(object) - "null".len());
    if size(result) > room(&object) {
        object["truncated"] = true.into();
    }
    object["result"] = shorten::value(result, room(&object));
    object
}

fn failure(error: &Error, report: &PassReport, attempts: &[Attempt], budget: usize) -> Value {
    // A long message leaves half of the room to the calls.
    let mut object = json!({ "error": shortened(error, budget / 2) });
    if attempts.is_empty() {
        // A pass that an older Rhizo recorded has its calls only in the report.
        let bare = report.calls.iter().map(|call| Attempt { call: call.clone(), input: Value::Null });
        add_calls(&mut object, &bare.collect::<Vec<_>>(), report.calls_omitted, budget);
    } else {
        add_calls(&mut object, attempts, 0, budget);
    }
    object["error"] = shortened(error, budget - (size(&object) - size(&object["error"])));
    object
}

/// Adds as much about the calls as keeps the object within `budget`. `unknown` counts further calls.
fn add_calls(object: &mut Value, attempts: &[Attempt], unknown: u32, budget: usize) {
    let made = attempts.len() as u64 + u64::from(unknown);
    object["calls"] = json!([]);
    object["calls_omitted"] = made.into();
    let listed = attempts::list(attempts, budget.saturating_sub(size(object)));
    object["calls"] = listed.groups.into();
    object["calls_omitted"] = (made - listed.calls as u64).into();
}

/// The error within `room`: whole, or else without its causes and with as much of both ends of its message as fits.
fn shortened(error: &Error, room: usize) -> Value {
    let whole = json!(error);
    if size(&whole) <= room {
        return whole;
    }
    let mut short = error.clone();
    short.cause = None;
    short.message.clear();
    let room = room.saturating_sub(json::text(&short).len() - r#""""#.len());
    let mark = if error.cause.is_some() { CUT } else { "" };
    short.message = shorten::text(&format!("{}{mark}", error.message), room);
    json!(short)
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use rhizo_schemas::{CallSummary, CallVerdict, ErrorCode};

    use super::*;

    /// Characters of every encoded width.
    fn text(longest: usize) -> impl Strategy<Value = String> {
        vec(prop::sample::select(&['a', '"', '\n', '\u{1}', 'é', '€', '😀'][..]), 0..longest)
            .prop_map(String::from_iter)
    }

    fn value() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![text(200).prop_map(Value::from), any::<i64>().prop_map(Value::from)];
        leaf.prop_recursive(4, 40, 10, |inner| {
            let object = vec((text(20), inner.clone()), 0..10).prop_map(Value::from_iter);
            prop_oneof![vec(inner, 0..10).prop_map(Value::from), object]
        })
    }

    fn call(operation: &str, failed: bool, effects: bool) -> CallSummary {
        CallSummary::new(operation, failed.then_some(&Error::failed("")), CallVerdict::Allow, effects)
    }

    fn attempts() -> impl Strategy<Value = Vec<Attempt>> {
        let attempt = |(name, failed, effects, input): (String, bool, bool, Value)| Attempt {
            call: call(&name, failed, effects),
            input: shorten::value(&input, attempts::INPUT_BYTES),
        };
        prop_oneof![Just(Vec::new()), vec((text(2), any::<bool>(), any::<bool>(), value()).prop_map(attempt), 0..20)]
    }

    fn result() -> impl Strategy<Value = Result<Value, Error>> {
        let error = |(message, cause): (String, Option<String>)| {
            let error = Error::new(ErrorCode::SandboxUnavailable, message).ran(false);
            Err(cause.into_iter().fold(error, |error, cause| error.caused_by(Error::failed(cause))))
        };
        prop_oneof![value().prop_map(Ok), (text(300), prop::option::of(text(50))).prop_map(error)]
    }

    fn is_whole_or_both_ends(shown: &str, whole: &str) -> bool {
        let marked = format!("{whole}{CUT}");
        match shown.split_once(CUT) {
            Some((start, end)) => whole.starts_with(start) && (whole.ends_with(end) || marked.ends_with(end)),
            None => shown == whole,
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 1000, failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_budget_holds_and_all_that_is_cut_says_so(
            result in result(), logs in vec(text(60), 0..12), attempts in attempts(),
            budget in prop_oneof![256..300_usize, 256..3000_usize],
        ) {
            let mut report = PassReport::default();
            report.logs = logs;
            let Shown { text, failed } = of_pass(result.clone(), &report, &attempts, budget);
            prop_assert!(text.len() <= budget, "{} > {budget}", text.len());
            let shown: Value = serde_json::from_str(&text)?;
            prop_assert_eq!(failed, result.is_err());
            match &result {
                Ok(_) if shown["truncated"] == true => prop_assert!(shown["result"].to_string().contains("cut …]")),
                Ok(value) => prop_assert_eq!(&shown["result"], value),
                Err(error) => prop_assert!(is_whole_or_both_ends(shown["error"]["message"].as_str().unwrap(), &error.message)),
            }
            if let Some(groups) = shown["calls"].as_array() {
                let listed: u64 = groups.iter().map(|group| group["count"].as_u64().unwrap_or(1)).sum();
                prop_assert_eq!(listed + shown["calls_omitted"].as_u64().unwrap(), attempts.len() as u64);
            }
            let logs: Vec<String> = serde_json::from_value(shown["logs"].clone()).unwrap_or_default();
            let gap = logs.iter().position(|line| line == LOGS_CUT);
            prop_assert!(gap.is_some() || logs.len() == report.logs.len());
            let first = logs.iter().zip(&report.logs).take(gap.unwrap_or(logs.len()));
            let last = logs.iter().rev().zip(report.logs.iter().rev()).take_while(|(line, _)| *line != LOGS_CUT);
            prop_assert!(first.chain(last).all(|(shown, whole)| is_whole_or_both_ends(shown, whole)));
        }
    }

    #[test]
    fn without_inputs_a_write_outranks_reads_and_all_calls_outrank_the_logs() {
        let mut report = PassReport::default();
        report.logs = vec!["This line would fit if there were no calls. ".repeat(2)];
        report.calls = (0..9).map(|place| call(&format!("files.read{place}"), false, false)).collect();
        report.calls.push(call("bank.refund", false, true));
        report.calls_omitted = 5;
        let shown: Value = serde_json::from_str(&of_pass(Err(Error::failed("no")), &report, &[], 256).text).unwrap();
        let ok = |operation| json!({ "operation": operation, "ended": "ok" });
        assert_eq!(shown["calls"], json!([ok("files.read0"), ok("files.read1"), ok("bank.refund")]));
        assert_eq!((&shown["calls_omitted"], &shown["logs"]), (&json!(12), &json!([LOGS_CUT])));
    }
}
