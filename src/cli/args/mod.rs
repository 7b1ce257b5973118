//! The command line's grammar.

mod help;
mod project;
mod shared;
mod tasks;

use std::path::PathBuf;

use crate::project::Moment;
use clap::{Args, Parser, Subcommand};

pub(super) use self::{help::command, project::*, shared::*, tasks::*};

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
    /// Keep the ledger, keys, trust and workspaces in this folder, whatever the project
    #[arg(long, global = true, value_name = "DIR")]
    pub(super) state: Option<PathBuf>,
    /// Print one JSON object, on failure too
    #[arg(long, global = true)]
    pub(super) json: bool,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Write a starter fleet for the keys, local servers and coding agents at hand
    #[command(after_help = "Example:\n  rhizo init")]
    Init {
        /// Look for none, and write script agents that survey the folder
        #[arg(long)]
        scripts: bool,
    },
    /// Talk with the fleet, and steer it while it works
    #[command(after_help = "Examples:\n  rhizo chat\n  rhizo chat --to coder --session parser")]
    Chat(Chat),
    /// Show what a task's agent has said and done
    #[command(after_help = "Examples:\n  rhizo transcript\n  rhizo transcript nightly-17 -f")]
    Transcript(Transcript),
    /// Print the address of the service's HTTP API, its token, or its OpenAPI file
    #[command(after_help = "Example:\n  curl -H \"Authorization: Bearer $(rhizo api token)\" $(rhizo api)/v1/tasks")]
    Api {
        #[command(subcommand)]
        command: Option<ApiCommand>,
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
    #[command(after_help = "Examples:\n  rhizo resume\n  rhizo resume nightly-17 --detach")]
    Resume(Resume),
    /// Run the project's node as a service, which goes on with all open work that is not paused
    #[command(after_help = "Examples:\n  rhizo up -d\n  rhizo up --model anthropic/NAME")]
    Up {
        /// Run it in the background
        #[arg(long, short)]
        detach: bool,
        /// As for `run`
        #[arg(long, value_name = "NAME")]
        model: Option<String>,
        #[command(flatten)]
        authority: Authority,
    },
    /// Stop the service. Open work stays in the ledger
    #[command(after_help = "Example:\n  rhizo down --grace 2m")]
    Down {
        /// How long running calls may take to end [default: 10s]
        #[arg(long, value_name = "TIME")]
        grace: Option<Moment>,
    },
    /// Show the agents, and what each open session is waiting for
    #[command(after_help = "Example:\n  rhizo ps --json | jq '.sessions[].waits_for'")]
    Ps,
    /// Open the dashboard
    #[command(after_help = "Examples:\n  rhizo ui\n  rhizo ui --sim refunds.toml --seed 17")]
    Ui(Ui),
    /// List the tasks that you have sent, the latest first
    #[command(after_help = "Examples:\n  rhizo tasks --open\n  rhizo tasks -n 100 --json")]
    Tasks(Tasks),
    /// Steer an open task, follow up an ended one, or start new work with a note
    #[command(
        after_help = "Examples:\n  rhizo send lead The staging server is back\n  rhizo send 019b5c --interrupt Stop, and revert that"
    )]
    Send(Send),
    /// Send an open task a named value, which it takes with `mesh.receive`
    #[command(
        after_help = "Examples:\n  rhizo signal order-17 shipped\n  rhizo signal 019b5c paid '{\"cents\": 1250}' --id event-5531"
    )]
    Signal(Signal),
    /// List the keyed sessions, show the state of one, or delete one
    #[command(
        after_help = "Examples:\n  rhizo sessions --agent desk\n  rhizo sessions show desk customer-7\n  rhizo sessions delete desk customer-7"
    )]
    Sessions(Sessions),
    /// Wait for a task, and print its result
    #[command(after_help = "Example:\n  rhizo wait $(rhizo run --detach \"Fix the build\")")]
    Wait {
        /// Its id, the start of its id, or its --id key [default: the latest]
        task: Option<String>,
        #[command(flatten)]
        authority: Authority,
    },
    /// End a task and all that it delegated, for good
    #[command(after_help = "Example:\n  rhizo cancel 019b5c")]
    Cancel {
        /// Its id, the start of its id, or its --id key
        task: String,
    },
    /// Print the event log. With --json, an object on each line
    #[command(after_help = "Examples:\n  rhizo logs -f\n  rhizo logs nightly-17 --json")]
    Logs(Logs),
    /// Add or remove an agent at run time
    #[command(after_help = "Examples:\n  rhizo agent add coder-2 --template coder\n  rhizo agent remove coder-2")]
    Agent {
        #[command(subcommand)]
        command: AgentCommand,
        #[command(flatten)]
        authority: Authority,
    },
    /// Install extensions, and enable them in this project
    #[command(
        after_help = "Examples:\n  rhizo extension add ./todo\n  rhizo extension enable todo --agent lead\n  rhizo extension run todo show"
    )]
    Extension {
        #[command(subcommand)]
        command: ExtensionCommand,
        #[command(flatten)]
        authority: Authority,
    },
    /// Make one mesh of several machines
    #[command(
        after_help = "Examples:\n  rhizo node invite\n  rhizo node join rhizo-ticket-…\n  rhizo node revoke old-laptop"
    )]
    Node {
        #[command(subcommand)]
        command: NodeCommand,
        #[command(flatten)]
        authority: Authority,
    },
    /// Show where the project's state is, and what is held after a restore from a backup
    #[command(after_help = "Examples:\n  rhizo state\n  rhizo state accept --cancel")]
    State {
        #[command(subcommand)]
        command: Option<StateCommand>,
    },
    /// Show each setting, and where it comes from
    #[command(after_help = "Example:\n  rhizo config | grep limits")]
    Config,
    /// Print a script that completes rhizo's commands in a shell
    #[command(after_help = "Example:\n  source <(rhizo completions bash)")]
    Completions {
        /// Which shell
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    Background,
    /// Show and trust the settings of this project that go beyond the defaults
    #[command(after_help = "Example:\n  rhizo trust --yes")]
    Trust {
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// List what waits for you, with each review in full
    #[command(after_help = "Example:\n  rhizo approvals --json")]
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
    #[command(after_help = "Examples:\n  rhizo deny 3fa9\n  rhizo deny 3fa9 Use the test database")]
    Deny {
        /// Its id, or the start of it
        id: String,
        /// Why, or what to do instead. The agent gets this
        reason: Vec<String>,
    },
    /// Answer an agent's question
    #[command(after_help = "Example:\n  rhizo answer 3fa9 Use the staging database")]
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
    #[command(after_help = "Example:\n  rhizo doctor")]
    Doctor,
    /// Find and describe the operations that scripts can call
    #[command(
        after_help = "Examples:\n  rhizo tools search close a ticket\n  rhizo tools types --as lead > rhizo.d.ts"
    )]
    Tools(Tools),
    /// Show a task and all that it delegated
    #[command(after_help = "Example:\n  rhizo trace nightly-17")]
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
    /// Show what has been changed in the worktrees of a task and of all that it delegated
    #[command(after_help = "Example:\n  rhizo diff 019b5c | less")]
    Diff {
        /// A task's id, the start of its id or its --id key, or a branch like rhizo/coder-3fa9c1d2e4
        #[arg(required = true, value_name = "TASK|BRANCH")]
        tasks: Vec<String>,
    },
    /// Merge all of that work into your branch, or leave your tree as it is
    #[command(
        after_help = "Examples:\n  rhizo merge 019b5c --check 'cargo test --offline'\n  rhizo merge 019b5c --squash -m 'Fix the parser'"
    )]
    Merge(Merge),
    /// Remove the workspaces whose work is merged or that have none, and forget old finished tasks
    #[command(after_help = "Example:\n  rhizo gc --older-than 7d")]
    Gc {
        /// How long a task must have been finished
        #[arg(long, value_name = "TIME", default_value = "30d")]
        older_than: Moment,
    },
    /// Add and log in to MCP servers, or offer the fleet as one
    #[command(
        subcommand,
        after_help = "Examples:\n  rhizo mcp list\n  rhizo mcp login tracker\n  rhizo mcp serve --as lead"
    )]
    Mcp(Mcp),
    /// Run a fleet on virtual time under seeded faults, or record a real task to run so
    #[command(
        after_help = "Examples:\n  rhizo sim --from nightly-17 --out tests/nightly\n  rhizo sim rhizo.toml\n  rhizo sim refunds.toml --seeds 1000\n  rhizo sim refunds.toml --seed 17"
    )]
    Sim(Simulate),
    /// Check the ledger
    #[command(subcommand, after_help = "Example:\n  rhizo audit verify")]
    Audit(Audit),
}
