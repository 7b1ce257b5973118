//! The options of the commands that manage a project's agents, tools, rules, nodes and extensions.

use std::path::PathBuf;

use crate::project::Span;
use clap::{Args, Subcommand};

use super::{Attendance, Authority};

#[derive(Subcommand)]
pub(in crate::cli) enum Mcp {
    /// Serve `delegate`, `wait`, `members` and `execute` on standard input and output
    #[command(after_help = "Example:\n  claude mcp add rhizo -- rhizo -C ~/project mcp serve")]
    Serve(Serve),
    /// Add a server to the fleet file, grant it, and try it
    #[command(
        after_help = "Examples:\n  rhizo mcp add tracker https://mcp.example.com/mcp\n  rhizo mcp add git --agent coder -- uvx mcp-server-git"
    )]
    Add(AddServer),
    /// Try each server, and show who is granted it
    List {
        #[command(flatten)]
        authority: Authority,
    },
    /// Remove a server from the fleet file, with its grants and its login
    Remove {
        /// Its id
        id: String,
    },
    /// Log in to a server in a browser
    Login {
        /// Its id
        id: String,
        #[command(flatten)]
        authority: Authority,
    },
    /// Forget a server's login
    Logout {
        /// Its id
        id: String,
    },
}

#[derive(Args)]
pub(in crate::cli) struct AddServer {
    /// The id that grants and scripts use
    pub(in crate::cli) id: String,
    /// Its URL, or after -- its program and arguments
    #[arg(required = true, value_name = "URL|COMMAND")]
    pub(in crate::cli) target: Vec<String>,
    /// Grant it to these agents [default: the fleet's entry]
    #[arg(long = "agent", value_name = "AGENT", value_delimiter = ',')]
    pub(in crate::cli) agents: Vec<String>,
    /// Pass these environment variables on to its program
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub(in crate::cli) pass_env: Vec<String>,
    /// Send its URL the token in this environment variable
    #[arg(long, value_name = "NAME")]
    pub(in crate::cli) bearer_token_env: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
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
pub(in crate::cli) enum ApiCommand {
    /// Print the token that every request needs
    Token {
        /// Make a new one. The old one stops working at once
        #[arg(long)]
        rotate: bool,
    },
    /// Print the API's OpenAPI description
    Openapi,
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
    pub(in crate::cli) without: Vec<crate::project::Capability>,
    /// Also offer its skills
    #[arg(long)]
    pub(in crate::cli) skills: bool,
    /// Consent without being asked
    #[arg(long, short)]
    pub(in crate::cli) yes: bool,
}

fn capability(text: &str) -> Result<crate::project::Capability, String> {
    serde_json::from_value(text.trim().into()).map_err(|error| error.to_string())
}

#[derive(Subcommand)]
pub(in crate::cli) enum StateCommand {
    /// Make the state that an earlier project has left this project's
    #[command(after_help = "Example:\n  rhizo state adopt ~/.local/state/rhizo/projects/shop-0123456789abcdef")]
    Adopt {
        /// The folder, as `rhizo state` names it
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Go on after the state was restored from a backup
    #[command(after_help = "Example:\n  rhizo state accept --cancel")]
    Accept {
        /// Go on with the held work, though it may repeat what it did after the backup
        #[arg(long)]
        resume: bool,
        /// End the held work that may have been done already
        #[arg(long, conflicts_with = "resume")]
        cancel: bool,
        /// Do not wait to catch up with every other node
        #[arg(long)]
        force: bool,
    },
}
