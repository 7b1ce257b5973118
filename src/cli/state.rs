//! `rhizo state`: where a project's state is, taking over an old one, and going on after a restore.

use std::path::Path;

use serde_json::json;

use super::{
    args::StateCommand,
    output::{self, Status},
};
use crate::{
    Error, InDoubt, Project, Rollback,
    service::{Request, block_on, errand},
    text::clip,
};

pub(super) fn state(project: &Project, command: Option<StateCommand>, json: bool) -> Result<Status, Error> {
    match command {
        None => show(project, json)?,
        Some(StateCommand::Adopt { folder }) => adopt(project, &folder, json)?,
        Some(StateCommand::Accept { resume, cancel, force }) => {
            let in_doubt = match (resume, cancel) {
                (true, _) => Some(InDoubt::Resume),
                (_, true) => Some(InDoubt::Cancel),
                _ => None,
            };
            project.records()?;
            let asked = block_on(errand::<()>(project, Request::AcceptRollback { in_doubt, force }))?;
            let next = if asked.is_running { "" } else { " Open work goes on at the next `rhizo up`." };
            output::print_either(json, &json!({ "accepted": true }), &format!("The rollback is accepted.{next}"));
        }
    }
    Ok(Status::Completed)
}

pub(super) fn warn_of_earlier_states(project: &Project) {
    for folder in project.earlier_states() {
        let folder = folder.display();
        output::warn(&format!(
            "an earlier project has left its state in {folder}. This one starts afresh, and runs none of that. \
             If it is the same project, run `rhizo state adopt {folder}`"
        ));
    }
}

fn show(project: &Project, json: bool) -> Result<(), Error> {
    let mut rollback = None;
    if project.has_ledger() {
        // A copy is noticed only when a node opens it.
        block_on(errand::<serde_json::Value>(project, Request::Nodes))?;
        rollback = project.records()?.rollback()?;
    }
    let shown = |path: &Path| path.to_string_lossy().into_owned();
    let earlier: Vec<_> = project.earlier_states().iter().map(|path| shown(path)).collect();
    let mut parts = vec![format!("State is kept in {}.", project.state_dir().display())];
    for folder in &earlier {
        parts.push(format!("An earlier project has left {folder}. `rhizo state adopt` makes it this one's."));
    }
    if let Some(rollback) = &rollback {
        parts.extend(describe(project, rollback)?);
    }
    let object = json!({ "state": shown(project.state_dir()), "earlier": earlier, "rollback": rollback });
    output::print_either(json, &object, &parts.join("\n\n"));
    Ok(())
}

fn describe(project: &Project, rollback: &Rollback) -> Result<Vec<String>, Error> {
    let records = project.records()?;
    let mut parts = vec![format!("It was restored from a backup, as was noticed at {}.", rollback.noticed)];
    let mut rows = Vec::new();
    for root in &rollback.in_doubt {
        if let Ok(task) = records.status(*root) {
            rows.push(vec![format!("{root:.16}"), task.from, task.to, clip(&task.preview, 60).into()]);
        }
    }
    if !rows.is_empty() {
        let table = output::headed(["TASK", "FROM", "TO", "INPUT"], rows);
        parts.push(format!("This work is held. It may have been done since the backup:\n{table}"));
    }
    let peers = records.nodes()?.into_iter().filter(|node| !node.here && !node.revoked);
    let peers: Vec<_> = peers.map(|node| node.name).collect();
    if !peers.is_empty() {
        parts.push(format!("It will serve {}. Revoke any that you had revoked.", peers.join(", ")));
    }
    parts.push(if !rollback.awaited_nodes.is_empty() {
        format!(
            "It has yet to catch up with {}, which takes `rhizo up` at both ends.",
            rollback.awaited_nodes.join(", ")
        )
    } else if rollback.in_doubt.is_empty() {
        "Go on with `rhizo state accept`.".into()
    } else {
        "Go on with `rhizo state accept --cancel`, or `rhizo cancel` what was done and use `--resume`.".into()
    });
    Ok(parts)
}

fn adopt(project: &Project, folder: &Path, json: bool) -> Result<(), Error> {
    let adopted = project.adopt_state(folder)?.state_dir().to_owned();
    let text = format!("This project's state is now {}.", adopted.display());
    output::print_either(json, &json!({ "state": adopted.to_string_lossy() }), &text);
    Ok(())
}
