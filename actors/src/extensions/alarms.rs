//! Calling extensions for their timers, and methods once their sessions have ended.

use std::{sync::Arc, time::Duration};

use rhizo_ledger::commands::{NextAlarm, Occasion};
use rhizo_schemas::{Capability, Error};

use super::{Invocation, invoke};
use crate::runtime::Env;

/// Timers stand still while a laptop sleeps, so the clock is looked at this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// Runs until the node stops. The alarms of an extension that is not active wait until it is again.
pub(crate) async fn keep(env: Arc<Env>) -> Result<(), Error> {
    loop {
        let changed = env.writer.signals.alarms_changed.notified();
        let fleet = env.fleet();
        if fleet.extensions.is_empty() || env.draining.is_cancelled() {
            changed.await;
            continue;
        }
        let active = fleet.loaded_extensions().map(|it| it.name.clone()).collect();
        let with_timers =
            fleet.loaded_extensions().filter(|it| it.may(Capability::Timers)).map(|it| it.name.clone()).collect();
        let Some(alarm) = env.query(NextAlarm { active, with_timers }).await? else {
            changed.await;
            continue;
        };
        let wait = alarm.due.since(env.clock.now());
        if !wait.is_zero() {
            let _ = tokio::time::timeout(wait.min(LONGEST_SLEEP), changed).await;
        } else if let Some(extension) = fleet.loaded_extensions().find(|it| it.name == alarm.extension) {
            let occasion = Occasion::Alarm(alarm.seq);
            // A failure is logged, and uses the alarm up as a success does.
            let _ =
                invoke(&env, Invocation { extension, occasion, path: &[], args: Vec::new(), call_files: None }).await;
        }
    }
}
