//! The `AGENTS.md`, or else the `CLAUDE.md`, of a folder inside the project, for a model that has come to work there.

use std::path::Path;

use rhizo_schemas::text::{clip, normalise};

use super::content;
use crate::tools::{policy::Intent, scope::Scope};

const FILES: [&str; 2] = ["AGENTS.md", "CLAUDE.md"];
const MAX_BYTES: usize = 16 * 1024;

/// Has the model given each one in the folders above a file, but that of the project's top, which is in its prompt.
pub(super) fn offer(scope: &Scope<'_>, inner: &Path) {
    let Some(call) = scope.context.as_ref().filter(|call| call.tool_call().is_some()) else { return };
    if !scope.workspace.gives_instructions {
        return;
    }
    for folder in inner.ancestors().skip(1) {
        let paths = FILES.map(|file| folder.join(file));
        if scope.name(&paths[0]) == FILES[0] || paths.iter().any(|path| path == inner) {
            continue;
        }
        let mut names = paths.iter().map(|path| scope.name(path));
        if let Some((text, name)) = names.find_map(|name| Some((read(scope, &name)?, name))) {
            call.guide(format!("{name:?} has instructions for the files in its folder:"), text);
        }
    }
}

/// It goes to a provider, so a link must not lead it to anything but Markdown.
fn read(scope: &Scope<'_>, name: &str) -> Option<String> {
    let real = scope.locate(Some(name), Intent::Read).ok()?;
    if real.extension()? != "md" {
        return None;
    }
    let bytes = content::read_whole(scope, &real, content::MAX_WHOLE_BYTES).ok()?;
    let text = normalise(&encoding_rs::UTF_8.decode(&bytes).0);
    let more = if text.len() > MAX_BYTES { "\n[It is cut here; read the file for the rest.]" } else { "" };
    (!text.trim().is_empty()).then(|| format!("{}{more}", clip(text.trim(), MAX_BYTES)))
}
