//! The state of a run's fakes: one value of each type, made anew for each run.

use std::{
    any::{Any, TypeId, type_name},
    collections::BTreeMap,
    fmt,
    sync::Arc,
};

type Held = Box<dyn Any + Send + Sync>;

/// How to make each value.
#[derive(Clone, Default)]
pub(crate) struct Makers(BTreeMap<TypeId, Arc<dyn Fn() -> Held + Send + Sync>>);

impl Makers {
    pub(crate) fn add<S: Send + Sync + 'static>(&mut self, make: impl Fn() -> S + Send + Sync + 'static) {
        self.0.insert(TypeId::of::<S>(), Arc::new(move || Box::new(make())));
    }

    pub(crate) fn has(&self, id: TypeId) -> bool {
        self.0.contains_key(&id)
    }

    pub(crate) fn make(&self) -> States {
        States(self.0.iter().map(|(id, make)| (*id, make())).collect())
    }
}

#[derive(Default)]
pub(crate) struct States(BTreeMap<TypeId, Held>);

impl States {
    pub(crate) fn get<S: 'static>(&self) -> Option<&S> {
        self.0.get(&TypeId::of::<S>())?.downcast_ref()
    }

    pub(crate) fn get_mut<S: 'static>(&mut self) -> Option<&mut S> {
        self.0.get_mut(&TypeId::of::<S>())?.downcast_mut()
    }
}

impl fmt::Debug for States {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("States").finish_non_exhaustive()
    }
}

/// What to say of a type that the simulation has no state of.
pub(crate) fn missing<S>() -> String {
    format!("the simulation has no state of type `{}`; add one with `Sim::state`", type_name::<S>())
}
