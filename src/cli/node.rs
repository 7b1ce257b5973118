//! `rhizo node`.

use rhizo_actors::{NodeStatus, ports::Clock};
use rhizo_schemas::{Error, ErrorCode, Ticket};
use serde_json::json;

use super::{
    args::{Authority, NodeCommand},
    follow,
    output::{self, Status},
    project::Project,
    runtime::{Interrupts, block_on},
    service::{Launch, Owner, Request, Role, Wishes, greet},
};
use crate::{Fleet, Mesh, Network, network::OUTDATED, state, system::SystemClock};

pub(super) fn node(project: &Project, command: NodeCommand, authority: Authority, json: bool) -> Result<Status, Error> {
    let wishes = Wishes::of(authority);
    let (object, text) = block_on(async {
        Ok(match command {
            NodeCommand::Invite { expires } => {
                let owner = Owner::reach(project, &wishes, Role::Run).await?;
                let ticket = owner.ask::<String>(Request::Invite(expires.0)).await;
                let ticket = follow::part(&owner, &mut Interrupts::listen()?, true).await.and(ticket)?;
                let first = if owner.is_service() { "" } else { "Start this node with `rhizo up -d`. " };
                output::say(&format!(
                    "{first}Within {expires}, one machine can run `rhizo node join` with this ticket. Keep it secret."
                ));
                (json!({ "ticket": ticket, "expires": SystemClock.now() + expires.0 }), ticket)
            }
            NodeCommand::Join { ticket, name } => {
                let nodes = join(project, &wishes, &super::run::typed(&ticket)?, name).await?;
                let name = nodes.iter().find(|node| node.here).map(|node| node.name.as_str()).unwrap_or_default();
                (
                    json!({ "name": name, "nodes": nodes }),
                    format!("This node has joined as `{name}`. `rhizo up -d` puts it to work."),
                )
            }
            NodeCommand::List => {
                let guest = greet(project).await?;
                let nodes: Vec<NodeStatus> = match &guest {
                    Some(guest) => guest.ask(&Request::Nodes).await?,
                    None => project.records_or_empty()?.nodes()?,
                };
                (json!({ "nodes": nodes }), table(&nodes, guest.is_some()))
            }
            NodeCommand::Revoke { name } => {
                project.records()?;
                let ((), is_running) = Owner::errand(project, Request::Revoke(name.clone())).await?;
                let later =
                    if is_running { "" } else { " The other nodes learn of it once this one runs: `rhizo up -d`." };
                (json!({ "revoked": name }), format!("`{name}` is revoked.{later}"))
            }
        })
    })?;
    output::print_either(json, &object, &text);
    Ok(Status::Completed)
}

async fn join(
    project: &Project,
    wishes: &Wishes,
    ticket: &str,
    name: Option<String>,
) -> Result<Vec<NodeStatus>, Error> {
    let (mesh, nodes) = (ticket.parse::<Ticket>()?.mesh, project.records_or_empty()?.nodes()?);
    if let Some(own) =
        nodes.iter().find(|node| node.here && !node.revoked && state::mesh_id(&project.state) == Ok(mesh))
    {
        let advice = "If it was revoked, it learns of that from `rhizo up`, and can then join anew";
        return Err(Error::new(
            ErrorCode::InvalidInput,
            format!("this node is in that mesh already, as `{}`; the ticket was not used. {advice}", own.name),
        ));
    }
    if let Some(guest) = greet(project).await? {
        let message =
            format!("process {} runs this project's node; stop it with `rhizo down`, and then join", guest.hello.pid);
        return Err(Error::new(ErrorCode::LedgerBusy, message));
    }
    let network = Launch::new(project, &Wishes { is_joining: true, ..wishes.clone() })?.network.unwrap_or_default();
    let mut builder = Mesh::builder(Fleet::new())
        .state_dir(&project.state)
        .network(Network { name: name.or(network.name.clone()), ..network });
    (builder.project.fleet_name, builder.project.on_request) = ("no fleet".into(), true);
    let mesh = builder.join(ticket).offline().start().await?;
    let nodes = mesh.nodes().await;
    mesh.shutdown().await.and(nodes)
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
pub(super) async fn warn_of_outdated(owner: &Owner) {
    for node in owner.ask::<Vec<NodeStatus>>(Request::Nodes).await.unwrap_or_default() {
        if node.problem.as_deref() == Some(OUTDATED) {
            output::warn(&format!("node `{}`: {OUTDATED}", node.name));
        }
    }
}

/// Awaits `work`. If that takes a while, an outdated node may be why.
pub(super) async fn warning_of_outdated<T>(owner: &Owner, work: impl Future<Output = T>) -> T {
    let warning = async {
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        warn_of_outdated(owner).await;
        std::future::pending().await
    };
    tokio::select! {
        ended = work => ended,
        never = warning => never,
    }
}
