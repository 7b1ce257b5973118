//! What the calls of one pass share. A direct call is an execution of its own.

use std::sync::{Arc, OnceLock};

use rhizo_schemas::{
    Error, EventKind,
    fleet::{Access, PassLimits},
    text::clip,
};
use tokio_util::sync::CancellationToken;

use super::{Stopwatch, Work};
use crate::{
    Module,
    catalog::{Catalog, Lease, Warn},
    env::Env,
    ports::Image,
};

pub(crate) struct Execution {
    /// Names it within its task.
    pub(crate) key: String,
    pub(crate) catalog: Catalog,
    pub(crate) limits: PassLimits,
    pub(crate) cancelled: CancellationToken,
    /// The id of the model's call that it serves.
    pub(crate) tool_call: Option<String>,
    /// A pass's source. After a restart that is the one in its journal.
    pub(crate) code: OnceLock<String>,
    /// Only a pass has one.
    pub(crate) stopwatch: Option<Arc<Stopwatch>>,
}

impl Execution {
    pub(crate) fn new(work: &Work, key: String, catalog: Catalog, tool_call: Option<String>) -> Self {
        Self {
            key,
            catalog,
            limits: work.limits(),
            cancelled: work.cancelled.child_token(),
            tool_call,
            code: OnceLock::new(),
            stopwatch: None,
        }
    }
}

impl Work {
    pub(crate) fn limits(&self) -> PassLimits {
        self.env.limits_of(&self.profile.template.name).pass
    }

    /// The agent's catalogue, with the sources of the granted modules that it `needs` brought up to date.
    pub(crate) async fn catalog(&self, needs: impl Fn(&Module) -> bool) -> Catalog {
        let wanted = |module: &Module| needs(module) && self.profile.authority.access_to(module) > Access::None;
        let lease = tokio::select! {
            biased;
            lease = self.env.lease(wanted) => lease,
            () = self.cancelled.cancelled() => self.env.lease(|_| false).await,
        };
        Catalog::new(lease, Some(self.profile.clone()))
    }

    /// The catalogue for one direct call.
    pub(crate) async fn catalog_for(&self, path: &str) -> Catalog {
        self.catalog(|module| path.starts_with("catalog.") || module.holds(path).is_some()).await
    }

    /// What the calls of an execution have collected, also before a restart.
    pub(crate) async fn images_of(&self, execution: String) -> Result<Vec<Image>, Error> {
        if !self.profile.template.takes_images() {
            return Ok(Vec::new());
        }
        let task = self.job.task();
        self.env.transact(move |tx| tx.images(task, &execution)).await
    }
}

impl Env {
    pub(crate) async fn lease(self: &Arc<Self>, wanted: impl Fn(&Module) -> bool) -> Lease {
        let warn = || -> Warn {
            let env = self.clone();
            Arc::new(move |module, message| {
                let message = clip(&env.redactor().text(message), 4096).into_owned();
                if let Some(module) = module {
                    tracing::warn!(module, message);
                    let warning = EventKind::ModuleWarning { module: module.into(), message: message.clone() };
                    env.submit(|tx| tx.log_about(None, warning));
                }
                message
            })
        };
        self.library.lease(wanted, warn).await
    }
}
