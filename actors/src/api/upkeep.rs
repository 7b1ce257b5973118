//! What a node that runs for weeks needs: new settings, its extensions' commands, and forgetting old work.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use rhizo_schemas::{Capability, Error, ErrorCode, EventKind, Name, TaskId, Timestamp, text::suggest};
use serde_json::Value;

use super::{Node, config::put_in_force};
use crate::{
    Fleet, InDoubt, Module,
    env::lock,
    extensions::{Site, invoke, require},
    ledger::Effect,
    transitions::{agents, prune, rollback},
};

impl Node {
    /// Puts another fleet in force, in one commit. A session that is running goes on as the agent that it began as.
    pub async fn reconfigure(&self, fleet: Fleet, built_ins: Vec<Module>) -> Result<(), Error> {
        fleet.check(self.0.engine.is_some())?;
        // Sessions that are running may still show the old secrets.
        Arc::make_mut(&mut lock(&self.0.redactor)).add_secrets_of(fleet.redactor());
        let operator = self.0.in_force().templates[Name::operator().as_str()].clone();
        let (in_force, modules) = put_in_force(fleet, built_ins, self.0.hosts.as_ref(), operator);
        let changing = self.0.transact(move |tx| {
            *lock(&tx.env.in_force) = Arc::new(in_force);
            tx.env.library.replace(modules);
            tx.effects.push(Effect::FleetChanged);
            tx.env.alarms_changed.notify_waiters();
            tx.log_about(None, EventKind::FleetChanged {})?;
            agents::sync(tx)
        });
        changing.await
    }

    /// Ends the hold that follows a restore from a backup. `in_doubt` is needed if any held work may have been done.
    pub async fn accept_rollback(&self, in_doubt: Option<InDoubt>, force: bool) -> Result<(), Error> {
        self.0.transact(move |tx| rollback::accept(tx, in_doubt, force)).await?
    }

    /// Runs a command of an extension's, and returns its result.
    pub async fn command(&self, name: &str, command: &str, args: Vec<String>) -> Result<Value, Error> {
        let (fleet, invalid) = (self.0.in_force(), |message| Error::new(ErrorCode::InvalidInput, message));
        let found = fleet.extensions.iter().find(|it| it.name == name);
        let extension =
            found.ok_or_else(|| invalid(format!("no extension `{name}` is enabled; see `rhizo extension list`")))?;
        require(extension, Capability::Commands)?;
        if let Some((manifest, _)) =
            extension.code.as_ref().ok().filter(|(manifest, _)| !manifest.commands.contains_key(command))
        {
            return Err(invalid(format!(
                "`{name}` has no command `{command}`; {}",
                suggest(command, manifest.commands.keys().map(Name::as_str))
            )));
        }
        invoke(&self.0, extension, &["commands", command], vec![args.into()], Site::Operator).await
    }

    /// Forgets each tree, but those to `keep`, that has been finished for this long. Returns how many tasks that was.
    pub async fn prune(&self, age: Duration, keep: BTreeSet<TaskId>) -> Result<u64, Error> {
        let (env, keep) = (&self.0, Arc::new(keep));
        let before =
            Timestamp::from(env.clock.now().millis().saturating_sub(age.as_millis().try_into().unwrap_or(u64::MAX)));
        let (mut root, mut mail, mut pruned) = (Some(TaskId::from_bytes([0; 16])), Some(0), 0);
        while let Some(after) = root {
            let keep = keep.clone();
            let (tasks, last) = env.transact(move |tx| prune::trees(tx, after, before, &keep)).await?;
            (root, pruned) = (last, pruned + tasks);
        }
        while let Some(after) = mail {
            mail = env.transact(move |tx| prune::mail(tx, after, before)).await?;
        }
        env.transact(move |tx| tx.delete_leftovers(before)).await.map(|()| pruned)
    }
}
