//! `rhizo state`: where a project's state is, taking over an old one, and going on after a restore.

use std::path::{Path, PathBuf};

use rhizo_actors::{InDoubt, Rollback};
use rhizo_schemas::{Error, ErrorCode, text::clip};
use serde_json::json;

use super::{
    args::StateCommand,
    binding,
    output::{self, Status},
    project::{self, Project},
    runtime::block_on,
    service::{Owner, Request},
};
use crate::{disk::real_path, state};

pub(super) const RESTORED: &str =
    "the state was restored from a backup, so open work is held until you accept that; see `rhizo state`";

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
            let ((), is_running) = block_on(Owner::errand(project, Request::AcceptRollback { in_doubt, force }))?;
            let next = if is_running { "" } else { " Open work goes on at the next `rhizo up`." };
            output::print_either(json, &json!({ "accepted": true }), &format!("The rollback is accepted.{next}"));
        }
    }
    Ok(Status::Completed)
}

/// Whether a restore from a backup waits for the operator.
pub(super) fn has_rollback(project: &Project) -> bool {
    matches!(project.records().and_then(|records| records.rollback()), Ok(Some(_)))
}

pub(super) fn warn_of_rollback(project: &Project) {
    if has_rollback(project) {
        output::warn(RESTORED);
    }
}

fn show(project: &Project, json: bool) -> Result<(), Error> {
    let mut rollback = None;
    if project.has_ledger() {
        // A copy is noticed only when a node opens it.
        block_on(Owner::errand::<serde_json::Value>(project, Request::Nodes))?;
        rollback = project.records()?.rollback()?;
    }
    let shown = |path: &PathBuf| path.to_string_lossy().into_owned();
    let earlier: Vec<_> = project.left_behind().iter().map(shown).collect();
    let mut parts = vec![format!("State is kept in {}.", project.state.display())];
    for folder in &earlier {
        parts.push(format!("An earlier project has left {folder}. `rhizo state adopt` makes it this one's."));
    }
    if let Some(rollback) = &rollback {
        parts.extend(describe(project, rollback)?);
    }
    let object = json!({ "state": shown(&project.state), "earlier": earlier, "rollback": rollback });
    output::print_either(json, &object, &parts.join("\n\n"));
    Ok(())
}

fn describe(project: &Project, rollback: &Rollback) -> Result<Vec<String>, Error> {
    let records = project.records()?;
    let mut parts = vec![format!("It was restored from a backup, as was noticed at {}.", rollback.noticed)];
    let mut rows = Vec::new();
    for root in &rollback.in_doubt {
        if let Some(task) = records.summary(*root)? {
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
    let invalid = |problem: String| Error::new(ErrorCode::InvalidInput, format!("{}: {problem}", folder.display()));
    if project.is_state_named {
        return Err(invalid("leave out --state, since it is the project's own state that changes".into()));
    }
    let states = real_path(&project::states()?);
    let adopted = real_path(folder);
    if !adopted.is_dir() || adopted.parent() != Some(&states) {
        return Err(invalid(format!("it is no folder of {}; move it there, or use --state", states.display())));
    }
    if adopted != real_path(&project.state) {
        if let Some(user) = binding::user_of(&adopted) {
            return Err(invalid(format!("it is the state of {}, which is still there", user.display())));
        }
        // No node may be running on either.
        let _adopted = state::lock(&adopted)?;
        if project.state.exists() {
            let _own = state::lock(&project.state)?;
            binding::give_up(&project.state, &project.root)?;
        }
        Project { state: adopted.clone(), ..project.clone() }.bind()?;
    }
    let text = format!("This project's state is now {}.", adopted.display());
    output::print_either(json, &json!({ "state": adopted.to_string_lossy() }), &text);
    Ok(())
}
