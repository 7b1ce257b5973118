//! The dashboard's server. All of it lies under a secret path, on loopback.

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
use tokio::net::TcpListener;

use self::api::{Board, Simulation};
use crate::{Project, Records, project::LoadOptions, sim::Sim, system::SystemEntropy};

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

/// A dashboard that listens, and has yet to serve.
pub(crate) struct Dashboard {
    /// Whoever has this can steer the fleet.
    pub(crate) url: String,
    listener: TcpListener,
    routes: Router,
}

/// What a dashboard shows.
pub(crate) struct Subject(Board);

impl Subject {
    /// A project's own ledger. Tasks are sent with `options`.
    pub(crate) fn live(project: &Project, options: LoadOptions) -> Result<Self, Error> {
        // A ledger that cannot be read is better reported here than in the page.
        project.records_or_empty()?;
        Ok(Self(Board { project: project.clone(), options, simulation: None }))
    }

    /// One seed of a simulation. It runs here, so this thread must not be inside a tokio runtime.
    pub(crate) fn simulated(project: &Project, sim: &Sim, seed: u64) -> Result<Self, Error> {
        let (run, ledgers) = rhizo_sim::run_and_keep(sim, seed)?;
        let ledgers = ledgers.into_iter().map(|(node, reader)| (node, Records::of_simulation(reader))).collect();
        let simulation = Some(Simulation { run, ledgers });
        Ok(Self(Board { project: project.clone(), options: LoadOptions::default(), simulation }))
    }
}

impl Dashboard {
    /// Listens on a port of loopback, or for 0 on any that is free.
    pub(crate) async fn bind(Subject(board): Subject, port: u16) -> Result<Self, Error> {
        let unusable = |error| {
            Error::new(ErrorCode::InvalidConfig, format!("cannot listen on port {port}: {error}; try another --port"))
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(unusable)?;
        let port = listener.local_addr().map_err(unusable)?.port();
        let mut secret = [0; 16];
        SystemEntropy.fill(&mut secret);
        let door =
            Door { token: hex::encode(secret), hosts: ["127.0.0.1", "localhost"].map(|host| format!("{host}:{port}")) };
        let top = format!("/{}/", door.token);
        let url = format!("http://{}{top}", door.hosts[0]);
        let routes = Router::new()
            .route(&top, get(async || asset("index.html")))
            .route(&format!("{top}{{name}}"), get(async |Path(name): Path<String>| asset(&name)))
            .nest(&format!("{top}api"), api::routes(board))
            .layer(DefaultBodyLimit::max(2 * MAX_MAIL_BYTES))
            .layer(middleware::from_fn_with_state(Arc::new(door), guard));
        Ok(Self { url, listener, routes })
    }

    /// Serves until the future is dropped.
    pub(crate) async fn serve(self) -> Result<(), Error> {
        axum::serve(self.listener, self.routes).await.map_err(|error| Error::new(ErrorCode::Stopped, error))
    }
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
