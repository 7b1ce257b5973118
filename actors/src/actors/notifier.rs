//! Telling hooks what the ledger holds for them. Each hook gets one event at a time, and none waits for another.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rhizo_ledger::commands::{HasUntriedNotification, NextNotification, SettleNotification};
use rhizo_schemas::{Error, text::clip};

use crate::{
    fleet::{Hook, HookAnswer},
    runtime::Env,
};

/// Timers stand still while a laptop sleeps, so the clock is looked at this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// Runs until the node stops.
pub(super) async fn keep(env: Arc<Env>) {
    let mut served = BTreeSet::new();
    let mut serving = FuturesUnordered::new();
    loop {
        let changed = env.writer.signals.notifications_changed.notified();
        for id in env.fleet().settings.hooks.keys() {
            if served.insert(id.clone()) {
                serving.push(serve(&env, id.clone()));
            }
        }
        tokio::select! {
            biased;
            () = changed => {}
            Some(ended) = serving.next() => match ended {
                Ok(id) => _ = served.remove(&id),
                Err(_) => return,
            },
        }
    }
}

/// Serves one hook until the fleet no longer has it, and gives its id back.
async fn serve(env: &Arc<Env>, id: String) -> Result<String, Error> {
    loop {
        let changed = env.writer.signals.notifications_changed.notified();
        let Some(hook) = env.fleet().hooks.iter().find(|hook| hook.id == id).cloned() else { return Ok(id) };
        let Some(notification) = env.query(NextNotification(id.clone())).await? else {
            changed.await;
            continue;
        };
        let wait = notification.due.since(env.clock.now());
        if !wait.is_zero() {
            let _ = tokio::time::timeout(wait.min(LONGEST_SLEEP), changed).await;
            continue;
        }
        let problem = tell(env, &hook, notification.body.clone()).await.err();
        if let Some(problem) = &problem
            && notification.failures == 0
        {
            env.warn("hooks", format!("{problem}. It will be tried again"));
        }
        let goes_on = env.commit(SettleNotification { notification, problem: problem.clone() }).await?;
        if let Some(problem) = problem
            && !goes_on
        {
            env.warn("hooks", format!("{problem}. After three days of that, the notification is dropped"));
        }
    }
}

async fn tell(env: &Env, hook: &Hook, event: serde_json::Value) -> Result<(), String> {
    let redactor = env.redactor();
    let problem = match hook.target.run(&redactor.value(event), None).await {
        Ok(HookAnswer { failure: None, .. }) => return Ok(()),
        Ok(HookAnswer { failure: Some(failure), text }) if text.is_empty() => failure,
        Ok(HookAnswer { failure: Some(failure), text }) => format!("{failure}: {text}"),
        Err(problem) => problem,
    };
    Err(format!("{} failed: {}", hook.label, clip(&redactor.text(problem), 300)))
}

/// Waits until each notification has had a try, so that a command which ends with its task still tells of that.
pub(crate) async fn flush_notifications(env: &Arc<Env>) {
    loop {
        let changed = env.writer.signals.notifications_changed.notified();
        if env.fleet().settings.hooks.is_empty() || env.query(HasUntriedNotification).await != Ok(true) {
            return;
        }
        if env.halted.run_until_cancelled(changed).await.is_none() {
            return;
        }
    }
}
