//! The guest's imports: all that it can reach. It gets a clock, a way to speak, a few pure functions, and no more.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use rhizo_actors::ports::{self, Output};
use rhizo_schemas::{
    Digest, Error, ErrorCode, Timestamp,
    fleet::{Bytes, PassLimits, Span},
};
use wasmer::{
    AsStoreMut, ExternType, Function, FunctionEnv, FunctionEnvMut, Global, Imports, Memory, Module, RuntimeError,
    Store, TypedFunction, Value,
};

use super::{fuel, library, logs::Logs, url};

/// Fuel between two check-ins: about a millisecond's worth.
pub(super) const SLICE: i32 = 1 << 17;

/// What a slice counts as in a simulation.
const SLICE_TIME: Duration = Duration::from_millis(1);

/// The guest is never away from the host for longer than this, unless the whole process was stopped.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// What one output is taken to cost besides its text.
pub(super) const OUTPUT_OVERHEAD: usize = 64;

/// How long one step may compute, and where its memory comes from.
#[derive(Default)]
pub(super) struct Allowance {
    pub(super) time: Duration,
    pub(super) in_fuel: bool,
    pub(super) interrupt: Arc<AtomicBool>,
    pub(super) memory: Option<Arc<dyn ports::Memory>>,
}

/// The exports that the imports need.
#[derive(Clone)]
pub(super) struct Guest {
    pub(super) memory: Memory,
    pub(super) fuel: Global,
    pub(super) string_bytes: TypedFunction<(u32, u32), u32>,
    pub(super) free_string: TypedFunction<u32, ()>,
    pub(super) undefined: TypedFunction<(), u32>,
    pub(super) malloc: TypedFunction<u32, u32>,
    pub(super) free: TypedFunction<u32, ()>,
    pub(super) new_string: TypedFunction<(u32, u32), u32>,
    pub(super) eval: TypedFunction<(u32, u32, u32, u32), u32>,
}

/// A promise was rejected while it had no handler, or such a promise got one. Its two values must be freed.
pub(super) struct Rejection {
    pub(super) promise: u32,
    pub(super) reason: u32,
    pub(super) is_handled: bool,
}

#[derive(Default)]
pub(super) struct Host {
    pub(super) guest: Option<Guest>,
    /// Guest memory for one out-parameter and three arguments.
    pub(super) scratch: u32,
    pub(super) limits: PassLimits,
    pub(super) max_memory: u64,
    /// The size of the snapshot, which every sandbox has.
    pub(super) base_memory: u64,
    pub(super) now: Timestamp,
    pub(super) outputs: Vec<Output>,
    /// Why the host trapped.
    pub(super) stop: Option<Error>,
    pub(super) calls: u32,
    /// Those that the prelude has yet to hear of.
    pub(super) rejections: Vec<Rejection>,
    pub(super) seed: [u8; 16],
    draws: u64,
    logs: Logs,
    output_bytes: usize,
    allowance: Allowance,
    /// When the time was last counted. Booting is not timed, and has none.
    counted_at: Option<Instant>,
    counted: Duration,
    slices: u32,
}

impl Host {
    pub(super) fn begin_step(&mut self, now: Timestamp, allowance: Allowance) {
        self.now = now;
        self.allowance = allowance;
        self.counted_at = Some(Instant::now());
        self.counted = Duration::ZERO;
        self.slices = 0;
        self.output_bytes = 0;
        self.logs = Logs::new(self.limits.logs as usize);
    }

    /// The outputs of the step. Whatever ended the pass stays last.
    pub(super) fn end_step(&mut self) -> Vec<Output> {
        // An instance that is kept for reuse must not keep its last pass's share.
        self.allowance.memory = None;
        let ending = self.outputs.pop_if(|last| matches!(last, Output::Returned(_) | Output::Threw { .. }));
        self.outputs.extend(self.logs.held_back());
        self.outputs.extend(ending);
        std::mem::take(&mut self.outputs)
    }

    /// The next 32 random bytes, in hexadecimal: a hash of the pass's seed and a counter, so a replay draws the same.
    fn draw(&mut self) -> String {
        self.draws += 1;
        hex::encode(Digest::of(&[&self.seed, &self.draws.to_le_bytes()]).as_bytes())
    }

    /// The time that this step has computed for.
    pub(super) fn took(&mut self) -> Duration {
        self.count_time();
        if self.allowance.in_fuel { SLICE_TIME * self.slices } else { self.counted }
    }

    fn count_time(&mut self) {
        if let Some(last) = self.counted_at {
            let now = Instant::now();
            self.counted += LONGEST_GAP.min(now - last);
            self.counted_at = Some(now);
        }
    }

    pub(super) fn out_of_memory(&self) -> Error {
        let limit = Bytes(self.limits.memory);
        Error::new(
            ErrorCode::MemoryExceeded,
            format!("the pass used its {limit} of memory; hold less at once, or raise `limits.pass.memory`"),
        )
    }

    /// A trap unwinds the whole guest, so no script can catch or outlive it.
    fn trap(&mut self, error: Error) -> RuntimeError {
        self.stop = Some(error);
        RuntimeError::new("stopped by the host")
    }

    fn guest(&self) -> Result<Guest, RuntimeError> {
        self.guest.clone().ok_or_else(|| RuntimeError::new("called before it was linked"))
    }

    fn take(&mut self, kind: &str, label: String, text: String) -> Result<(), Error> {
        let unreadable = || Error::new(ErrorCode::BadResponse, format!("the engine sent an unreadable `{kind}`"));
        let size = OUTPUT_OVERHEAD + label.len() + text.len();
        let output = match kind {
            "log" => match self.logs.pass_on(text) {
                Some(line) => Output::Log(line),
                None => return Ok(()),
            },
            "call" => {
                self.calls += 1;
                Output::Call { id: self.calls - 1, operation: label, input: text, step: None }
            }
            // It follows its call.
            "step" => {
                let Some(Output::Call { step, .. }) = self.outputs.last_mut() else { return Err(unreadable()) };
                *step = Some(text);
                self.output_bytes += size;
                return Ok(());
            }
            "timer" => {
                let (id, millis) = label.parse().ok().zip(text.parse().ok()).ok_or_else(unreadable)?;
                // Without a floor, a loop of `sleep(0)` would never let virtual time pass.
                Output::SetTimer(id, Duration::from_millis(u64::max(millis, 1)))
            }
            "clear" => Output::ClearTimer(label.parse().map_err(|_| unreadable())?),
            "state" => Output::State(text),
            "return" => Output::Returned(text),
            "fail" => {
                let mut error: Error = serde_json::from_str(&text).map_err(|_| unreadable())?;
                if error.code == ErrorCode::MemoryExceeded && error.message.is_empty() {
                    error = self.out_of_memory();
                }
                // The label says where it happened. A delegated task's error has a place of its own.
                Output::Threw { place: if error.cause.is_none() { label } else { String::new() }, error }
            }
            _ => return Err(unreadable()),
        };
        self.outputs.push(output);
        self.output_bytes += size;
        if self.calls > self.limits.calls {
            // The pass words this limit itself, on seeing the call that went over it.
            Err(Error::new(ErrorCode::CallLimit, "too many calls"))
        } else if self.output_bytes as u64 > self.limits.memory {
            Err(self.out_of_memory())
        } else {
            Ok(())
        }
    }
}

pub(super) fn imports(store: &mut Store, host: &FunctionEnv<Host>, module: &Module) -> Imports {
    let mut imports = Imports::new();
    for import in module.imports() {
        let ExternType::Function(signature) = import.ty() else { continue };
        let function = match import.name() {
            fuel::CHECK_IN => Function::new_typed_with_env(store, host, check_in),
            "host_call" => Function::new_typed_with_env(store, host, emit),
            "host_promise_rejection" => Function::new_typed_with_env(store, host, note_rejection),
            "clock_time_get" => Function::new_typed_with_env(store, host, clock),
            // The time zone is UTC, and the prelude seeds `Math.random` afresh for each pass.
            "host_get_timezone_offset" | "random_get" => Function::new(store, signature, |_| Ok(vec![Value::I32(0)])),
            // Files and modules do not exist. WASI reads 8 as "bad descriptor".
            _ => {
                let results = vec![Value::I32(if import.module() == "env" { 0 } else { 8 }); signature.results().len()];
                Function::new(store, signature, move |_| Ok(results.clone()))
            }
        };
        imports.define(import.module(), import.name(), function);
    }
    imports
}

fn check_in(mut env: FunctionEnvMut<'_, Host>) -> Result<i32, RuntimeError> {
    let (host, mut store) = env.data_and_store_mut();
    let guest = host.guest()?;
    let size = guest.memory.view(&store).data_size();
    if size > host.max_memory {
        return Err(host.trap(host.out_of_memory()));
    }
    // New pages cost nothing until they are written, so it is not too late to refuse them.
    if let Some(shared) = &host.allowance.memory
        && !shared.grow_to(size.saturating_sub(host.base_memory))
    {
        return Err(host.trap(host.out_of_memory()));
    }
    if let Some(overdraft @ ..0) = guest.fuel.get(&mut store).i32() {
        host.slices = host.slices.saturating_add(1 + (overdraft / SLICE).unsigned_abs());
        guest.fuel.set(&mut store, Value::I32(SLICE))?;
    }
    if host.allowance.interrupt.load(Ordering::Relaxed) {
        return Err(host.trap(Error::new(ErrorCode::Cancelled, "the pass was interrupted")));
    }
    if host.counted_at.is_some() && host.took() > host.allowance.time {
        let message = format!(
            "the script ran for the pass's whole {}; do less, or raise `limits.pass.timeout`",
            Span(host.limits.timeout)
        );
        return Err(host.trap(Error::new(ErrorCode::DeadlineExceeded, message)));
    }
    Ok(0)
}

fn clock(env: FunctionEnvMut<'_, Host>, _clock: u32, _precision: u64, result: u32) -> Result<i32, RuntimeError> {
    let nanos = env.data().now.millis().saturating_mul(1_000_000);
    env.data().guest()?.memory.view(&env).write(result.into(), &nanos.to_le_bytes())?;
    Ok(0)
}

fn note_rejection(mut env: FunctionEnvMut<'_, Host>, promise: u32, reason: u32, is_handled: i32) {
    env.data_mut().rejections.push(Rejection { promise, reason, is_handled: is_handled != 0 });
}

/// The prelude's `emit(kind, label, text)`. Three kinds are questions, which are answered at once and leave no output.
fn emit(
    mut env: FunctionEnvMut<'_, Host>,
    _name: u32,
    _name_length: u32,
    _this: u32,
    count: u32,
    arguments: u32,
) -> Result<u32, RuntimeError> {
    // The host's own work costs no fuel, so many of these can come between two check-ins.
    env.data_mut().count_time();
    let guest = env.data().guest()?;
    let scratch = env.data().scratch;
    let mut strings = [const { String::new() }; 3];
    for (string, index) in strings.iter_mut().zip(0..count) {
        let value = guest.word(&env.as_store_mut(), arguments + 4 * index)?;
        // The host's state is borrowed only between calls into the guest, which may call the host again.
        match guest.string(&mut env, value, scratch)? {
            Some(text) => *string = text,
            None => {
                let error = env.data().out_of_memory();
                return Err(env.data_mut().trap(error));
            }
        }
    }
    let [kind, label, text] = strings;
    let answer = match kind.as_str() {
        "load" => guest.load(&mut env, &label)?,
        "url" => guest.text(&mut env, &url::answer(&label, &text))?,
        "random" => {
            let bytes = env.data_mut().draw();
            guest.text(&mut env, &bytes)?
        }
        _ => {
            env.data_mut().take(&kind, label, text).map_err(|error| env.data_mut().trap(error))?;
            return guest.undefined.call(&mut env);
        }
    };
    answer.ok_or_else(|| {
        let error = env.data().out_of_memory();
        env.data_mut().trap(error)
    })
}

impl Guest {
    /// Copies text into the guest, with a NUL after it. Gives `None` if the guest has no memory left.
    pub(super) fn write(&self, store: &mut impl AsStoreMut, text: &str) -> Result<Option<u32>, RuntimeError> {
        let at = self.malloc.call(store, text.len() as u32 + 1)?;
        if at == 0 {
            return Ok(None);
        }
        let memory = self.memory.view(store);
        memory.write(at.into(), text.as_bytes())?;
        memory.write_u8(u64::from(at) + text.len() as u64, 0)?;
        Ok(Some(at))
    }

    /// Text as a JavaScript string, or `None` if the guest has no memory left.
    pub(super) fn text(&self, store: &mut impl AsStoreMut, text: &str) -> Result<Option<u32>, RuntimeError> {
        let Some(bytes) = self.write(store, text)? else { return Ok(None) };
        let value = self.new_string.call(store, bytes, text.len() as u32)?;
        self.free.call(store, bytes)?;
        Ok(Some(value))
    }

    /// Compiles a file of the library, and gives its function. Gives `None` if the guest has no memory left.
    pub(super) fn load(&self, store: &mut impl AsStoreMut, function: &str) -> Result<Option<u32>, RuntimeError> {
        let source = library::source(function).ok_or_else(|| RuntimeError::new("no such file in the library"))?;
        let Some(text) = self.write(store, &source)? else { return Ok(None) };
        // Under a name of its own, its lines are not taken for the script's.
        let Some(name) = self.write(store, "prelude")? else { return Ok(None) };
        let value = self.eval.call(store, text, source.len() as u32, name, 0)?;
        self.free.call(store, name)?;
        self.free.call(store, text)?;
        Ok(Some(value))
    }

    fn word(&self, store: &impl wasmer::AsStoreRef, at: u32) -> Result<u32, RuntimeError> {
        let mut bytes = [0; 4];
        self.memory.view(store).read(at.into(), &mut bytes)?;
        Ok(u32::from_le_bytes(bytes))
    }

    /// A value as text, or `None` if the guest has no memory left to convert it.
    pub(super) fn string(
        &self,
        store: &mut impl AsStoreMut,
        value: u32,
        scratch: u32,
    ) -> Result<Option<String>, RuntimeError> {
        let start = self.string_bytes.call(store, value, scratch)?;
        if start == 0 {
            return Ok(None);
        }
        let end = u64::from(start) + u64::from(self.word(store, scratch)?);
        let bytes = self.memory.view(store).copy_range_to_vec(start.into()..end)?;
        self.free_string.call(store, start)?;
        Ok(Some(
            String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
        ))
    }
}
