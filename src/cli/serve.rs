//! The commands that serve until they are stopped: `rhizo up`, `ui` and `mcp serve`, and `down`.

use std::time::Duration;

use serde_json::json;

use super::{
    api,
    args::{Serve, Ui},
    output::{self, Status},
};
use crate::{
    Error, Project,
    project::{LoadOptions, Needs},
    service::{self, Connection, Hello, Interrupts, Role, block_on},
    web::{self, Dashboard, Subject},
};

pub(super) fn up(project: &Project, options: &LoadOptions, detach: bool, json: bool) -> Result<Status, Error> {
    let announce = |hello: &Hello, more: &str| {
        let mut object = json!({ "pid": hello.pid, "fleet": hello.terms.fleet, "since": hello.since });
        let mut text = format!("The service is running, as process {}. {more}", hello.pid);
        if let Some(url) = api::url_of(hello) {
            text += &format!("\nIts API is at {url}/v1, and `rhizo api token` prints the token.");
            object["api"] = url.into();
        }
        output::print_either(json, &object, &text);
    };
    block_on(async {
        if detach && let Some(hello) = running_service(project, options).await? {
            announce(&hello, "It was already.");
            return Ok(());
        }
        // In this process, where there may be a terminal to ask for trust.
        let loaded = service::prepare(project, options).await?;
        if !detach {
            return service::serve(project, options, loaded, web::serve_api, |hello| {
                announce(hello, "Ctrl-C stops it.")
            })
            .await;
        }
        match service::start_service(project, options) {
            Ok(hello) => announce(&hello, "`rhizo down` stops it."),
            // Another command may have started it in the same moment.
            Err(error) => announce(&running_service(project, options).await?.ok_or(error)?, "It was already."),
        }
        Ok(())
    })?;
    Ok(Status::Completed)
}

async fn running_service(project: &Project, options: &LoadOptions) -> Result<Option<Hello>, Error> {
    let service = Connection::to_service(project, options).await?;
    Ok(service.and_then(|service| service.other_process().filter(|hello| hello.role == Role::Service).cloned()))
}

pub(super) fn down(project: &Project, grace: Duration, json: bool) -> Result<Status, Error> {
    let pid = block_on(service::down(project, grace))?;
    let text = match pid {
        Some(pid) => format!("Process {pid} has stopped. Open work goes on at the next `rhizo up`."),
        None => "Nothing is running.".into(),
    };
    output::print_either(json, &json!({ "stopped": pid }), &text);
    Ok(Status::Completed)
}

pub(super) fn ui(project: &Project, Ui { port, sim, seed, task, authority }: Ui, json: bool) -> Result<Status, Error> {
    let subject = match sim {
        Some(file) => Subject::simulated(project, &project.simulation(file, task.as_deref())?, seed)?,
        None => Subject::live(project, authority.options(Needs::Agents))?,
    };
    block_on(async {
        let dashboard = Dashboard::bind(subject, port).await?;
        let mut interrupts = Interrupts::listen()?;
        output::print_either(json, &json!({ "url": dashboard.url }), &dashboard.url);
        if !json {
            output::say(
                "Open that in a browser. Whoever has the address can steer the fleet. Ctrl-C stops the dashboard only.",
            );
        }
        tokio::select! {
            () = dashboard.serve() => {}
            () = interrupts.next() => {}
        }
        Ok(Status::Completed)
    })
}

pub(super) fn mcp(project: &Project, Serve { agent, attendance, authority, .. }: Serve) -> Result<Status, Error> {
    let options = LoadOptions { agent, ..authority.options(Needs::Keys) };
    block_on(service::serve_mcp(project, options, attendance.presence()))?;
    Ok(Status::Completed)
}
