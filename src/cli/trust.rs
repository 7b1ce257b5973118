//! `rhizo trust`.

use serde_json::json;

use super::output::{self, Status};
use crate::{Error, Project, text::one_line};

pub(super) fn trust(project: &Project, yes: bool, json: bool) -> Result<Status, Error> {
    let claims = if yes { project.trust()? } else { project.ask_for_trust()? };
    if json {
        output::print_json(&json!({ "trusted": claims }));
    } else if claims.is_empty() {
        output::print("Nothing in this project needs trust.");
    } else {
        output::print("Trusted, until they change:");
        for claim in &claims {
            output::print(&format!("  {}", one_line(&claim.to_string())));
        }
    }
    Ok(Status::Completed)
}
