//! Workspaces that take virtual time to make and to release, and may fail at either. All stand for the one overlay.

use std::{path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use rhizo_actors::ports::{Changes, Checkout, Combined, Leased, WorkspaceSpec, Workspaces};
use rhizo_schemas::{Error, TaskId, fleet::Workspace};
use tokio::time::sleep;

use crate::{FaultKind, dice::Site, history::What, world::World};

pub(crate) struct Simulated {
    pub(crate) world: Arc<World>,
    pub(crate) node: usize,
}

impl Simulated {
    async fn work(&self, what: &str) -> Result<(), Error> {
        let site = Site::Node(self.node);
        sleep(self.world.latency(self.node, Duration::from_millis(10), Duration::from_secs(2))).await;
        let failure =
            self.world.strikes(FaultKind::FailingTool, site, self.node, || format!("a workspace cannot be {what}"));
        failure.map_or(Ok(()), |_| Err(Error::failed(format!("simulated: the workspace cannot be {what}"))))
    }
}

#[async_trait]
impl Workspaces for Simulated {
    async fn acquire(&self, place: &WorkspaceSpec, _: &[String]) -> Result<Leased, Error> {
        self.world.see(Some(self.node), What::Acquiring(place.id));
        self.work("made").await?;
        let checkout = Checkout { branch: branch_of(place), ..Checkout::default() };
        Ok(Leased { checkout: (place.kind == Workspace::Worktree).then_some(checkout), ..Leased::default() })
    }

    async fn release(&self, place: &WorkspaceSpec, _: TaskId, _: &str) -> Result<(), Error> {
        let released = self.work("committed").await;
        self.world.see(Some(self.node), What::Released(place.id));
        released
    }

    /// The overlay belongs to no one workspace, so none has changes of its own.
    async fn changes(&self, place: &WorkspaceSpec, _: &Path) -> Result<Changes, Error> {
        self.work("compared").await?;
        Ok(Changes { branch: branch_of(place), ..Changes::default() })
    }

    async fn combine(&self, place: &WorkspaceSpec, _: &[WorkspaceSpec], _: &[String]) -> Result<Combined, Error> {
        self.world.see(Some(self.node), What::Merging(place.id));
        self.work("merged").await?;
        Ok(Combined { branch: branch_of(place), conflicts: Vec::new() })
    }

    async fn set_aside(&self, _: &WorkspaceSpec) -> Result<(), Error> {
        self.work("set aside").await
    }
}

fn branch_of(place: &WorkspaceSpec) -> String {
    format!("rhizo/{}-{}", place.agent, place.id)
}
