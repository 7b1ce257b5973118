//! `rhizo approvals`, `approve`, `deny` and `answer`.

use serde_json::json;

use super::output::{self, Status};
use crate::{
    Approval, ApprovalEnd, ApprovalKind, ApprovalPrompt, Decision, Error, ErrorCode, Project,
    service::{Decide, Request, block_on, errand},
    text::clip,
};

fn waiting(project: &Project) -> Result<Vec<Approval>, Error> {
    if project.has_ledger() { project.records()?.approvals() } else { Ok(Vec::new()) }
}

pub(super) fn list(project: &Project, json: bool) -> Result<Status, Error> {
    match waiting(project)? {
        approvals if json => output::print_json(&json!({ "approvals": approvals })),
        approvals if approvals.is_empty() => output::print("Nothing waits for you."),
        approvals => output::print(&approvals.iter().map(describe).collect::<Vec<_>>().join("\n\n")),
    }
    Ok(Status::Completed)
}

pub(super) fn describe(approval: &Approval) -> String {
    format!("{:.8}  {} {}", approval.id, approval.chain.join(" → "), ApprovalPrompt::of(approval))
}

pub(super) fn decide(project: &Project, typed: &str, decision: Decision, json: bool) -> Result<Status, Error> {
    let unknown = |problem| Err(Error::new(ErrorCode::UnknownApproval, format!("`{}`: {problem}", clip(typed, 80))));
    let mut found = waiting(project)?;
    found.retain(|approval| !typed.is_empty() && approval.id.to_string().starts_with(&typed.to_lowercase()));
    let approval = match &found[..] {
        [one] => one,
        [] => return unknown("no approval with this id is waiting; `rhizo approvals` lists them"),
        _ => return unknown("several approvals' ids start with this; type more of it"),
    };
    approval.accepts(&decision)?;
    let id = approval.id;
    let end = json!(ApprovalEnd::from(&decision));
    let asked = block_on(errand::<()>(project, Request::Decide(Decide::on(approval, decision))))?;
    let mut text = format!("{id:.8} is {}.", end.as_str().unwrap_or_default().replace('_', " "));
    if !asked.is_running && approval.kind != ApprovalKind::Notice {
        text += &if project.has_embedded_state() {
            " Nothing is running; the task goes on when its program starts.".into()
        } else {
            format!(" Nothing is running; go on with `rhizo resume {}`, or `rhizo up`.", approval.root)
        };
    }
    output::print_either(json, &json!({ "id": id, "end": end }), &text);
    Ok(Status::Completed)
}
