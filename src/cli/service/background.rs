//! Work that outlives its command. A copy of this program takes it from standard input, answers in one line, and goes on.

use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    os::unix::fs::OpenOptionsExt,
    process::{Command, Stdio},
};

use rhizo_schemas::{Error, ErrorCode};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{Launch, Wishes, Work, up};
use crate::{
    cli::{
        follow,
        output::{self, Status},
        project::Project,
    },
    disk::{create_private, unusable},
    state,
};

pub(in crate::cli) const LOG: &str = "service.log";
const MAX_LOG_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(in crate::cli) enum Job {
    Serve(Wishes),
    Work(Wishes, Work),
}

/// Returns the copy's answer.
pub(in crate::cli) fn spawn<T: DeserializeOwned>(project: &Project, job: &Job) -> Result<T, Error> {
    let path = project.state.join(LOG);
    let start = || {
        create_private(&project.state)?;
        if path.metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
            fs::rename(&path, path.with_extension("log.old"))?;
        }
        let mut command = Command::new(env::current_exe()?);
        command
            .arg("-C")
            .arg(&project.root)
            .args(project.other_fleet.iter().flat_map(|file| ["--fleet".as_ref(), file.as_os_str()]));
        if project.is_state_named {
            command.arg("--state").arg(&project.state);
        }
        command
            .arg("background")
            .current_dir(&project.root)
            .envs(state::home_override().map(|home| ("RHIZO_HOME", home)));
        let log = File::options().create(true).append(true).mode(0o600).open(&path)?;
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn()?;
        child.stdin.take().into_iter().try_for_each(|mut stdin| stdin.write_all(json!(job).to_string().as_bytes()))?;
        let line = child.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next()).transpose()?;
        std::thread::spawn(move || child.wait());
        io::Result::Ok(line.unwrap_or_default())
    };
    let silent = |_| {
        Err(Error::new(ErrorCode::Stopped, format!("the background process ended at once; see {}", path.display())))
    };
    serde_json::from_str(&start().map_err(|error| unusable(&path, error))?).unwrap_or_else(silent)
}

/// Lets the command that started this one end.
pub(in crate::cli) fn answer(answer: Result<impl Serialize, &Error>) {
    output::print_json(&json!(answer));
}

/// The copy's own side.
pub(in crate::cli) fn run(project: &Project) -> Result<Status, Error> {
    // Away from the terminal, so that neither Ctrl-C nor its closing reaches it.
    let _ = rustix::process::setsid();
    let ran = match serde_json::from_reader(io::stdin().lock())
        .map_err(|error| Error::new(ErrorCode::InvalidInput, error))?
    {
        Job::Serve(wishes) => Launch::new(project, &wishes)
            .and_then(|launch| up::serve(project, &wishes, launch, |hello| answer(Ok(hello)))),
        Job::Work(wishes, work) => follow::in_background(project, &wishes, work),
    };
    ran.inspect_err(|error| answer(Err::<(), _>(error)))
}
