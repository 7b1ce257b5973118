//! Disarming what a command makes in the user's folder that would later run outside the sandbox.
//!
//! No mount can keep a name from being created, so such a file is found afterwards and renamed. Nothing is deleted.
//! For the same reason, a secret that the user makes meanwhile can only be found afterwards.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, FileType},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use cap_std::{
    ambient_authority,
    fs::{Dir, Permissions},
};

use rhizo_actors::CallContext;

use super::{
    Commons,
    survey::{Found, Stamp},
};
use crate::system::lock;
use crate::tools::{
    policy::{HELD, Intent, has_secret_name, is_among_fixtures},
    repository::{is_checked_out, is_checking_out},
    walk::blocks_git,
    workspace::Workspace,
};

/// A secret that appears so soon is taken for the command's own, as in `echo A=1 > .env && npm test`.
const FIRST_MOMENT: Duration = Duration::from_secs(1);

const ADVICE: &str = "Only the user may make such a file here: work in $TMPDIR, or ask with `escape`";

pub(in crate::tools::shell) struct Lookout {
    workspace: Arc<Workspace>,
    call: CallContext,
    top: PathBuf,
    may_write: bool,
    began: Instant,
    has_finished: bool,
    commons: Arc<Commons>,
    /// The folders that could not be searched before the command. They are left so, unless they change.
    closed: BTreeSet<(PathBuf, Stamp)>,
    /// What was there before the command, each with its target if it is a symlink.
    known: BTreeMap<PathBuf, Option<PathBuf>>,
    /// What has appeared, and is left alone while it is as the user's git has put it there.
    spared: Vec<PathBuf>,
    /// What has been renamed. It is kept, since the command may end before the look that renamed it is heard.
    held: Vec<String>,
    /// What has a secret's name, and of that what was a secret already when the command began.
    named_as_secrets: BTreeSet<PathBuf>,
    old_secrets: BTreeSet<PathBuf>,
}

#[derive(Default)]
struct Stock {
    would_run: BTreeSet<PathBuf>,
    closed: BTreeSet<(PathBuf, Stamp)>,
}

impl Lookout {
    /// Takes stock of a folder in which a command is about to run.
    pub(in crate::tools::shell) fn over(
        workspace: Arc<Workspace>,
        call: CallContext,
        top: &Path,
        may_write: bool,
        commons: Arc<Commons>,
    ) -> Self {
        let mut lookout = Self {
            workspace,
            call,
            top: top.into(),
            may_write,
            began: Instant::now(),
            has_finished: false,
            commons,
            closed: BTreeSet::new(),
            known: BTreeMap::new(),
            spared: Vec::new(),
            held: Vec::new(),
            named_as_secrets: BTreeSet::new(),
            old_secrets: BTreeSet::new(),
        };
        // The command's plan has only just had the survey brought up to date.
        if !lock(&lookout.commons.survey).knows(top) {
            lookout.refresh();
        }
        let Stock { would_run, closed } = lookout.take_stock();
        lookout.closed = closed;
        lookout.known = would_run.into_iter().map(|path| (path.clone(), fs::read_link(path).ok())).collect();
        lookout.old_secrets = lookout.new_secrets();
        lookout.began = Instant::now();
        lookout
    }

    /// Why the command must not go on.
    pub(in crate::tools::shell) fn objection(&mut self) -> Option<String> {
        // Git records its files only after it has written them.
        if is_checking_out(&self.workspace.root) {
            return None;
        }
        if let Some(held) = self.sweep() {
            self.held.push(held.clone());
            return Some(held);
        }
        let secrets = self.new_secrets();
        if self.began.elapsed() < FIRST_MOMENT {
            self.old_secrets.extend(secrets);
        } else if let Some(secret) = secrets.first() {
            let name = self.name(secret);
            return Some(format!(
                "{name:?} has appeared and may hold secrets, which the sandbox can hide only from a new command"
            ));
        }
        let name = self.name(self.spared.first()?);
        Some(format!(
            "the user's git has made {name:?}, which the sandbox can protect only from a new command. Run it again"
        ))
    }

    /// Makes the last sweep, and says what every sweep has renamed.
    pub(in crate::tools::shell) fn finish(mut self) -> Vec<String> {
        let give_up = Instant::now() + Duration::from_secs(5);
        while self.may_write && is_checking_out(&self.workspace.root) && Instant::now() < give_up {
            std::thread::sleep(Duration::from_millis(20));
        }
        let mut held = std::mem::take(&mut self.held);
        held.extend(self.sweep());
        self.has_finished = true;
        held
    }

    fn name<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.workspace.root).unwrap_or(path)
    }

    fn new_secrets(&self) -> BTreeSet<PathBuf> {
        let is_secret = |path: &&PathBuf| path.is_file() && self.workspace.objection(path, Intent::Read).is_some();
        self.named_as_secrets.difference(&self.old_secrets).filter(is_secret).cloned().collect()
    }

    /// Renames what has appeared since, and says so.
    fn sweep(&mut self) -> Option<String> {
        let mut held = Vec::new();
        // A folder that was renamed may still be a repository, so it is searched in turn.
        for _round in 0..3 {
            let mut found = self.search();
            if !self.may_write {
                return None;
            }
            found.retain(|path| self.known.get(path) != Some(&fs::read_link(path).ok()));
            let (spared, planted): (Vec<_>, Vec<_>) =
                found.into_iter().partition(|path| is_checked_out(&self.workspace.root, path));
            self.spared = spared;
            if planted.is_empty() {
                break;
            }
            for path in planted {
                let name = self.name(&path);
                match self.hold(&path) {
                    Ok(()) if name.to_string_lossy().contains(HELD) => {}
                    Ok(()) => held.push(format!("{name:?}")),
                    Err(error) => held.push(format!("{name:?} (which could not be renamed: {error})")),
                }
            }
        }
        if held.is_empty() {
            return None;
        }
        held.truncate(10);
        let message = format!(
            "{} appeared while a command ran, and would run outside the sandbox, so Rhizo has added `{HELD}` to the name",
            held.join(", ")
        );
        self.call.warn(format!("{message}. If it is yours, or you want it, rename it back"));
        Some(format!("{message}. {ADVICE}"))
    }

    /// Finds what would run. Where the command may write, it undoes any mode by which that has closed a folder.
    fn search(&mut self) -> BTreeSet<PathBuf> {
        loop {
            self.refresh();
            let Stock { would_run, closed } = self.take_stock();
            let mut has_opened = false;
            for (folder, _) in closed.difference(&self.closed).filter(|_| self.may_write) {
                has_opened |= self.open_up(folder).is_ok() && fs::read_dir(folder).is_ok();
            }
            if !has_opened {
                return would_run;
            }
        }
    }

    fn refresh(&self) {
        lock(&self.commons.survey).refresh(&self.workspace, &self.top);
    }

    /// Also notes what has a secret's name.
    fn take_stock(&mut self) -> Stock {
        let mut stock = Stock::default();
        let mut secrets = Vec::new();
        lock(&self.commons.survey).visit(&self.top, |found| match found {
            Found::Closed(folder, stamp) => stock.closed.insert((folder.into(), stamp)),
            Found::Entry(path, kind) => {
                // Tests make such files for themselves.
                let name = path.file_name().unwrap_or_default();
                if has_secret_name(name.as_ref()) && !is_among_fixtures(self.name(path)) {
                    secrets.push(path.to_owned());
                }
                let would_run = self.would_run(path, kind);
                if would_run {
                    stock.would_run.insert(path.into());
                }
                !would_run
            }
        });
        self.named_as_secrets.extend(secrets);
        stock
    }

    fn would_run(&self, path: &Path, kind: FileType) -> bool {
        let leads_to_one = || self.workspace.runs_later.keys().any(|listed| listed.starts_with(path));
        self.workspace.runner_of_entry(path).is_some() || kind.is_symlink() && leads_to_one() || blocks_git(path, kind)
    }

    /// By a handle, since the command may swap a folder for a link to elsewhere.
    fn inside<'a>(&self, path: &'a Path) -> io::Result<(Dir, &'a Path)> {
        let inner = path.strip_prefix(&self.top).map_err(io::Error::other)?;
        Ok((Dir::open_ambient_dir(&self.top, ambient_authority())?, inner))
    }

    fn open_up(&self, folder: &Path) -> io::Result<()> {
        let mode = fs::Permissions::from_mode(folder.symlink_metadata()?.mode() | 0o700);
        if folder == self.top {
            return fs::set_permissions(folder, mode);
        }
        let (top, inner) = self.inside(folder)?;
        top.set_permissions(inner, Permissions::from_std(mode))
    }

    fn hold(&self, path: &Path) -> io::Result<()> {
        let (top, inner) = self.inside(path)?;
        let mut name = inner.as_os_str().to_owned();
        name.push(HELD);
        while top.symlink_metadata(&name).is_ok() {
            name.push(HELD);
        }
        top.rename(inner, &top, &name).or_else(|_| {
            self.open_up(path.parent().unwrap_or(path))?;
            top.rename(inner, &top, &name)
        })
    }
}

/// However a command ends, its last moments are looked at.
impl Drop for Lookout {
    fn drop(&mut self) {
        if !self.has_finished {
            self.sweep();
        }
    }
}
