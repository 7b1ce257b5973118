//! Replacing a file whole or not at all, and leaving nothing else behind.

use std::{
    fs,
    io::{self, Write},
    os::{fd::AsRawFd, unix::fs::symlink},
    path::Path,
};

use cap_std::fs::{Dir, File, OpenOptions};
use rustix::fs::{AtFlags, CWD, linkat};

use crate::{
    disk::create_private,
    tools::scope::{Scope, here},
};

const PREFIX: &str = ".rhizo-";

/// Matches the name of any draft, as a line of `.gitignore`.
#[cfg(feature = "shell")]
pub(crate) fn draft_pattern() -> String {
    format!("{PREFIX}{}", "[0-9a-f]".repeat(32))
}

/// Writes beside the file and renames, so that a crash leaves the old text or the new and never half.
///
/// Returns whether it did, which `is_wanted` decides just before the rename.
pub(super) fn replace(scope: &Scope<'_>, inner: &Path, bytes: &[u8], is_wanted: impl Fn() -> bool) -> io::Result<bool> {
    let existing = scope.dir.metadata(here(inner)).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Renaming over it would ignore its mode.
    if existing.as_ref().is_some_and(|existing| existing.permissions().readonly()) {
        return Err(io::Error::other("it is read-only"));
    }
    if let Some(overlay) = &scope.workspace.overlay {
        return overlay.write(scope.real.join(inner), bytes).map(|()| true);
    }
    let parent = here(inner.parent().unwrap_or(inner));
    scope.dir.create_dir_all(parent)?;
    let folder = scope.dir.open_dir(parent)?;
    let draft = format!("{PREFIX}{}", scope.call);
    let pointer = scope.workspace.drafts.as_ref().map(|drafts| drafts.join(&draft));
    if let Some((drafts, pointer)) = scope.workspace.drafts.as_ref().zip(pointer.as_ref()) {
        create_private(drafts)?;
        let _ = symlink(scope.real.join(parent).join(&draft), pointer);
    }

    let _ = folder.remove_file(&draft);
    let replace = || {
        let (mut file, is_named) = match unnamed_in(&folder) {
            Some(file) => (file, false),
            None => (folder.open_with(&draft, OpenOptions::new().write(true).create_new(true))?, true),
        };
        existing.map(|existing| file.set_permissions(existing.permissions())).transpose()?;
        file.write_all(bytes)?;
        file.sync_all()?;
        if !is_wanted() {
            return Ok(false);
        }
        if !is_named {
            let own = format!("/proc/self/fd/{}", file.as_raw_fd());
            linkat(CWD, own, &folder, &draft, AtFlags::SYMLINK_FOLLOW)?;
        }
        folder.rename(&draft, &scope.dir, inner)?;
        // The rename must be on the drive before the call's result can be. A bare `fsync` on macOS would not wait.
        folder.open(".")?.sync_all()?;
        Ok(true)
    };
    let replaced = replace();
    let _ = folder.remove_file(&draft);
    let _ = pointer.map(fs::remove_file);
    replaced
}

/// A draft that gets its name only once it is written leaves a crash next to no time. Not every system has those.
#[cfg(target_os = "linux")]
fn unnamed_in(folder: &Dir) -> Option<File> {
    use rustix::fs::{Mode, OFlags, openat};

    // It is named by way of /proc.
    if !Path::new("/proc/self/fd").exists() {
        return None;
    }
    let opened = openat(folder, ".", OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::from(0o666));
    opened.ok().map(|unnamed| File::from_std(unnamed.into()))
}

#[cfg(not(target_os = "linux"))]
fn unnamed_in(_: &Dir) -> Option<File> {
    None
}

/// Removes the drafts that a crash has left. `drafts` holds a link to each, under the same name.
pub(crate) fn clear_drafts(drafts: &Path) {
    for pointer in fs::read_dir(drafts).into_iter().flatten().flatten() {
        let _ = fs::read_link(pointer.path()).and_then(fs::remove_file);
        let _ = fs::remove_file(pointer.path());
    }
}
