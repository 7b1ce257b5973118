//! Taking requests from the control socket, so that commands that wait never keep out those that do not.

use std::{io, path::Path, sync::Arc, time::Duration};

use rhizo_schemas::{Error, ErrorCode};
use serde_json::Value;
use tokio::{
    io::AsyncReadExt,
    net::UnixStream,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::protocol::{ASK_AGAIN, Request, Role, SOCKET, receive, send};
use crate::socket::{self, Listening};

/// How long a connection may take to say what it wants.
const PATIENCE: Duration = Duration::from_secs(30);

/// How long a wait without a permit is served, which is enough to tell of a task that has ended.
const GLANCE: Duration = Duration::from_millis(100);

struct Listener<A> {
    role: Role,
    answer: A,
    clients: TaskTracker,
    /// For connections that last. They get half of the socket's room, so that `cancel` and `approve` always get in.
    permits: Semaphore,
}

/// Serves a state folder's socket until the result is dropped. `clients` tracks those who are using the node.
pub(crate) fn listen<A, F>(state: &Path, role: Role, clients: TaskTracker, answer: A) -> Result<Listening, Error>
where
    A: Fn(Request) -> F + Send + Sync + 'static,
    F: Future<Output = Result<Value, Error>> + Send + 'static,
{
    let permits = Semaphore::new(socket::max_connections() / 2);
    let listener = Arc::new(Listener { role, answer, clients, permits });
    socket::listen(state.join(SOCKET), move |stream| listener.clone().serve(stream, listener.clients.token()))
}

impl<A: Fn(Request) -> F, F: Future<Output = Result<Value, Error>>> Listener<A> {
    async fn serve(self: Arc<Self>, mut stream: UnixStream, as_client: TaskTrackerToken) -> io::Result<()> {
        let request = match timeout(PATIENCE, receive::<Request>(&mut stream)).await? {
            Ok(request) => request,
            Err(error) => {
                let error = Error::new(ErrorCode::InvalidInput, format!("the request cannot be read: {error}"));
                return send(&mut stream, &Err::<(), _>(error)).await;
            }
        };
        let only_watches = matches!(request, Request::Watch { .. });
        if only_watches {
            drop(as_client);
        }
        let is_wait = request.is_wait();
        // A command's own node stays for as long as a greeting's connection is open.
        let lasts = is_wait || (matches!(request, Request::Hello) && !self.role.works_on_all());
        let permit = if lasts { self.permits.try_acquire().ok() } else { None };
        let mut rest = [0];
        let answer = tokio::select! {
            answer = (self.answer)(request) => answer,
            () = sleep(GLANCE), if is_wait && permit.is_none() => {
                Err(Error::new(ErrorCode::LedgerBusy, "too many commands are waiting; ask again"))
            }
            _ = stream.read(&mut rest) => return Ok(()),
        };
        send(&mut stream, &answer).await?;
        if permit.is_some() {
            return stream.read(&mut rest).await.map(drop);
        }
        if lasts && !only_watches {
            // The command counts as a client until it is back, and holds no descriptor meanwhile.
            self.clients.spawn(sleep(2 * ASK_AGAIN));
        }
        Ok(())
    }
}
