//! Nodes, members, and this node's own agents.

use rhizo_schemas::{Identity, MemberRecord, Name, NodeId, PublicKey, Roster, SessionId, Signed, Verified};
use rusqlite::Row;

use super::{
    Db, Sql, Tx,
    sql::{FromRow, column},
};
use crate::rules::admission::Membership;

#[derive(Clone, Debug)]
pub(crate) struct MemberRow {
    pub(crate) id: Identity,
    pub(crate) version: u32,
    pub(crate) name: Name,
    pub(crate) description: String,
    pub(crate) remote: bool,
    pub(crate) removed: bool,
}

/// Selects a [`MemberRow`], given the rest of the statement.
macro_rules! select_members {
    ($rest:literal) => {
        concat!("SELECT m.node, m.key, m.version, m.name, m.description, m.remote, m.removed FROM members m ", $rest)
    };
}
pub(crate) use select_members;

impl FromRow for MemberRow {
    fn from_row(row: &Row<'_>) -> Sql<Self> {
        Ok(Self {
            id: Identity { node: column(row, 0)?, key: column(row, 1)? },
            version: column(row, 2)?,
            name: column(row, 3)?,
            description: column(row, 4)?,
            remote: column(row, 5)?,
            removed: column(row, 6)?,
        })
    }
}

/// A current agent of this node, of the fleet in force.
#[derive(Clone, Debug)]
pub(crate) struct AgentRow {
    pub(crate) member: MemberRow,
    pub(crate) template: String,
    pub(crate) creator: Option<PublicKey>,
    /// The creator's session, unless the operator asked through the API.
    pub(crate) session: Option<SessionId>,
    /// Whether the fleet lacks its template, or that of an agent that spawned it.
    pub(crate) absent: bool,
}

impl FromRow for AgentRow {
    fn from_row(row: &Row<'_>) -> Sql<Self> {
        Ok(Self {
            member: MemberRow::from_row(row)?,
            template: column(row, 7)?,
            creator: column(row, 8)?,
            session: column(row, 9)?,
            absent: column(row, 10)?,
        })
    }
}

/// Selects an [`AgentRow`]. The first two parameters are this node and its fleet.
macro_rules! select_agents {
    ($rest:literal) => {
        concat!(
            "SELECT m.node, m.key, m.version, m.name, m.description, m.remote, m.removed,
                    a.template, a.creator, a.session, a.absent FROM members m JOIN agents a USING (key)
             WHERE m.node = ?1 AND NOT m.removed AND coalesce(a.fleet, ?2) = ?2 ",
            $rest
        )
    };
}

/// `name` for a member of this node and `name@node` for any other, so that none can pose as a local one.
fn label(member: Option<MemberRow>, is_local: bool, node: Option<(Name, bool)>) -> String {
    let name = member.as_ref().map_or("unknown", |member| member.name.as_str());
    if is_local {
        return name.into();
    }
    format!("{name}@{}", node.as_ref().map_or("unknown", |(name, _)| name.as_str()))
}

impl Db<'_> {
    fn stored_member(&self, id: Identity) -> Sql<Option<MemberRow>> {
        self.first(select_members!("WHERE key = ? AND node = ?"), &[&id.key, &id.node])
    }

    fn stored_node(&self, id: NodeId) -> Sql<Option<(Name, bool)>> {
        self.first("SELECT name, current FROM nodes WHERE id = ?", &[&id])
    }

    pub(crate) fn label_at(&self, here: NodeId, id: Identity) -> Sql<String> {
        Ok(label(self.stored_member(id)?, id.node == here, self.stored_node(id.node)?))
    }

    pub(crate) fn epoch(&self) -> Sql<u32> {
        Ok(self.first("SELECT coalesce(max(epoch), 0) FROM rosters", &[])?.unwrap_or(0))
    }
}

impl Tx<'_> {
    pub(crate) fn member(&self, id: Identity) -> Sql<Option<MemberRow>> {
        self.memory.memo.members.get_or_read(id, || self.stored_member(id))
    }

    /// A node's name, and whether the roster still lists it.
    pub(crate) fn node(&self, id: NodeId) -> Sql<Option<(Name, bool)>> {
        self.memory.memo.nodes.get_or_read(id, || self.stored_node(id))
    }

    pub(crate) fn agent(&self, key: PublicKey) -> Sql<Option<AgentRow>> {
        let read =
            || self.first(select_agents!("AND m.key = ?3"), &[&self.settings.node, &self.settings.fleet_name, &key]);
        self.memory.memo.agents.get_or_read(key, read)
    }

    pub(crate) fn agent_named(&self, name: &str) -> Sql<Option<AgentRow>> {
        let read =
            || self.first(select_agents!("AND m.name = ?3"), &[&self.settings.node, &self.settings.fleet_name, &name]);
        name.parse().map_or(Ok(None), |name| self.memory.memo.agents_by_name.get_or_read(name, read))
    }

    /// The agent that `creator` spawned under this request id.
    pub(crate) fn agent_requested(&self, creator: PublicKey, request: &str) -> Sql<Option<AgentRow>> {
        let sql = select_agents!("AND a.creator = ?3 AND a.request = ?4");
        self.first(sql, &[&self.settings.node, &self.settings.fleet_name, &creator, &request])
    }

    pub(crate) fn agents_spawned_by(&self, creator: PublicKey) -> Sql<Vec<AgentRow>> {
        self.all(
            select_agents!("AND a.creator = ?3 ORDER BY m.name"),
            &[&self.settings.node, &self.settings.fleet_name, &creator],
        )
    }

    pub(crate) fn agents(&self) -> Sql<Vec<AgentRow>> {
        self.all(select_agents!("ORDER BY m.name"), &[&self.settings.node, &self.settings.fleet_name])
    }

    /// The salt of an agent's key, also after it has left.
    pub(crate) fn salt(&self, key: PublicKey) -> Sql<Vec<u8>> {
        self.first("SELECT salt FROM agents WHERE key = ?", &[&key])?.ok_or(rusqlite::Error::QueryReturnedNoRows)
    }

    pub(crate) fn insert_agent(
        &self,
        key: PublicKey,
        salt: Vec<u8>,
        template: &str,
        spawned: Option<(PublicKey, Option<SessionId>, &str)>,
    ) -> Sql<()> {
        let fleet = (key != self.settings.operator.key).then_some(self.settings.fleet_name.as_str());
        let creator = spawned.map(|by| by.0);
        let session = spawned.and_then(|by| by.1);
        let request = spawned.map(|by| by.2);
        let sql =
            "INSERT INTO agents (key, salt, fleet, template, creator, session, request) VALUES (?, ?, ?, ?, ?, ?, ?)";
        self.memory.memo.forget_members();
        self.run(sql, &[&key, &salt, &fleet, &template, &creator, &session, &request]).map(drop)
    }

    pub(crate) fn set_absent(&self, key: PublicKey, absent: bool) -> Sql<()> {
        self.memory.memo.forget_members();
        self.run("UPDATE agents SET absent = ? WHERE key = ?", &[&absent, &key]).map(drop)
    }

    /// The members of other nodes that this one may address: all, or those of one name.
    pub(crate) fn remote_members(&self, name: Option<&str>) -> Sql<Vec<MemberRow>> {
        let Some(name) = name else {
            let sql = select_members!(
                "JOIN nodes n ON n.id = m.node WHERE m.node != ? AND n.current AND m.remote AND NOT m.removed
                 ORDER BY m.name, n.name"
            );
            return self.all(sql, &[&self.settings.node]);
        };
        let sql = select_members!(
            "JOIN nodes n ON n.id = m.node WHERE m.node != ? AND n.current AND m.remote AND NOT m.removed AND m.name = ?"
        );
        let read = || self.all(sql, &[&self.settings.node, &name]);
        name.parse().map_or(Ok(Vec::new()), |name| self.memory.memo.remote_by_name.get_or_read(name, read))
    }

    pub(crate) fn membership(&self, id: Identity) -> Sql<Membership> {
        let current = |is: Option<bool>| {
            is.map_or(Membership::Unknown, |is| if is { Membership::Current } else { Membership::Former })
        };
        let node = if id.node == self.settings.node {
            Membership::Current
        } else {
            current(self.node(id.node)?.map(|node| node.1))
        };
        if node != Membership::Current || id.is_node() {
            return Ok(node);
        }
        Ok(current(self.member(id)?.map(|member| !member.removed)))
    }

    pub(crate) fn label(&self, id: Identity) -> Sql<String> {
        Ok(label(self.member(id)?, id.node == self.settings.node, self.node(id.node)?))
    }

    pub(crate) fn store_member(&self, record: &Verified<MemberRecord>) -> Sql<()> {
        let (Identity { node, key }, signed) = (record.member, record.signed());
        self.memory.memo.forget_members();
        let sql = "INSERT INTO member_records (node, key, version, bytes, signature)
                   VALUES (?, ?, ?, ?, ?)";
        self.run(sql, &[&node, &key, &record.version, &signed.bytes, &signed.signature])?;
        let sql = "INSERT OR REPLACE INTO members (node, key, version, name, description, remote, removed)
                   VALUES (?, ?, ?, ?, ?, ?, ?)";
        self.run(
            sql,
            &[&node, &key, &record.version, &record.name, &record.description, &record.remote, &record.removed],
        )
        .map(drop)
    }

    /// The latest record of each current member of this node.
    pub(crate) fn own_member_records(&self) -> Sql<Vec<Signed<MemberRecord>>> {
        let sql = "SELECT r.bytes, r.signature FROM members m JOIN member_records r USING (key, node, version)
                   WHERE m.node = ? AND NOT m.removed ORDER BY m.name";
        let rows = self.all(sql, &[&self.settings.node])?;
        Ok(rows.into_iter().map(|(bytes, signature)| Signed::from_parts(bytes, signature)).collect())
    }

    /// The other nodes of the mesh.
    pub(crate) fn peers(&self) -> Sql<Vec<NodeId>> {
        self.all("SELECT id FROM nodes WHERE current AND id != ? ORDER BY name", &[&self.settings.node])
    }

    /// Puts a roster in force. To a node that it leaves out, every other node has left.
    pub(crate) fn store_roster(&self, roster: &Verified<Roster>) -> Sql<()> {
        let signed = roster.signed();
        self.memory.memo.forget_members();
        self.run(
            "INSERT INTO rosters (epoch, bytes, signature) VALUES (?, ?, ?)",
            &[&roster.epoch, &signed.bytes, &signed.signature],
        )?;
        self.run("UPDATE nodes SET current = 0", &[])?;
        let listed = roster.nodes.iter().any(|node| node.id == self.settings.node);
        for node in &roster.nodes {
            let sql = "INSERT INTO nodes (id, name, current) VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET name = ?2, current = ?3";
            self.run(sql, &[&node.id, &node.name, &listed])?;
        }
        Ok(())
    }
}
