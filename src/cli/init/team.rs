//! Finding the keys, local servers and coding agents at hand, and a lead, a coder and a reviewer that use them.

use std::{env, path::Path, time::Duration};

use futures_util::future::join_all;
use reqwest::Url;
use serde_json::{Value, json};

use crate::{model::known, net, tools::shell::program};

const MODELS: [&str; 3] = ["anthropic/claude-sonnet-5-5", "openai/gpt-6.2-sol", "gemini/gemini-3.8-flash"];
const CODING_AGENTS: [&[&str]; 3] = [&["claude-agent-acp"], &["codex-acp"], &["opencode", "acp"]];

/// Where Ollama, llama.cpp, LM Studio and vLLM usually listen. `RHIZO_LOCAL_SERVERS` replaces the list.
const LOCAL_SERVERS: &str = "http://127.0.0.1:11434 http://127.0.0.1:8080 http://127.0.0.1:1234 http://127.0.0.1:8000";

#[derive(Default)]
pub(super) struct Found {
    /// The first model whose key is set.
    keyed: Option<&'static str>,
    local: Option<Local>,
    coding_agents: Vec<&'static [&'static str]>,
}

struct Local {
    url: String,
    model: String,
    is_ollama: bool,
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
    })
}

impl Found {
    pub(super) async fn at_hand(project: &Path) -> Self {
        let servers = env::var("RHIZO_LOCAL_SERVERS").unwrap_or(LOCAL_SERVERS.into());
        let is_installed =
            |words: &&[&str]| program::on_path(words[0], |folder| !program::is_inside(folder, project)).is_some();
        Self {
            keyed: MODELS.into_iter().find(|name| known::table(name).is_ok_and(|table| known::key(&table).is_ok())),
            local: join_all(servers.split_whitespace().map(ask)).await.into_iter().flatten().next(),
            coding_agents: CODING_AGENTS.into_iter().filter(is_installed).collect(),
        }
    }

    pub(super) fn names(&self) -> Vec<String> {
        let local = self.local.iter().map(|Local { url, model, .. }| format!("{model} at {url}"));
        let keyed = self.keyed.iter().map(|model| format!("a key for {model}"));
        keyed.chain(local).chain(self.coding_agents.iter().map(|words| words[0].into())).collect()
    }

    fn model(&self) -> Option<&str> {
        self.keyed.or(self.local.as_ref().map(|_| "local"))
    }

    /// Without a model, a script leads.
    pub(super) fn scripts(&self) -> &'static [(&'static str, &'static str)] {
        if self.model().is_some() { &[] } else { &[("agents/lead.js", include_str!("lead.js"))] }
    }

    pub(super) fn fleet(&self) -> Option<String> {
        let model = self.model().map(|name| format!("model = \"{name}\""));
        let outside = |words: &&[&str]| format!("acp = {}", json!(words));
        let with = |tools: &str| model.as_ref().map(|model| format!("{model}\ntools = {{ {tools} }}"));
        let coder = self.coding_agents.first().map(outside).or(with("files = \"write\", shell = \"write\""))?;
        let reviewer = with("shell = \"read\"").or(self.coding_agents.last().map(outside))?;
        let lead = model.map_or("script = \"agents/lead.js\"".into(), |model| {
            format!("{model}\ninstructions = \"\"\"\n{LEADING}\"\"\"")
        });
        let local = self.local.as_ref().map(|Local { url, model, is_ollama }| {
            let api = if *is_ollama { "ollama" } else { "openai-chat" };
            format!("\n[models.local]\napi = \"{api}\"\nbase_url = {}\nname = {}\ncontext_window = 32768\nprice = {{ input = 0, output = 0 }}\n", json!(url), json!(model))
        });
        Some(format!(
            r#"entry = "lead"

[limits]
cost_usd = 5.0  # for each task that you give, with all that it delegates
{}
[agents.lead]
description = "Plans and hands out work"
delegates_to = ["coder", "reviewer"]
{lead}

[agents.coder]
description = "Makes and tests a change, on a git branch of its own"
delegates_to = []
workspace = "worktree"
# setup = "cargo fetch"  # runs in each new worktree, with the network
{coder}

[agents.reviewer]
description = "Reviews a change. Give it the coder's task as its `workspace`"
delegates_to = []
{reviewer}
"#,
            local.unwrap_or_default()
        ))
    }
}

const LEADING: &str =
    "Answer questions yourself. Give each change to the coder, and have the reviewer read it in the coder's workspace.
Send what must be fixed back with `continue`. End with what was done, and the command that lands it: rhizo merge TASK.";
