//! Waiting out trouble: which of an agent's models a session asks next, and when.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rhizo_ledger::{
    StoredRetries, Waiting,
    commands::StoreRetries,
    defects::{Defect, planted},
};
use rhizo_schemas::{Error, EventKind, Timestamp, text::clip};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::model_failed;
use crate::{
    fleet::Choice,
    ports::ModelError,
    rules::retry::{Candidate, DEFAULT_RETRY_FOR, Failed, Next, Outage, Retries},
    session::Session,
    sync::lock,
};

/// A session's models, and where it stands with each.
pub(super) struct Models {
    session: Arc<Session>,
    choices: Vec<Choice>,
    retries: Retries,
    /// Whether it has had trouble since its last response. Only then is it stored at each step.
    is_troubled: bool,
    /// The failure that the log has yet to hear of, until it is known what follows it.
    unlogged: Option<String>,
}

/// Leave to send one request.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// The failures in a row at its provider when it was given.
    failures: u32,
}

impl Models {
    /// `has_conversed` says that the task has had a response, so its endpoint is no typo.
    pub(super) fn new(session: &Arc<Session>, stored: Option<StoredRetries>, has_conversed: bool) -> Self {
        let is_troubled = stored.is_some();
        let mut retries: Retries = stored.and_then(|it| serde_json::from_value(it.retries).ok()).unwrap_or_default();
        retries.forget_lasting();
        retries.has_reached |= has_conversed;
        Self {
            session: session.clone(),
            choices: session.profile.template.models(),
            retries,
            is_troubled,
            unlogged: None,
        }
    }

    fn place(&self) -> usize {
        self.retries.current(self.choices.iter().map(|choice| choice.name.as_str()))
    }

    /// The model in use.
    pub(super) fn current(&self) -> &Choice {
        &self.choices[self.place()]
    }

    /// Whether the current model is a fallback, and one before it may answer again.
    pub(super) fn may_return(&self) -> bool {
        self.choices[..self.place()].iter().any(|choice| self.retries.is_usable(&choice.name))
    }

    /// Leaves the current model out until the next response.
    pub(super) fn pass_over(&mut self, reason: &str) {
        let name = self.current().name.clone();
        self.retries.rule_out(&name, reason, false);
    }

    /// Leaves the current model out for the rest of the task, if another is left. Returns whether one is.
    pub(super) fn replace(&mut self, reason: &str) -> bool {
        let name = self.current().name.clone();
        let has_another = self.choices.iter().any(|choice| choice.name != name && self.retries.is_usable(&choice.name));
        if has_another {
            self.retries.rule_out(&name, reason, true);
            self.store(None);
        }
        has_another
    }

    /// Takes the window that a provider's refusal has named. Returns whether it is smaller than was thought.
    pub(super) fn narrow_window(&mut self, window: u32) -> bool {
        let place = self.place();
        let known = &mut self.choices[place].info.context_window;
        let is_smaller = known.is_none_or(|known| window < known);
        if is_smaller {
            *known = Some(window);
        }
        is_smaller
    }

    /// The outage at a model's provider. It does not hold back the fallback for the very model that has failed.
    fn outage<'a>(&self, choice: &Choice, outages: &'a BTreeMap<String, Outage>) -> Option<&'a Outage> {
        let outage = outages.get(choice.provider.as_ref()?)?;
        let has_failed = |other: &Choice| other.name == outage.model && other.provider == choice.provider;
        let is_of_another = !has_failed(choice) && self.choices.iter().any(has_failed);
        if is_of_another || planted(Defect::BackOffAlone) { None } else { Some(outage) }
    }

    /// Waits until one of the models may be asked, and makes that the current one.
    pub(super) async fn turn(&mut self) -> Result<Turn, Error> {
        let session = self.session.clone();
        loop {
            session.unless_held().await;
            let recovered = session.env.providers.recovered.notified();
            let now = session.env.clock.now();
            match self.plan(now) {
                Next::Ask(_) => break,
                Next::GiveUp(reason) => return Err(model_failed(&session, &reason)),
                Next::Wait { model, time, reason } => {
                    self.log_failure(now + time);
                    self.store(Some(self.waiting(model, reason, now, time)));
                    let began = Instant::now();
                    let waiting = async {
                        tokio::select! {
                            biased;
                            () = recovered => {}
                            () = sleep(time) => {}
                        }
                    };
                    session.unless_cancelled(waiting).await?;
                    self.retries.waited += began.elapsed().min(time);
                }
            }
        }
        if self.is_troubled {
            self.store(None);
        }
        let outages = lock(&session.env.providers.outages);
        Ok(Turn { failures: self.outage(self.current(), &outages).map_or(0, |outage| outage.failures) })
    }

    /// Decides what is next. If that is a request, it takes the provider's turn in the same step.
    fn plan(&mut self, now: Timestamp) -> Next {
        let session = self.session.clone();
        let mut outages = lock(&session.env.providers.outages);
        outages.retain(|_, outage| !outage.is_over(now));
        let candidates: Vec<Candidate<'_>> =
            self.choices.iter().map(|it| Candidate { name: &it.name, outage: self.outage(it, &outages) }).collect();
        let retry_for = self.choices[0].info.retry_for.unwrap_or(DEFAULT_RETRY_FOR);
        let next = self.retries.next(&candidates, now, retry_for, session.job.row.deadline);
        let Next::Ask(place) = next else { return next };
        let reason = self.retries.reason(&candidates[self.place()]).to_owned();
        let is_in_outage = candidates[place].outage.is_some();
        if is_in_outage && let Some(outage) = self.choices[place].provider.as_ref().and_then(|it| outages.get_mut(it)) {
            outage.take_turn(now);
        }
        if place != self.place() {
            let model = self.choices[place].name.clone();
            self.retries.fallback = if place == 0 { None } else { Some(model.clone()) };
            self.unlogged = None;
            self.is_troubled = true;
            self.session.log(EventKind::ModelChanged { model, reason });
        }
        self.log_failure(now);
        next
    }

    /// Whether the provider has failed for another session since this one was given its turn.
    pub(super) fn is_overtaken(&self) -> bool {
        let now = self.session.env.clock.now();
        let outages = lock(&self.session.env.providers.outages);
        self.outage(self.current(), &outages).is_some_and(|outage| !outage.left(now).is_zero())
    }

    /// The current model has failed. This comes before its place at the provider is given to another.
    pub(super) fn fail(&mut self, turn: Turn, error: &ModelError, took: Duration) {
        let session = self.session.clone();
        let providers = &session.env.providers;
        let Choice { name, provider, .. } = self.current().clone();
        let mut error = error.clone();
        error.message = clip(&session.env.redactor().text(error.message), 2048).into_owned();
        let has_answered = provider.as_ref().is_some_and(|it| lock(&providers.reached).contains(it));
        let failed = Failed {
            model: &name,
            error: &error,
            at: session.env.clock.now(),
            took,
            is_endpoint_known: has_answered || self.retries.has_reached,
            luck: session.env.settings.random::<1>()[0],
        };
        self.retries.fail(&failed);
        if let Some(provider) = provider {
            if failed.is_outage() {
                lock(&providers.outages).entry(provider.clone()).or_default().fail(&failed, turn.failures);
            }
            if !error.unreachable {
                lock(&providers.reached).insert(provider);
            }
        }
        self.unlogged = Some(error.message);
    }

    /// The current model has answered.
    pub(super) fn succeed(&mut self) {
        let providers = &self.session.env.providers;
        if let Some(provider) = &self.current().provider {
            lock(&providers.reached).insert(provider.clone());
            let mut outages = lock(&providers.outages);
            if self.outage(self.current(), &outages).is_some()
                && let Some(outage) = outages.get_mut(provider)
            {
                outage.succeed();
                providers.recovered.notify_waiters();
            }
        }
        self.retries.succeed();
        if self.is_troubled {
            self.store(None);
            self.is_troubled = false;
        }
    }

    fn waiting(&self, model: usize, reason: String, now: Timestamp, time: Duration) -> Waiting {
        let Choice { name, provider, .. } = &self.choices[model];
        let outages = lock(&self.session.env.providers.outages);
        let outage = provider.as_ref().and_then(|provider| Some((provider.clone(), json!(outages.get(provider)?))));
        let since = now.millis().saturating_sub(self.retries.waited.as_millis() as u64).into();
        Waiting { model: name.clone(), reason, since, until: now + time, outage }
    }

    fn store(&mut self, waiting: Option<Waiting>) {
        let task = self.session.job.task();
        let retries = StoredRetries { retries: json!(self.retries), waiting };
        self.is_troubled = true;
        self.session.env.submit(StoreRetries { task, retries });
    }

    fn log_failure(&mut self, until: Timestamp) {
        if let Some(reason) = self.unlogged.take() {
            self.session.log(EventKind::ModelRetried { reason, until: Some(until) });
        }
    }
}
