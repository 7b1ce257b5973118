//! The options of the commands that send, steer and show tasks.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::{Attendance, Authority, Bounds, Going};

#[derive(Args)]
pub(in crate::cli) struct Merge {
    /// As for `diff`
    #[arg(required = true, value_name = "TASK|BRANCH")]
    pub(in crate::cli) tasks: Vec<String>,
    /// Land it all as one commit
    #[arg(long)]
    pub(in crate::cli) squash: bool,
    /// The message of that commit, or else of one merge commit
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    pub(in crate::cli) message: Option<String>,
    /// Shell text that must succeed on the merged files, in the sandbox
    #[arg(long, value_name = "CMD")]
    pub(in crate::cli) check: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
}

#[derive(Args)]
pub(in crate::cli) struct Run {
    /// The task, or - to read it from standard input
    pub(in crate::cli) text: Option<String>,
    /// The task as a JSON value
    #[arg(long, value_name = "JSON", conflicts_with = "text", allow_hyphen_values = true)]
    pub(in crate::cli) input_json: Option<String>,
    /// Who gets it [default: the fleet's entry]
    #[arg(long, value_name = "AGENT")]
    pub(in crate::cli) to: Option<String>,
    /// A key for the task. The same key again resumes it, or prints its stored result
    #[arg(long, value_name = "KEY")]
    pub(in crate::cli) id: Option<String>,
    /// Go on with the conversation of this task, interrupting it if it is still open [default: the latest]
    #[arg(long = "continue", value_name = "TASK", conflicts_with = "to", num_args = 0..=1, default_missing_value = "")]
    pub(in crate::cli) continues: Option<String>,
    /// Go on with the conversation of the latest task
    #[arg(short = 'c', conflicts_with_all = ["to", "continues", "session"])]
    pub(in crate::cli) continues_latest: bool,
    /// Have it take its turn in the session of this key, and share that session's state and conversation
    #[arg(long, value_name = "KEY", conflicts_with = "continues")]
    pub(in crate::cli) session: Option<String>,
    /// A file with a JSON Schema that the result must fit
    #[arg(long, value_name = "FILE")]
    pub(in crate::cli) schema: Option<PathBuf>,
    /// Work on it by this method, which must be enabled, in place of the agent's own
    #[arg(long, value_name = "NAME")]
    pub(in crate::cli) method: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) bounds: Bounds,
    #[command(flatten)]
    pub(in crate::cli) going: Going,
}

#[derive(Args)]
pub(in crate::cli) struct Chat {
    /// Whom to talk with [default: the fleet's entry]
    #[arg(long, value_name = "AGENT")]
    pub(in crate::cli) to: Option<String>,
    /// Which conversation. The same key again takes it up where it was left
    #[arg(long, value_name = "KEY", default_value = "chat")]
    pub(in crate::cli) session: String,
    /// As for `run`
    #[arg(long, value_name = "NAME")]
    pub(in crate::cli) model: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) bounds: Bounds,
    #[command(flatten)]
    pub(in crate::cli) attendance: Attendance,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
}

#[derive(Args)]
pub(in crate::cli) struct Transcript {
    /// Its id, the start of its id, or its --id key [default: the latest]
    pub(in crate::cli) task: Option<String>,
    /// Go on printing, until the task has ended
    #[arg(long, short)]
    pub(in crate::cli) follow: bool,
    /// Fold nothing, and begin with the conversation that the task goes on with
    #[arg(long)]
    pub(in crate::cli) full: bool,
}

#[derive(Args)]
pub(in crate::cli) struct Exec {
    /// A file of JavaScript, or - for standard input
    #[arg(required_unless_present = "code")]
    pub(in crate::cli) file: Option<PathBuf>,
    /// The JavaScript itself: the body of an async function
    #[arg(short = 'e', value_name = "CODE", conflicts_with = "file", allow_hyphen_values = true)]
    pub(in crate::cli) code: Option<String>,
    /// Use this agent's tools [default: the default grants]
    #[arg(long = "as", value_name = "AGENT")]
    pub(in crate::cli) agent: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) bounds: Bounds,
    #[command(flatten)]
    pub(in crate::cli) attendance: Attendance,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
}

#[derive(Args)]
pub(in crate::cli) struct Simulate {
    /// A scenario, or a fleet file
    #[arg(conflicts_with = "fleet", required_unless_present = "from")]
    pub(in crate::cli) file: Option<PathBuf>,
    /// Record this real task as a scenario: its id, the start of its id, or its --id key
    #[arg(long, value_name = "TASK", requires = "out", conflicts_with_all = ["file", "task", "seed", "seeds"])]
    pub(in crate::cli) from: Option<String>,
    /// The folder to write that scenario into
    #[arg(long, value_name = "DIR", requires = "from")]
    pub(in crate::cli) out: Option<PathBuf>,
    /// The task for the fleet's entry, in place of a scenario's tasks
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(in crate::cli) task: Option<String>,
    /// Run this one seed, and show its timeline
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..u64::MAX))]
    pub(in crate::cli) seed: Option<u64>,
    /// Run the seeds from 0 up to this [default: 100]
    #[arg(long, value_name = "N", conflicts_with = "seed", value_parser = clap::value_parser!(u64).range(1..))]
    pub(in crate::cli) seeds: Option<u64>,
}

#[derive(Args)]
pub(in crate::cli) struct Resume {
    /// Its id, the start of its id, or its --id key [default: the latest unfinished]
    pub(in crate::cli) task: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) going: Going,
}

#[derive(Args)]
pub(in crate::cli) struct Send {
    /// An agent's name, or a task's id, the start of its id, or its --id key
    #[arg(value_name = "AGENT|TASK")]
    pub(in crate::cli) to: String,
    /// What to say, or - to read it from standard input
    #[arg(required = true)]
    pub(in crate::cli) text: Vec<String>,
    /// Cancel the task, and go on with its conversation as a new one
    #[arg(long)]
    pub(in crate::cli) interrupt: bool,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
}

#[derive(Args)]
pub(in crate::cli) struct Signal {
    /// Its id, the start of its id, or its --id key
    pub(in crate::cli) task: String,
    /// The name that the task receives
    pub(in crate::cli) name: String,
    /// The value, or - to read it from standard input [default: null]
    #[arg(value_name = "JSON", allow_negative_numbers = true)]
    pub(in crate::cli) value: Option<String>,
    /// A key for the signal. The same key again sends nothing
    #[arg(long, value_name = "KEY")]
    pub(in crate::cli) id: Option<String>,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(in crate::cli) struct Sessions {
    #[command(subcommand)]
    pub(in crate::cli) command: Option<SessionCommand>,
    /// Only those of this agent
    #[arg(long, value_name = "AGENT")]
    pub(in crate::cli) agent: Option<String>,
    /// How many
    #[arg(long, short = 'n', value_name = "N", default_value = "20")]
    pub(in crate::cli) limit: u32,
    /// Only those begun before the one with this id
    #[arg(long, value_name = "ID")]
    pub(in crate::cli) before: Option<crate::TaskId>,
}

#[derive(Subcommand)]
pub(in crate::cli) enum SessionCommand {
    /// Print a session's state
    Show(SessionName),
    /// Delete a session that has no open task, so that its key starts afresh
    Delete(SessionName),
}

#[derive(Args)]
pub(in crate::cli) struct SessionName {
    /// The agent that has the session
    pub(in crate::cli) agent: String,
    /// The session's key
    pub(in crate::cli) key: String,
    /// The sender to whom the key belongs
    #[arg(long, value_name = "SENDER", default_value = "operator")]
    pub(in crate::cli) from: String,
}

#[derive(Args)]
pub(in crate::cli) struct Tasks {
    /// Only those that have unfinished work
    #[arg(long)]
    pub(in crate::cli) open: bool,
    /// How many
    #[arg(long, short = 'n', value_name = "N", default_value = "20")]
    pub(in crate::cli) limit: u32,
    /// Only those sent before this one
    #[arg(long, value_name = "TASK")]
    pub(in crate::cli) before: Option<String>,
}

#[derive(Args)]
pub(in crate::cli) struct Logs {
    /// Only this task and all that it delegated
    pub(in crate::cli) task: Option<String>,
    /// Go on printing, until that task has ended
    #[arg(long, short)]
    pub(in crate::cli) follow: bool,
    /// Begin so many events from the end [default: 100, or all of a task]
    #[arg(long, short = 'n', value_name = "N")]
    pub(in crate::cli) lines: Option<u32>,
}

#[derive(Args)]
pub(in crate::cli) struct Ui {
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long, value_name = "N", default_value = "0", hide_default_value = true)]
    pub(in crate::cli) port: u16,
    /// Show a simulation of this scenario or fleet file, in place of the project
    #[arg(long, value_name = "FILE")]
    pub(in crate::cli) sim: Option<PathBuf>,
    /// Its seed
    #[arg(long, value_name = "N", default_value = "0", requires = "sim")]
    pub(in crate::cli) seed: u64,
    /// As for `sim`
    #[arg(long, value_name = "TEXT", requires = "sim", allow_hyphen_values = true)]
    pub(in crate::cli) task: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
}
