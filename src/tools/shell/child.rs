//! A running command: its output, its input, its timeout and its end.

use std::{
    io,
    os::unix::process::ExitStatusExt,
    sync::{Arc, Mutex, MutexGuard, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use rhizo_actors::ports::{Exit, Process, Tail};
use rhizo_schemas::Error;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    process::ChildStdin,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    capture::Capture,
    sandbox::watch::Watching,
    sandbox::{Launch, unavailable},
};
use crate::process::{self, Pipes, Tree};
use crate::system::lock;

/// Where `start.sh` says that the sandbox came up.
const READY: i32 = 7;

/// How long output is still read once all have ended. Only one that could not be killed makes this last.
const DRAIN: Duration = Duration::from_millis(500);
const STDIN_TIMEOUT: Duration = Duration::from_secs(5);

/// How much of the end of each stream is searched for signs that the command wanted the network.
const ADVISED_ON_BYTES: usize = 8 * 1024;

/// What `timeout(1)` gives.
const TIMED_OUT: i32 = 124;

/// Is given a command's output as it comes.
pub(super) type Echo = Box<dyn Fn(&[u8]) + Send + Sync>;

struct Shared {
    echo: Echo,
    streams: [Mutex<Capture>; 2],
    exit: OnceLock<Exit>,
    ended: CancellationToken,
    stop: CancellationToken,
}

pub(super) struct Child {
    shared: Arc<Shared>,
    stdin: Arc<tokio::sync::Mutex<Option<ChildStdin>>>,
    /// It owns the tree, so dropping it kills them all.
    _watching: AbortOnDropHandle<()>,
}

impl Child {
    /// Returns once the command has begun. `sizes` says how much of the start and of the end of each stream is kept.
    pub(super) async fn start(
        mut launch: Launch,
        sizes: (usize, usize),
        limit: Duration,
        echo: Echo,
    ) -> Result<Self, Error> {
        let spawn = || {
            let (ours, theirs) = io::pipe()?;
            launch.passed.push((process::raised(theirs)?, READY));
            io::Result::Ok((pipe::Receiver::from_owned_fd(ours.into())?, Tree::spawn(launch.command, launch.passed)?))
        };
        let (mut ready, (mut tree, Pipes { stdin, stdout, stderr })) =
            spawn().map_err(|error| Error::failed(format!("the command could not be started: {error}")).ran(false))?;
        tree.wrappers = launch.wrappers;
        let streams = [(); 2].map(|()| Mutex::new(Capture::new(sizes.0, sizes.1)));
        let shared = Arc::new(Shared {
            echo,
            streams,
            exit: OnceLock::new(),
            ended: CancellationToken::new(),
            stop: CancellationToken::new(),
        });
        let watched = shared.clone();
        let watch = launch.watch.start();
        let watching = tokio::spawn(async move {
            let mut reading = std::pin::pin!(futures_util::future::maybe_done(async {
                tokio::join!(watched.read(0, stdout), watched.read(1, stderr))
            }));
            let exit = tokio::select! {
                exit = watched.run(&mut tree, limit, watch) => exit,
                exit = async { (&mut reading).await; std::future::pending().await } => exit,
            };
            let _ = timeout(DRAIN, reading).await;
            let printed = [0, 1].map(|which| lock(&watched.streams[which]).tail(ADVISED_ON_BYTES, false).text).concat();
            if let Some(advice) = launch.network_advice.and_then(|advice| advice.after(&printed)) {
                watched.keep(1, format!("\n{advice}\n").as_bytes());
            }
            watched.exit.get_or_init(|| exit);
            watched.ended.cancel();
        });
        let child = Self { shared, stdin: Arc::new(Some(stdin).into()), _watching: AbortOnDropHandle::new(watching) };
        if ready.read_u8().await.is_err() && !child.ended().await.timed_out {
            return Err(unavailable(format!("the sandbox did not come up: {}", child.tails(1000)[1].text.trim())));
        }
        Ok(child)
    }

    pub(super) fn stream(&self, which: usize) -> MutexGuard<'_, Capture> {
        lock(&self.shared.streams[which])
    }

    /// Gives it all of its input. A command that reads none is no failure.
    pub(super) async fn feed(&self, text: &str) {
        if let Some(mut stdin) = self.stdin.lock().await.take() {
            let _ = stdin.write_all(text.as_bytes()).await;
        }
    }
}

impl Shared {
    fn keep(&self, which: usize, bytes: &[u8]) {
        lock(&self.streams[which]).push(bytes);
        (self.echo)(bytes);
    }

    async fn read(&self, which: usize, mut stream: impl AsyncRead + Unpin) {
        let mut chunk = vec![0; 64 * 1024];
        while let Ok(size @ 1..) = stream.read(&mut chunk).await {
            self.keep(which, &chunk[..size]);
        }
    }

    async fn run(&self, tree: &mut Tree, limit: Duration, watch: Watching) -> Exit {
        let reaper = tree.id().unwrap_or_default();
        let mut killed_for = None;
        let timed_out = tokio::select! {
            biased;
            _ = tree.wait() => false,
            () = self.stop.cancelled() => false,
            () = crate::system::sleep_awake(limit) => true,
            reason = watch.objection(reaper) => {
                tree.kill();
                self.keep(1, format!("\nRhizo killed the command: {reason}.\n").as_bytes());
                killed_for = Some(reason);
                false
            }
        };
        tree.stop().await;
        let status = timeout(Duration::ZERO, tree.wait()).await.ok().and_then(Result::ok);
        let mut code = status
            .and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)))
            .unwrap_or(128 + libc::SIGKILL);
        for undone in watch.finish().await {
            if killed_for.as_ref() != Some(&undone) {
                self.keep(1, format!("\nNote from Rhizo: {undone}.\n").as_bytes());
            }
            code = code.max(1);
        }
        Exit { code: if timed_out { TIMED_OUT } else { code }, timed_out }
    }
}

#[async_trait]
impl Process for Child {
    async fn ended(&self) -> Exit {
        self.shared.ended.cancelled().await;
        self.shared.exit.get().copied().unwrap_or_default()
    }

    fn tails(&self, most: usize) -> [Tail; 2] {
        [0, 1].map(|which| self.stream(which).tail(most, !self.shared.ended.is_cancelled()))
    }

    async fn write(&self, text: String, close: bool) -> Result<(), Error> {
        let deadline = Instant::now() + STDIN_TIMEOUT;
        let stuck = "the process has not read its input for 5 seconds";
        let turn = timeout_at(deadline, self.stdin.clone().lock_owned()).await;
        let mut stdin = turn.map_err(|_| Error::failed(format!("{stuck}, so this line was not sent")).ran(false))?;
        // On a task of its own, so that a line which was begun is finished before the next.
        let writing = tokio::spawn(async move {
            let open = stdin.as_mut().ok_or_else(|| Error::failed("the input of the process is closed").ran(false))?;
            open.write_all(text.as_bytes())
                .await
                .map_err(|error| Error::failed(format!("the process takes no input: {error}")))?;
            stdin.take_if(|_| close);
            Ok(())
        });
        let written = timeout_at(deadline, writing).await;
        written
            .map_err(|_| Error::failed(format!("{stuck}; it gets the rest of this line when it does")))?
            .map_err(Error::failed)?
    }

    async fn kill(&self) {
        self.shared.stop.cancel();
        self.shared.ended.cancelled().await;
    }
}
