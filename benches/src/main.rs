//! Takes one measurement, named by the first argument, and prints it as a JSON object. `benches/run` takes them all.

mod binary;
mod commands;
mod durable;
mod mail;
mod memory;
mod passes;
mod scaling;
mod simulation;

use std::{fs, path::Path, time::Instant};

use rhizo::{Fleet, Mesh, MeshBuilder};
use serde_json::Value;

type Outcome<T = Value> = Result<T, Box<dyn std::error::Error>>;

fn main() -> Outcome<()> {
    let (name, scratch) = (std::env::args().nth(1).unwrap_or_default(), scratch()?);
    let (folder, runtime) = (scratch.path(), tokio::runtime::Runtime::new()?);
    let measured = match name.as_str() {
        "round-trip" => runtime.block_on(mail::on_one_node(folder)),
        "quic" => runtime.block_on(mail::over_quic(folder)),
        "pass" => runtime.block_on(passes::fresh(folder)),
        "runaway" => runtime.block_on(passes::beside_runaways(folder)),
        "commands" => runtime.block_on(commands::among_files(folder)),
        "clients" => binary::waiting_clients(folder),
        "idle" => runtime.block_on(memory::idle_agents(folder)),
        "waiting" => runtime.block_on(memory::waiting_tasks(folder)),
        "sleeping" => runtime.block_on(durable::waiting_tasks(folder, false)),
        "sleeping-scripts" => runtime.block_on(durable::waiting_tasks(folder, true)),
        "sessions" => runtime.block_on(durable::idle_sessions(folder)),
        "one-session" => {
            runtime.block_on(durable::one_session(Path::new(&std::env::args().nth(2).unwrap_or_default())))
        }
        "follow-ups" => runtime.block_on(durable::follow_ups(folder)),
        "scaling" => runtime.block_on(scaling::tenfold(folder)),
        "history" => runtime.block_on(binary::with_history(folder)),
        "start" => binary::start_to_exit(folder),
        "sweep" => simulation::sweep(),
        "hundred-nodes" => simulation::hundred_nodes(),
        _ => Err("name a measurement; `benches/run --help` lists them".into()),
    };
    println!("{}", measured?);
    Ok(())
}

/// Beside the program, since the system's temporary folder may be in memory, where a sync costs nothing.
fn scratch() -> Outcome<tempfile::TempDir> {
    Ok(tempfile::tempdir_in(std::env::current_exe()?.with_file_name(""))?)
}

/// A mesh on disk, whose limits are out of the way.
fn durable(fleet: Fleet, folder: &Path) -> MeshBuilder {
    let fleet =
        fleet.limits(|limits| (limits.tasks, limits.mailbox, limits.tokens) = (u32::MAX, u32::MAX, u64::MAX / 2));
    Mesh::builder(fleet).state_dir(folder)
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    (samples[samples.len() / 2] * 100.0).round() / 100.0
}

fn millis_since(began: Instant) -> f64 {
    began.elapsed().as_secs_f64() * 1e3
}

/// Of all threads that a process has or had, in microseconds. Linux counts it in hundredths of a second.
fn processor_time(process: impl std::fmt::Display) -> Outcome<f64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let (_, after_name) = stat.rsplit_once(')').ok_or("the process has no name")?;
    let user_and_system = after_name.split_whitespace().skip(11).take(2);
    Ok(user_and_system.map(str::parse::<f64>).sum::<Result<f64, _>>()? * 1e4)
}
