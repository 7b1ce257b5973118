//! Values that are found by their type.

use std::{
    any::{Any, type_name},
    sync::Arc,
};

use rhizo_schemas::{Error, ErrorCode};

/// At most one value of each type.
#[derive(Clone, Default)]
pub(crate) struct TypeMap(Vec<Arc<dyn Any + Send + Sync>>);

impl TypeMap {
    pub(crate) fn insert<T: Send + Sync + 'static>(&mut self, value: Arc<T>) {
        self.0.retain(|other| !other.is::<T>());
        self.0.push(value);
    }

    pub(crate) fn get<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.0.iter().find_map(|value| value.clone().downcast().ok())
    }

    /// A value of the application's, which it should have given to its fleet.
    pub(super) fn of_fleet<T: Send + Sync + 'static>(&self) -> Result<Arc<T>, Error> {
        self.get().ok_or_else(|| {
            let message =
                format!("the fleet has no state of the type `{}`; add it with `Fleet::state`", type_name::<T>());
            Error::new(ErrorCode::InvalidConfig, message)
        })
    }
}
