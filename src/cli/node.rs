//! `rhizo node`.

use serde_json::json;

use super::{
    args::{Authority, NodeCommand},
    output::{self, Status},
    time,
};
use crate::{
    Error, NodeStatus, Project,
    project::Needs,
    service::{Connection, OUTDATED, Request, Role, block_on, errand, greet, join},
};

pub(super) fn node(project: &Project, command: NodeCommand, authority: Authority, json: bool) -> Result<Status, Error> {
    let options = authority.options(Needs::Nothing);
    let (object, text) = block_on(async {
        Ok(match command {
            NodeCommand::Invite { expires } => {
                let connection = Connection::open(project, &options, Role::Run).await?;
                let ticket: String = connection.ask_and_finish(Request::Invite(expires.0)).await?;
                let first = if connection.is_service() { "" } else { "Start this node with `rhizo up -d`. " };
                output::say(&format!(
                    "{first}Within {expires}, one machine can run `rhizo node join` with this ticket. Keep it secret."
                ));
                (json!({ "ticket": ticket, "expires": time::now() + expires.0 }), ticket)
            }
            NodeCommand::Join { ticket, name } => {
                let nodes = join(project, &options, &super::run::typed(&ticket)?, name).await?;
                let name = nodes.iter().find(|node| node.here).map(|node| node.name.as_str()).unwrap_or_default();
                (
                    json!({ "name": name, "nodes": nodes }),
                    format!("This node has joined as `{name}`. `rhizo up -d` puts it to work."),
                )
            }
            NodeCommand::List => {
                let client = greet(project).await?;
                let nodes: Vec<NodeStatus> = match &client {
                    Some(client) => client.ask(&Request::Nodes).await?,
                    None => project.records_or_empty()?.nodes()?,
                };
                (json!({ "nodes": nodes }), table(&nodes, client.is_some()))
            }
            NodeCommand::Revoke { name } => {
                project.records()?;
                let is_running = errand::<()>(project, Request::Revoke(name.clone())).await?.is_running;
                let later =
                    if is_running { "" } else { " The other nodes learn of it once this one runs: `rhizo up -d`." };
                (json!({ "revoked": name }), format!("`{name}` is revoked.{later}"))
            }
        })
    })?;
    output::print_either(json, &object, &text);
    Ok(Status::Completed)
}

fn table(nodes: &[NodeStatus], is_running: bool) -> String {
    let row = |node: &NodeStatus| {
        let state = match node {
            NodeStatus { revoked: true, .. } => "revoked",
            NodeStatus { here: true, .. } => "this node",
            NodeStatus { reachable: true, .. } => "reachable",
            _ if is_running => "unreachable",
            _ => "unknown, since nothing is running",
        };
        let problem = node.problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default();
        vec![
            node.name.clone(),
            format!("{:.12}", node.key),
            node.addresses.join(" "),
            node.backlog.to_string(),
            format!("{state}{problem}"),
        ]
    };
    output::headed(["NODE", "KEY", "LISTENS ON", "BACKLOG", "STATE"], nodes.iter().map(row))
}

/// Names the nodes that get no mail until they are upgraded.
pub(super) async fn warn_of_outdated(connection: &Connection) {
    for node in connection.ask::<Vec<NodeStatus>>(Request::Nodes).await.unwrap_or_default() {
        if node.problem.as_deref() == Some(OUTDATED) {
            output::warn(&format!("node `{}`: {OUTDATED}", node.name));
        }
    }
}

/// Awaits `work`. If that takes a while, an outdated node may be why.
pub(super) async fn warning_of_outdated<T>(connection: &Connection, work: impl Future<Output = T>) -> T {
    let warning = async {
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        warn_of_outdated(connection).await;
        std::future::pending().await
    };
    tokio::select! {
        ended = work => ended,
        never = warning => never,
    }
}
