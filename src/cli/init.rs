//! `rhizo init`.

use serde_json::json;

use super::output::{self, Status};
use crate::{
    Error, Project,
    project::Starter,
    service::block_on,
    text::{one_line, quoted},
};

pub(super) fn init(project: &Project, scripts: bool, json: bool) -> Result<Status, Error> {
    let Starter { files, found, is_team, setup, test, problems } = block_on(project.init(scripts))?;
    if json {
        output::print_json(&json!({ "files": files, "found": found, "setup": setup, "problems": problems }));
        return Ok(Status::Completed);
    }
    if !found.is_empty() {
        output::print(&format!("Found {}.", one_line(&found.join(", "))));
    }
    output::print(&format!("Wrote {}.", files.join(", ")));
    if !is_team {
        output::print("Next: `rhizo run` surveys this folder, and `rhizo trace` shows how.");
        if !scripts {
            output::print(
                "No model was found, so these agents are scripts that only count lines. For a team that codes, set a key \
                 such as ANTHROPIC_API_KEY or start Ollama, delete these files, and run `rhizo init` again.",
            );
        }
        return Ok(Status::Completed);
    }
    output::print(&match setup {
        Some(setup) => format!("Each coder's worktree is prepared, outside the sandbox, by: {setup}"),
        None => "No package manager was recognised. If the tests need dependencies, give the coder a `setup`.".into(),
    });
    for problem in &problems {
        output::warn(problem);
    }
    let check = test.map(|test| format!(" --check {}", quoted(&[test]))).unwrap_or_default();
    output::print(&format!("Next: rhizo run --id first \"a change that you want\"\nThen: rhizo merge first{check}"));
    Ok(Status::Completed)
}
