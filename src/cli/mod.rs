//! The `rhizo` command. Results go to standard output, and all else to standard error.

mod api;
mod args;
mod attend;
mod chat;
mod cost;
mod doctor;
mod entries;
mod extension;
mod feed;
mod follow;
mod inbox;
mod init;
mod inspect;
mod live_tree;
mod logs;
mod mcp;
mod node;
mod output;
mod progress;
mod rules;
mod run;
mod serve;
mod sessions;
mod sim;
mod sitting;
mod state;
mod status;
mod steer;
mod summary;
mod terminal;
mod time;
mod tools;
mod transcript;
mod tree;
mod trust;
mod work;

use std::{env, io::IsTerminal, process::ExitCode};

use clap::{CommandFactory, FromArgMatches};
use serde_json::json;
use tracing_subscriber::EnvFilter;

use self::{
    args::{Audit, Cli, Command, Global, Mcp, Serve},
    output::{Status, Terminal},
};
use crate::{
    Decision, Error, ErrorCode, Project,
    project::{LoadOptions, Needs},
    service::{self, block_on},
    web,
};

/// Runs the command that the process was given.
pub fn main() -> ExitCode {
    let cli = match args::command().try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) => return usage_error(&error).into(),
    };
    if let Ok(filter) = EnvFilter::try_from_env("RHIZO_LOG") {
        tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal())
            .init();
    }
    let json = cli.global.json;
    let runs_a_task =
        matches!(cli.command, Command::Run(_) | Command::Exec(_) | Command::Resume(_) | Command::Wait { .. });
    let status = dispatch(cli).unwrap_or_else(|error| {
        if json {
            output::print_json(&if runs_a_task { follow::unsent(&error) } else { json!({ "error": error }) });
        } else {
            output::print_error(&error);
        }
        Status::of_refusal(&error)
    });
    output::finish(status).into()
}

fn dispatch(Cli { global, command }: Cli) -> Result<Status, Error> {
    if let Command::Mcp(Mcp::Serve(Serve { socket: Some(path), .. })) = &command {
        return block_on(service::relay_mcp(path)).map(|()| Status::Completed);
    }
    let project = find_project(&global, &command)?;
    if !project.has_ledger() && !matches!(command, Command::State { .. } | Command::Completions { .. }) {
        state::warn_of_earlier_states(&project);
    }
    let only_looks =
        matches!(command, Command::Ps | Command::Tasks(_) | Command::Approvals | Command::Logs(_) | Command::Ui(_));
    if only_looks && global.state.is_some() && !project.state_dir().exists() {
        output::warn(&format!("--state: there is no folder {}", project.state_dir().display()));
    }
    project.claim_state();
    let status = execute(&project, &global, command);
    // The command may have made the state folder. One that is claimed stays so: by now the path may be another project's.
    if project.is_state_unclaimed() {
        project.claim_state();
    }
    status
}

fn find_project(global: &Global, command: &Command) -> Result<Project, Error> {
    let root = match &global.project {
        Some(folder) => {
            let invalid = |problem| Error::new(ErrorCode::InvalidConfig, format!("-C {}: {problem}", folder.display()));
            if !folder.metadata().map_err(|error| invalid(error.to_string()))?.is_dir() {
                return Err(invalid("it is not a folder".into()));
            }
            folder.clone()
        }
        None => {
            let gone = |error| Error::new(ErrorCode::InvalidConfig, format!("the current folder: {error}"));
            let current = env::current_dir().map_err(gone)?;
            if matches!(command, Command::Init { .. }) { current } else { Project::find_root(current)? }
        }
    };
    let mut project = match &global.state {
        Some(state) => Project::open_with_state(root, state)?,
        None => Project::open(root)?,
    };
    if let Some(file) = &global.fleet {
        project = project.with_fleet_file(file);
    }
    if let Ok(own) = env::current_exe() {
        project = project.with_rhizo_command(own);
    }
    Ok(project.with_console(Terminal))
}

fn execute(project: &Project, global: &Global, command: Command) -> Result<Status, Error> {
    let json = global.json;
    match command {
        Command::Run(args) => run::run(project, args, json),
        Command::Chat(args) => chat::chat(project, args, json),
        Command::Transcript(args) => transcript::transcript(project, args, json),
        Command::Api { command } => api::api(project, command, json),
        Command::Exec(args) => run::exec(project, args, json),
        Command::Resume(args) => run::resume(project, args, json),
        Command::Send(args) => run::send(project, args, json),
        Command::Up { detach, model, authority } => {
            serve::up(project, &LoadOptions { model, ..authority.options(Needs::Agents) }, detach, json)
        }
        Command::Down { grace } => serve::down(project, grace.map_or(service::USUAL_GRACE, |span| span.0), json),
        Command::Background => service::run_in_background(project, web::serve_api).map(|()| Status::Completed),
        Command::Ps => status::ps(project, json),
        Command::Tasks(args) => status::tasks(project, args, json),
        Command::State { command } => state::state(project, command, json),
        Command::Config => status::config(project, json),
        Command::Logs(args) => logs::logs(project, args, json),
        Command::Ui(args) => serve::ui(project, args, json),
        Command::Wait { task, authority } => steer::wait(project, task.as_deref(), authority, json),
        Command::Cancel { task } => steer::cancel(project, &task, json),
        Command::Signal(args) => steer::signal(project, args, json),
        Command::Sessions(args) => sessions::sessions(project, args, json),
        Command::Agent { command, authority } => steer::agent(project, command, authority, json),
        Command::Node { command, authority } => node::node(project, command, authority, json),
        Command::Extension { command, authority } => extension::extension(project, command, authority, json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rhizo", &mut script);
            output::write(&script);
            Ok(Status::Completed)
        }
        Command::Approvals => inbox::list(project, json),
        Command::Approve { id, always: true, .. } => inbox::decide(project, &id, Decision::AllowAlways, json),
        Command::Approve { id, for_task: true, .. } => inbox::decide(project, &id, Decision::AllowForTask, json),
        Command::Approve { id, .. } => inbox::decide(project, &id, Decision::Allow, json),
        Command::Deny { id, reason } => inbox::decide(project, &id, Decision::denial(&reason.join(" ")), json),
        Command::Answer { id, text } => inbox::decide(project, &id, Decision::Answer(text.join(" ")), json),
        Command::Rules(command) => rules::rules(project, command, json),
        Command::Doctor => doctor::doctor(project, json),
        Command::Sim(args) => sim::sim(project, global, &args),
        Command::Tools(args) => tools::tools(project, args, json),
        Command::Trust { yes } => trust::trust(project, yes, json),
        Command::Trace { task } => inspect::trace(project, task.as_deref(), json),
        Command::Audit(Audit::Verify) => inspect::audit(project, json),
        Command::Init { scripts } => init::init(project, scripts, json),
        Command::Cost { task } => cost::cost(project, task.as_deref(), json),
        Command::Diff { tasks } => work::diff(project, &tasks, json),
        Command::Merge(args) => work::merge(project, args, json),
        Command::Gc { older_than } => work::gc(project, older_than.0, json),
        Command::Mcp(command) => mcp::mcp(project, command, json),
    }
}

/// Prints help, the version, or what is wrong with the arguments.
fn usage_error(error: &clap::Error) -> Status {
    let _ = error.print();
    if !error.use_stderr() {
        return Status::Completed;
    }
    if env::args_os().any(|argument| argument == "--json") {
        let message = error.to_string();
        let first = message.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        output::print_json(&follow::unsent(&Error::new(ErrorCode::InvalidConfig, first)));
    }
    Status::BadUsage
}
