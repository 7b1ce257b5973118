//! Having a project's node join another's mesh.

use rhizo_ledger::queries::NodeStatus;
use rhizo_schemas::{Error, ErrorCode, Ticket};

use super::{connection::without_fleet, greet};
use crate::{
    Project,
    project::{LoadOptions, Needs},
    state,
};

/// Joins with a ticket, and takes no mail yet. Returns the mesh's nodes.
pub(crate) async fn join(
    project: &Project,
    options: &LoadOptions,
    ticket: &str,
    name: Option<String>,
) -> Result<Vec<NodeStatus>, Error> {
    let mesh = ticket.parse::<Ticket>()?.mesh;
    let nodes = project.records_or_empty()?.nodes()?;
    if let Some(own) = nodes.iter().find(|node| node.here && !node.revoked)
        && state::mesh_id(project.state_dir()) == Ok(mesh)
    {
        let advice = "If it was revoked, it learns of that from `rhizo up`, and can then join anew";
        let message =
            format!("this node is in that mesh already, as `{}`; the ticket was not used. {advice}", own.name);
        return Err(Error::new(ErrorCode::InvalidInput, message));
    }
    if let Some(client) = greet(project).await? {
        let message =
            format!("process {} runs this project's node; stop it with `rhizo down`, and then join", client.hello.pid);
        return Err(Error::new(ErrorCode::LedgerBusy, message));
    }
    let mut network =
        project.load(&LoadOptions { needs: Needs::ToJoin, ..options.clone() })?.network.unwrap_or_default();
    network.name = name.or(network.name);
    let mesh = without_fleet(project).network(network).join(ticket).offline().start().await?;
    let nodes = mesh.nodes().await;
    mesh.shutdown().await.and(nodes)
}
