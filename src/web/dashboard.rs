//! The dashboard's server, on loopback: its page under a secret path, and the API, which that secret opens.

use std::{net::Ipv4Addr, sync::Arc};

use axum::{
    Router,
    extract::{Path, Request, State},
    http::{HeaderName, HeaderValue, StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use rhizo_schemas::{Error, ErrorCode};
use tokio::net::TcpListener;

use super::{
    api::{self, Simulation, Site, Source},
    door::Door,
    listening,
    token::random_token,
};
use crate::{Project, Records, project::LoadOptions, sim::Sim};

macro_rules! assets {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("assets/", $name)))),*] };
}

const ASSETS: &[(&str, &str)] = assets![
    "index.html",
    "style.css",
    "main.js",
    "api.js",
    "changes.js",
    "dom.js",
    "drafts.js",
    "graph.js",
    "inbox.js",
    "live.js",
    "overview.js",
    "session.js",
    "spend.js",
    "task.js",
    "tasks.js",
    "transcript.js"
];

/// The page can load and reach only this server, and no markup that it builds can run.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; \
    form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// A dashboard that listens, and has yet to serve.
pub(crate) struct Dashboard {
    /// Whoever has this can steer the fleet.
    pub(crate) url: String,
    listener: TcpListener,
    routes: Router,
}

/// What a dashboard shows: each site, with the path that its API lies under.
pub(crate) struct Subject(Vec<(Option<String>, Site)>);

impl Subject {
    /// A project's own ledger. Tasks are sent with `options`.
    pub(crate) fn live(project: &Project, options: LoadOptions) -> Result<Self, Error> {
        // A ledger that cannot be read is better reported here than in the page.
        project.records_or_empty()?;
        Ok(Self(vec![(None, Site::new(project, options, Source::Project))]))
    }

    /// One seed of a simulation. It runs here, so this thread must not be inside a tokio runtime.
    pub(crate) fn simulated(project: &Project, sim: &Sim, seed: u64) -> Result<Self, Error> {
        let (run, ledgers) = rhizo_sim::explain(sim, seed)?;
        let simulation = Arc::new(Simulation::of(&run, ledgers.iter().map(|(name, _)| name.clone()).collect()));
        let mut sites = Vec::new();
        for (name, reader) in ledgers {
            let site = || {
                let source = Source::Simulated(simulation.clone(), Records::of_simulation(reader.clone()));
                Site::new(project, LoadOptions::default(), source)
            };
            if sites.is_empty() {
                sites.push((None, site()));
            }
            sites.push((Some(format!("/node/{name}")), site()));
        }
        Ok(Self(sites))
    }
}

impl Dashboard {
    /// Listens on a port of loopback, or for 0 on any that is free.
    pub(crate) async fn bind(Subject(sites): Subject, port: u16) -> Result<Self, Error> {
        let unusable = |error| {
            Error::new(ErrorCode::InvalidConfig, format!("cannot listen on port {port}: {error}; try another --port"))
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(unusable)?;
        let port = listener.local_addr().map_err(unusable)?.port();
        let token = random_token();
        let door = Arc::new(Door::of_dashboard(&token));
        let mut routes = Router::new()
            .route("/", get(async || locked()))
            .route("/{token}", get(add_last_slash))
            .route(
                "/{token}/",
                get(async |State(door), Path(token)| asset(State(door), Path((token, "index.html".into()))).await),
            )
            .route("/{token}/assets/{name}", get(asset))
            .with_state(door.clone());
        for (path, site) in sites {
            let api = api::router(Arc::new(site), door.clone());
            routes = match path {
                Some(path) => routes.nest(&path, api),
                None => routes.merge(api),
            };
        }
        let routes = routes.layer(middleware::from_fn_with_state(port, guard));
        Ok(Self { url: format!("http://127.0.0.1:{port}/{token}/"), listener, routes })
    }

    /// Serves until the future is dropped.
    pub(crate) async fn serve(self) {
        listening::serve(self.listener, self.routes).await;
    }
}

fn locked() -> Response {
    (StatusCode::UNAUTHORIZED, "Open the whole address that `rhizo ui` printed.").into_response()
}

async fn add_last_slash(State(door): State<Arc<Door>>, Path(token): Path<String>) -> Response {
    if door.opens_to(&token) { Redirect::temporary(&format!("/{token}/")).into_response() } else { locked() }
}

async fn asset(State(door): State<Arc<Door>>, Path((token, name)): Path<(String, String)>) -> Response {
    if !door.opens_to(&token) {
        return locked();
    }
    let kind = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/html; charset=utf-8",
    };
    let found = ASSETS.iter().find(|asset| asset.0 == name);
    found.map(|asset| ([(header::CONTENT_TYPE, kind)], asset.1)).ok_or(StatusCode::NOT_FOUND).into_response()
}

fn header_of(request: &Request, name: HeaderName) -> Option<String> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default().to_owned())
}

/// Another site can make a browser send requests here, also under a name of its own that resolves to loopback.
async fn guard(State(port): State<u16>, request: Request, next: Next) -> Response {
    let host = header_of(&request, header::HOST).unwrap_or_default();
    let is_own_host = [format!("127.0.0.1:{port}"), format!("localhost:{port}")].contains(&host);
    let is_own_origin = header_of(&request, header::ORIGIN).is_none_or(|origin| origin == format!("http://{host}"));
    let mut response = if is_own_host && is_own_origin {
        next.run(request).await
    } else {
        (StatusCode::FORBIDDEN, "This server answers only its own page.").into_response()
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
