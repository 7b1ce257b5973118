//! The message of a commit that Rhizo makes for an agent.

use rhizo_schemas::{Error, TaskId, text::clip};

use super::git::{Git, names};

const MAX_SUBJECT_BYTES: usize = 72;

/// Why the files of a worktree are committed.
pub(super) enum Occasion<'a> {
    /// The task that it was made for has ended. It was asked this.
    FirstTask(TaskId, &'a str),
    /// What a later task is asked, such as to heed a review, does not describe its change.
    LaterTask(TaskId),
    /// They are about to be merged, and someone has changed them since the last task.
    Merge,
}

impl Occasion<'_> {
    /// The message for a commit of `tree` after `parent`.
    pub(super) fn message(
        &self,
        git: &Git,
        branch: &str,
        parent: &str,
        tree: &str,
        merging: &[String],
    ) -> Result<String, Error> {
        let title = match self {
            Self::FirstTask(_, asked) => asked.split(char::is_control).map(str::trim).find(|line| !line.is_empty()),
            _ => None,
        };
        // If the agent has made commits of its own, the task's title does not describe what is left.
        let is_first_commit = !git.run(["log", "-1", "--format=%ce", parent])?.ends_with("@rhizo.invalid");
        let subject = match title {
            _ if !merging.is_empty() => merge_subject(git, branch, merging),
            Some(title) if is_first_commit && title.len() <= MAX_SUBJECT_BYTES && !title.ends_with(':') => title.into(),
            _ => describe(&git.run(["diff-tree", "-r", "-z", "--name-status", "--no-renames", parent, tree])?),
        };
        Ok(match self {
            Self::FirstTask(task, _) | Self::LaterTask(task) => format!("{subject}\n\nRhizo-Task: {task}"),
            Self::Merge => subject,
        })
    }
}

pub(super) fn merge_subject(git: &Git, into: &str, merged: &[String]) -> String {
    let name = |commit: &String| {
        let branch =
            git.run(["for-each-ref", "--count=1", "--format=%(refname:short)", "--points-at", commit, "refs/heads"]);
        branch.ok().filter(|branch| !branch.is_empty()).unwrap_or_else(|| format!("{commit:.10}"))
    };
    format!("Merge {} into {into}", merged.iter().map(name).collect::<Vec<_>>().join(", "))
}

/// Words the output of `--name-status`, as in "Add a.js, and update b.js".
fn describe(listed: &str) -> String {
    let parts: Vec<&str> = names(listed).collect();
    let changes = parts.as_chunks::<2>().0;
    let worded = |list: &dyn Fn(&[&str]) -> String| {
        let mut clauses = Vec::new();
        for (verb, statuses) in [("add", "A"), ("update", "MT"), ("remove", "D")] {
            let files: Vec<&str> =
                changes.iter().filter(|[status, _]| statuses.contains(status)).map(|[_, path]| *path).collect();
            if !files.is_empty() {
                clauses.push(format!("{verb} {}", list(&files)));
            }
        }
        clauses.join("; ").replace(char::is_control, " ")
    };
    let by_path = worded(&|files| files.join(", "));
    let by_name = worded(&|files| {
        files.iter().map(|path| path.rsplit('/').next().unwrap_or(path)).collect::<Vec<_>>().join(", ")
    });
    let by_first = worded(&|files| match files.len() {
        1 => files[0].into(),
        count => format!("{} and {} more", files[0], count - 1),
    });
    let fitting = [by_path, by_name].into_iter().find(|subject| subject.len() <= MAX_SUBJECT_BYTES).unwrap_or(by_first);
    match fitting.split_at_checked(1) {
        Some((first, rest)) => clip(&(first.to_uppercase() + rest), MAX_SUBJECT_BYTES).into_owned(),
        None => "Join two lines of work".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::describe;

    #[test]
    fn a_subject_names_the_files_as_far_as_they_fit() {
        assert_eq!(describe("M\0src/a.js\0A\0test/a.js\0D\0old.js\0"), "Add test/a.js; update src/a.js; remove old.js");
        let many: String = (0..30).map(|number| format!("M\0src/module{number}.js\0")).collect();
        assert_eq!(describe(&many), "Update src/module0.js and 29 more");
    }
}
