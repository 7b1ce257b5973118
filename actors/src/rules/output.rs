//! What a model is shown of a pass: one JSON object within one budget.
//!
//! A result is whole or an error. Of a failure, the error comes first, then the calls, and the logs last.

use rhizo_schemas::{CallSummary, Error, ErrorCode, PassReport, fleet::Bytes};
use serde_json::{Value, json};

use super::json;

/// The last line of a log that is not all there.
pub(crate) const LOGS_CUT: &str = "[the rest of the log was cut]";

pub(crate) struct Shown {
    pub(crate) text: String,
    pub(crate) failed: bool,
}

/// The places of the calls, the most telling first: what must not be repeated, and then what went wrong.
pub(crate) fn by_importance(calls: &[CallSummary]) -> Vec<usize> {
    let mut places: Vec<usize> = (0..calls.len()).collect();
    places.sort_by_key(|&place| {
        let call = &calls[place];
        (!call.may_have_run(), call.error.is_none())
    });
    places
}

pub(crate) fn of_pass(result: Result<Value, Error>, report: &PassReport, budget: usize) -> Shown {
    // Room is kept for saying that the logs were cut.
    let reserved = if report.logs.is_empty() { 0 } else { size(&json!({ "logs": [LOGS_CUT] })) - 1 };
    let fitted = result.map(|result| json!({ "result": result })).and_then(|object| match size(&object) + reserved {
        needed if needed > budget => Err(too_large(needed, budget)),
        _ => Ok(object),
    });
    let failed = fitted.is_err();
    let mut object = fitted.unwrap_or_else(|error| failure(&error, report, budget - reserved));
    if !report.logs.is_empty() {
        object["logs"] = json!([]);
        object["logs"] = logs(&report.logs, budget - size(&object)).into();
    }
    Shown { text: object.to_string(), failed }
}

/// A direct call's result as itself, or its error.
pub(crate) fn of_call(result: Result<String, Error>, budget: usize) -> Shown {
    let error = match result {
        Ok(text) if text.len() <= budget => return Shown { text, failed: false },
        Ok(text) => too_large(text.len(), budget),
        Err(error) => error,
    };
    let room = budget - (size(&json!({ "error": {} })) - 2);
    Shown { text: json!({ "error": shortened(&error, room) }).to_string(), failed: true }
}

fn too_large(size: usize, budget: usize) -> Error {
    let message = format!(
        "the result is {size} bytes and you can be shown {}; the work was done, so ask for less without repeating a write",
        Bytes(budget as u64)
    );
    Error::new(ErrorCode::ResultTooLarge, message).ran(true)
}

fn size(value: &Value) -> usize {
    json::text(value).len()
}

fn failure(error: &Error, report: &PassReport, budget: usize) -> Value {
    let calls: Vec<Value> = report.calls.iter().map(evidence).collect();
    let made = u64::from(report.calls_omitted) + calls.len() as u64;
    let mut object = json!({ "error": {}, "calls": [], "calls_omitted": made });
    let mut room = budget - (size(&object) - 2);
    // A long message leaves half of the room to the calls.
    let for_error = size(&json!(error)).min(room / 2).max(size(&shortened(error, 0)));
    let mut kept = Vec::new();
    for place in by_importance(&report.calls) {
        match room.checked_sub(size(&calls[place]) + 1) {
            Some(left) if left >= for_error => room = left,
            _ => break,
        }
        kept.push(place);
    }
    kept.sort_unstable();
    object["error"] = shortened(error, room);
    object["calls_omitted"] = (made - kept.len() as u64).into();
    object["calls"] = kept.into_iter().map(|place| calls[place].clone()).collect();
    object
}

fn evidence(call: &CallSummary) -> Value {
    match call.error {
        None => json!({ "operation": call.operation, "ended": "ok" }),
        Some(code) => json!({ "operation": call.operation, "ended": code, "may_have_run": call.may_have_run() }),
    }
}

/// The error within `room`: whole, or else without its causes and with as much of its message as fits.
fn shortened(error: &Error, room: usize) -> Value {
    let whole = json!(error);
    if size(&whole) <= room {
        return whole;
    }
    let with = |end: usize| {
        let mut short = error.clone();
        let kept = &error.message[..error.message.floor_char_boundary(end)];
        (short.cause, short.message) = (None, format!("{kept}…"));
        json!(short)
    };
    let ends: Vec<usize> = (0..=error.message.len().min(room)).collect();
    with(ends.partition_point(|&end| size(&with(end)) <= room).saturating_sub(1))
}

/// The first lines that fit, and the marker if those are not all.
fn logs(lines: &[String], room: usize) -> Vec<&str> {
    let cost = |line: &str| json::text(line).len() + 1;
    // The last line has no comma.
    let room = room + 1;
    if lines.iter().map(|line| cost(line)).sum::<usize>() <= room {
        return lines.iter().map(String::as_str).collect();
    }
    let mut room = room - cost(LOGS_CUT);
    let fits = |line: &&str| room.checked_sub(cost(line)).map(|left| room = left).is_some();
    lines.iter().map(String::as_str).take_while(fits).chain([LOGS_CUT]).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use rhizo_schemas::CallVerdict;

    use super::*;

    /// Characters of every encoded width.
    fn text(longest: usize) -> impl Strategy<Value = String> {
        vec(prop::sample::select(&['a', '"', '\n', '\u{1}', 'é', '€', '😀'][..]), 0..longest)
            .prop_map(String::from_iter)
    }

    fn call(operation: &str, failed: bool, effects: bool) -> CallSummary {
        CallSummary::new(operation, failed.then_some(&Error::failed("")), CallVerdict::Allow, effects)
    }

    fn report() -> impl Strategy<Value = PassReport> {
        let calls = vec((text(12), any::<bool>(), any::<bool>()), 0..20);
        (vec(text(60), 0..12), calls, prop_oneof![Just(0), any::<u32>()]).prop_map(|(logs, calls, omitted)| {
            let mut report = PassReport::default();
            (report.logs, report.calls_omitted) = (logs, omitted);
            report.calls = calls.into_iter().map(|(name, failed, effects)| call(&name, failed, effects)).collect();
            report
        })
    }

    fn result() -> impl Strategy<Value = Result<Value, Error>> {
        let error = |(message, cause): (String, Option<String>)| {
            let error = Error::new(ErrorCode::SandboxUnavailable, message).ran(false);
            Err(cause.into_iter().fold(error, |error, cause| error.caused_by(Error::failed(cause))))
        };
        prop_oneof![text(300).prop_map(|text| Ok(text.into())), (text(300), prop::option::of(text(50))).prop_map(error)]
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 1000, failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_budget_holds_and_all_that_is_cut_says_so(
            result in result(), report in report(), budget in prop_oneof![256..300_usize, 256..3000_usize],
        ) {
            let Shown { text, failed } = of_pass(result.clone(), &report, budget);
            prop_assert!(text.len() <= budget, "{} > {budget}", text.len());
            let shown: Value = serde_json::from_str(&text)?;
            prop_assert_eq!(failed, shown.get("error").is_some());
            match &result {
                Ok(value) if !failed => prop_assert_eq!(&shown["result"], value),
                Ok(value) => prop_assert!(shown["error"]["code"] == "ResultTooLarge" && size(value) + 60 > budget),
                Err(error) => {
                    let message = shown["error"]["message"].as_str().unwrap();
                    let kept = message.strip_suffix('…');
                    prop_assert!(kept.map_or(message == error.message, |kept| error.message.starts_with(kept)));
                }
            }
            if failed {
                let counted = shown["calls"].as_array().unwrap().len() as u64 + shown["calls_omitted"].as_u64().unwrap();
                prop_assert_eq!(counted, report.calls.len() as u64 + u64::from(report.calls_omitted));
            }
            let logs: Vec<String> = serde_json::from_value(shown["logs"].clone()).unwrap_or_default();
            let kept = logs.strip_suffix(&[LOGS_CUT.to_owned()]);
            prop_assert!(kept.map_or(logs == report.logs, |kept| report.logs.starts_with(kept)));
            prop_assert!(of_call(result.map(|value| value.to_string()), budget).text.len() <= budget);
        }
    }

    #[test]
    fn a_write_outranks_reads_and_all_calls_outrank_the_logs() {
        let mut report = PassReport::default();
        report.logs = vec!["This line would fit if there were no calls. ".repeat(2)];
        report.calls = [vec![call("files.read", false, false); 9], vec![call("bank.refund", false, true)]].concat();
        let shown: Value = serde_json::from_str(&of_pass(Err(Error::failed("no")), &report, 256).text).unwrap();
        let (read, write) = (evidence(&report.calls[0]), json!({ "operation": "bank.refund", "ended": "ok" }));
        assert_eq!(shown["calls"], json!([read, read, write]));
        assert_eq!((&shown["calls_omitted"], &shown["logs"]), (&json!(7), &json!([LOGS_CUT])));
    }
}
