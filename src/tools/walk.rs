//! Walking a folder as git would. The `ignore` crate's own walker opens whatever is named `.gitignore`, a pipe too.

use std::{
    fs::{self, FileType},
    path::{Path, PathBuf},
    sync::Arc,
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// A larger `.gitignore` is skipped.
const MAX_RULES_BYTES: u64 = 1 << 20;

/// All under `start` but folders, in order, without `.git` and what git ignores. Symlinks are not followed.
pub(crate) struct Walk {
    /// The last comes next.
    waiting: Vec<(PathBuf, FileType, Arc<Rules>)>,
    skipped: Vec<PathBuf>,
    enters: Box<dyn Fn(&Path) -> bool + Send>,
}

/// Those of one folder, and of the folders above it in its repository.
struct Rules {
    own: Gitignore,
    above: Option<Arc<Rules>>,
}

impl Walk {
    pub(crate) fn new(start: &Path, skipped: &[PathBuf]) -> Self {
        let mut rules = Arc::new(Rules { own: Gitignore::empty(), above: None });
        for folder in start.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
            rules = rules.entering(folder);
        }
        let first = start.symlink_metadata().map(|metadata| (start.to_owned(), metadata.file_type(), rules));
        Self { waiting: first.into_iter().collect(), skipped: skipped.into(), enters: Box::new(|_| true) }
    }

    /// Leaves out each folder below the start for which this is false.
    pub(crate) fn entering(self, enters: impl Fn(&Path) -> bool + Send + 'static) -> Self {
        Self { enters: Box::new(enters), ..self }
    }

    pub(crate) fn files(self) -> impl Iterator<Item = PathBuf> {
        self.filter(|(_, kind)| kind.is_file()).map(|(path, _)| path)
    }
}

impl Iterator for Walk {
    type Item = (PathBuf, FileType);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (path, kind, rules) = self.waiting.pop()?;
            if !kind.is_dir() {
                return Some((path, kind));
            }
            let rules = rules.entering(&path);
            let first = self.waiting.len();
            for entry in fs::read_dir(&path).into_iter().flatten().flatten() {
                let (path, Ok(kind)) = (entry.path(), entry.file_type()) else { continue };
                if kind.is_dir() && !(self.enters)(&path) {
                    continue;
                }
                let is_ignored = !blocks_git(&path, kind) && rules.ignore(&path, kind.is_dir());
                if !is_ignored && !path.ends_with(".git") && !self.skipped.contains(&path) {
                    self.waiting.push((path, kind, rules.clone()));
                }
            }
            self.waiting[first..].sort_by(|one, other| other.0.cmp(&one.0));
        }
    }
}

/// Whether it is a pipe or the like that git would open, and then wait on for good.
pub(crate) fn blocks_git(path: &Path, kind: FileType) -> bool {
    let is_special = !kind.is_file() && !kind.is_dir() && !kind.is_symlink();
    is_special && path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".git"))
}

impl Rules {
    fn entering(self: Arc<Self>, folder: &Path) -> Arc<Self> {
        let is_repository = folder.join(".git").exists();
        let mut builder = GitignoreBuilder::new(folder);
        let exclude = if is_repository { super::repository::git_folders(folder) } else { Vec::new() };
        let exclude = exclude.first().map(|common| common.join("info/exclude"));
        for file in exclude.into_iter().chain([folder.join(".gitignore")]) {
            // Git follows no link here either.
            if file.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_RULES_BYTES) {
                builder.add(file);
            }
        }
        let own = builder.build().unwrap_or_else(|_| Gitignore::empty());
        if own.is_empty() && !is_repository {
            return self;
        }
        Arc::new(Self { own, above: (!is_repository).then_some(self) })
    }

    fn ignore(&self, path: &Path, is_folder: bool) -> bool {
        let all = std::iter::successors(Some(self), |rules| rules.above.as_deref());
        let nearest = all.map(|rules| rules.own.matched(path, is_folder)).find(|found| !found.is_none());
        nearest.is_some_and(|found| found.is_ignore())
    }
}
