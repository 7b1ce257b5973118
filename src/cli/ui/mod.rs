//! `rhizo ui`: the dashboard's server. All of it lies under a secret path, on loopback.

mod api;

use std::{net::Ipv4Addr, sync::Arc};

use axum::{
    Router,
    extract::{DefaultBodyLimit, Path, Request, State},
    http::{HeaderValue, Method, StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use rhizo_actors::ports::Entropy;
use rhizo_schemas::{Digest, Error, ErrorCode, MAX_MAIL_BYTES};
use serde_json::json;
use tokio::net::TcpListener;

use self::api::{Board, Simulation};
use super::{
    args::Ui,
    output::{self, Status},
    project::Project,
    runtime::{Interrupts, block_on},
    scenario,
    service::Wishes,
};
use crate::system::SystemEntropy;

macro_rules! assets {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("assets/", $name)))),*] };
}

const ASSETS: &[(&str, &str)] = assets![
    "index.html",
    "style.css",
    "main.js",
    "api.js",
    "dom.js",
    "graph.js",
    "inbox.js",
    "overview.js",
    "session.js",
    "spend.js",
    "task.js"
];

/// The page can load and reach only this server, and no markup that it builds can run.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; \
    form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

struct Door {
    token: String,
    hosts: [String; 2],
}

pub(super) fn ui(project: &Project, Ui { port, sim, seed, task, authority }: Ui, json: bool) -> Result<Status, Error> {
    let play = |file: std::path::PathBuf| {
        let (run, ledgers) = scenario::load(project, &file, task.as_deref())?.run_and_keep(seed)?;
        Ok::<_, Error>(Simulation { run, ledgers })
    };
    let board =
        Board { project: project.clone(), wishes: Wishes::of(authority), simulation: sim.map(play).transpose()? };
    // A ledger that cannot be read is better reported here than in the page.
    board.records(None)?;
    block_on(async {
        let unusable = |error| {
            Error::new(ErrorCode::InvalidConfig, format!("cannot listen on port {port}: {error}; try another --port"))
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(unusable)?;
        let (port, mut secret, mut interrupts) =
            (listener.local_addr().map_err(unusable)?.port(), [0; 16], Interrupts::listen()?);
        SystemEntropy.fill(&mut secret);
        let door =
            Door { token: hex::encode(secret), hosts: ["127.0.0.1", "localhost"].map(|host| format!("{host}:{port}")) };
        let (top, url) = (format!("/{}/", door.token), format!("http://{}/{}/", door.hosts[0], door.token));
        let routes = Router::new()
            .route(&top, get(async || asset("index.html")))
            .route(&format!("{top}{{name}}"), get(async |Path(name): Path<String>| asset(&name)))
            .nest(&format!("{top}api"), api::routes(board))
            .layer(DefaultBodyLimit::max(2 * MAX_MAIL_BYTES))
            .layer(middleware::from_fn_with_state(Arc::new(door), guard));
        if json {
            output::print_json(&json!({ "url": url }));
        } else {
            output::print(&url);
            output::say(
                "Open that in a browser. Whoever has the address can steer the fleet. Ctrl-C stops the dashboard only.",
            );
        }
        tokio::select! {
            served = axum::serve(listener, routes).into_future() => served.map_err(unusable)?,
            () = interrupts.next() => {}
        }
        Ok(Status::Completed)
    })
}

fn asset(name: &str) -> Response {
    let kind = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/html; charset=utf-8",
    };
    let found = ASSETS.iter().find(|asset| asset.0 == name);
    found.map(|asset| ([(header::CONTENT_TYPE, kind)], asset.1)).ok_or(StatusCode::NOT_FOUND).into_response()
}

/// Another site can make a browser send requests here, also under a name of its own that resolves to loopback.
async fn guard(State(door): State<Arc<Door>>, request: Request, next: Next) -> Response {
    let sent = request.headers();
    let given = |name| sent.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = given(header::HOST).filter(|host| door.hosts.iter().any(|own| own == host));
    let is_own_origin =
        given(header::ORIGIN).map_or(request.method() == Method::GET, |origin| origin.strip_prefix("http://") == host);
    // Hashes, so that the time of the comparison says nothing of the token.
    let [token, own] = [request.uri().path().split('/').nth(1).unwrap_or_default(), &door.token]
        .map(|it| Digest::of(&[it.as_bytes()]));
    let mut response = match (host.is_some() && is_own_origin, token == own) {
        (false, _) => (StatusCode::FORBIDDEN, "This server answers only its own page.").into_response(),
        (_, false) => (StatusCode::UNAUTHORIZED, "Open the whole address that `rhizo ui` printed.").into_response(),
        _ => next.run(request).await,
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::REFERRER_POLICY, "same-origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
