//! Compiles the engine once for a machine, and snapshots it once for a process.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use rhizo_schemas::{Digest, Error};
use wasmer::{
    Engine, Module,
    sys::{CompilerConfig, CpuFeature, Cranelift, Triple},
};

use super::{
    crashed,
    fuel::{self, Fuel},
    vm::{Snapshot, Vm},
};

const WASM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/quickjs.wasm"));

/// Must match the version that Cargo.toml pins: an artifact is only good for the wasmer that made it.
const WASMER: &str = "7.4.2";

/// Deep enough that QuickJS's own stack limit is met first, as a `RangeError` that scripts can catch.
const NATIVE_STACK_BYTES: usize = 16 << 20;

pub(super) struct Image {
    pub(super) engine: Engine,
    pub(super) module: Module,
    pub(super) snapshot: Snapshot,
}

pub(super) fn image(cache: Option<&Path>) -> Result<&'static Image, Error> {
    static IMAGE: OnceLock<Result<Image, Error>> = OnceLock::new();
    let build = || {
        wasmer::sys::vm::set_stack_size(NATIVE_STACK_BYTES);
        let mut compiler = Cranelift::default();
        compiler.push_middleware(Arc::new(Fuel::default()));
        let engine = Engine::from(compiler);
        let module = module(&engine, cache)?;
        Ok(Image { snapshot: Vm::new(&engine, &module)?.boot()?, engine, module })
    };
    IMAGE.get_or_init(build).as_ref().map_err(Error::clone)
}

fn path_in(cache: &Path) -> PathBuf {
    let key = format!(
        "{} {WASMER} {} {} {:?}",
        env!("RHIZO_QUICKJS"),
        fuel::REVISION,
        Triple::host(),
        CpuFeature::for_host()
    );
    cache.join(format!("quickjs-{:.16}", Digest::of(&[key.as_bytes()])))
}

#[cfg(feature = "cli")]
pub(super) fn is_cached(cache: &Path) -> bool {
    path_in(cache).exists()
}

fn module(engine: &Engine, cache: Option<&Path>) -> Result<Module, Error> {
    let path = cache.map(path_in);
    if let Some(module) = path.as_deref().and_then(|path| load(engine, path)) {
        return Ok(module);
    }
    let module = Module::new(engine, WASM).map_err(crashed)?;
    if let Some(Err(error)) = path.map(|path| save(&module, &path)) {
        tracing::warn!(%error, "the compiled JavaScript engine could not be cached");
    }
    Ok(module)
}

/// The file is an artifact followed by its hash. A damaged one is compiled again.
fn load(engine: &Engine, path: &Path) -> Option<Module> {
    let mut artifact = fs::read(path).ok()?;
    let hash = artifact.split_off(artifact.len().checked_sub(32)?);
    if Digest::of(&[&artifact]).as_bytes()[..] != hash {
        return None;
    }
    // SAFETY: this runs the file as native code. `save` wrote it for this engine, wasmer and CPU, its hash
    // holds, and its folder is private to the user and hidden from every agent's tools.
    unsafe { Module::deserialize(engine, artifact) }.ok()
}

fn save(module: &Module, path: &Path) -> std::io::Result<()> {
    let artifact = module.serialize().map_err(std::io::Error::other)?;
    crate::disk::write_private(path, |file| {
        file.write_all(&artifact)?;
        file.write_all(Digest::of(&[&artifact]).as_bytes())
    })
}
