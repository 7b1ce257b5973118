//! What a model is told of its folder, and of what becomes of its changes.

use std::env::consts::{ARCH, OS};

use rhizo_actors::{Workplace, ports::Checkout};
use rhizo_schemas::fleet::Access;

use crate::tools::workspace::Workspace;

pub(super) fn facts(workspace: &Workspace, workplace: &Workplace<'_>) -> Vec<String> {
    let access = workplace.files.max(workplace.shell);
    // A simulation's trace must not depend on the machine.
    if access == Access::None || workspace.overlay.is_some() {
        return Vec::new();
    }
    let may_write = access == Access::Write;
    let root = workplace.leased.map_or(&workspace.root, |leased| &leased.folder);
    let mut facts = vec![format!("Your folder is {}, on {OS} {ARCH}. Paths start there.", root.display())];
    if let Some(folder) = workplace.folder.filter(|folder| !folder.as_os_str().is_empty()) {
        facts.push(format!("Of that you may use only {}/, and commands start in it.", folder.display()));
    }
    match workplace.leased.map(|leased| &leased.checkout) {
        Some(Some(checkout)) => facts.extend(of_worktree(checkout, workplace, may_write)),
        Some(None) if workplace.is_given => {
            facts.push("It is another task's scratch folder, apart from the user's project.".into())
        }
        Some(None) => facts.push(
            "It began empty, apart from the user's project. What you leave there is kept, and not merged.".into(),
        ),
        None => {
            let branch = workspace.branch().map(|branch| format!(", on the git branch {branch}")).unwrap_or_default();
            let changes = if may_write {
                "Your changes take effect at once, and are not committed"
            } else {
                "You can only read it"
            };
            facts.push(format!("It is the user's own project{branch}. {changes}."));
            if workplace.others_have_worktrees {
                facts.push(
                    "What agents do in worktrees is on branches of their own, and not here until the user merges it."
                        .into(),
                );
            }
        }
    }
    facts
}

fn of_worktree(checkout: &Checkout, workplace: &Workplace<'_>, may_write: bool) -> Vec<String> {
    let Checkout { branch, base, conflicts, .. } = checkout;
    let base = &base[..base.len().min(12)];
    let mut facts =
        vec![format!("It is a git worktree of the user's project, on the branch {branch}, based on commit {base}.")];
    if workplace.is_given || !may_write {
        let how = if workplace.shell == Access::None && !workplace.has_own_tools {
            "`mesh.diff` shows the change".into()
        } else {
            format!("`git diff {base}` shows the change, and `git log {base}..` its commits")
        };
        facts.push(format!("It holds the work of other tasks: {how}."));
    }
    facts.push(if may_write {
        "When your task ends, all that is not yet committed is committed to that branch. The user merges it later; until then \
         their own folder does not change."
            .into()
    } else {
        "You can only read it.".into()
    });
    if may_write && !conflicts.is_empty() {
        facts.push(format!(
            "A merge is under way, with conflicts in: {}. Settle them so that every side's change holds, and commit.",
            conflicts.join(", ")
        ));
    }
    facts
}
