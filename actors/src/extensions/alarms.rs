//! Calling extensions for their timers, and methods once their sessions have ended.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{Capability, Error};

use super::{Site, invoke};
use crate::env::Env;

/// Timers stand still while a laptop sleeps, so the clock is looked at this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

impl Env {
    /// A job has ended, or has given up its workspace.
    pub(crate) fn method_may_end(&self) {
        if self.in_force().extensions.iter().any(|extension| extension.is_method) {
            self.alarms_changed.notify_waiters();
        }
    }
}

/// Runs until the node stops. The alarms of an extension that is not active wait until it is again.
pub(crate) async fn keep(env: Arc<Env>) -> Result<(), Error> {
    loop {
        let (changed, fleet) = (env.alarms_changed.notified(), env.in_force());
        if fleet.extensions.is_empty() || env.draining.is_cancelled() {
            changed.await;
            continue;
        }
        let looking = env.transact(move |tx| {
            // A timer may have fired since the backup.
            if tx.is_catching_up()? {
                return Ok(None);
            }
            let loaded = || fleet.extensions.iter().filter(|it| it.code.is_ok());
            let active: Vec<_> = loaded().map(|it| it.name.as_str()).collect();
            let with_timers: Vec<_> =
                loaded().filter(|it| it.may(Capability::Timers)).map(|it| it.name.as_str()).collect();
            let next = tx.next_alarm(&active, &with_timers)?;
            Ok(next.and_then(|(seq, name, due)| {
                Some((seq, loaded().find(|it| it.name == name)?.clone(), due.since(tx.now)))
            }))
        });
        match looking.await? {
            // A failure is logged, and uses the alarm up as a success does.
            Some((seq, extension, Duration::ZERO)) => {
                drop(invoke(&env, &extension, &[], Vec::new(), Site::Alarm(seq)).await)
            }
            Some((.., wait)) => drop(tokio::time::timeout(wait.min(LONGEST_SLEEP), changed).await),
            None => changed.await,
        }
    }
}
