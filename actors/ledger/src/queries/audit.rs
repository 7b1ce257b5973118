//! Checks a ledger against its signatures, from the owner's key down.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{
    Envelope, Identity, MailId, MemberRecord, MeshId, NodeId, Outcome, PublicKey, Refusal, Roster, Signable, Signed,
    TaskId, Verified,
};
use serde::Serialize;

use crate::{
    job::JobRow,
    tables::{Db, DelegationRow, MemberRow, Sql, select_delegations, select_jobs, select_members},
};

/// What an audit checked, and what it found.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Audit {
    /// Stored mails.
    pub mail: u64,
    /// Rosters and membership records.
    pub records: u64,
    /// Tasks sent from this node.
    pub tasks: u64,
    /// Empty for a sound ledger.
    pub problems: Vec<AuditProblem>,
}

/// One thing that the signatures do not bear out.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct AuditProblem {
    /// The mail concerned.
    pub mail: Option<MailId>,
    /// What is wrong.
    pub message: String,
}

/// Signatures are read as plain bytes, so that one of the wrong length is a finding and not an error.
fn verify<T: Signable>(bytes: Vec<u8>, signature: Vec<u8>, mesh: MeshId) -> Result<Verified<T>, Refusal> {
    Signed::from_parts(bytes, signature.try_into().map_err(|_| Refusal::BadSignature)?).verify(mesh)
}

impl Audit {
    pub(super) fn of(db: Db<'_>, mesh: MeshId) -> Sql<Self> {
        let mut audit = Self::default();
        for finding in db.all::<String>("PRAGMA main.quick_check", &[])?.into_iter().filter(|finding| finding != "ok") {
            audit.report(None, format!("the database is damaged: {finding}"));
        }
        let nodes = audit.check_rosters(db, mesh)?;
        let signers = audit.check_members(db, mesh, &nodes)?;
        let refused = audit.check_mail(db, mesh, &signers)?;
        audit.check_tasks(db, &refused)?;
        Ok(audit)
    }

    fn report(&mut self, mail: Option<MailId>, message: String) {
        self.problems.push(AuditProblem { mail, message });
    }

    /// Returns every node that the owner ever listed.
    fn check_rosters(&mut self, db: Db<'_>, mesh: MeshId) -> Sql<BTreeSet<NodeId>> {
        let mut ever = BTreeSet::new();
        let mut latest = BTreeSet::new();
        db.each(
            "SELECT epoch, bytes, signature FROM rosters ORDER BY epoch",
            |(epoch, bytes, signature): (u32, _, _)| {
                self.records += 1;
                match verify::<Roster>(bytes, signature, mesh) {
                    Ok(roster) if roster.epoch == epoch => latest = roster.nodes.iter().map(|node| node.id).collect(),
                    Ok(_) => self.report(None, format!("roster {epoch}: it was signed for another epoch")),
                    Err(refusal) => self.report(None, format!("roster {epoch}: {refusal}")),
                }
                ever.extend(&latest);
                Ok(())
            },
        )?;
        for node in db.all::<NodeId>("SELECT id FROM nodes WHERE current", &[])? {
            if !latest.contains(&node) {
                self.report(None, format!("node {node}: the latest roster does not list it"));
            }
        }
        Ok(ever)
    }

    /// Returns everyone who could ever sign mail. Those that have left still count.
    fn check_members(&mut self, db: Db<'_>, mesh: MeshId, nodes: &BTreeSet<NodeId>) -> Sql<BTreeSet<Identity>> {
        let mut latest = BTreeMap::new();
        let sql = "SELECT key, bytes, signature FROM member_records ORDER BY version";
        db.each(sql, |(key, bytes, signature): (PublicKey, _, _)| {
            self.records += 1;
            match verify::<MemberRecord>(bytes, signature, mesh) {
                Ok(record) if nodes.contains(&record.member.node) => drop(latest.insert(record.member, record)),
                Ok(_) => self.report(None, format!("member {key}: no roster lists its node")),
                Err(refusal) => self.report(None, format!("the record of member {key}: {refusal}")),
            }
            Ok(())
        })?;
        db.each(select_members!(""), |row: MemberRow| {
            let stored = (row.version, &row.name, &row.description, row.remote, row.removed);
            let signed = latest.get(&row.id).map(|it| (it.version, &it.name, &it.description, it.remote, it.removed));
            if signed != Some(stored) {
                self.report(None, format!("member `{}`: it differs from its signed record", row.name));
            }
            Ok(())
        })?;
        Ok(latest.into_keys().chain(nodes.iter().copied().map(Identity::of_node)).collect())
    }

    /// Returns the numbers of the mails that it reported.
    fn check_mail(&mut self, db: Db<'_>, mesh: MeshId, signers: &BTreeSet<Identity>) -> Sql<BTreeSet<i64>> {
        let mut refused = BTreeSet::new();
        let sql = "SELECT seq, id, sender, bytes, signature FROM mail WHERE forget_at IS NULL ORDER BY seq";
        db.each(sql, |(seq, id, sender, bytes, signature): (i64, MailId, PublicKey, _, _)| {
            self.mail += 1;
            let problem = match verify::<Envelope>(bytes, signature, mesh) {
                Ok(mail) if (mail.id, mail.sender.key) != (id, sender) => {
                    format!("its bytes are those of mail {}", mail.id)
                }
                Ok(mail) if !signers.contains(&mail.sender) => Refusal::UnknownSender.to_string(),
                Ok(_) => return Ok(()),
                Err(refusal) => refusal.to_string(),
            };
            refused.insert(seq);
            self.report(Some(id), format!("mail {id}: {problem}"));
            Ok(())
        })?;
        Ok(refused)
    }

    fn check_tasks(&mut self, db: Db<'_>, refused: &BTreeSet<i64>) -> Sql<()> {
        let mut problems = Vec::new();
        let mut check = |task: TaskId, seq: Option<i64>, what: &str, agrees: &dyn Fn(&Envelope) -> bool| {
            if seq.is_some_and(|seq| refused.contains(&seq)) {
                return Ok(());
            }
            let (mail, problem) = match seq.map(|seq| db.signed_mail(seq)).transpose()?.flatten() {
                Some((_, signed)) if signed.claim().is_ok_and(|mail| mail.task == task && agrees(&mail)) => {
                    return Ok(());
                }
                Some((id, _)) => (Some(id), format!("its record disagrees with its {what}, mail {id}")),
                None => (None, format!("its {what} is missing")),
            };
            problems.push(AuditProblem { mail, message: format!("task {task}: {problem}") });
            Sql::Ok(())
        };
        db.each(select_delegations!(""), |row: DelegationRow| {
            self.tasks += 1;
            check(row.task, Some(row.mail), "request", &|mail| row.is_request(mail))?;
            if row.reply.is_some() || row.outcome == Some(Outcome::Completed) {
                check(row.task, row.reply, "reply", &|mail| row.is_reply(mail))?;
            }
            Ok(())
        })?;
        db.each(select_jobs!(""), |row: JobRow| {
            check(row.id.task, Some(row.id.mail), "request", &|mail| {
                (mail.sender, mail.recipient.member.key) == (row.sender.member, row.id.agent)
            })
        })?;
        self.problems.append(&mut problems);
        Ok(())
    }
}
