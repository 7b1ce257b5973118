//! What hooks are told. A notification is committed with its event, and stays until the hook has taken it.

use std::time::Duration;

use rhizo_schemas::{Approval, ApprovalKind, MailId, TaskReport, fleet::HookEvent};
use serde_json::{Value, json};

use crate::{
    command::{Command, Query},
    effect::Effect,
    tables::{DelegationRow, Notification, Sql, Tx},
};

const LONGEST_BACKOFF: Duration = Duration::from_secs(10 * 60);

/// A hook that has failed for so long is not coming back, and its news is stale.
const PATIENCE: Duration = Duration::from_secs(3 * 24 * 60 * 60);

/// A node that has been down for days still gives each notification so many tries.
const LEAST_TRIES: u32 = 12;

/// Tells of something that has come into the inbox.
pub(super) fn of_approval(tx: &mut Tx<'_>, approval: &Approval) -> Sql<()> {
    let Approval { id, kind, chain, operation, .. } = approval;
    let agent = chain.last().map_or("an agent", String::as_str);
    let text = match kind {
        ApprovalKind::Question => format!("{agent} has a question. See `rhizo approvals`, request {id:.8}."),
        ApprovalKind::Notice => format!("{agent} has left a note. See `rhizo approvals`."),
        _ => format!("{agent} waits for your approval of {operation}. See `rhizo approvals`, request {id:.8}."),
    };
    notify(tx, HookEvent::Approval, &json!({ "text": text, "approval": approval }))
}

/// Tells of a task that has ended, if it is a root.
pub(super) fn of_ended_task(tx: &mut Tx<'_>, sent: &DelegationRow, report: &TaskReport) -> Sql<()> {
    if sent.parent.is_some() || !tx.memory.fleet.hooks.values().any(|on| *on == HookEvent::TaskEnded) {
        return Ok(());
    }
    let agent = tx.label(sent.recipient)?;
    let schedule = tx.schedule_of(sent.task)?;
    let input = tx.mail_of(sent.task, sent.mail)?.ok().and_then(|mail| mail.body.parse::<Value>().ok());
    let origin = schedule.as_ref().map(|name| format!(", from the schedule {name},")).unwrap_or_default();
    let text = format!("Task {:.16} for {agent}{origin} ended: {}.", sent.task, report.outcome);
    let details = json!({ "text": text, "agent": agent, "schedule": schedule, "input": input, "report": report });
    notify(tx, HookEvent::TaskEnded, &details)
}

/// The `text` of the details is Rhizo's own wording, so that a chat service finds no markup of an agent's in it.
fn notify(tx: &mut Tx<'_>, event: HookEvent, details: &Value) -> Sql<()> {
    let fleet = tx.fleet();
    for (hook, _) in fleet.hooks.iter().filter(|(_, on)| **on == event) {
        let id = tx.id(MailId::new);
        let mut body = details.clone();
        body["event"] = event.as_str().into();
        body["id"] = json!(id);
        body["at"] = json!(tx.now);
        tx.store_notification(id, hook, &body)?;
        tx.emit(Effect::NotificationsChanged);
    }
    Ok(())
}

/// Brings what waits into line with the fleet's hooks, and has it tried at once.
pub(super) fn sync(tx: &mut Tx<'_>) -> Sql<()> {
    tx.keep_notifications_for(&tx.memory.fleet.hooks)?;
    tx.emit(Effect::NotificationsChanged);
    Ok(())
}

/// What the hook with this id is to be told next.
pub struct NextNotification(pub String);

impl Query for NextNotification {
    type Answer = Option<Notification>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        tx.next_notification(&tx.settings.fleet_name, &self.0)
    }
}

/// Whether any notification has yet to have its first try.
pub struct HasUntriedNotification;

impl Query for HasUntriedNotification {
    type Answer = bool;

    fn read(&self, tx: &Tx<'_>) -> Sql<bool> {
        tx.has_untried_notification(&tx.settings.fleet_name)
    }
}

/// Records how a try has ended. Answers whether there will be another.
pub struct SettleNotification {
    pub notification: Notification,
    pub problem: Option<String>,
}

impl Command for SettleNotification {
    type Answer = bool;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<bool> {
        let Notification { id, failures, .. } = self.notification;
        tx.emit(Effect::NotificationsChanged);
        match self.problem {
            Some(problem) if failures < LEAST_TRIES || tx.now.since(id.made_at()) < PATIENCE => {
                let backoff = Duration::from_secs(2_u64.saturating_pow(failures)).min(LONGEST_BACKOFF);
                tx.postpone_notification(id, tx.now + backoff, &problem).map(|()| true)
            }
            _ => tx.drop_notification(id).map(|()| false),
        }
    }
}
