//! `rhizo sim`.

use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use super::{
    args::{Global, Simulate},
    output::{self, Status},
};
use crate::{
    Error, Project,
    sim::{Failure, Run},
};

const DEFAULT_SEEDS: u64 = 100;

pub(super) fn sim(project: &Project, global: &Global, args: &Simulate) -> Result<Status, Error> {
    match (&args.from, &args.out) {
        (Some(task), Some(folder)) => record(project, global, task, folder),
        _ => sweep(project, global, args, &args.file.clone().unwrap_or_default()),
    }
}

/// Writes the scenario, and then plays it once without faults, since a recording that does not replay is of no use.
fn record(project: &Project, global: &Global, task: &str, folder: &Path) -> Result<Status, Error> {
    let files = project.record(project.records()?.find(task)?.task, folder)?;
    let mut difference = None;
    if let Some(scenario) = &files.scenario {
        let sweep = project.simulation(scenario, None)?.random_faults([]).sweep(0..1)?;
        difference = sweep.failures.into_iter().next().map(|failure| failure.violation.detail);
    }
    let recording = files.recording.display();
    let text = match (&files.scenario, &difference) {
        (None, _) => {
            format!("Wrote {recording}. No fleet file has its agents, so play it from Rust, with `Sim::replay`.")
        }
        (Some(scenario), None) => format!(
            "Wrote {} and {recording}, which holds what the task has read.\nIt replays. To meet faults: {}",
            scenario.display(),
            command(global, scenario, &[])
        ),
        (Some(scenario), Some(difference)) => format!(
            "Wrote {}, but it does not replay: {difference}\n\
             The fleet has changed since, or the task depends on the time, on chance or on an extension.\n\
             A call whose `input` you delete from {recording} matches any input.",
            scenario.display()
        ),
    };
    let json = json!({ "scenario": files.scenario, "recording": files.recording, "difference": difference });
    output::print_either(global.json, &json, &text);
    Ok(if difference.is_none() { Status::Completed } else { Status::Failed })
}

fn sweep(project: &Project, global: &Global, args: &Simulate, file: &Path) -> Result<Status, Error> {
    let sim = project.simulation(file, args.task.as_deref())?;
    let seeds = args.seed.map_or(0..args.seeds.unwrap_or(DEFAULT_SEEDS), |seed| seed..seed + 1);
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} seeds, {eta} left")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let progress = ProgressBar::new(seeds.end - seeds.start).with_style(style);
    let sweep = sim.sweep_with(seeds, &|| progress.inc(1));
    progress.finish_and_clear();
    let sweep = sweep?;
    let replay = |seed: u64| {
        let task = args.task.iter().flat_map(|text| ["--task".into(), text.clone()]);
        command(global, file, &Vec::from_iter(task.chain(["--seed".into(), seed.to_string()])))
    };
    if global.json {
        let failures: Vec<Value> =
            sweep.failures.iter().map(|failure| describe(failure, &replay(failure.seed))).collect();
        output::print_json(&json!({
            "seeds": sweep.seeds, "failures": failures, "never": sweep.never, "not_covered": sweep.not_covered,
            "outcomes": sweep.outcomes, "errors": sweep.errors, "effects": sweep.effects, "expectations": sweep.expectations,
            "stand_ins": sweep.stand_ins, "trace_hash": sweep.trace_hash, "faults": sweep.faults,
        }));
    } else {
        match (sweep.failures.first(), args.seed) {
            (Some(first), _) => output::print(&format!("{}\n\n", first.report(&replay(first.seed)))),
            (None, Some(seed)) => output::print(&format!("{}\n\n", sim.run(seed)?.timeline())),
            (None, None) => {}
        }
        output::print(&sweep.to_string());
    }
    Ok(if sweep.passed() { Status::Completed } else { Status::Failed })
}

/// The command that simulates a file in this project.
fn command(global: &Global, file: &Path, more: &[String]) -> String {
    let mut words = vec!["rhizo".into(), "sim".into(), file.to_string_lossy().into_owned()];
    words.extend(global.project.iter().flat_map(|folder| ["-C".into(), folder.to_string_lossy().into_owned()]));
    words.extend(global.state.iter().flat_map(|folder| ["--state".into(), folder.to_string_lossy().into_owned()]));
    words.extend_from_slice(more);
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
}

fn describe(failure: &Failure, replay: &str) -> Value {
    let shrunk = failure.shrunk.as_ref();
    json!({
        "seed": failure.seed,
        "invariant": failure.violation.invariant,
        "detail": failure.violation.detail,
        "replay": replay,
        "faults": shrunk.map(|_| failure.shrunk_faults()),
        "timeline": shrunk.map(Run::timeline),
        "mermaid": shrunk.map(Run::mermaid),
    })
}
