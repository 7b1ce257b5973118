//! A server's OAuth login: where it is kept, using and refreshing it, and getting one through a browser.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use reqwest::Url;
use rhizo_schemas::{Digest, Error, fleet::OauthTable};
use rmcp::transport::auth::{
    AuthError, AuthorizationManager, AuthorizationRequest, AuthorizationSession, CredentialRefreshGuard,
    CredentialStore, OAuthClientConfig, StoredCredentials, WWWAuthenticateParams,
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    time::timeout,
};

use crate::{
    disk::{FileLock, read_json, unusable, write_json},
    net::innermost,
};

const BROWSER_PATIENCE: Duration = Duration::from_secs(10 * 60);

/// The login of one URL. Its file is beside the node's keys, where no agent can read it.
#[derive(Clone)]
pub(crate) struct Login {
    url: String,
    path: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    credentials: Option<StoredCredentials>,
    /// A refresh needs it, and rmcp does not keep it.
    client_secret: Option<String>,
    /// What the server last asked for. It names the scopes that the next login needs.
    challenge: Option<String>,
}

impl Login {
    /// A login is found by its URL, so that its token goes to no other.
    pub(crate) fn of(state: &Path, url: &str) -> Self {
        Self { url: url.into(), path: state.join("logins").join(format!("{:.32}.json", Digest::of(&[url.as_bytes()]))) }
    }

    fn read(&self) -> Result<Stored, Error> {
        Ok(read_json(&self.path, "run `rhizo mcp logout`, and log in again")?.unwrap_or_default())
    }

    fn change(&self, change: impl FnOnce(&mut Stored)) -> Result<(), Error> {
        let _held = FileLock::take(&self.path.with_extension("lock"))?;
        let mut stored = self.read()?;
        change(&mut stored);
        write_json(&self.path, &stored)
    }

    pub(crate) fn exists(&self) -> bool {
        self.read().is_ok_and(|stored| stored.credentials.is_some())
    }

    /// Returns whether there was a login.
    pub(crate) fn forget(&self) -> Result<bool, Error> {
        let existed = self.exists();
        match std::fs::remove_file(&self.path) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(unusable(&self.path, error)),
            _ => Ok(existed),
        }
    }

    /// Keeps what a server has asked for. Without it, the next login only has less to go on.
    pub(super) fn note_challenge(&self, challenge: &str) {
        let _ = self.change(|stored| stored.challenge = Some(challenge.into()));
    }

    async fn manager(&self) -> Result<AuthorizationManager, AuthError> {
        crate::net::choose_cryptography();
        let mut manager = AuthorizationManager::new(&self.url).await?;
        manager.set_credential_store(self.clone());
        Ok(manager)
    }

    /// What sends and refreshes the stored token, if there is one.
    pub(super) async fn restore(&self) -> Result<Option<AuthorizationManager>, String> {
        let stored = self.read().map_err(|error| error.message)?;
        let Some(credentials) = stored.credentials else { return Ok(None) };
        let restoring = async {
            let mut manager = self.manager().await?;
            manager.set_metadata(manager.resolve_metadata_from_challenge(stored.challenge.as_deref()).await?.metadata);
            if manager.initialize_from_store().await?
                && let Some(secret) = stored.client_secret
            {
                manager.configure_client(
                    OAuthClientConfig::new(credentials.client_id, &self.url).with_client_secret(secret),
                )?;
            }
            Ok::<_, AuthError>(Some(manager))
        };
        restoring.await.map_err(|error| format!("its login cannot be used: {}", innermost(&error)))
    }

    /// Has a person authorise Rhizo at the address that is given to `show`, and stores the tokens.
    pub(crate) async fn log_in(
        &self,
        settings: &OauthTable,
        secret: Option<String>,
        show: impl FnOnce(&str),
    ) -> Result<(), Error> {
        let failed = |error: AuthError| Error::failed(format!("the login failed: {error}"));
        let port = settings.port.unwrap_or(0);
        let busy = |error| Error::failed(format!("the login cannot listen on port {port}: {error}"));
        let listener = TcpListener::bind(("127.0.0.1", port)).await.map_err(busy)?;
        let origin = format!("http://{}", listener.local_addr().map_err(busy)?);
        let stored = self.read()?;
        let mut manager = self.manager().await.map_err(failed)?;
        let metadata =
            manager.resolve_metadata_from_challenge(stored.challenge.as_deref()).await.map_err(failed)?.metadata;
        let takes_url =
            metadata.additional_fields.get("client_id_metadata_document_supported").is_some_and(|it| *it == true);
        manager.set_metadata(metadata);

        let mut request = AuthorizationRequest::new(format!("{origin}/callback"));
        request.scopes =
            if settings.scopes.is_empty() { manager.select_initial_scopes(&[]).await } else { settings.scopes.clone() };
        for scope in self.scopes_to_keep(stored) {
            if !request.scopes.contains(&scope) {
                request.scopes.push(scope);
            }
        }
        request.client_id.clone_from(&settings.client_id);
        request.client_secret = secret;
        request.client_metadata_url.clone_from(&settings.client_metadata_url);
        if request.client_id.is_none() && !(takes_url && request.client_metadata_url.is_some()) {
            let scopes: Vec<&str> = request.scopes.iter().map(String::as_str).collect();
            let advice = "If it takes no new clients, register one with it, and set `oauth.client_id` in its table";
            let client = manager.register_client("Rhizo", &request.redirect_uri, &scopes).await;
            let client = client.map_err(|error| Error::failed(format!("the login failed: {error}. {advice}")))?;
            request.client_id = Some(client.client_id);
            request.client_secret = client.client_secret;
        }
        let client_secret = request.client_secret.clone();
        let session = AuthorizationSession::new(manager, request.with_initial_scope_selection())
            .await
            .map_err(|(_, error)| failed(error))?;
        show(session.get_authorization_url());
        let target = timeout(BROWSER_PATIENCE, redirect_to(&listener)).await;
        let target = target.map_err(|_| Error::failed("nobody has finished the login within 10 minutes"))?;
        session.handle_callback_url(&format!("{origin}{target}")).await.map_err(failed)?;
        self.change(|stored| stored.client_secret = client_secret)
    }

    /// A login for more scopes must not lose those that were granted.
    fn scopes_to_keep(&self, stored: Stored) -> Vec<String> {
        let mut scopes = stored.credentials.map(|credentials| credentials.granted_scopes).unwrap_or_default();
        if let Some(challenge) = stored.challenge
            && let Ok(url) = Url::parse(&self.url)
            && let Some(asked) = WWWAuthenticateParams::parse(&challenge, &url).scope
        {
            scopes.extend(asked.split(' ').map(String::from));
        }
        scopes
    }
}

/// Waits for the browser to come back, and returns the path and query that it asks for.
async fn redirect_to(listener: &TcpListener) -> String {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else { continue };
        let mut lines = BufReader::new((&mut stream).take(64 * 1024)).lines();
        let head = async {
            let first = lines.next_line().await.ok()??;
            while !lines.next_line().await.ok()??.is_empty() {}
            Some(first.split(' ').nth(1)?.to_owned())
        };
        // A browser also opens connections that it does not use, and asks for an icon.
        if let Ok(Some(target)) = timeout(Duration::from_secs(2), head).await
            && target.starts_with("/callback?")
        {
            let page = "HTTP/1.1 200 OK\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\nGo back to Rhizo, which says how it went.";
            let _ = stream.write_all(page.as_bytes()).await;
            return target;
        }
    }
}

fn of_store(error: impl ToString) -> AuthError {
    AuthError::CredentialStoreError(error.to_string())
}

#[async_trait]
impl CredentialStore for Login {
    async fn load(&self) -> Result<Option<StoredCredentials>, AuthError> {
        Ok(self.read().map_err(of_store)?.credentials)
    }

    async fn save(&self, credentials: StoredCredentials) -> Result<(), AuthError> {
        self.change(|stored| stored.credentials = Some(credentials)).map_err(of_store)
    }

    async fn clear(&self) -> Result<(), AuthError> {
        self.change(|stored| stored.credentials = None).map_err(of_store)
    }

    /// A refresh token may be good only once, so two processes must not spend it together.
    async fn acquire_refresh_guard(&self) -> Result<Option<CredentialRefreshGuard>, AuthError> {
        let path = self.path.with_extension("refresh");
        let held =
            tokio::task::spawn_blocking(move || FileLock::take(&path)).await.map_err(of_store)?.map_err(of_store)?;
        Ok(Some(CredentialRefreshGuard::new(held)))
    }
}
