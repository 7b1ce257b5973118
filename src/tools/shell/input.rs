//! The input of `shell.run`.

use std::path::PathBuf;

use rhizo_schemas::{Error, ErrorCode};
use schemars::JsonSchema;
use serde::Deserialize;

use super::program;
use crate::tools::{policy::Intent, scope::Scope};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Run {
    /// Text for bash
    pub(super) command: Option<String>,
    /// Or a program and its arguments, which need no quoting
    pub(super) argv: Option<Vec<String>>,
    pub(super) cwd: Option<String>,
    pub(super) stdin: Option<String>,
    pub(super) background: Option<bool>,
    #[schemars(range(min = 1))]
    pub(super) timeout_ms: Option<u64>,
    /// Of each stream
    pub(super) max_bytes: Option<usize>,
    /// Ask a person to let it run outside the sandbox, with the network. Prefer argv, which they can allow for good
    pub(super) escape: Option<Escape>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Escape {
    #[schemars(length(max = 2000))]
    pub(super) justification: String,
}

pub(super) fn invalid(message: &str) -> Error {
    Error::new(ErrorCode::InvalidInput, message).ran(false)
}

impl Run {
    pub(super) fn words(&self) -> Result<Vec<String>, Error> {
        let words = match (&self.command, self.argv.as_deref()) {
            (Some(text), None) if !text.trim().is_empty() => {
                [program::shell(), "-c", "--", text].map(String::from).into()
            }
            (None, Some(argv @ [first, ..])) if !first.is_empty() && !first.starts_with('-') => argv.to_vec(),
            _ => {
                return Err(invalid(
                    "give it either `command`, some shell text, or `argv`, a program and its arguments",
                ));
            }
        };
        if self.stdin.is_some() && self.background == Some(true) {
            return Err(invalid("a background process takes its input from `shell.stdin`"));
        }
        if words.iter().any(|word| word.contains('\0')) {
            Err(invalid("a command cannot hold a NUL"))
        } else {
            Ok(words)
        }
    }

    /// Its real folder.
    pub(super) fn cwd(&self, scope: &Scope<'_>) -> Result<PathBuf, Error> {
        let cwd = scope.real.join(scope.locate(self.cwd.as_deref(), Intent::Find)?).components().collect::<PathBuf>();
        if cwd.is_dir() { Ok(cwd) } else { Err(invalid("`cwd` is not a folder")) }
    }
}
