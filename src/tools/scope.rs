//! Which paths a call may touch, for `files` and the sandbox alike. Every file is opened through a handle that cannot leave its folder.

use std::{
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

use cap_std::{ambient_authority, fs::Dir};
use rhizo_actors::CallContext;
use rhizo_ledger::rules::authority::relative_path;
use rhizo_schemas::{Error, ErrorCode, text::clip};

use super::{policy::Intent, workspace::Workspace};

const MAX_LINKS: usize = 40;

/// One call's view of the workspace.
pub(super) struct Scope<'a> {
    pub(super) workspace: &'a Workspace,
    pub(super) dir: Dir,
    /// The agent's folder as scripts name it, from the workspace.
    pub(super) folder: PathBuf,
    /// Where that really is.
    pub(super) real: PathBuf,
    /// Unique to the call, and the same if it is run again.
    pub(super) call: String,
    /// The bytes of JSON that its result may have.
    pub(super) room: usize,
    /// Whether a model reads the result itself.
    pub(super) is_direct: bool,
    pub(super) context: Option<CallContext>,
    /// Files that a hook's command may read, wherever they lie.
    #[cfg(feature = "shell")]
    pub(super) also_readable: Vec<PathBuf>,
}

impl<'a> Scope<'a> {
    /// All of it, for no call.
    pub(super) fn whole(workspace: &'a Workspace) -> Result<Self, Error> {
        let dir = Dir::open_ambient_dir(&workspace.root, ambient_authority()).map_err(|error| failed(".", &error))?;
        let real = workspace.root.clone();
        Ok(Self {
            workspace,
            dir,
            folder: PathBuf::new(),
            real,
            call: String::new(),
            room: 0,
            is_direct: false,
            context: None,
            #[cfg(feature = "shell")]
            also_readable: Vec::new(),
        })
    }

    pub(super) fn open(workspace: &'a Workspace, context: &CallContext) -> Result<Self, Error> {
        let mut scope = Self {
            call: context.idempotency_key(),
            room: context.max_result_bytes(),
            is_direct: context.is_direct(),
            context: Some(context.clone()),
            ..Self::whole(workspace)?
        };
        for folder in context.folders() {
            scope.enter(folder)?;
        }
        Ok(scope)
    }

    /// Narrows it to a folder. That is opened from within the one before, so that no symlink can lead out of either.
    pub(super) fn enter(&mut self, folder: &Path) -> Result<(), Error> {
        let failed = |error| failed(&folder.to_string_lossy(), &error);
        let inner = self.resolve(folder.strip_prefix(&self.folder).unwrap_or(folder)).map_err(failed)?;
        self.dir = self.dir.open_dir(here(&inner)).map_err(failed)?;
        self.real.extend(&inner);
        self.folder = folder.into();
        Ok(())
    }

    /// Checks a path from a script, and returns where it leads inside [`dir`](Self::dir). No path means the folder.
    pub(super) fn locate(&self, typed: Option<&str>, intent: Intent) -> Result<PathBuf, Error> {
        let path = typed.map_or(self.folder.as_path(), Path::new);
        let typed = typed.unwrap_or(".");
        let plain = relative_path(path.strip_prefix(&self.workspace.root).unwrap_or(path));
        let Some(inner) = plain.as_deref().and_then(|plain| plain.strip_prefix(&self.folder).ok()) else {
            return Err(match self.folder.to_string_lossy() {
                folder if folder.is_empty() => {
                    denied(typed, "it is outside the workspace. Paths start there, such as `src/a.txt`")
                }
                folder => denied(
                    typed,
                    &format!("it is outside this agent's folder. Paths start at the workspace, so with `{folder}/`"),
                ),
            });
        };
        let resolved = self.resolve(inner).map_err(|error| failed(typed, &error))?;
        // Both the name and its target count: a link must not lend a secret a harmless name, or the reverse.
        let objection = |path: &Path| self.workspace.objection(&self.real.join(path), intent);
        match objection(inner).or_else(|| objection(&resolved)) {
            Some(objection) => Err(denied(typed, objection)),
            None => Ok(resolved),
        }
    }

    /// Follows the symlinks in a path, by name: an open file loses its name when another is renamed over it.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let escape = || io::Error::from(io::ErrorKind::PermissionDenied);
        let mut real = PathBuf::new();
        let mut rest: Vec<OsString> = path.iter().rev().map(OsString::from).collect();
        let mut links = 0;
        while let Some(name) = rest.pop() {
            if name == ".." {
                real.pop().then_some(()).ok_or_else(escape)?;
            } else if name != "." {
                real.push(name);
                let Ok(target) = self.dir.read_link_contents(&real) else { continue };
                links += 1;
                if target.is_absolute() {
                    return Err(escape());
                } else if links > MAX_LINKS {
                    return Err(io::Error::other("its symlinks go round in a circle"));
                }
                real.pop();
                rest.extend(target.iter().rev().map(OsString::from));
            }
        }
        Ok(real)
    }

    /// The files that a simulation has written at or under a path, with their sizes.
    pub(super) fn overlaid(&self, inner: &Path) -> Vec<(PathBuf, u64)> {
        let files = self.workspace.overlay.iter().flat_map(|overlay| overlay.under(&self.real.join(inner)));
        files.filter_map(|(path, size)| Some((path.strip_prefix(&self.real).ok()?.to_owned(), size))).collect()
    }

    /// What scripts call a path inside [`dir`](Self::dir).
    pub(super) fn name(&self, inner: &Path) -> String {
        self.folder.join(inner).to_string_lossy().into_owned()
    }
}

/// The empty path, as `.`.
pub(super) fn here(path: &Path) -> &Path {
    if path.as_os_str().is_empty() { Path::new(".") } else { path }
}

fn denied(path: &str, reason: &str) -> Error {
    Error::new(ErrorCode::Denied, format!("`{}`: {reason}", clip(path, 300))).ran(false)
}

pub(super) fn failed(path: &str, error: &io::Error) -> Error {
    // The handle refuses an escape by itself, so that error has no number from the system.
    if error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none() {
        return denied(path, "a symlink leads out of this agent's folder");
    }
    Error::failed(format!("`{}`: {error}", clip(path, 300)))
}
