//! What commands get of the home folder: toolchains, and their caches without credentials.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use super::plan::Rule;
use crate::{disk::real_path, tools::shell::program};

/// Under the home folder. A folder that also holds logins or settings is listed by its other parts.
const TOOLCHAINS: &str = ".asdf .bun/bin .bun/install .cabal/bin .cabal/packages .cabal/store .cache/Cypress \
    .cache/ms-playwright .cache/node/corepack .cache/puppeteer .cache/pypoetry/virtualenvs .conda/envs \
    .config/git/attributes .config/git/ignore .config/nvm .deno/bin .fnm .gem/ruby .ghcup .gitignore_global \
    .gradle/caches .gradle/jdks .gradle/wrapper .jdks .linuxbrew .local/bin .local/lib .local/pipx .local/share/fnm \
    .local/share/gem/ruby .local/share/mise/installs .local/share/mise/shims .local/share/pipx .local/share/pnpm \
    .local/share/pypoetry .local/share/uv/python .local/share/uv/tools .local/share/virtualenvs .m2/repository \
    .m2/toolchains.xml .m2/wrapper .nix-profile .nodenv .nuget/packages .nvm .nvmrc .opam .pyenv .python-version .rbenv \
    .rustup .rvm .sdkman .tool-versions .volta anaconda3 go/bin go/pkg miniconda3 miniforge3 sdk";

/// The variables that name a toolchain or certificates. None of their values is a secret, so commands get them.
pub(in super::super) const VARIABLES: &str = "CONDA_PREFIX CURL_CA_BUNDLE GIT_SSL_CAINFO GOMODCACHE GOROOT JAVA_HOME \
    NODE_EXTRA_CA_CERTS NVM_DIR PIP_CERT PYENV_ROOT REQUESTS_CA_BUNDLE RUSTUP_HOME SSL_CERT_DIR SSL_CERT_FILE VIRTUAL_ENV";

const OF_CARGO: [&str; 5] = ["bin", "config", "config.toml", "git", "registry"];

/// What a program in `PREFIX/bin` may need beside it.
const OF_A_PREFIX: [&str; 10] = [
    "conf",
    "include",
    "lib",
    "lib64",
    "libexec",
    "pyvenv.cfg",
    "share",
    "ssl/cacert.pem",
    "ssl/cert.pem",
    "ssl/openssl.cnf",
];

/// The tables of Cargo's config that may hold a token.
const CARGO_SECRETS: [&str; 4] = ["credential-alias", "env", "http", "registry"];

/// Its real path, unless it is the top of the file system.
pub(super) fn folder() -> Option<PathBuf> {
    dirs::home_dir().map(|home| real_path(&home)).filter(|home| home.parent().is_some())
}

fn cargo_home(home: &Path) -> PathBuf {
    env::var_os("CARGO_HOME").map_or(home.join(".cargo"), PathBuf::from)
}

/// The paths that commands may read if they exist, as programs name them.
pub(super) fn toolchains(home: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = TOOLCHAINS.split_whitespace().map(|path| home.join(path)).collect();
    paths.extend(OF_CARGO.map(|part| cargo_home(home).join(part)));
    paths.extend(VARIABLES.split_whitespace().filter_map(env::var_os).map(PathBuf::from));
    for go in env::split_paths(&env::var_os("GOPATH").unwrap_or_default()) {
        paths.extend([go.join("bin"), go.join("pkg")]);
    }
    for folder in program::folders() {
        let is_own =
            |prefix: &&Path| folder.ends_with("bin") && ![home, &home.join(".local")].contains(&&*real_path(prefix));
        paths
            .extend(folder.parent().filter(is_own).iter().flat_map(|prefix| OF_A_PREFIX.map(|part| prefix.join(part))));
        paths.push(folder);
    }
    paths
}

pub(super) fn cargo_configs(home: &Path) -> [PathBuf; 2] {
    ["config", "config.toml"].map(|name| real_path(&cargo_home(home).join(name)))
}

/// Cargo finds its packages by the registries in its config, so a command reads that without their tokens.
pub(super) fn cargo_config_rule(config: &Path) -> Rule {
    let read = config.is_file().then(|| fs::read_to_string(config).ok()).flatten();
    let Some(whole) = read.and_then(|text| text.parse::<toml::Table>().ok()) else { return Rule::Hidden };
    let mut kept = whole.clone();
    kept.retain(|key, _| !CARGO_SECRETS.contains(&key));
    for name in ["registries", "source"] {
        let Some(tables) = kept.get_mut(name).and_then(toml::Value::as_table_mut) else { continue };
        for table in tables.iter_mut().filter_map(|(_, table)| table.as_table_mut()) {
            table.retain(|key, value| key != "token" && !super::git_config::has_credential(&value.to_string()));
        }
    }
    if kept == whole { Rule::Read } else { Rule::Replaced(kept.to_string()) }
}
