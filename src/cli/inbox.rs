//! `rhizo approvals`, `approve`, `deny` and `answer`.

use rhizo_schemas::{Approval, ApprovalKind, Decision, Error, ErrorCode, text::clip};
use serde_json::json;

use super::{
    output::{self, Status},
    project::Project,
    runtime::block_on,
    service::{Owner, Request},
};
use crate::tools::shell::program::{quoted, visible};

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
    let (wish, rows) = review(approval);
    rows.iter().fold(format!("{:.8}  {} {wish}:", approval.id, approval.chain.join(" → ")), |text, (label, value)| {
        format!("{text}\n  {label:8}  {value}")
    })
}

/// What is wanted, and all that a person needs to decide. An agent's words each stay on one labelled line.
pub(super) fn review(
    Approval { kind, operation, input, review, .. }: &Approval,
) -> (String, Vec<(&'static str, String)>) {
    let (wish, mut rows) = match (review, kind) {
        (Some(review), _) => {
            let always = match (&review.always_prefix, &review.always_covers) {
                (Some(prefix), Some(covers)) => format!("saves `{}`, which covers {}", quoted(prefix), visible(covers)),
                _ => format!("is not offered: {}", review.why_not_always.as_deref().unwrap_or_default()),
            };
            let rows = vec![
                ("command", review.command.clone()),
                ("form", if review.is_shell_text { "shell text" } else { "direct" }.into()),
                ("folder", review.folder.clone()),
                ("it says", review.justification.clone()),
                ("risk", format!("{} {}", review.risk, review.risk_detail)),
                ("always", always),
            ];
            ("wants to run a command outside the sandbox".into(), rows)
        }
        (None, ApprovalKind::Question) => {
            ("asks".into(), vec![("question", visible(input["question"].as_str().unwrap_or_default()))])
        }
        (None, ApprovalKind::Notice) => (
            "(an extension) says".into(),
            input["text"].as_str().unwrap_or_default().lines().map(|line| ("notice", visible(line))).collect(),
        ),
        (None, ApprovalKind::Install) => {
            let row = |(label, key)| {
                Some((label, visible(&input.get(key).map(|it| it.as_str().map_or(it.to_string(), Into::into))?)))
            };
            let rows = [("source", "source"), ("name", "name"), ("revision", "revision"), ("asks for", "capabilities")];
            (
                "wants to install an extension, which only you can enable".into(),
                rows.into_iter().filter_map(row).collect(),
            )
        }
        (None, _) => (format!("wants to call {}", visible(operation)), vec![("input", visible(&input.to_string()))]),
    };
    if review.is_some() && input["background"] == true {
        rows.insert(2, ("input", "it runs in the background, and the agent can write to it".into()));
    }
    (wish, rows)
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
    let (id, end) = (approval.id, rhizo_schemas::ApprovalEnd::from(&decision));

    block_on(async {
        let ((), is_running) = Owner::errand(project, Request::Decide(id, decision)).await?;
        let later = if is_running || approval.kind == ApprovalKind::Notice {
            String::new()
        } else {
            format!(" Nothing is running; go on with `rhizo resume {}`, or `rhizo up`.", approval.root)
        };
        match json {
            true => output::print_json(&json!({ "id": id, "end": end })),
            false => output::print(&format!(
                "{id:.8} is {}.{later}",
                json!(end).as_str().unwrap_or_default().replace('_', " ")
            )),
        }
        Ok(Status::Completed)
    })
}
