//! The files whose change calls for a workspace's `setup` to run again.

use std::path::Path;

/// The files that say what a project depends on, besides those whose names start with `requirements`.
const MANIFESTS: [&str; 14] = [
    "Cargo.lock",
    "Cargo.toml",
    "bun.lock",
    "go.mod",
    "go.sum",
    "npm-shrinkwrap.json",
    "package-lock.json",
    "package.json",
    "pnpm-lock.yaml",
    "pyproject.toml",
    "setup.cfg",
    "setup.py",
    "uv.lock",
    "yarn.lock",
];

pub(crate) fn is_manifest(path: &Path) -> bool {
    let is_requirements = path.iter().any(|part| part.to_string_lossy().contains("requirements"));
    is_requirements || MANIFESTS.iter().any(|name| path.ends_with(name))
}
