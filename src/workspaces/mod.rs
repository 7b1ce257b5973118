//! Fresh folders and git worktrees, under the state folder. Each has a note beside it of how far it was made.

mod git;
#[cfg(feature = "cli")]
pub(crate) mod harvest;
mod worktree;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use rhizo_actors::ports::{Leased, Place, Workspaces};
use rhizo_schemas::{Error, fleet::Workspace};
use serde::{Deserialize, Serialize};

use self::{git::Git, worktree::Worktree};
use crate::{
    disk::{FileLock, create_private, read_json, real_path, unusable, write_json},
    process::{self, Pipes, Tail, Tree},
    tools::shell::program::quoted,
};

pub(crate) fn folder_in(state: &Path) -> PathBuf {
    real_path(&state.join("workspaces"))
}

#[derive(Clone)]
pub(crate) struct Places {
    project: PathBuf,
    folder: PathBuf,
}

/// Written once a place is ready. Until then no agent has been there, so it can be made anew.
#[derive(Serialize, Deserialize)]
struct Note {
    worktree: Option<Worktree>,
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(Error::failed)?
}

impl Places {
    pub(crate) fn new(project: &Path, state: &Path) -> Self {
        Self { project: real_path(project), folder: folder_in(state) }
    }

    pub(crate) fn top(&self, place: &Place) -> PathBuf {
        self.folder.join(place.id.to_string())
    }

    fn branch(place: &Place) -> String {
        format!("rhizo/{}-{}", place.agent, hex::encode(&place.id.as_bytes()[11..]))
    }

    fn lock(&self, name: &str) -> Result<FileLock, Error> {
        FileLock::take(&self.folder.join(format!("{name}.lock")))
    }

    fn note(&self, place: &Place) -> Result<Option<Note>, Error> {
        read_json(&self.top(place).with_extension("json"), "restore it from a backup")
    }

    fn write_note(&self, place: &Place, note: &Note) -> Result<(), Error> {
        write_json(&self.top(place).with_extension("json"), note)
    }

    /// A project that is a part of its repository is that same part of a worktree.
    fn leased(&self, top: PathBuf, project: Option<&Git>) -> Result<Leased, Error> {
        let part = project.and_then(|git| self.project.strip_prefix(&git.tree).ok()).unwrap_or(Path::new(""));
        let folder: PathBuf = top.join(part).components().collect();
        if real_path(&folder) != folder {
            return Err(unusable(&folder, "a symlink stands in its place"));
        }
        create_private(&folder).map_err(|error| unusable(&folder, error))?;
        Ok(Leased { top, folder, ..Leased::default() })
    }

    /// Returns the note that is to be written after the setup, if the place is new.
    fn make(&self, place: &Place) -> Result<(Leased, Option<Note>), Error> {
        let (top, note) = (self.top(place), self.note(place)?);
        if place.kind != Workspace::Worktree {
            return Ok((self.leased(top, None)?, note.is_none().then_some(Note { worktree: None })));
        }
        let (git, _adding) = (Git::of(&self.project)?, self.lock("git")?);
        if let Some(mut worktree) = note.and_then(|note| note.worktree) {
            // Someone has deleted the folder. What is on the branch may be an agent's, so it gets no setup.
            if !top.exists() {
                worktree.git_dir = worktree::add(&git, &top, &[], &worktree.branch)?;
                self.write_note(place, &Note { worktree: Some(worktree.clone()) })?;
            }
            return Ok((Leased { branch: Some(worktree.branch), ..self.leased(top, Some(&git))? }, None));
        }
        let (branch, base) = (Self::branch(place), git.resolve("HEAD")?);
        worktree::destroy(&git, &top);
        let git_dir = worktree::add(&git, &top, &["-B", &branch], &base)?;
        let is_dirty =
            git.run(["status", "--porcelain", "--ignore-submodules"]).is_ok_and(|changes| !changes.is_empty());
        let warning = is_dirty
            .then(|| "the project has uncommitted changes, and a worktree starts from HEAD without them".into());
        let leased = Leased { branch: Some(branch.clone()), warning, ..self.leased(top, Some(&git))? };
        Ok((leased, Some(Note { worktree: Some(Worktree { branch, base, git_dir, left: Default::default() }) })))
    }

    /// Runs as the user, with the project's own folder in `RHIZO_PROJECT`.
    async fn set_up(&self, folder: &Path, setup: &[String]) -> Result<(), Error> {
        if setup.is_empty() {
            return Ok(());
        }
        let failed = |how: String| Error::failed(format!("the workspace's setup, {}, {how}", quoted(setup)));
        let mut command = process::command(setup);
        command.envs(env::vars_os()).env("RHIZO_PROJECT", &self.project).current_dir(folder);
        let (mut tree, Pipes { stdin, stdout, stderr }) =
            Tree::spawn(command, Vec::new()).map_err(|error| failed(format!("could not be started: {error}")))?;
        drop(stdin);
        let tail = Tail::default();
        let (status, ..) = tokio::join!(
            tree.wait(),
            tail.clone().follow("setup".into(), stdout),
            tail.clone().follow("setup".into(), stderr)
        );
        match status.map_err(Error::failed)? {
            status if status.success() => Ok(()),
            status => Err(failed(format!("ended with {status}{}", tail.quoted()))),
        }
    }

    /// Returns what could not be committed. The caller holds the place's lock.
    fn save(&self, place: &Place, message: &str) -> Result<Option<String>, Error> {
        let top = self.top(place);
        match self.note(place)? {
            Some(Note { worktree: Some(worktree) }) if top.exists() => worktree
                .commit(&Git::of(&self.project)?.at(worktree.git_dir.clone(), top)?.as_agent(&place.agent), message),
            Some(_) => Ok(None),
            // It was never ready, so nothing of it is work.
            None => {
                if let Some(git) = Git::of(&self.project).ok().filter(|_| place.kind == Workspace::Worktree) {
                    let _removing = self.lock("git")?;
                    worktree::destroy(&git, &top);
                    git.run(["update-ref", "-d", &format!("refs/heads/{}", Self::branch(place))])?;
                }
                let _ = (fs::remove_dir_all(&top), fs::remove_file(top.with_extension("lock")));
                Ok(None)
            }
        }
    }
}

#[async_trait]
impl Workspaces for Places {
    async fn acquire(&self, place: &Place, setup: &[String]) -> Result<Leased, Error> {
        let (places, wanted) = (self.clone(), place.clone());
        let making = blocking(move || Ok((places.lock(&wanted.id.to_string())?, places.make(&wanted)?)));
        let (lock, (leased, note)) = making.await?;
        if let Some(mut note) = note {
            self.set_up(&leased.folder, setup).await?;
            let (places, place, was_set_up) = (self.clone(), place.clone(), !setup.is_empty());
            let noting = blocking(move || {
                if let Some(worktree) = note.worktree.as_mut().filter(|_| was_set_up) {
                    worktree
                        .note_setup(&Git::of(&places.project)?.at(worktree.git_dir.clone(), places.top(&place))?)?;
                }
                places.write_note(&place, &note).map(|()| drop(lock))
            });
            noting.await?;
        }
        Ok(leased)
    }

    async fn release(&self, place: &Place, message: &str) -> Result<(), Error> {
        let (places, place, message) = (self.clone(), place.clone(), message.to_owned());
        let saving =
            blocking(move || places.lock(&place.id.to_string()).and_then(|_held| places.save(&place, &message)));
        saving.await?.map_or(Ok(()), |left_out| Err(Error::failed(left_out)))
    }
}
