//! Keeping a service's fleet as its files say.

use std::{path::PathBuf, time::Duration};

use rhizo_schemas::{Digest, Error, ErrorCode};

use super::{Launch, Wishes, launch::stamp};
use crate::{
    cli::{project::Project, trust},
    settings::{Settings, pins::Pins, trust::Claim},
};

/// Editors write a file in several steps, and a part of a fleet file can be a fleet.
const SETTLE: Duration = Duration::from_millis(200);

/// How often in a row the files may be found changed, before the old settings stay for now.
const MAX_SETTLES: u32 = 5;

pub(super) struct Watch {
    project: Project,
    wishes: Wishes,
    /// What the service was started with, which `--trust` may have let pass.
    accepted: Vec<Claim>,
    agents: Vec<String>,
    files: Vec<PathBuf>,
    seen: Digest,
    /// The stamp of the files that must settle, when they last had.
    settled: Option<Digest>,
    /// Those files did not settle at the last look.
    is_restless: bool,
    is_broken: bool,
}

impl Watch {
    pub(super) fn new(project: &Project, wishes: &Wishes, launch: &Launch) -> Self {
        let (files, accepted) = (launch.files.clone(), launch.claims(project));
        let seen = launch.terms.files.unwrap_or_else(|| stamp(&files));
        Self {
            project: project.clone(),
            wishes: wishes.clone(),
            accepted,
            agents: agents_of(&launch.settings),
            files,
            seen,
            settled: None,
            is_restless: false,
            is_broken: false,
        }
    }

    /// The settings, if they have changed. While they are refused, `insist` reads them again: what mends them may be elsewhere.
    pub(super) async fn changed(&mut self, insist: bool) -> Option<Result<Launch, Error>> {
        if stamp(&self.files) == self.seen && !(insist && self.is_broken) {
            self.is_restless = false;
            return None;
        }
        // Commands do not queue up behind files that keep changing. The service's own next look finds when they rest.
        if insist && self.is_restless {
            return None;
        }
        self.is_restless = !self.settle().await;
        if self.is_restless {
            return None;
        }
        let now = stamp(&self.files);
        self.seen = now;
        let read = tokio::task::block_in_place(|| self.read());
        self.is_broken = read.is_err();
        read.iter().for_each(|launch| self.agents = agents_of(&launch.settings));
        if let Some(launch) = read.as_ref().ok().filter(|launch| launch.files != self.files) {
            (self.files, self.seen) = (launch.files.clone(), launch.terms.files.unwrap_or(now));
        }
        Some(read)
    }

    /// Waits for the files to rest, and says whether they have. Instructions and skills need not: a part of one
    /// removes no agent, and is soon read again.
    async fn settle(&mut self) -> bool {
        let mut files = self.files.clone();
        files.retain(|path| !path.ends_with("AGENTS.md") && !path.ends_with("skills"));
        let mut before = self.settled;
        for _ in 0..MAX_SETTLES {
            let now = Some(stamp(&files));
            if now == before {
                self.settled = now;
                return true;
            }
            before = now;
            tokio::time::sleep(SETTLE).await;
        }
        false
    }

    fn read(&self) -> Result<Launch, Error> {
        Launch::trusting(&self.project, &self.wishes, |settings| {
            // Removing an agent ends its tasks, which a slip of the finger must not do.
            let (agents, typo) = (
                agents_of(settings),
                settings.project.iter().chain(&settings.user).find_map(|layer| layer.typo.as_ref()),
            );
            if let Some((gone, typo)) = self.agents.iter().find(|name| !agents.contains(name)).zip(typo) {
                return Err(Error::new(
                    ErrorCode::InvalidConfig,
                    format!("`{gone}` would be removed, perhaps by mistake: {typo}"),
                ));
            }
            let pins = Pins::read(&self.project.state, &self.project.fleet_name(false))?;
            let mut new = settings.claims(&self.project.root);
            new.retain(|claim| {
                !pins.holds(claim) && !self.accepted.iter().any(|it| (&it.key, &it.value) == (&claim.key, &claim.value))
            });
            let message = || format!("these settings need your trust; run `rhizo trust`:\n{}", trust::list(&new));
            if new.is_empty() { Ok(()) } else { Err(Error::new(ErrorCode::Untrusted, message())) }
        })
    }
}

fn agents_of(settings: &Settings) -> Vec<String> {
    settings.members().map(|(name, _)| name.into()).collect()
}
