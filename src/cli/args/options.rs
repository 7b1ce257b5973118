//! The options of each command.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use rhizo_schemas::fleet::{Access, Dollars, Span};
use serde::{Deserialize, Serialize};

#[derive(Args)]
pub(in crate::cli) struct Merge {
    /// As for `diff`
    pub(in crate::cli) task: String,
    /// Shell text that must succeed on the merged files, in the sandbox
    #[arg(long, value_name = "CMD")]
    pub(in crate::cli) check: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
}

#[derive(Subcommand)]
pub(in crate::cli) enum Mcp {
    /// Serve `delegate`, `wait`, `members` and `execute` on standard input and output
    #[command(after_help = "Example:\n  claude mcp add rhizo -- rhizo -C ~/project mcp serve")]
    Serve(Serve),
}

#[derive(Args)]
pub(in crate::cli) struct Serve {
    /// Give `execute` this agent's tools [default: the default grants]
    #[arg(long = "as", value_name = "AGENT")]
    pub(in crate::cli) agent: Option<String>,
    /// Pass on to the server of an outside agent's session
    #[arg(long, hide = true)]
    pub(in crate::cli) socket: Option<PathBuf>,
    #[command(flatten)]
    pub(in crate::cli) attendance: Attendance,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
}

#[derive(Subcommand)]
pub(in crate::cli) enum Audit {
    /// Check every stored signature, and every task against its mail
    Verify,
}

#[derive(Subcommand)]
pub(in crate::cli) enum RuleCommand {
    /// Show each rule and what it covers
    List,
    /// Save a rule
    Add {
        /// A program, and at most one more word
        #[arg(required = true, allow_hyphen_values = true)]
        words: Vec<String>,
    },
    /// Delete a rule
    Remove {
        /// Its id, or the start of it
        id: String,
    },
    /// Say whether a rule covers a command; exit 1 if none does
    Check {
        /// The command
        #[arg(required = true, allow_hyphen_values = true)]
        words: Vec<String>,
    },
}

/// What happens to a call that needs a person.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(in crate::cli) enum Approvals {
    /// It waits for the prompt, or for `rhizo approve` in another terminal
    Ask,
    /// It is denied
    Deny,
}

#[derive(Args, Default)]
pub(in crate::cli) struct Attendance {
    /// What happens to a call that needs a person [default: ask on a terminal or under `up`, else deny]
    #[arg(long, value_name = "HOW")]
    pub(in crate::cli) approvals: Option<Approvals>,
}

#[derive(Args)]
pub(in crate::cli) struct Tools {
    #[command(subcommand)]
    pub(in crate::cli) query: ToolQuery,
    /// Show only what this agent may call [default: all that there is]
    #[arg(long = "as", value_name = "AGENT", global = true)]
    pub(in crate::cli) agent: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
}

#[derive(Subcommand)]
pub(in crate::cli) enum ToolQuery {
    /// List them
    List {
        /// Only those under this name
        namespace: Option<String>,
    },
    /// Find them by what they do, the best match first
    Search {
        /// Plain words
        #[arg(required = true)]
        query: Vec<String>,
        /// How many to show [default: 10]
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Print the TypeScript declarations of some
    Describe {
        /// Such as files.read
        #[arg(required = true)]
        paths: Vec<String>,
    },
    /// Print a .d.ts file of all that a script sees
    Types,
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
    /// Go on with the conversation of this task, interrupting it if it is still open
    #[arg(long = "continue", value_name = "TASK", conflicts_with = "to")]
    pub(in crate::cli) continues: Option<String>,
    /// A file with a JSON Schema that the result must fit
    #[arg(long, value_name = "FILE")]
    pub(in crate::cli) schema: Option<PathBuf>,
    /// For every agent that has a model: a table of [models], or such as anthropic/NAME. It needs no fleet file
    #[arg(long, value_name = "NAME")]
    pub(in crate::cli) model: Option<String>,
    /// Work on it by this method, which must be enabled, in place of the agent's own
    #[arg(long, value_name = "NAME")]
    pub(in crate::cli) method: Option<String>,
    /// Print the task's id and return. What needs a person waits in the inbox
    #[arg(long, short, conflicts_with = "approvals")]
    pub(in crate::cli) detach: bool,
    #[command(flatten)]
    pub(in crate::cli) bounds: Bounds,
    #[command(flatten)]
    pub(in crate::cli) attendance: Attendance,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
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
    #[arg(conflicts_with = "fleet")]
    pub(in crate::cli) file: PathBuf,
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

#[derive(Args, Default)]
pub(in crate::cli) struct Bounds {
    /// The task's deadline, such as 90s or 2h
    #[arg(long, value_name = "TIME")]
    pub(in crate::cli) timeout: Option<Span>,
    /// The most that the task and all it delegates may spend on models
    #[arg(long, value_name = "USD")]
    pub(in crate::cli) budget: Option<Dollars>,
}

#[derive(Args, Clone, Default, Serialize, Deserialize)]
pub(in crate::cli) struct Authority {
    /// Trust the project's settings for this run only
    #[arg(long, global = true)]
    pub(in crate::cli) trust: bool,
    /// Set a grant for every agent, such as files=write
    #[arg(long, value_name = "MODULE=ACCESS", value_delimiter = ',', value_parser = grant, global = true)]
    pub(in crate::cli) allow: Vec<(String, Access)>,
    /// Ignore the project's own rhizo.toml, .mcp.json and AGENTS.md
    #[arg(long, global = true)]
    pub(in crate::cli) no_project_config: bool,
}

fn grant(text: &str) -> Result<(String, Access), String> {
    let parsed = text
        .split_once('=')
        .and_then(|(module, access)| Some((module.trim().into(), serde_json::from_value(access.trim().into()).ok()?)));
    parsed.ok_or_else(|| "write it like files=write, with none, read or write".into())
}

#[derive(Args)]
pub(in crate::cli) struct Resume {
    /// Its id, the start of its id, or its --id key [default: the latest unfinished]
    pub(in crate::cli) task: Option<String>,
    /// As for `run`
    #[arg(long, value_name = "NAME")]
    pub(in crate::cli) model: Option<String>,
    /// As for `run`
    #[arg(long, short, conflicts_with = "approvals")]
    pub(in crate::cli) detach: bool,
    #[command(flatten)]
    pub(in crate::cli) attendance: Attendance,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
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

#[derive(Subcommand)]
pub(in crate::cli) enum AgentCommand {
    /// Add a copy of an agent
    Add {
        /// Its name
        name: String,
        /// The agent to copy
        #[arg(long, value_name = "AGENT")]
        template: String,
    },
    /// Remove an agent, and those that it spawned. Their open tasks end as undeliverable
    Remove {
        /// Its name
        name: String,
    },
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

#[derive(Subcommand)]
pub(in crate::cli) enum NodeCommand {
    /// Print a ticket with which one node can join, once
    Invite {
        /// How long it is good for
        #[arg(long, value_name = "TIME", default_value = "1h")]
        expires: Span,
    },
    /// Join the mesh that has issued a ticket
    Join {
        /// The ticket, or - to read it from standard input
        ticket: String,
        /// This node's name [default: that under [node], else the machine's]
        #[arg(long)]
        name: Option<String>,
    },
    /// Show each node, whether it can be reached, and how much waits for it
    List,
    /// Remove a node for good. The tasks sent to it end as undeliverable
    Revoke {
        /// Its name
        name: String,
    },
}

#[derive(Subcommand)]
pub(in crate::cli) enum ExtensionCommand {
    /// Install one, or a new revision of one. That enables nothing
    Add {
        /// A folder, or a git URL with an optional #branch or #tag
        source: String,
    },
    /// Show those that are installed, and what this project has enabled
    List,
    /// Activate its latest revision in this project
    Enable(Enable),
    /// Deactivate it in this project. Its data is kept
    Disable {
        /// Its name
        name: String,
    },
    /// Delete all of its revisions, and disable it here
    Remove {
        /// Its name
        name: String,
    },
    /// Run one of its commands
    Run {
        /// Its name
        name: String,
        /// The command
        command: String,
        /// What to pass on
        args: Vec<String>,
    },
}

#[derive(Args)]
pub(in crate::cli) struct Enable {
    /// Its name
    pub(in crate::cli) name: String,
    /// For these agents [default: as before, else all; a method then only for `run --method`]
    #[arg(long = "agent", value_name = "AGENT", value_delimiter = ',')]
    pub(in crate::cli) agents: Vec<String>,
    /// Withhold these of the capabilities that it asks for [default: as before; `disable` forgets that]
    #[arg(long, value_name = "CAPABILITY", value_delimiter = ',', value_parser = capability)]
    pub(in crate::cli) without: Vec<rhizo_schemas::Capability>,
    /// Also offer its skills
    #[arg(long)]
    pub(in crate::cli) skills: bool,
    /// Consent without being asked
    #[arg(long, short)]
    pub(in crate::cli) yes: bool,
}

fn capability(text: &str) -> Result<rhizo_schemas::Capability, String> {
    serde_json::from_value(text.trim().into()).map_err(|error| error.to_string())
}
