//! Work that outlives its command. A copy of this program takes it from standard input, answers in one line, and goes on.

use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    process::{Command, Stdio},
};

use rhizo_schemas::{Error, ErrorCode, TaskId, TaskReport};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{
    Connection, Interrupts,
    api_port::ServeApi,
    block_on,
    client::RETRY,
    connection::{RUN_EMBEDDED, await_turn},
    daemon,
};
use crate::{
    Project,
    control::{Hello, Request, Role, Started, Work},
    disk::{create_private, unusable},
    project::{LoadOptions, SERVICE_LOG},
    state,
};

const MAX_LOG_BYTES: u64 = 1 << 20;

/// What the copy is to do.
#[derive(Serialize, Deserialize)]
enum Job {
    Serve(LoadOptions),
    Work(LoadOptions, Work),
}

/// Starts the service in the background.
pub(crate) fn start_service(project: &Project, options: &LoadOptions) -> Result<Hello, Error> {
    let hello = spawn(project, &Job::Serve(options.clone()))?;
    project.warn_of_rollback();
    Ok(hello)
}

/// Hands work to the service, or else to a process that ends with it. Only if `may_ask` is a person asked for trust.
pub(crate) async fn detach(
    project: &Project,
    options: &LoadOptions,
    work: Work,
    may_ask: bool,
) -> Result<Started, Error> {
    if let Some(service) = Connection::to_service(project, options).await? {
        return service.start(work, options).await;
    }
    project.refuse_embedded_state(RUN_EMBEDDED)?;
    if may_ask {
        await_turn(project, options, &project.load(options)?).await?;
    }
    tokio::task::block_in_place(|| spawn(project, &Job::Work(options.clone(), work)))
}

/// Returns the copy's answer.
fn spawn<T: DeserializeOwned>(project: &Project, job: &Job) -> Result<T, Error> {
    let log = project.state_dir().join(SERVICE_LOG);
    let line = first_line_of_copy(project, job, &log).map_err(|error| unusable(&log, error))?;
    serde_json::from_str(&line).unwrap_or_else(|_| {
        Err(Error::new(ErrorCode::Stopped, format!("the background process ended at once; see {}", log.display())))
    })
}

fn first_line_of_copy(project: &Project, job: &Job, log: &Path) -> io::Result<String> {
    create_private(project.state_dir())?;
    if log.metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        fs::rename(log, log.with_extension("log.old"))?;
    }
    let mut command = Command::new(env::current_exe()?);
    command.arg("-C").arg(project.root()).current_dir(project.root());
    if let Some(file) = project.other_fleet() {
        command.arg("--fleet").arg(file);
    }
    if project.is_state_named() {
        command.arg("--state").arg(project.state_dir());
    }
    if let Some(home) = state::home_override() {
        command.env("RHIZO_HOME", home);
    }
    let log = File::options().create(true).append(true).mode(0o600).open(log)?;
    let mut child = command.arg("background").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        stdin.write_all(json!(job).to_string().as_bytes())?;
    }
    let mut line = String::new();
    if let Some(stdout) = child.stdout.take() {
        BufReader::new(stdout).read_line(&mut line)?;
    }
    std::thread::spawn(move || child.wait());
    Ok(line)
}

/// Lets the command that started this process end. It may have gone already.
fn answer(answer: Result<impl Serialize, &Error>) {
    let _ = writeln!(io::stdout(), "{}", json!(answer));
}

/// The copy's own side.
pub(crate) fn run_in_background(project: &Project, serve_api: ServeApi) -> Result<(), Error> {
    // Away from the terminal, so that neither Ctrl-C nor its closing reaches it.
    let _ = rustix::process::setsid();
    let job =
        serde_json::from_reader(io::stdin().lock()).map_err(|error| Error::new(ErrorCode::InvalidInput, error))?;
    let ran = block_on(async {
        match job {
            Job::Serve(options) => {
                daemon::serve(project, &options, project.load(&options)?, serve_api, |hello| answer(Ok(hello))).await
            }
            Job::Work(options, work) => work_on(project, &options, work).await,
        }
    });
    ran.inspect_err(|error| answer(Err::<(), _>(error)))
}

/// Starts the work, and keeps a node running until it has ended. What needs a person waits in the inbox.
async fn work_on(project: &Project, options: &LoadOptions, work: Work) -> Result<(), Error> {
    let mut connection = Connection::open(project, options, Role::Detached).await?;
    let mut interrupts = Interrupts::listen()?;
    let mut started = connection.start(work.clone(), options).await;
    // The service may take over from a node that has only just started.
    while started.as_ref().is_err_and(|error| error.code == ErrorCode::Stopped && error.may_have_run == Some(false)) {
        connection.leave(&mut interrupts).await?;
        drop(connection);
        tokio::time::sleep(4 * RETRY).await;
        connection = Connection::open(project, options, Role::Detached).await?;
        started = connection.start(work.clone(), options).await;
    }
    answer(started.as_ref());
    let Ok(Started::Task(root) | Started::Note(root)) = started else {
        return connection.finish(&mut interrupts).await;
    };
    while !connection.is_service() {
        let ended = tokio::select! {
            ended = wait_for_tree(&connection, root) => ended,
            () = interrupts.next() => return connection.leave(&mut interrupts).await,
        };
        let was_a_command = connection.other_process().is_some_and(|hello| hello.role == Role::Run);
        if ended.is_ok() || !was_a_command {
            break;
        }
        connection = Connection::take_over(project, options, root, Role::Detached).await?;
    }
    connection.finish(&mut interrupts).await
}

async fn wait_for_tree(connection: &Connection, root: TaskId) -> Result<(), Error> {
    // A note has no outcome.
    let _ = connection.ask::<TaskReport>(Request::Outcome(root)).await;
    connection.ask(Request::Quiet(root)).await
}
