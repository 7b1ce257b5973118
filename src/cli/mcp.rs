//! `rhizo mcp`.

use std::process::{Command, Stdio};

use serde_json::json;

use super::{
    args::{AddServer, Mcp},
    output::{self, Status},
    serve,
};
use crate::{
    Error, Project,
    project::{LoadOptions, Needs, NewServer, ServerStatus},
    service::block_on,
    text::count,
};

pub(super) fn mcp(project: &Project, command: Mcp, json: bool) -> Result<Status, Error> {
    match command {
        Mcp::Serve(args) => return serve::mcp(project, args),
        Mcp::Add(AddServer { id, target, agents, pass_env, bearer_token_env, authority }) => {
            let mut server = NewServer { agents, pass_env, bearer_token_env, ..NewServer::default() };
            match &target[..] {
                [url] if url.starts_with("http://") || url.starts_with("https://") => server.url = Some(url.clone()),
                _ => server.command = target,
            }
            project.add_server(&id, &server)?;
            output::say(&format!("`{id}` is in the fleet file."));
            return list(project, Some(&id), &authority.options(Needs::Nothing), json);
        }
        Mcp::List { authority } => return list(project, None, &authority.options(Needs::Nothing), json),
        Mcp::Remove { id } => {
            project.remove_server(&id)?;
            output::print_either(json, &json!({ "removed": id }), &format!("`{id}` is removed, with its grants."));
        }
        Mcp::Login { id, authority } => {
            block_on(project.log_in(&id, &authority.options(Needs::Nothing), open_in_browser))?;
            output::print_either(json, &json!({ "logged_in": id }), &format!("You are logged in to `{id}`."));
        }
        Mcp::Logout { id } => {
            let existed = project.log_out(&id)?;
            let text =
                if existed { format!("The login of `{id}` is forgotten.") } else { format!("`{id}` had no login.") };
            output::print_either(json, &json!({ "logged_out": existed }), &text);
        }
    }
    Ok(Status::Completed)
}

fn list(project: &Project, only: Option<&str>, options: &LoadOptions, json: bool) -> Result<Status, Error> {
    let servers = block_on(project.servers(only, options))?;
    let row = |server: &ServerStatus| {
        let agents = if server.agents.is_empty() { "nobody".into() } else { server.agents.join(", ") };
        let state = server.problem.clone().unwrap_or_else(|| count(server.operations as u64, "operation"));
        vec![server.id.clone(), server.place.clone(), agents, state]
    };
    let mut text = output::headed(["SERVER", "AT", "GRANTED TO", "STATE"], servers.iter().map(row));
    if servers.is_empty() {
        text = "There is no MCP server. `rhizo mcp add` adds one.".into();
    }
    output::print_either(json, &json!({ "servers": servers }), &text);
    Ok(if servers.iter().all(|server| server.problem.is_none()) { Status::Completed } else { Status::Failed })
}

fn open_in_browser(address: &str) {
    output::say(&format!("To log in, open this in a browser on this machine:\n{address}"));
    let usual = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let words = std::env::var("BROWSER").ok().and_then(|command| shlex::split(&command));
    let words = words.unwrap_or_else(|| if output::has_terminal() { vec![usual.into()] } else { Vec::new() });
    // The server has chosen the address, and an opener would run any kind.
    if let Some((program, arguments)) = words.split_first()
        && (address.starts_with("https://") || address.starts_with("http://"))
    {
        let mut command = Command::new(program);
        command.args(arguments).arg(address).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        std::thread::spawn(move || command.status());
    }
}
