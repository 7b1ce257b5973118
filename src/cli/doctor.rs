//! `rhizo doctor`.

use serde_json::json;

use super::output::{self, Status};
use crate::{
    Error, Project,
    project::{Check, Diagnosis},
    service::{Role, block_on, greet},
};

pub(super) fn doctor(project: &Project, json: bool) -> Result<Status, Error> {
    let diagnosis = block_on(async {
        let mut diagnosis = project.diagnose().await;
        diagnosis.checks.push(Check { name: "service", found: check_service(project).await });
        Ok(diagnosis)
    })?;
    if json {
        print_json(&diagnosis)
    } else {
        print(&diagnosis)
    }
    Ok(if diagnosis.checks.iter().all(|check| check.found.is_ok()) { Status::Completed } else { Status::Failed })
}

async fn check_service(project: &Project) -> Result<String, Error> {
    match greet(project).await?.map(|client| client.hello) {
        Some(hello) if hello.role == Role::Service => match hello.problem {
            Some(problem) => Err(problem),
            None => Ok(format!("version {}, process {}", hello.version, hello.pid)),
        },
        Some(hello) if hello.role == Role::Embedded => {
            Ok(format!("an embedded mesh of version {}, process {}", hello.version, hello.pid))
        }
        _ => Ok("not running".into()),
    }
}

fn detail(check: &Check) -> &str {
    check.found.as_ref().unwrap_or_else(|error| &error.message)
}

fn print_json(Diagnosis { checks, warnings, backend, promises }: &Diagnosis) {
    let object = |check: &Check| json!({ "name": check.name, "ok": check.found.is_ok(), "detail": detail(check) });
    let checks: Vec<_> = checks.iter().map(object).collect();
    let sandbox = json!({ "backend": backend, "promises": promises });
    output::print_json(&json!({ "checks": checks, "warnings": warnings, "sandbox": sandbox }));
}

fn print(diagnosis: &Diagnosis) {
    let mark = |is_good| if is_good { '✓' } else { '✗' };
    for check in &diagnosis.checks {
        output::print(&format!("{} {}: {}", mark(check.found.is_ok()), check.name, detail(check)));
        if check.name == "sandbox" {
            for promise in &diagnosis.promises {
                output::print(&format!("    {} a command {}", mark(promise.kept), promise.what));
            }
        }
    }
    for warning in &diagnosis.warnings {
        output::print(&format!("! {warning}"));
    }
}
