//! A hook that is a command. That of a call runs in the task's sandbox, and any other as the user.

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use rhizo_actors::{HookAnswer, HookTarget, HookedCall};
use rhizo_schemas::fleet::Span;
use serde_json::Value;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::MAX_ANSWER_BYTES;
use crate::{
    process::{self, Pipes, Tree},
    tools::shell::{HookCommand, HooksShell},
    typed_files::content_hash,
};

pub(crate) struct CommandHook {
    pub(crate) words: Vec<String>,
    /// Where it runs. For a call, the task's own workspace stands in for this one.
    pub(crate) folder: PathBuf,
    /// The files that it names, each with the hash that it had when the settings were read.
    pub(crate) files: Vec<(PathBuf, Option<String>)>,
    pub(crate) timeout: Duration,
}

#[async_trait]
impl HookTarget for CommandHook {
    async fn run(&self, event: &Value, call: Option<HookedCall>) -> Result<HookAnswer, String> {
        let stdin = format!("{event}\n");
        let running = async {
            match call {
                Some(call) => self.run_in_sandbox(call, event, &stdin).await,
                None => self.run_as_user(&stdin).await,
            }
        };
        let overdue = |_| format!("it did not end within {}", Span(self.timeout));
        let (code, printed) = tokio::time::timeout(self.timeout, running).await.map_err(overdue)??;
        let failure = if code == 0 { None } else { Some(format!("exit code {code}")) };
        Ok(HookAnswer { failure, text: printed.map(|text| text.trim().to_owned()).join("\n").trim().into() })
    }
}

/// An exit code, and what went to standard output and standard error.
type Ended = (i32, [String; 2]);

impl CommandHook {
    async fn run_in_sandbox(&self, call: HookedCall, event: &Value, stdin: &str) -> Result<Ended, String> {
        let shell = call.context.state::<HooksShell>().map_err(|error| error.message)?.0.clone();
        let files = self.trusted_files(call.context.leased().map_or(&self.folder, |leased| &leased.folder))?;
        let has_written =
            event["event"] == "after_call" && ["files.write", "files.edit"].contains(&call.context.operation());
        let written = if has_written { event["input"]["path"].as_str().map(String::from) } else { None };
        let command = HookCommand { call, words: self.words.clone(), files, written };
        shell.run_hook(command, stdin, MAX_ANSWER_BYTES).await.map_err(|error| error.message)
    }

    async fn run_as_user(&self, stdin: &str) -> Result<Ended, String> {
        self.trusted_files(&self.folder)?;
        let mut command = process::command(&self.words);
        command.envs(env::vars_os()).current_dir(&self.folder);
        let (mut tree, Pipes { stdin: mut input, stdout, stderr }) =
            Tree::spawn(command, Vec::new()).map_err(|error| format!("it could not be started: {error}"))?;
        // A command that reads none of its input is no failure.
        let feeding = async move { input.write_all(stdin.as_bytes()).await };
        let (status, _, stdout, stderr) = tokio::join!(tree.wait(), feeding, start_of(stdout), start_of(stderr));
        Ok((status.map_err(|error| error.to_string())?.code().unwrap_or(1), [stdout, stderr]))
    }

    /// The files that it names, as they lie when it runs in this folder. Each must still be what was trusted.
    fn trusted_files(&self, folder: &Path) -> Result<Vec<PathBuf>, String> {
        let mut found = Vec::new();
        for (trusted, hash) in &self.files {
            let name = trusted.strip_prefix(&self.folder).unwrap_or(trusted);
            let path = folder.join(name);
            if content_hash(&path).ok() != *hash {
                let name = name.display();
                return Err(if path == *trusted {
                    format!("{name} has changed since it was trusted; run `rhizo trust`")
                } else {
                    format!("the task's workspace lacks {name} as it was trusted; the user has to commit it")
                });
            }
            found.push(path);
        }
        Ok(found)
    }
}

/// Reads all, so that the command is not held up, and keeps the start.
async fn start_of(mut stream: impl AsyncRead + Unpin) -> String {
    let mut kept = Vec::new();
    let _ = (&mut stream).take(MAX_ANSWER_BYTES as u64).read_to_end(&mut kept).await;
    let _ = io::copy(&mut stream, &mut io::sink()).await;
    String::from_utf8_lossy(&kept).into()
}
