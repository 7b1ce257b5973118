//! A run as people read it.

use rhizo_schemas::{Decision, Error, Kind, TaskId, text::clip};
use serde_json::Value;

use crate::{
    Run,
    history::bare,
    history::{Seen, What},
};

/// A long run keeps its start and its end, and every fault between.
const HEAD: usize = 15;
const TAIL: usize = 60;

/// One step of a diagram.
enum Step<'a> {
    Arrow {
        from: &'a str,
        to: &'a str,
        reply: bool,
    },
    /// Beside an agent, or across all.
    Note(Option<&'a str>),
}

/// The random end of an id, which tells tasks apart.
pub(crate) fn short(task: TaskId) -> String {
    task.to_string().split_off(26)
}

fn value(value: &Value) -> String {
    clip(&value.to_string(), 80).into_owned()
}

fn result(result: Result<&Value, &Error>) -> String {
    result.map_or_else(|error| clip(&error.to_string(), 120).into_owned(), value)
}

fn describe<'a>(run: &Run, seen: &'a Seen) -> Option<(Step<'a>, String)> {
    let is_shown = |operation: &str| {
        !operation.starts_with("mesh.")
            || ["mesh.spawn", "mesh.cancel", "mesh.signal", "mesh.receive"].contains(&operation)
    };
    Some(match &seen.what {
        What::Fault(id, how) => (Step::Note(None), format!("FAULT {}: {how}", id.kind)),
        What::Restored { .. } => (Step::Note(None), "its state is restored from the backup".into()),
        What::Up => (Step::Note(None), "the node is up again".into()),
        What::Broken(violation) => (Step::Note(None), format!("BROKEN {violation}")),
        What::Started(it) => {
            let kind = if it.note { "note" } else { "task" };
            (
                Step::Arrow { from: bare(&it.from), to: &it.agent, reply: false },
                format!("{kind} {} {}", short(it.task), value(&it.input)),
            )
        }
        What::Returned { task, agent, from, note: false, result: ended } => (
            Step::Arrow { from: agent, to: bare(from), reply: true },
            format!("reply {} {}", short(*task), result(ended.as_ref())),
        ),
        What::Posted { to, kind: Kind::Cancel, task, .. } => {
            (Step::Note(None), format!("tells {} to cancel {}", run.nodes[*to], short(*task)))
        }
        What::Called(call) if is_shown(&call.operation) => {
            let purpose = call.compensates.map(|task| format!(", to undo {}", short(task))).unwrap_or_default();
            (Step::Note(Some(&call.agent)), format!("{} {}{purpose}", call.operation, value(&call.input)))
        }
        What::Signalled(signal, true) => (
            Step::Note(Some("operator")),
            format!("signals {} `{}` {}", short(signal.task), signal.name, value(&signal.value)),
        ),
        What::Parked(task) => (Step::Note(None), format!("task {} is parked", short(*task))),
        What::Decided(approval, decision) if *decision != Decision::Deny => {
            (Step::Note(Some("operator")), format!("allows {} {}", approval.operation, value(&approval.input)))
        }
        What::Refused(call) => {
            let fate = if call.error.may_have_run == Some(false) { "is refused" } else { "has an unknown outcome" };
            let text = format!("{} {} {fate}: {}", call.operation, value(&call.input), result(Err(&call.error)));
            (Step::Note(Some(&call.agent)), text)
        }
        What::NotCovered(what) => (Step::Note(None), format!("NOT COVERED: {what}")),
        What::CallEnded(call, Err(error)) => {
            (Step::Note(Some(&call.agent)), format!("{} gave {}", call.operation, result(Err(error))))
        }
        What::Answered { number, answer } => {
            let ended = match answer {
                Ok(report) => {
                    format!("{} {}", report.outcome, result(report.error.as_ref().map_or(Ok(&report.result), Err)))
                }
                Err(error) => format!("refused {}", result(Err(error))),
            };
            (Step::Note(Some("operator")), format!("its task {} is {ended}", number + 1))
        }
        _ => return None,
    })
}

fn node<'a>(run: &'a Run, seen: &Seen) -> &'a str {
    seen.node.map_or("", |node| &run.nodes[node])
}

pub(crate) fn line(run: &Run, seen: &Seen) -> Option<String> {
    let (step, text) = describe(run, seen)?;
    let who = match step {
        Step::Arrow { from, to, .. } => format!("{from} → {to}: "),
        Step::Note(agent) => agent.map(|agent| format!("{agent}: ")).unwrap_or_default(),
    };
    let width = run.nodes.iter().map(String::len).max().unwrap_or(0);
    let text = text.replace(char::is_control, " ");
    Some(format!("{:>9.3}s  {:width$}  {who}{text}", seen.at.as_secs_f64(), node(run, seen)))
}

/// Where in its history a second run of a seed departs from the first, and how.
pub(crate) fn first_difference(first: &Run, second: &Run) -> (usize, String) {
    let whole = |seen: &Seen| format!("{seen:?}");
    // A frame differs only because something in it does.
    let steps = |run: &'_ Run| {
        let entries = run.history.iter().enumerate().filter(|(_, seen)| !matches!(seen.what, What::Frame(_)));
        entries.map(|(place, seen)| (place, whole(seen), brief(run, seen))).collect::<Vec<_>>()
    };
    match steps(first).into_iter().zip(steps(second)).find(|(one, other)| one.1 != other.1) {
        Some(((_, one, one_brief), (place, other, other_brief))) => {
            let (one, other) = if one_brief == other_brief { parting(&one, &other) } else { (one_brief, other_brief) };
            (place, format!("run twice, it first differs at\n    {one}\n    {other}"))
        }
        None => (second.history.len(), "run twice, it differs in what its nodes have logged or sent".into()),
    }
}

fn brief(run: &Run, seen: &Seen) -> String {
    match &seen.what {
        What::HandlerAsked(call) => format!("{} {}", call.operation, value(&call.input)),
        What::Called(call) | What::CallEnded(call, _) => {
            format!("{}: {} {}", call.agent, call.operation, value(&call.input))
        }
        _ => line(run, seen).unwrap_or_default().trim().into(),
    }
}

/// The parts of two texts from a little before the first byte in which they differ.
pub(crate) fn parting(one: &str, other: &str) -> (String, String) {
    let same = one.bytes().zip(other.bytes()).take_while(|(one, other)| one == other).count();
    let part = |text: &str| match text.floor_char_boundary(same.saturating_sub(60)) {
        0 => clip(text, 200).into_owned(),
        start => format!("…{}", clip(&text[start..], 200)),
    };
    (part(one), part(other))
}

/// The entries worth showing. `None` stands where some were left out.
fn excerpt(run: &Run) -> Vec<Option<&Seen>> {
    // The operator asks again at the end. That is news only if it is what broke.
    let mut answered = std::collections::BTreeSet::new();
    let is_last = |seen: &Seen| run.was_cut && run.history.last().is_some_and(|last| std::ptr::eq(last, seen));
    let mut is_news =
        |seen: &Seen| if let What::Answered { number, .. } = seen.what { answered.insert(number) } else { true };
    let all: Vec<&Seen> =
        run.history.iter().filter(|seen| describe(run, seen).is_some() && (is_news(seen) || is_last(seen))).collect();
    let is_kept =
        |place: usize, seen: &Seen| place < HEAD || place + TAIL >= all.len() || matches!(seen.what, What::Fault(..));
    let mut kept: Vec<_> =
        all.iter().enumerate().map(|(place, seen)| Some(*seen).filter(|seen| is_kept(place, seen))).collect();
    kept.dedup_by(|next, earlier| next.is_none() && earlier.is_none());
    kept
}

/// Why a line of a timeline stands out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimelineMark {
    /// A fault strikes.
    Fault,
    /// The step is one of those that break the invariant.
    Offending,
}

/// A line of a run's timeline.
#[derive(Clone, Debug)]
pub struct TimelineLine {
    /// The line, as a report prints it.
    pub text: String,
    /// Why the line stands out, if it does.
    pub mark: Option<TimelineMark>,
}

/// A run's timeline, with its faults and its offending steps marked.
pub fn marked_timeline(run: &Run) -> Vec<TimelineLine> {
    let entries = excerpt(run);
    let last = entries.last().copied().flatten();
    let tools = run.offending_tools();
    let is_offending = |seen: &Seen| match (&seen.what, last.map(|last| &last.what)) {
        _ if run.violation.is_none() => false,
        (What::Called(call), Some(What::Called(broke))) if run.was_cut => call.key == broke.key,
        _ if run.was_cut => last.is_some_and(|last| std::ptr::eq(last, seen)),
        (What::Called(call), _) => tools.contains(&call.operation),
        (What::Answered { .. }, _) => tools.is_empty(),
        _ => false,
    };
    let marked = |entry: Option<&Seen>| TimelineLine {
        text: entry.and_then(|seen| line(run, seen)).unwrap_or_else(|| format!("{:>10}", "…")),
        mark: match entry {
            Some(Seen { what: What::Fault(..), .. }) => Some(TimelineMark::Fault),
            Some(seen) if is_offending(seen) => Some(TimelineMark::Offending),
            _ => None,
        },
    };
    entries.iter().copied().map(marked).collect()
}

pub(crate) fn text(run: &Run) -> String {
    marked_timeline(run).into_iter().map(|line| line.text).collect::<Vec<_>>().join("\n")
}

pub(crate) fn mermaid(run: &Run) -> String {
    // Agents get numbered ids, since a name such as `end` is one of Mermaid's own words.
    let mut names = vec!["operator"];
    let mut id = |name| {
        names.iter().position(|known| *known == name).unwrap_or_else(|| {
            names.push(name);
            names.len() - 1
        })
    };
    let mut steps = Vec::new();
    for seen in excerpt(run) {
        let (step, text) =
            seen.and_then(|seen| describe(run, seen)).unwrap_or((Step::Note(Some("operator")), "…".into()));
        steps.push(match step {
            Step::Arrow { from, to, reply } => {
                format!("a{}{}a{}: {}", id(from), if reply { "-->>" } else { "->>" }, id(to), escape(&text))
            }
            Step::Note(Some(agent)) => format!("Note over a{}: {}", id(agent), escape(&text)),
            Step::Note(None) => {
                format!("Note over a0: {}", escape(&format!("[{}] {text}", seen.map_or("", |seen| node(run, seen)))))
            }
        });
    }
    let participants = names.iter().enumerate().map(|(id, name)| format!("participant a{id} as {}", escape(name)));
    participants.chain(steps).fold("sequenceDiagram".into(), |diagram, line| format!("{diagram}\n    {line}"))
}

/// Writes as an entity whatever Mermaid, HTML or a Markdown fence would act on.
fn escape(text: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || " .,:-_[]{}()\"'@/=+!?…".contains(c);
    text.chars()
        .map(|c| {
            if plain(c) {
                c.into()
            } else if c.is_control() {
                " ".into()
            } else {
                format!("#{};", u32::from(c))
            }
        })
        .collect()
}
