//! One instance of QuickJS: booted once, then reset to that snapshot for every pass.

use rhizo_actors::ports::{Input, Output, Step, Stepped};
use rhizo_schemas::{
    Error,
    fleet::{BUILT_IN_MODULES, PassLimits},
};
use serde_json::json;
use wasmer::{
    Engine, FunctionEnv, Global, Instance, Module, Pages, RuntimeError, Store, TypedFunction, Value, WASM_PAGE_SIZE,
    WasmTypeList,
};

use super::{
    crashed, fuel,
    host::{self, Allowance, Guest, Host, SLICE},
};

const PAGE: usize = 4096;

/// The most that QuickJS's build allows.
const JS_STACK_BYTES: u32 = 512 * 1024;

/// Free heap in the snapshot, so that a small pass does not grow its instance and spoil it for reuse.
const SLACK_BYTES: u32 = 256 * 1024;

/// Memory right after the prelude has run.
pub(super) struct Snapshot {
    memory: Vec<u8>,
    /// Whether each of its pages holds only zeroes.
    blank: Vec<bool>,
    stack_pointer: i32,
    scratch: u32,
    deliver: u32,
}

/// Values are pointers into the guest's memory.
struct Api {
    free_value: TypedFunction<u32, ()>,
    call: TypedFunction<(u32, u32, u32, u32), u32>,
    is_exception: TypedFunction<u32, i32>,
    exception: TypedFunction<(), u32>,
    run_job: TypedFunction<(), i32>,
    set_memory_limit: TypedFunction<u32, ()>,
    stack_pointer: Global,
}

pub(super) struct Vm {
    store: Store,
    instance: Instance,
    host: FunctionEnv<Host>,
    guest: Guest,
    api: Api,
    deliver: u32,
    restored_size: u64,
    broken: bool,
}

/// What stops a step short.
enum Fault {
    Trap(RuntimeError),
    /// The prelude catches all that can be caught, so what reaches the host is this.
    OutOfMemory,
}

impl<E: Into<RuntimeError>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Trap(error.into())
    }
}

fn export<A: WasmTypeList, R: WasmTypeList>(
    store: &Store,
    instance: &Instance,
    name: &str,
) -> Result<TypedFunction<A, R>, Error> {
    instance.exports.get_typed_function(store, name).map_err(crashed)
}

impl Vm {
    pub(super) fn new(engine: &Engine, module: &Module) -> Result<Self, Error> {
        let mut store = Store::new(engine.clone());
        let host = FunctionEnv::new(&mut store, Host::default());
        let imports = host::imports(&mut store, &host, module);
        let instance = Instance::new(&mut store, module, &imports).map_err(crashed)?;
        let global = |name| instance.exports.get_global(name).cloned().map_err(crashed);
        let guest = Guest {
            memory: instance.exports.get_memory("memory").map_err(crashed)?.clone(),
            fuel: global(fuel::GLOBAL)?,
            string_bytes: export(&store, &instance, "qjs_get_string_len")?,
            free_string: export(&store, &instance, "qjs_free_cstring")?,
            undefined: export(&store, &instance, "qjs_get_undefined")?,
            malloc: export(&store, &instance, "wasm_malloc")?,
            free: export(&store, &instance, "wasm_free")?,
            new_string: export(&store, &instance, "qjs_new_string")?,
            eval: export(&store, &instance, "qjs_eval")?,
        };
        let api = Api {
            free_value: export(&store, &instance, "qjs_free_value")?,
            call: export(&store, &instance, "qjs_call")?,
            is_exception: export(&store, &instance, "qjs_is_exception")?,
            exception: export(&store, &instance, "qjs_get_exception")?,
            run_job: export(&store, &instance, "qjs_execute_pending_job")?,
            set_memory_limit: export(&store, &instance, "qjs_set_memory_limit")?,
            stack_pointer: global("__stack_pointer")?,
        };
        let state = host.as_mut(&mut store);
        state.guest = Some(guest.clone());
        state.max_memory = u64::MAX;
        Ok(Self { store, instance, host, guest, api, deliver: 0, restored_size: 0, broken: false })
    }

    /// Starts QuickJS and runs the prelude.
    pub(super) fn boot(mut self) -> Result<Snapshot, Error> {
        let initialize = export::<(), ()>(&self.store, &self.instance, "_initialize")?;
        let init = export::<(), i32>(&self.store, &self.instance, "qjs_init")?;
        let set_stack = export::<u32, ()>(&self.store, &self.instance, "qjs_set_max_stack_size")?;
        let host_function = export::<(u32, u32, u32), u32>(&self.store, &self.instance, "qjs_new_host_function")?;
        let track_rejections = export::<i32, ()>(&self.store, &self.instance, "qjs_set_promise_rejection_handler")?;
        let mut run = || -> Result<Snapshot, Fault> {
            initialize.call(&mut self.store)?;
            init.call(&mut self.store)?;
            set_stack.call(&mut self.store, JS_STACK_BYTES)?;
            track_rejections.call(&mut self.store, 1)?;
            let scratch = self.guest.malloc.call(&mut self.store, 16)?;
            self.host.as_mut(&mut self.store).scratch = scratch;
            let name = self.guest.write(&mut self.store, "prelude")?.ok_or(Fault::OutOfMemory)?;
            let emit = host_function.call(&mut self.store, name, 7, 3)?;
            let built_in = self.string(&BUILT_IN_MODULES.join(" "))?;
            let install = self.guest.load(&mut self.store, "installPrelude")?.ok_or(Fault::OutOfMemory)?;
            self.check(install)?;
            let deliver = self.call(install, &[emit, built_in])?;
            let slack = self.guest.malloc.call(&mut self.store, SLACK_BYTES)?;
            self.guest.free.call(&mut self.store, slack)?;
            let memory = self.guest.memory.view(&self.store).copy_to_vec()?;
            let stack_pointer = self.api.stack_pointer.get(&mut self.store).i32().unwrap_or_default();
            let blank = memory.chunks(PAGE).map(|page| *page == [0; PAGE]).collect();
            Ok(Snapshot { memory, blank, stack_pointer, scratch, deliver })
        };
        run().map_err(|fault| match fault {
            Fault::Trap(trap) => crashed(trap),
            Fault::OutOfMemory => crashed(self.exception().unwrap_or_else(|| "the prelude failed".into())),
        })
    }

    /// Overwrites all of memory, so that nothing of an earlier pass is left.
    pub(super) fn restore(&mut self, snapshot: &Snapshot, limits: PassLimits) -> Result<(), Error> {
        let size = snapshot.memory.len() as u64;
        let mut host = Host::default();
        // QuickJS counts its heap against the limit. This second cap is for what it cannot count.
        host.guest = Some(self.guest.clone());
        host.scratch = snapshot.scratch;
        host.limits = limits;
        host.max_memory = size + 2 * limits.memory;
        host.base_memory = size;
        *self.host.as_mut(&mut self.store) = host;
        let missing = size.saturating_sub(self.guest.memory.view(&self.store).data_size()) / WASM_PAGE_SIZE as u64;
        self.guest.memory.grow(&mut self.store, Pages(missing as u32)).map_err(crashed)?;
        let view = self.guest.memory.view(&self.store);
        // SAFETY: no guest code is running, the memory is not shared, and nothing else reads or grows it meanwhile.
        let pages = unsafe { view.data_unchecked_mut() }.chunks_mut(PAGE);
        for (page, (wanted, is_blank)) in pages.zip(snapshot.memory.chunks(PAGE).zip(&snapshot.blank)) {
            // Most of it is blank and is never written, so it costs no memory and little time to look at.
            if !is_blank || *page != [0; PAGE] {
                page.copy_from_slice(wanted);
            }
        }
        self.api.stack_pointer.set(&mut self.store, Value::I32(snapshot.stack_pointer)).map_err(crashed)?;
        self.guest.fuel.set(&mut self.store, Value::I32(SLICE)).map_err(crashed)?;
        self.api.set_memory_limit.call(&mut self.store, limits.memory as u32).map_err(crashed)?;
        self.deliver = snapshot.deliver;
        self.restored_size = size;
        Ok(())
    }

    pub(super) fn is_reusable(&self) -> bool {
        !self.broken && self.guest.memory.view(&self.store).data_size() == self.restored_size
    }

    pub(super) fn step(&mut self, step: &Step, allowance: Allowance) -> Stepped {
        self.host.as_mut(&mut self.store).begin_step(step.now, allowance);
        let fault = step.inputs.iter().try_for_each(|input| self.deliver(input)).err();
        self.broken |= fault.is_some();
        let host = self.host.as_mut(&mut self.store);
        let error = fault.map(|fault| match fault {
            Fault::Trap(trap) => host.stop.take().unwrap_or_else(|| crashed(trap.message())),
            Fault::OutOfMemory => host.out_of_memory(),
        });
        let mut outputs = host.end_step();
        outputs.extend(error.map(Output::Stopped));
        Stepped { outputs, took: host.took() }
    }

    /// Hands the prelude one input, then runs the script until it waits or ends.
    fn deliver(&mut self, input: &Input) -> Result<(), Fault> {
        if self.has_ended() {
            return Ok(());
        }
        let owned;
        let (kind, label, text) = match input {
            Input::Start(start) => {
                let modules: Vec<_> =
                    start.modules.iter().filter(|it| !BUILT_IN_MODULES.contains(&it.as_str())).collect();
                let seed: Vec<_> = start.seed.as_chunks().0.iter().copied().map(i32::from_le_bytes).collect();
                self.host.as_mut(&mut self.store).seed = start.seed;
                let setting = json!({
                    "task": start.task, "modules": modules, "probed": start.probed, "seed": seed, "edition": start.edition,
                    "reportsState": start.reports_state,
                });
                ("start", setting.to_string(), start.source.as_str())
            }
            Input::Resolve(id, value) => ("resolve", id.to_string(), value.as_str()),
            Input::Reject(id, error) => {
                owned = json!(error).to_string();
                ("reject", id.to_string(), owned.as_str())
            }
            Input::Timer(id) => ("timer", id.to_string(), ""),
        };
        let values = [self.string(&label)?, self.string(text)?];
        self.tell(kind, &values)?;
        self.run_jobs()?;
        if !self.has_ended() {
            self.tell("idle", &[])?;
        }
        Ok(())
    }

    fn run_jobs(&mut self) -> Result<(), Fault> {
        while !self.has_ended() {
            for rejection in std::mem::take(&mut self.host.as_mut(&mut self.store).rejections) {
                let values = [self.check(rejection.promise)?, self.check(rejection.reason)?];
                self.tell(if rejection.is_handled { "handled" } else { "unhandled" }, &values)?;
            }
            match self.api.run_job.call(&mut self.store)? {
                0 => break,
                ..0 => return Err(Fault::OutOfMemory),
                _ => {}
            }
        }
        Ok(())
    }

    /// Calls the prelude with a kind of message and up to two values, which it then frees.
    fn tell(&mut self, kind: &str, values: &[u32]) -> Result<(), Fault> {
        let arguments = [&[self.string(kind)?], values].concat();
        let result = self.call(self.deliver, &arguments)?;
        for value in arguments.into_iter().chain([result]) {
            self.api.free_value.call(&mut self.store, value)?;
        }
        Ok(())
    }

    fn has_ended(&self) -> bool {
        matches!(self.host.as_ref(&self.store).outputs.last(), Some(Output::Returned(_) | Output::Threw { .. }))
    }

    fn string(&mut self, text: &str) -> Result<u32, Fault> {
        let value = self.guest.text(&mut self.store, text)?.ok_or(Fault::OutOfMemory)?;
        self.check(value)
    }

    /// Calls a function with up to three arguments, and itself as `this`.
    fn call(&mut self, function: u32, arguments: &[u32]) -> Result<u32, Fault> {
        let list = self.host.as_ref(&self.store).scratch + 4;
        let bytes: Vec<u8> = arguments.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.guest.memory.view(&self.store).write(list.into(), &bytes)?;
        let result = self.api.call.call(&mut self.store, function, function, arguments.len() as u32, list)?;
        self.check(result)
    }

    fn check(&mut self, value: u32) -> Result<u32, Fault> {
        if value == 0 || self.api.is_exception.call(&mut self.store, value)? != 0 {
            Err(Fault::OutOfMemory)
        } else {
            Ok(value)
        }
    }

    fn exception(&mut self) -> Option<String> {
        let exception = self.api.exception.call(&mut self.store).ok()?;
        let scratch = self.host.as_ref(&self.store).scratch;
        self.guest.string(&mut self.store, exception, scratch).ok()?
    }
}
