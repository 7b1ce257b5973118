//! `rhizo doctor`. It starts none of the project's programs, so it needs no trust.

use std::time::Duration;

use rhizo_actors::ports::Clock;
use rhizo_schemas::{Error, Timestamp, fleet::Span};
use serde_json::json;

use super::{
    output::{self, Status},
    project::Project,
    readiness, rules,
    runtime::block_on,
    service::{Role, greet},
};
use crate::{
    settings::{Overrides, Settings},
    system::SystemClock,
};

const BEYOND_REACH: &str = "It has all of your rights. Rhizo's sandbox, grants, guards and masking of \
    secrets do not reach inside it, it asks only when it chooses to, and its spend is an estimate.";

pub(super) fn doctor(project: &Project, json: bool) -> Result<Status, Error> {
    let settings = project.settings(false, Overrides::from_environment()?);
    let (mut checks, shell) = match &settings {
        Ok(settings) => (of_settings(project, settings), rules::shell(project, settings)),
        Err(error) => (vec![("settings", Err(error.clone()))], Err(Error::failed("it depends on the settings"))),
    };
    let jail = shell.as_ref().map_err(Error::clone).and_then(|shell| shell.jail());
    let backend = jail.as_ref().ok().map(|jail| json!(jail.backend()));
    let mut warnings = Vec::new();
    let mut tried = jail.clone().map(drop);
    if let (Ok(settings), Ok(shell)) = (&settings, &shell) {
        tried = readiness::try_sandbox(shell, settings);
        warnings = readiness::worktree_warnings(project, settings);
    }
    checks.push(("sandbox", tried.map(|()| backend.iter().filter_map(|name| name.as_str()).collect())));
    if project.has_ledger() {
        checks.push(("ledger", project.records().and_then(|records| records.check()).map(|()| "sound".into())));
    }
    if super::state::has_rollback(project) {
        checks.push(("state", Err(Error::failed(super::state::RESTORED))));
    }
    checks.push(("clock", clock(project, &mut warnings)));
    let service = block_on(async {
        let Some(hello) = greet(project).await?.map(|guest| guest.hello).filter(|hello| hello.role == Role::Service)
        else {
            return Ok("not running".into());
        };
        hello.problem.map_or(Ok(format!("version {}, process {}", hello.version, hello.pid)), Err)
    });
    checks.push(("service", service));
    let promises: Vec<_> = jail.iter().flat_map(|jail| jail.promises()).collect();
    if json {
        let check = |(name, found): &(&str, Result<String, Error>)| json!({ "name": name, "ok": found.is_ok(), "detail": found.as_ref().unwrap_or_else(|error| &error.message) });
        let checks: Vec<_> = checks.iter().map(check).collect();
        let sandbox = json!({ "backend": backend, "promises": promises });
        output::print_json(&json!({ "checks": checks, "warnings": warnings, "sandbox": sandbox }));
    } else {
        let mark = |is_good| if is_good { '✓' } else { '✗' };
        for (name, found) in &checks {
            output::print(&format!(
                "{} {name}: {}",
                mark(found.is_ok()),
                found.as_ref().unwrap_or_else(|error| &error.message)
            ));
            for promise in promises.iter().filter(|_| *name == "sandbox") {
                output::print(&format!("    {} a command {}", mark(promise.kept), promise.what));
            }
        }
        for warning in &warnings {
            output::print(&format!("! {warning}"));
        }
    }
    Ok(if checks.iter().all(|(_, found)| found.is_ok()) { Status::Completed } else { Status::Failed })
}

/// Compares this machine's clock with the ledger's times.
fn clock(project: &Project, warnings: &mut Vec<String>) -> Result<String, Error> {
    let now = SystemClock.now();
    // A ledger that cannot be read has a check of its own.
    let Ok(report) = project.records_or_empty().and_then(|records| records.clock(now)) else {
        return Ok(now.to_string());
    };
    let distance = |time: Timestamp| Span(Duration::from_secs(time.since(now).as_secs() / 60 * 60));
    if report.expired > 0 {
        let mails = output::count(report.expired, "mail");
        warnings
            .push(format!("this node has lately refused {mails} as expired; compare its clock with the other nodes'"));
    }
    if let Some(was) = report.set_back_from {
        warnings.push(format!("the clock was set back from {was}; what was done before has times in the future"));
    }
    match report.ahead {
        Some(last) => Err(Error::failed(format!(
            "it reads {now}, which is {} before the ledger's last commit at {last}. If it is wrong, set it. \
             If it is right, the node follows it from its next start",
            distance(last)
        ))),
        None => Ok(now.to_string()),
    }
}

fn of_settings(project: &Project, settings: &Settings) -> Vec<(&'static str, Result<String, Error>)> {
    let fleet = settings.network().and_then(|_| settings.fleet(&project.root));
    let outside = |(name, found): (_, Result<String, Error>)| {
        ("outside agent", found.map(|program| format!("`{name}` runs {program}. {BEYOND_REACH}")))
    };
    let own = [
        ("settings", fleet.map(|fleet| output::count(fleet.names().count() as u64, "agent"))),
        ("keys", settings.check_keys().map(|()| "none is missing".into())),
    ];
    own.into_iter().chain(settings.outside_programs().map(outside)).collect()
}
