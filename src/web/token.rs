//! The secret that opens a project's API. It is kept beside the node's keys, where no agent can read it.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
};

use rhizo_actors::ports::Entropy;
use rhizo_schemas::Error;

use crate::{
    Project,
    disk::{FileLock, unusable, write_private},
    system::SystemEntropy,
};

const FILE: &str = "api.token";

pub(super) fn random_token() -> String {
    let mut secret = [0; 16];
    SystemEntropy.fill(&mut secret);
    hex::encode(secret)
}

fn path_of(project: &Project) -> PathBuf {
    project.state_dir().join(FILE)
}

/// The project's token, if one has been made.
pub(super) fn stored_token(project: &Project) -> Result<Option<String>, Error> {
    let path = path_of(project);
    match fs::read_to_string(&path) {
        Ok(text) if text.trim().is_empty() => Ok(None),
        Ok(text) => Ok(Some(text.trim().into())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unusable(&path, error)),
    }
}

/// The project's token. The first call makes it.
pub(crate) fn api_token(project: &Project) -> Result<String, Error> {
    let _held = FileLock::take(&path_of(project).with_extension("lock"))?;
    stored_token(project)?.map_or_else(|| rotate_api_token(project), Ok)
}

/// Replaces the project's token. A running service refuses the old one at once.
pub(crate) fn rotate_api_token(project: &Project) -> Result<String, Error> {
    let path = path_of(project);
    let token = random_token();
    write_private(&path, |file| writeln!(file, "{token}")).map_err(|error| unusable(&path, error))?;
    Ok(token)
}
