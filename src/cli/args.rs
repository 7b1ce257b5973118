//! The command line's grammar.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use rhizo_schemas::fleet::{Access, Dollars, Span};

/// Runs a fleet of agents that hand work to each other by signed, durable mail.
#[derive(Parser)]
#[command(
    name = "rhizo",
    version,
    after_help = "Exit status: 0 completed, 1 failed, 2 bad usage or settings, 3 stopped by a limit, 130 interrupted."
)]
pub(super) struct Cli {
    #[command(flatten)]
    pub(super) global: Global,
    #[command(subcommand)]
    pub(super) command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub(super) struct Global {
    /// The project [default: the nearest folder upward with a rhizo.toml, else this one]
    #[arg(short = 'C', global = true, value_name = "DIR")]
    pub(super) project: Option<PathBuf>,
    /// Use this fleet file instead of the project's rhizo.toml
    #[arg(long, global = true, value_name = "FILE")]
    pub(super) fleet: Option<PathBuf>,
    /// Print one JSON object, on failure too
    #[arg(long, global = true)]
    pub(super) json: bool,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Write a starter fleet for the keys, local servers and coding agents at hand
    Init {
        /// Look for none, and write script agents that survey the folder
        #[arg(long)]
        scripts: bool,
    },
    /// Give the fleet a task and wait for its result
    #[command(
        after_help = "Examples:\n  rhizo run \"Summarise README.md\"\n  rhizo run --to counter --input-json '[1, 2]' --id nightly-17"
    )]
    Run(Run),
    /// Run JavaScript once, with an agent's tools
    #[command(
        after_help = "Example:\n  rhizo exec -e 'return (await files.glob({pattern: \"**/*.rs\"})).paths.length'"
    )]
    Exec(Exec),
    /// Go on with a task that was interrupted, and wait for its result
    Resume {
        /// Its id, the start of its id, or its --id key [default: the latest unfinished]
        task: Option<String>,
        /// As for `run`
        #[arg(long, value_name = "NAME")]
        model: Option<String>,
        #[command(flatten)]
        attendance: Attendance,
        #[command(flatten)]
        authority: Authority,
    },
    /// Show and trust the settings of this project that go beyond the defaults
    Trust {
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// List what waits for you, with each review in full
    Approvals,
    /// Let a call that waits for you run
    #[command(after_help = "Examples:\n  rhizo approve 3fa9\n  rhizo approve 3fa9 --always")]
    Approve {
        /// Its id, or the start of it
        id: String,
        /// Also save the rule that its review offers
        #[arg(long)]
        always: bool,
        /// Also allow the same operation, or the very same command, for the rest of its root task
        #[arg(long, conflicts_with = "always")]
        for_task: bool,
    },
    /// Refuse a call or a question that waits for you
    Deny {
        /// Its id, or the start of it
        id: String,
    },
    /// Answer an agent's question
    Answer {
        /// Its id, or the start of it
        id: String,
        /// What to tell it
        #[arg(required = true, trailing_var_arg = true)]
        text: Vec<String>,
    },
    /// Manage the commands that may run outside the sandbox without asking
    #[command(
        subcommand,
        after_help = "Examples:\n  rhizo rules add git commit\n  rhizo rules check git commit -am wip"
    )]
    Rules(RuleCommand),
    /// Check the settings, the keys and the sandbox
    Doctor,
    /// Find and describe the operations that scripts can call
    #[command(
        after_help = "Examples:\n  rhizo tools search close a ticket\n  rhizo tools types --as lead > rhizo.d.ts"
    )]
    Tools(Tools),
    /// Show a task and all that it delegated
    Trace {
        /// Its id, the start of its id, or its --id key [default: the latest]
        task: Option<String>,
    },
    /// Show what each agent has spent, and how much of each limit that is
    #[command(after_help = "Examples:\n  rhizo cost\n  rhizo cost nightly-17 --json")]
    Cost {
        /// Only this task and all that it delegated [default: the whole project]
        task: Option<String>,
    },
    /// Show what a task has changed in its worktree
    #[command(after_help = "Example:\n  rhizo diff 019b5c | less")]
    Diff {
        /// Its id, the start of its id, or its --id key. A root stands for the one worktree under it
        task: String,
    },
    /// Merge a task's branch into yours, or leave your tree as it is
    #[command(after_help = "Example:\n  rhizo merge 019b5c --check 'cargo test --offline'")]
    Merge(Merge),
    /// Remove the workspaces whose work is merged, or that have none
    Gc,
    /// Offer the fleet to an MCP client
    #[command(subcommand)]
    Mcp(Mcp),
    /// Run a fleet on virtual time under seeded faults, and check its guarantees
    #[command(
        after_help = "Examples:\n  rhizo sim rhizo.toml --task \"*.md\"\n  rhizo sim refunds.toml --seeds 1000\n  rhizo sim refunds.toml --seed 17"
    )]
    Sim(Simulate),
    /// Check the ledger
    #[command(subcommand)]
    Audit(Audit),
}

#[derive(Args)]
pub(super) struct Merge {
    /// As for `diff`
    pub(super) task: String,
    /// Shell text that must succeed on the merged files, in the sandbox
    #[arg(long, value_name = "CMD")]
    pub(super) check: Option<String>,
    #[command(flatten)]
    pub(super) authority: Authority,
}

#[derive(Subcommand)]
pub(super) enum Mcp {
    /// Serve `delegate`, `wait`, `members` and `execute` on standard input and output
    #[command(after_help = "Example:\n  claude mcp add rhizo -- rhizo -C ~/project mcp serve")]
    Serve(Serve),
}

#[derive(Args)]
pub(super) struct Serve {
    /// Give `execute` this agent's tools [default: the default grants]
    #[arg(long = "as", value_name = "AGENT")]
    pub(super) agent: Option<String>,
    /// Pass on to the server of an outside agent's session
    #[arg(long, hide = true)]
    pub(super) socket: Option<PathBuf>,
    #[command(flatten)]
    pub(super) attendance: Attendance,
    #[command(flatten)]
    pub(super) authority: Authority,
}

#[derive(Subcommand)]
pub(super) enum Audit {
    /// Check every stored signature, and every task against its mail
    Verify,
}

#[derive(Subcommand)]
pub(super) enum RuleCommand {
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
pub(super) enum Approvals {
    /// It waits for the prompt, or for `rhizo approve` in another terminal
    Ask,
    /// It is denied
    Deny,
}

#[derive(Args, Default)]
pub(super) struct Attendance {
    /// What happens to a call that needs a person [default: ask on a terminal, else deny]
    #[arg(long, value_name = "HOW")]
    pub(super) approvals: Option<Approvals>,
}

#[derive(Args)]
pub(super) struct Tools {
    #[command(subcommand)]
    pub(super) query: ToolQuery,
    /// Show only what this agent may call [default: all that there is]
    #[arg(long = "as", value_name = "AGENT", global = true)]
    pub(super) agent: Option<String>,
    #[command(flatten)]
    pub(super) authority: Authority,
}

#[derive(Subcommand)]
pub(super) enum ToolQuery {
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
pub(super) struct Run {
    /// The task, or - to read it from standard input
    pub(super) text: Option<String>,
    /// The task as a JSON value
    #[arg(long, value_name = "JSON", conflicts_with = "text", allow_hyphen_values = true)]
    pub(super) input_json: Option<String>,
    /// Who gets it [default: the fleet's entry]
    #[arg(long, value_name = "AGENT")]
    pub(super) to: Option<String>,
    /// A key for the task. The same key again resumes it, or prints its stored result
    #[arg(long, value_name = "KEY")]
    pub(super) id: Option<String>,
    /// Go on with the conversation of this task, interrupting it if it is still open
    #[arg(long = "continue", value_name = "TASK", conflicts_with = "to")]
    pub(super) continues: Option<String>,
    /// A file with a JSON Schema that the result must fit
    #[arg(long, value_name = "FILE")]
    pub(super) schema: Option<PathBuf>,
    /// For every agent that has a model: a table of [models], or such as anthropic/NAME. It needs no fleet file
    #[arg(long, value_name = "NAME")]
    pub(super) model: Option<String>,
    #[command(flatten)]
    pub(super) bounds: Bounds,
    #[command(flatten)]
    pub(super) attendance: Attendance,
    #[command(flatten)]
    pub(super) authority: Authority,
}

#[derive(Args)]
pub(super) struct Exec {
    /// A file of JavaScript, or - for standard input
    #[arg(required_unless_present = "code")]
    pub(super) file: Option<PathBuf>,
    /// The JavaScript itself: the body of an async function
    #[arg(short = 'e', value_name = "CODE", conflicts_with = "file", allow_hyphen_values = true)]
    pub(super) code: Option<String>,
    /// Use this agent's tools [default: the default grants]
    #[arg(long = "as", value_name = "AGENT")]
    pub(super) agent: Option<String>,
    #[command(flatten)]
    pub(super) bounds: Bounds,
    #[command(flatten)]
    pub(super) attendance: Attendance,
    #[command(flatten)]
    pub(super) authority: Authority,
}

#[derive(Args)]
pub(super) struct Simulate {
    /// A scenario, or a fleet file
    #[arg(conflicts_with = "fleet")]
    pub(super) file: PathBuf,
    /// The task for the fleet's entry, in place of a scenario's tasks
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) task: Option<String>,
    /// Run this one seed, and show its timeline
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..u64::MAX))]
    pub(super) seed: Option<u64>,
    /// Run the seeds from 0 up to this [default: 100]
    #[arg(long, value_name = "N", conflicts_with = "seed", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) seeds: Option<u64>,
}

#[derive(Args, Default)]
pub(super) struct Bounds {
    /// The task's deadline, such as 90s or 2h
    #[arg(long, value_name = "TIME")]
    pub(super) timeout: Option<Span>,
    /// The most that the task and all it delegates may spend on models
    #[arg(long, value_name = "USD")]
    pub(super) budget: Option<Dollars>,
}

#[derive(Args, Default)]
pub(super) struct Authority {
    /// Trust the project's settings for this run only
    #[arg(long, global = true)]
    pub(super) trust: bool,
    /// Set a grant for every agent, such as files=write
    #[arg(long, value_name = "MODULE=ACCESS", value_delimiter = ',', value_parser = grant, global = true)]
    pub(super) allow: Vec<(String, Access)>,
    /// Ignore the project's own rhizo.toml, .mcp.json and AGENTS.md
    #[arg(long, global = true)]
    pub(super) no_project_config: bool,
}

fn grant(text: &str) -> Result<(String, Access), String> {
    let parsed = text
        .split_once('=')
        .and_then(|(module, access)| Some((module.trim().into(), serde_json::from_value(access.trim().into()).ok()?)));
    parsed.ok_or_else(|| "write it like files=write, with none, read or write".into())
}
