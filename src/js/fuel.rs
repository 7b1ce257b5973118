//! Rewrites the WebAssembly so that it checks in with the host as it runs.
//!
//! QuickJS's own interrupt hook is not enough: its native loops never poll it. Here every loop iteration
//! costs one unit of fuel, as do 64 bytes of a bulk copy. When the fuel is gone, and whenever memory
//! grows, the guest calls the host, which either refuels it or traps.

use std::sync::OnceLock;

use wasmer::{
    GlobalType, LocalFunctionIndex, Mutability, Type,
    sys::{
        FunctionMiddleware, MiddlewareError, MiddlewareReaderState, ModuleMiddleware,
        wasmparser::{BlockType, Operator},
    },
};
use wasmer_types::{ExportIndex, GlobalInit, ImportIndex, ModuleInfo};

/// Changes whenever the rewriting does, since it is part of the cache's key.
pub(super) const REVISION: &str = "1";

/// The exported global that holds the fuel.
pub(super) const GLOBAL: &str = "rhizo_fuel";

/// The import that is called. QuickJS declares it, and is never told to use it.
pub(super) const CHECK_IN: &str = "host_interrupt";

#[derive(Debug, Default)]
pub(super) struct Fuel(OnceLock<Meter>);

#[derive(Clone, Copy, Debug, Default)]
struct Meter {
    fuel: u32,
    scratch: u32,
    check_in: u32,
}

impl ModuleMiddleware for Fuel {
    fn transform_module_info(&self, module: &mut ModuleInfo) -> Result<(), MiddlewareError> {
        let check_in = module.imports.iter().find_map(|(key, index)| match index {
            ImportIndex::Function(function) if key.field == CHECK_IN => Some(function.as_u32()),
            _ => None,
        });
        let check_in = check_in.ok_or_else(|| MiddlewareError::new("fuel", "the engine lacks its interrupt import"))?;
        let [fuel, scratch] = [(); 2].map(|()| {
            module.global_initializers.push(GlobalInit::I32Const(0));
            module.globals.push(GlobalType::new(Type::I32, Mutability::Var))
        });
        module.exports.insert(GLOBAL.into(), ExportIndex::Global(fuel));
        let _ = self.0.set(Meter { fuel: fuel.as_u32(), scratch: scratch.as_u32(), check_in });
        Ok(())
    }

    fn generate_function_middleware<'a>(&self, _: LocalFunctionIndex) -> Box<dyn FunctionMiddleware<'a> + 'a> {
        Box::new(*self.0.get().expect("wasmer transforms the module before its functions"))
    }
}

impl Meter {
    fn charge<'a>(&self, cost: &[Operator<'a>], code: &mut MiddlewareReaderState<'a>) {
        let global_index = self.fuel;
        code.push_operator(Operator::GlobalGet { global_index });
        code.extend(cost.iter().cloned());
        code.extend([Operator::I32Sub, Operator::GlobalSet { global_index }, Operator::GlobalGet { global_index }]);
        code.extend([Operator::I32Const { value: 0 }, Operator::I32LtS, Operator::If { blockty: BlockType::Empty }]);
        code.extend([Operator::Call { function_index: self.check_in }, Operator::Drop, Operator::End]);
    }
}

impl<'a> FunctionMiddleware<'a> for Meter {
    fn feed(&mut self, operator: Operator<'a>, code: &mut MiddlewareReaderState<'a>) -> Result<(), MiddlewareError> {
        match operator {
            Operator::Loop { .. } => {
                code.push_operator(operator);
                self.charge(&[Operator::I32Const { value: 1 }], code);
            }
            Operator::MemoryCopy { .. } | Operator::MemoryFill { .. } => {
                let length = Operator::GlobalGet { global_index: self.scratch };
                code.push_operator(Operator::GlobalSet { global_index: self.scratch });
                code.extend([length.clone(), operator]);
                self.charge(&[length, Operator::I32Const { value: 6 }, Operator::I32ShrU], code);
            }
            Operator::MemoryGrow { .. } => {
                code.extend([operator, Operator::Call { function_index: self.check_in }, Operator::Drop])
            }
            _ => code.push_operator(operator),
        }
        Ok(())
    }
}
