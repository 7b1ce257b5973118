//! `rhizo sim`.

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use super::{
    args::{Global, Simulate},
    output::{self, Status},
};
use crate::{
    Error, Project,
    sim::{Failure, Run, Sweep},
    text::count,
};

const DEFAULT_SEEDS: u64 = 100;
const MAX_LISTED_SEEDS: usize = 20;

pub(super) fn sim(project: &Project, global: &Global, args: &Simulate) -> Result<Status, Error> {
    let sim = project.simulation(&args.file, args.task.as_deref())?;
    let seeds = args.seed.map_or(0..args.seeds.unwrap_or(DEFAULT_SEEDS), |seed| seed..seed + 1);
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} seeds, {eta} left")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let progress = ProgressBar::new(seeds.end - seeds.start).with_style(style);
    let sweep = sim.sweep_with(seeds, &|| progress.inc(1));
    progress.finish_and_clear();
    let sweep = sweep?;
    let replay = |seed| replay_command(global, args, seed);
    if global.json {
        let failures: Vec<Value> =
            sweep.failures.iter().map(|failure| describe(failure, &replay(failure.seed))).collect();
        output::print_json(
            &json!({ "seeds": sweep.seeds, "failures": failures, "trace_hash": sweep.trace_hash, "faults": sweep.faults }),
        );
    } else {
        match (sweep.failures.first(), args.seed) {
            (Some(first), _) => output::print(&format!("{}\n\n", first.report(&replay(first.seed)))),
            (None, Some(seed)) => output::print(&format!("{}\n\n", sim.run(seed)?.timeline())),
            (None, None) => {}
        }
        output::print(&summary(&sweep));
    }
    Ok(if sweep.failures.is_empty() { Status::Completed } else { Status::Failed })
}

fn replay_command(global: &Global, args: &Simulate, seed: u64) -> String {
    let mut words = vec!["rhizo".into(), "sim".into(), args.file.to_string_lossy().into_owned()];
    words.extend(global.project.iter().flat_map(|folder| ["-C".into(), folder.to_string_lossy().into_owned()]));
    words.extend(global.state.iter().flat_map(|folder| ["--state".into(), folder.to_string_lossy().into_owned()]));
    words.extend(args.task.iter().flat_map(|text| ["--task".into(), text.clone()]));
    words.extend(["--seed".into(), seed.to_string()]);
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

fn summary(sweep: &Sweep) -> String {
    let struck: Vec<String> = sweep.faults.iter().map(|(kind, times)| format!("{kind} {times}")).collect();
    let faults = if struck.is_empty() { "none drawn".into() } else { struck.join(", ") };
    let failed: Vec<String> =
        sweep.failures.iter().take(MAX_LISTED_SEEDS).map(|failure| failure.seed.to_string()).collect();
    let verdict = match sweep.failures.len() {
        0 => format!("{} passed", count(sweep.seeds, "seed")),
        many => format!(
            "{many} of {} failed: {}{}",
            count(sweep.seeds, "seed"),
            failed.join(", "),
            if many > failed.len() { ", …" } else { "" }
        ),
    };
    format!("Faults: {faults}\nTrace hash: {}\n{verdict}", sweep.trace_hash)
}
