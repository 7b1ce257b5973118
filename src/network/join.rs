//! Joining a mesh with a ticket. A state folder changes only once the node has been let in.

use std::{fs, io::Write, path::Path, time::Duration};

use rhizo_actors::ports::Clock;
use rhizo_ledger::Reader;
use rhizo_schemas::{Error, ErrorCode, Greeting, Refusal, Roster, RosterNode, SecretKey, Signed, Ticket};

use super::{Network, quic};
use crate::{
    disk::{unusable, write_private},
    state::{self, JOINED, LEDGER, NODE_KEY, OWNER_KEY},
    system::SystemClock,
};

const PATIENCE: Duration = Duration::from_secs(10);

/// Returns the roster that lists this key.
pub(crate) async fn enrol(options: &Network, ticket: &Ticket, key: &SecretKey) -> Result<Signed<Roster>, Error> {
    let name = options.name();
    let asked = Greeting::Join(ticket.enrol(RosterNode::new(key.public(), name.clone())));
    let asking = async {
        match (&options.nats, ticket.addresses.is_empty()) {
            (None, false) => quic::ask(options, key, ticket, &asked).await,
            #[cfg(feature = "nats")]
            (Some(_), true) => super::nats::ask(options, ticket, &asked).await,
            (None, true) => Err("the mesh uses a broker; set `nats` under [node] as its other nodes do".into()),
            _ => Err("the mesh uses no broker; remove `nats` from [node]".into()),
        }
    };
    let silent = match ticket.addresses.join(" or ") {
        none if none.is_empty() => {
            "the ticket's node does not answer on that broker; check that `rhizo up` runs there".into()
        }
        addresses => {
            format!("nothing answered at {addresses}; check that `rhizo up` runs there, and that UDP gets through")
        }
    };
    let failed = |code, problem: String| Err(Error::new(code, format!("the node has not joined: {problem}")));
    let lists_it = |roster: &Signed<Roster>| {
        roster.clone().verify(ticket.mesh).is_ok_and(|it| it.nodes.iter().any(|node| node.id == key.public()))
    };
    match tokio::time::timeout(PATIENCE, asking).await.unwrap_or(Err(silent)) {
        Ok(Greeting::Welcome(roster)) if lists_it(&roster) => Ok(roster),
        Ok(Greeting::Refused(Refusal::NameTaken, _)) => failed(
            ErrorCode::InvalidConfig,
            format!("another node is named `{name}`; give this one a `name` of its own"),
        ),
        Ok(Greeting::Refused(refusal, _)) => {
            failed(ErrorCode::MailRejected, format!("{refusal}; ask for a new ticket"))
        }
        Ok(_) => failed(ErrorCode::MailRejected, "the answer is not from the mesh's owner".into()),
        Err(problem) => failed(ErrorCode::Undeliverable, problem),
    }
}

/// Makes a state folder, whose lock is held, that of a node of the ticket's mesh. One that is already stays as it is.
pub(crate) async fn join(options: &Network, ticket: &Ticket, folder: &Path) -> Result<(), Error> {
    // The key that it joins with is kept, so that a lost answer does not waste the ticket.
    let ledger = folder.join(LEDGER);
    let joining = folder.join(format!("joining-{:.16}.key", SecretKey::from_seed(ticket.seed).public()));
    let records = ledger.exists().then(|| Reader::open(&ledger)).transpose()?;
    let nodes = records.as_ref().map(Reader::nodes).transpose()?.unwrap_or_default();
    let is_revoked = nodes.iter().any(|node| node.here && node.revoked);
    if state::mesh_id(folder).is_ok_and(|mesh| mesh == ticket.mesh) && !is_revoked {
        return Ok(());
    }
    let has_places =
        || fs::read_dir(folder.join("workspaces")).into_iter().flatten().flatten().any(|entry| entry.path().is_dir());
    let obstacle = match records.map(|records| records.unfinished()).transpose()? {
        _ if !is_revoked && nodes.iter().any(|node| !node.here && !node.revoked) => {
            Some("it is in another mesh; revoke it there, or revoke that mesh's other nodes")
        }
        Some((_, open)) if open > 0 => Some("it has open tasks; let them end, or cancel them"),
        _ if has_places() => Some("it has workspaces; merge them, and run `rhizo gc`"),
        _ => None,
    };
    if let Some(obstacle) = obstacle {
        return Err(Error::new(ErrorCode::InvalidConfig, format!("this node cannot join, since {obstacle}")));
    }
    let roster = enrol(options, ticket, &state::key_or_new(&joining)?).await?;
    let settle = || {
        // What it has signed is of another mesh, so it starts a new ledger and the old one is kept beside it.
        let aside = folder.join(format!("before-{}", SystemClock.now().millis()));
        let wal = format!("{LEDGER}-wal");
        for name in [LEDGER, &wal, &format!("{LEDGER}-shm"), JOINED, OWNER_KEY, NODE_KEY]
            .into_iter()
            .filter(|name| folder.join(name).exists())
        {
            crate::disk::create_private(&aside).and_then(|()| fs::rename(folder.join(name), aside.join(name)))?;
        }
        write_private(&folder.join(NODE_KEY), |file| file.write_all(&fs::read(&joining)?))?;
        write_private(&folder.join(JOINED), |file| file.write_all(&Greeting::Welcome(roster).encode()))?;
        fs::remove_file(&joining)
    };
    settle().map_err(|error| unusable(folder, error))
}
