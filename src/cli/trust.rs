//! `rhizo trust`, and the check that comes before any run.

use std::io::{self, IsTerminal, Write};

use rhizo_schemas::{Error, ErrorCode};
use serde_json::json;

use super::{
    output::{self, Status},
    project::Project,
};
use crate::settings::{Overrides, Settings, import, pins::Pins, trust::Claim};

pub(super) fn trust(project: &Project, yes: bool, json: bool) -> Result<Status, Error> {
    if project.fleet_file(false).is_none() && !project.root.join(import::FILE).is_file() {
        return Err(Error::new(ErrorCode::InvalidConfig, "there is no rhizo.toml to trust; `rhizo init` writes one"));
    }
    let settings = checked_settings(project)?;
    let claims = if yes { pin_all(project, &settings)? } else { require(project, &settings)? };
    if json {
        output::print_json(&json!({ "trusted": claims }));
    } else if claims.is_empty() {
        output::print("Nothing in this project needs trust.");
    } else {
        output::print(&format!("Trusted, until they change:\n{}", list(&claims)));
    }
    Ok(Status::Completed)
}

fn checked_settings(project: &Project) -> Result<Settings, Error> {
    let settings = project.settings(false, Overrides::default())?;
    settings.fleet(&project.root).map(|_| settings)
}

/// Trusts the fleet file that `init` has written, and not a `.mcp.json` that was there before.
pub(super) fn pin_starter(project: &Project) -> Result<(), Error> {
    pin_all(project, &Settings { imported: Default::default(), ..checked_settings(project)? }).map(drop)
}

fn pin_all(project: &Project, settings: &Settings) -> Result<Vec<Claim>, Error> {
    let claims = settings.claims(&project.root);
    if !claims.is_empty() {
        Pins::read(&project.state, &project.fleet_name(false))?.pin(&claims)?;
    }
    Ok(claims)
}

/// Passes if all that needs trust has it, asking at a terminal for what does not.
pub(super) fn require(project: &Project, settings: &Settings) -> Result<Vec<Claim>, Error> {
    let (claims, fleet) = (settings.claims(&project.root), project.fleet_name(false));
    let mut pins = Pins::read(&project.state, &fleet)?;
    let new: Vec<Claim> = claims.iter().filter(|claim| !pins.holds(claim)).cloned().collect();
    if new.is_empty() {
        return Ok(claims);
    }
    let holder = if settings.project.is_some() { &fleet } else { import::FILE };
    let asked = format!("{holder} has settings that need your trust:\n{}", list(&new));
    ask(&asked, "Trust them?", "Run `rhizo trust` (with --yes in a script), or pass --trust for one run")?;
    pins.pin(&claims).map(|()| claims)
}

/// Fails unless a person at the terminal says yes. Without a terminal the error ends with `otherwise`.
pub(super) fn ask(what: &str, question: &str, otherwise: &str) -> Result<(), Error> {
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return Err(Error::new(ErrorCode::Untrusted, format!("{what}\n{otherwise}")));
    }
    output::say(what);
    let mut answer = String::new();
    let _ = write!(io::stderr(), "{question} [y/N] ").and_then(|()| io::stdin().read_line(&mut answer));
    let is_yes = ["y", "yes"].contains(&answer.trim().to_lowercase().as_str());
    if is_yes { Ok(()) } else { Err(Error::new(ErrorCode::Untrusted, "it was not trusted, so nothing ran")) }
}

pub(super) fn list(claims: &[Claim]) -> String {
    let line = |Claim { key, value, effect }: &Claim| {
        format!("  {}", output::one_line(&format!("{key} = {value} ({effect})")))
    };
    claims.iter().map(line).collect::<Vec<_>>().join("\n")
}
