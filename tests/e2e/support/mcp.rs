//! A project with the scripted MCP server in it.

use serde_json::{Value, json};

use super::{Project, Ran};

pub(crate) fn named(names: &[&str]) -> Vec<Value> {
    names.iter().map(|name| json!({ "name": name, "inputSchema": { "type": "object" } })).collect()
}

impl Project {
    /// The server as `server.mjs`, and nothing that starts it.
    pub(crate) fn with_server(tools: &[Value]) -> Self {
        let project = Self::new();
        project.write("server.mjs", include_str!("mcp-server.mjs"));
        project.write("tools.json", json!(tools).to_string());
        project
    }

    /// The same as the module `srv`. `settings` go on from its table.
    pub(crate) fn with_mcp(tools: &[Value], settings: &str) -> Self {
        let project = Self::with_server(tools);
        project.write("rhizo.toml", format!("[mcp.srv]\ncommand = ['node', 'server.mjs']\n{settings}"));
        project
    }

    pub(crate) fn exec_granted(&self, grant: &str, code: &str) -> Ran {
        self.rhizo(&["exec", "--json", "--trust", "--allow", grant, "-e", code])
    }

    /// How often the server has logged this line.
    pub(crate) fn server_saw(&self, line: &str) -> usize {
        let log = std::fs::read_to_string(self.root().join("server.log")).unwrap_or_default();
        log.lines().filter(|logged| *logged == line).count()
    }
}
