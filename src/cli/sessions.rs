//! `rhizo sessions`.

use serde_json::json;

use super::{
    args::{SessionCommand, SessionName, Sessions},
    output::{self, Status},
    time::{self, roughly},
};
use crate::{
    Error, ErrorCode, KeyedSession, Project, Records, SessionFilter,
    service::{Request, block_on, errand},
    text::{clip, one_line, suggest},
};

pub(super) fn sessions(project: &Project, args: Sessions, json: bool) -> Result<Status, Error> {
    let records = project.records_or_empty()?;
    match &args.command {
        None => list(&records, args, json)?,
        Some(SessionCommand::Show(name)) => {
            let session = find(&records, name)?;
            let state = json!(records.session_state(&session)?);
            if json {
                output::print_json(&json!({ "session": session, "state": state }));
            } else {
                output::print_value(&state);
            }
        }
        Some(SessionCommand::Delete(name)) => {
            let session = find(&records, name)?;
            block_on(errand::<()>(project, Request::DeleteSession(session.id)))?;
            let text = one_line(&format!("The session `{}` of `{}` is deleted.", session.key, session.agent));
            output::print_either(json, &json!({ "deleted": session }), &text);
        }
    }
    Ok(Status::Completed)
}

fn find(records: &Records, SessionName { agent, key, from }: &SessionName) -> Result<KeyedSession, Error> {
    if let Some(session) = records.session_of(from, agent, key)? {
        return Ok(session);
    }
    let agents = records.agents()?;
    let message = if agents.iter().any(|known| known.name == *agent) {
        let advice = "`rhizo sessions` lists them, and --from names another sender";
        format!("`{agent}` has no session `{}` from `{from}`; {advice}", clip(key, 80))
    } else {
        format!("no agent is named `{agent}`; {}", suggest(agent, agents.iter().map(|known| known.name.as_str())))
    };
    Err(Error::new(ErrorCode::InvalidInput, message))
}

fn list(records: &Records, Sessions { agent, limit, before, .. }: Sessions, json: bool) -> Result<(), Error> {
    let mut filter = SessionFilter::default().limit(limit);
    if let Some(agent) = agent {
        filter = filter.agent(agent);
    }
    if let Some(id) = before {
        filter = filter.before(id);
    }
    let sessions = records.sessions(filter)?;
    let row = |it: &KeyedSession| {
        let used = format!("{} ago", roughly(time::now().since(it.used_at)));
        vec![it.id.to_string(), it.agent.clone(), it.from.clone(), it.open.to_string(), used, it.key.clone()]
    };
    if json {
        output::print_json(&json!({ "sessions": sessions }));
    } else if sessions.is_empty() {
        output::say("There are no keyed sessions.");
    } else {
        output::print(&output::headed(["ID", "AGENT", "FROM", "OPEN", "USED", "KEY"], sessions.iter().map(row)));
    }
    Ok(())
}
