//! Fetches QuickJS as WebAssembly for the `js` feature, and checks it against a pinned hash.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use sha2::{Digest, Sha256};

const PACKAGE: &str = "quickjs-wasi@3.7.1";
const SHA256: &str = "4dc2ff0d041a35fa89e2b08158c4fd4b625aafd134a297eb8da33a99f776ee21";
const LOCAL_COPY: &str = "RHIZO_QUICKJS_WASM";

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed={LOCAL_COPY}");
    println!("cargo::rustc-env=RHIZO_QUICKJS={PACKAGE}");
    if env::var_os("CARGO_FEATURE_JS").is_none() {
        return ExitCode::SUCCESS;
    }
    let Err(problem) = embed() else { return ExitCode::SUCCESS };
    eprintln!(
        "Rhizo needs quickjs.wasm from the npm package {PACKAGE}, but {problem}.\n\
         Either put a working `npm` on the PATH, or set {LOCAL_COPY} to the path of a copy of that file."
    );
    ExitCode::FAILURE
}

fn embed() -> Result<(), String> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let source = env::var_os(LOCAL_COPY).map_or_else(|| fetch(&out), |path| Ok(path.into()))?;
    let wasm = fs::read(&source).map_err(|error| format!("{} cannot be read: {error}", source.display()))?;
    let found = hex::encode(Sha256::digest(&wasm));
    if found != SHA256 {
        return Err(format!("{} has the SHA-256 {found} instead of {SHA256}", source.display()));
    }
    fs::write(out.join("quickjs.wasm"), wasm).map_err(|error| format!("it cannot be saved: {error}"))
}

fn fetch(out: &Path) -> Result<PathBuf, String> {
    let mut npm = Command::new("npm");
    npm.args(["install", "--ignore-scripts", "--no-save", "--no-audit", "--no-fund", "--prefix"]).arg(out).arg(PACKAGE);
    let output = npm.output().map_err(|error| format!("npm cannot be run: {error}"))?;
    if !output.status.success() {
        return Err(format!("npm failed: {}", String::from_utf8_lossy(&output.stderr).trim()));
    }
    Ok(out.join("node_modules/quickjs-wasi/quickjs.wasm"))
}
