//! An extension's files, read once into memory, so that what is hashed is what is installed and run.

use std::{
    collections::BTreeMap,
    io::Read,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use rhizo_actors::{Extension, Fleet, assembly, is_free_global};
use rhizo_schemas::{Digest, Error, ErrorCode, Manifest, fleet::Source, text::clip};

use crate::typed_files::{decode, open_regular};

const MANIFEST: &str = "extension.toml";
const MAIN: &str = "main.js";
const MAX_FILES: usize = 1000;
const MAX_BYTES: u64 = 16 << 20;

pub(crate) struct Package {
    pub(crate) manifest: Manifest,
    /// The hash of all its files.
    pub(crate) revision: Digest,
    pub(super) files: BTreeMap<PathBuf, Vec<u8>>,
    main: Arc<str>,
}

pub(crate) fn is_git_url(source: &str) -> bool {
    source.contains("://") || source.split_once(':').is_some_and(|(host, _)| host.contains('@') && !host.contains('/'))
}

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}

impl Package {
    /// From a folder, or from a git URL with an optional `#branch` or `#tag`.
    pub(crate) fn fetch(source: &str) -> Result<Self, Error> {
        if !is_git_url(source) {
            return Self::read(Path::new(source));
        }
        let (url, branch) =
            source.split_once('#').map_or((source, None), |(url, branch)| (url, Some(format!("--branch={branch}"))));
        let failed = |problem: &str| invalid(format!("git could not fetch {url}: {}", clip(problem.trim(), 1000)));
        let folder = tempfile::tempdir().map_err(|error| failed(&error.to_string()))?;
        let mut git = Command::new("git");
        git.args([
            "-c",
            "core.hooksPath=/dev/null",
            "-c",
            "http.lowSpeedLimit=1",
            "-c",
            "http.lowSpeedTime=60",
            "clone",
            "--quiet",
            "--depth=1",
        ]);
        git.args(branch).args(["--", url]).arg(folder.path()).stdin(Stdio::null());
        git.envs([
            ("GIT_TERMINAL_PROMPT", "0"),
            ("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh"),
            ("GIT_LFS_SKIP_SMUDGE", "1"),
        ]);
        match git.output().map_err(|error| failed(&error.to_string()))? {
            output if output.status.success() => Self::read(folder.path()),
            output => Err(failed(&String::from_utf8_lossy(&output.stderr))),
        }
    }

    /// Hidden files and `node_modules` are no part of it.
    pub(crate) fn read(folder: &Path) -> Result<Self, Error> {
        let wrong =
            |problem: &dyn std::fmt::Display| invalid(format!("{} is no extension: {problem}", folder.display()));
        if !folder.join(MANIFEST).exists() {
            return Err(wrong(&format!("it has no {MANIFEST}")));
        }
        let mut files = BTreeMap::new();
        let mut room = MAX_BYTES;
        let mut walk = ignore::WalkBuilder::new(folder);
        for entry in
            walk.standard_filters(false).hidden(true).filter_entry(|entry| entry.file_name() != "node_modules").build()
        {
            let entry = entry.map_err(|error| wrong(&error))?;
            let name = entry.path().strip_prefix(folder).unwrap_or(entry.path());
            let mut bytes = Vec::new();
            match entry.file_type() {
                Some(kind) if kind.is_dir() || entry.depth() == 0 => continue,
                Some(kind) if kind.is_file() => {}
                _ => {
                    return Err(wrong(&format!(
                        "{} is a link, or some other thing that is not a file",
                        name.display()
                    )));
                }
            }
            let size = open_regular(entry.path())
                .and_then(|file| file.take(room + 1).read_to_end(&mut bytes))
                .map_err(|error| wrong(&error))?;
            room = room
                .checked_sub(size as u64)
                .filter(|_| files.len() < MAX_FILES)
                .ok_or_else(|| wrong(&"it is over 1,000 files or 16 MiB"))?;
            files.insert(name.to_owned(), bytes);
        }
        let text = |name: &str| {
            let bytes = files.get(Path::new(name)).ok_or_else(|| wrong(&format!("it has no {name}")))?;
            decode(bytes.as_slice()).map_err(|problem| wrong(&format!("{name}: {problem}")))
        };
        let source = Source::new(MANIFEST, &text(MANIFEST)?);
        let manifest = source.parse::<Manifest>()?.value;
        let global = manifest.name.as_str().replace('-', "_");
        if !is_free_global(&global) || manifest.name.is_operator() || global.eq_ignore_ascii_case("rhizo") {
            return Err(source.error(&["name"], "that name is taken, or starts with a digit; choose another"));
        }
        let exports: Vec<_> = text(MAIN)?
            .lines()
            .filter(|line| line.starts_with("export ") || line.starts_with("import "))
            .map(String::from)
            .collect();
        if !matches!(&exports[..], [only] if only.starts_with("export default")) {
            return Err(wrong(
                &"in main.js one line must start with `export default`, and no other with `export` or `import`",
            ));
        }
        let parts: Vec<&[u8]> =
            files.iter().flat_map(|(name, bytes)| [name.as_os_str().as_encoded_bytes(), bytes]).collect();
        let package = Self { manifest, revision: Digest::of(&parts), main: text(MAIN)?.into(), files };
        let tried = assembly::check(&assembly::with_extension(Fleet::new(), package.with_all_capabilities()), true);
        tried.map(|()| package).map_err(|flaw| wrong(&Error::from(flaw).message))
    }

    /// For every agent, with all that it declares.
    pub(crate) fn with_all_capabilities(&self) -> Extension {
        let Manifest { name, method, capabilities, .. } = self.manifest.clone();
        Extension {
            name: name.to_string(),
            code: Ok((self.manifest.clone(), self.main.clone())),
            is_method: method,
            capabilities,
            agents: None,
        }
    }
}
