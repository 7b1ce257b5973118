//! Finding the keys, local servers and coding agents at hand, and a lead, a coder and a reviewer that use them.

use std::{env, path::Path, time::Duration};

use futures_util::future::join_all;
use reqwest::Url;
use serde_json::{Value, json};

use crate::{model::HttpModel, net, tools::shell::program};

const MODELS: [&str; 8] = [
    "anthropic/claude-sonnet-5-5",
    "openai/gpt-6.2-sol",
    "gemini/gemini-3.8-flash",
    "openrouter/anthropic/claude-sonnet-5.5",
    "xai/grok-4.7",
    "deepseek/deepseek-v4-pro",
    "mistral/mistral-medium-latest",
    "groq/openai/gpt-oss-120b",
];
const CODING_AGENTS: [&[&str]; 3] = [&["claude-agent-acp"], &["codex-acp"], &["opencode", "acp"]];

/// Where Ollama, llama.cpp, LM Studio and vLLM usually listen. `RHIZO_LOCAL_SERVERS` replaces the list.
const LOCAL_SERVERS: &str = "http://127.0.0.1:11434 http://127.0.0.1:8080 http://127.0.0.1:1234 http://127.0.0.1:8000";

#[derive(Default)]
pub(super) struct Found {
    /// The user's own default, which the agents get by naming no model.
    default: Option<String>,
    /// The first model whose key is set.
    keyed: Option<&'static str>,
    local: Option<Local>,
    coding_agents: Vec<&'static [&'static str]>,
}

struct Local {
    url: String,
    model: String,
    is_ollama: bool,
    window: u64,
}

async fn ask(base: &str) -> Option<Local> {
    let url = Url::parse(base).ok()?.join("/v1/models").ok()?;
    let client = net::build(net::client(&url).timeout(Duration::from_secs(1))).ok()?;
    let listed: Value = client.get(url).send().await.ok()?.json().await.ok()?;
    let first =
        listed["data"].as_array()?.iter().find(|model| model["id"].as_str().is_some_and(|id| !id.contains("embed")))?;
    Some(Local {
        url: format!("{}/v1", base.trim_end_matches('/')),
        model: first["id"].as_str()?.into(),
        is_ollama: first["owned_by"] == "library",
        // As vLLM and llama.cpp report it.
        window: first["max_model_len"]
            .as_u64()
            .or(first["meta"]["n_ctx"].as_u64())
            .filter(|it| *it > 0)
            .unwrap_or(32_768),
    })
}

impl Found {
    pub(super) async fn at_hand(project: &Path, default: Option<String>) -> Self {
        let servers = env::var("RHIZO_LOCAL_SERVERS").unwrap_or(LOCAL_SERVERS.into());
        let is_installed =
            |words: &&[&str]| program::on_path(words[0], |folder| !program::is_inside(folder, project)).is_some();
        Self {
            default,
            keyed: MODELS.into_iter().find(|name| HttpModel::named(name).is_ok()),
            local: join_all(servers.split_whitespace().map(ask)).await.into_iter().flatten().next(),
            coding_agents: CODING_AGENTS.into_iter().filter(is_installed).collect(),
        }
    }

    pub(super) fn names(&self) -> Vec<String> {
        let local = self.local.iter().map(|Local { url, model, .. }| format!("{model} at {url}"));
        let keyed = self.keyed.iter().map(|model| format!("a key for {model}"));
        let default = self.default.iter().map(|model| format!("your default model, {model}"));
        default.chain(keyed).chain(local).chain(self.coding_agents.iter().map(|words| words[0].into())).collect()
    }

    /// The line that gives an agent its model.
    fn model(&self) -> Option<String> {
        if self.default.is_some() {
            return Some("# With no `model`, it has the one in your config.toml.".into());
        }
        let name = self.keyed.or(self.local.as_ref().map(|_| "local"))?;
        Some(format!("model = \"{name}\""))
    }

    /// Without a model, a script leads.
    pub(super) fn scripts(&self) -> &'static [(&'static str, &'static str)] {
        if self.model().is_some() { &[] } else { &[("agents/lead.js", include_str!("lead.js"))] }
    }

    /// The fleet file. `setup` is shell text for the coder's worktrees, or empty.
    pub(super) fn fleet(&self, setup: &str) -> Option<String> {
        let model = self.model();
        let outside = |words: &&[&str]| format!("acp = {}", json!(words));
        let with = |tools: &str| model.as_ref().map(|model| format!("{model}\ntools = {{ {tools} }}"));
        let coder = self.coding_agents.first().map(outside).or(with("files = \"write\", shell = \"write\""))?;
        let reviewer = with("shell = \"read\"").or(self.coding_agents.last().map(outside))?;
        let lead = model.map_or("script = \"agents/lead.js\"".into(), |model| {
            format!("{model}\ncache = \"1h\"  # it waits for its coders for longer than the usual five minutes\ninstructions = \"\"\"\n{LEADING}\"\"\"")
        });
        let local = self.local.as_ref().map(|Local { url, model, is_ollama, window }| {
            let api = if *is_ollama { "ollama" } else { "openai-chat" };
            format!("\n[models.local]\napi = \"{api}\"\nbase_url = {}\nname = {}\ncontext_window = {window}\nprice = {{ input = 0, output = 0 }}\n", json!(url), json!(model))
        });
        let setup =
            if setup.is_empty() { "# setup = \"make deps\"".into() } else { format!("setup = {}", json!(setup)) };
        Some(format!(
            r#"entry = "lead"

[limits]
cost_usd = 5.0  # for each task that you give, with all that it delegates

# [sandbox]
# hosts = ["packages.example.com"]  # lets commands reach your package registry
{}
[agents.lead]
description = "Plans and hands out work"
delegates_to = ["coder", "reviewer"]
{lead}

[agents.coder]
description = "Makes and tests one change, in a git worktree of its own"
delegates_to = []
workspace = "worktree"
# Runs in each new worktree and before `rhizo merge --check`, outside the sandbox.
{setup}
{coder}
instructions = """
{CODING}"""

[agents.reviewer]
description = "Reviews a change and changes nothing. Give it the coder's task as its `workspace`"
delegates_to = []
{reviewer}
instructions = """
{REVIEWING}"""
"#,
            local.unwrap_or_default()
        ))
    }
}

const LEADING: &str = "\
Answer questions yourself. For changes, read enough to split the work, and then:
1. Give each separate change to a coder, all at once. Say what is wanted and how to tell that it is done.
2. Have the reviewer check each, with that coder's task as its `workspace`. Tell it what was asked.
3. Send what must be fixed back to the same coder, with `continue`.
4. Combine several changes with `mesh.merge`. If they conflict, give a coder the new workspace to settle and test.
5. Work that is not wanted would land too, so `mesh.discard` it.
End with what was done, what was tested, and what is left. Rhizo then tells the user how to land it.
";

const CODING: &str = "\
Make the change that you are asked for, and no other. Read the code first, and follow its style.
Add or update tests, and run the project's tests and linter. Do not weaken a test to make it pass.
Commit with a subject that describes the change.
End with a short report: what you changed, the commands that you ran and their results, and what you could not do.
";

const REVIEWING: &str = "\
Read the change, and the code around it. Check that it does what was asked, handles edge cases, and is tested.
Where you doubt something, try it. Change nothing.
Begin your answer with APPROVED or CHANGES NEEDED. Then give each problem with its file and line, the worst first.
Leave out matters of taste.
";
