//! Whether a command can use the node that another process runs.

use crate::{control::LaunchTerms, project::LoadOptions};

/// Whether a command with these terms can join another command's node. A flag's lower bound goes with its own task.
pub(super) fn can_join(own: &LaunchTerms, options: &LoadOptions, running: &LaunchTerms) -> bool {
    let (timeout, budget) = running.bounds;
    let timeout = options.timeout.map_or(timeout, |asked| asked.min(timeout));
    let budget = match (options.budget_usd, budget) {
        (Some(asked), Some(most)) => Some(asked.min(most)),
        (asked, most) => asked.or(most),
    };
    *own == LaunchTerms { bounds: (timeout, budget), ..running.clone() }
}

/// Whether the two give agents the same rights.
pub(super) fn have_same_grants(a: &LaunchTerms, b: &LaunchTerms) -> bool {
    a.fleet == b.fleet && a.ignores_project == b.ignores_project && a.model == b.model && a.grants == b.grants
}

/// The first option that a command has asked for, and that the service was not started with.
pub(super) fn unmet(asked: &LaunchTerms, names_fleet: bool, service: &LaunchTerms) -> Option<&'static str> {
    if asked.ignores_project && !service.ignores_project {
        Some("--no-project-config")
    } else if names_fleet && asked.fleet != service.fleet {
        Some("that --fleet")
    } else if asked.model.is_some() && asked.model != service.model {
        Some("that --model")
    } else if asked.grants.iter().any(|(module, access)| service.grants.get(module) != Some(access)) {
        Some("that --allow")
    } else if asked.variables.iter().any(|(name, value)| service.variables.get(name) != Some(value)) {
        Some("those RHIZO_LIMITS_ variables")
    } else {
        None
    }
}
