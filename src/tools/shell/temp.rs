//! Each session's private temporary folder.

use std::{
    env, fs, io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use rhizo_actors::CallContext;

use crate::{disk::real_path, system::SystemEntropy};

pub(super) struct TempFolders(PathBuf);

impl TempFolders {
    /// Under the state folder, a crash leaves nothing that the next start does not clear.
    pub(super) fn new(state: Option<&Path>) -> Self {
        let mut name = [0; 8];
        rhizo_actors::ports::Entropy::fill(&SystemEntropy, &mut name);
        Self(real_path(
            &state.map_or_else(
                || env::temp_dir().join(format!("rhizo-{}", hex::encode(name))),
                |state| state.join("tmp"),
            ),
        ))
    }

    /// Makes it if need be, and has it removed when the session ends.
    pub(super) fn of(&self, call: &CallContext) -> io::Result<PathBuf> {
        let (folder, ended) = (self.0.join(call.task().to_string()), call.session_ended());
        if !folder.exists() {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let folder = folder.clone();
            tokio::spawn(async move {
                ended.await;
                tokio::task::spawn_blocking(move || fs::remove_dir_all(folder));
            });
        }
        Ok(folder)
    }

    pub(super) fn clear(&self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
