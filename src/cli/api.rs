//! `rhizo api`.

use serde_json::json;

use super::{
    args::ApiCommand,
    output::{self, Status},
};
use crate::{
    Error, ErrorCode, Project,
    service::{Hello, Role, block_on, greet},
    web,
};

pub(super) fn api(project: &Project, command: Option<ApiCommand>, json: bool) -> Result<Status, Error> {
    match command {
        Some(ApiCommand::Token { rotate }) => {
            let token = if rotate { web::rotate_api_token(project)? } else { web::api_token(project)? };
            output::print_either(json, &json!({ "token": token }), &token);
        }
        Some(ApiCommand::Openapi) => {
            let description = web::openapi();
            output::print_either(json, &description, &format!("{description:#}"));
        }
        None => {
            let hello = block_on(greet(project))?.map(|client| client.hello);
            let url = hello.as_ref().and_then(url_of).ok_or_else(|| why_none(hello.as_ref()))?;
            output::print_either(json, &json!({ "url": url }), &url);
        }
    }
    Ok(Status::Completed)
}

pub(super) fn url_of(hello: &Hello) -> Option<String> {
    hello.api.map(|address| format!("http://{address}"))
}

fn why_none(hello: Option<&Hello>) -> Error {
    let message = match hello {
        Some(Hello { problem: Some(problem), .. }) => {
            format!("the service has no API, and keeps its old settings: {}", problem.message)
        }
        Some(Hello { role: Role::Service, .. }) => {
            "the service has no API; set `listen` under [api] in the fleet file".into()
        }
        _ => "the service is not running; set `listen` under [api] in the fleet file, and run `rhizo up -d`".into(),
    };
    Error::new(ErrorCode::InvalidConfig, message)
}
