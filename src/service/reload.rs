//! Keeping a service's fleet as its files say.

use std::{path::PathBuf, time::Duration};

use rhizo_schemas::{Digest, Error, ErrorCode};

use crate::{
    Project,
    project::{Claim, LoadOptions, Loaded, list_claims, stamp},
    settings::Settings,
    typed_files::INSTRUCTION_FILES,
};

/// Editors write a file in several steps, and a part of a fleet file can be a fleet.
const SETTLE: Duration = Duration::from_millis(200);

/// How often in a row the files may be found changed, before the old settings stay for now.
const MAX_SETTLES: u32 = 5;

pub(super) struct Watch {
    project: Project,
    options: LoadOptions,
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
    pub(super) fn new(project: &Project, options: &LoadOptions, loaded: &Loaded) -> Self {
        let files = loaded.files.clone();
        let accepted = loaded.settings.claims(project.root());
        let seen = loaded.terms.files.unwrap_or_else(|| stamp(&files));
        Self {
            project: project.clone(),
            options: options.clone(),
            accepted,
            agents: agents_of(&loaded.settings),
            files,
            seen,
            settled: None,
            is_restless: false,
            is_broken: false,
        }
    }

    /// The settings, if they have changed. While they are refused, `insist` reads them again: what mends them may be elsewhere.
    pub(super) async fn changed(&mut self, insist: bool) -> Option<Result<Loaded, Error>> {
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
        if let Ok(loaded) = &read {
            self.agents = agents_of(&loaded.settings);
            if loaded.files != self.files {
                self.files.clone_from(&loaded.files);
                self.seen = loaded.terms.files.unwrap_or(now);
            }
        }
        Some(read)
    }

    /// Waits for the files to rest, and says whether they have. Instructions and skills need not: a part of one
    /// removes no agent, and is soon read again.
    async fn settle(&mut self) -> bool {
        let mut files = self.files.clone();
        files.retain(|path| !path.ends_with("skills") && !INSTRUCTION_FILES.iter().any(|name| path.ends_with(name)));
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

    fn read(&self) -> Result<Loaded, Error> {
        self.project.load_trusting(&self.options, |settings| {
            // Removing an agent ends its tasks, which a slip of the finger must not do.
            let agents = agents_of(settings);
            let typo = settings.first_typo();
            if let Some((gone, typo)) = self.agents.iter().find(|name| !agents.contains(name)).zip(typo) {
                return Err(Error::new(
                    ErrorCode::InvalidConfig,
                    format!("`{gone}` would be removed, perhaps by mistake: {typo}"),
                ));
            }
            let pins = self.project.pins()?;
            let mut new = settings.claims(self.project.root());
            new.retain(|claim| {
                !pins.holds(claim) && !self.accepted.iter().any(|it| (&it.key, &it.value) == (&claim.key, &claim.value))
            });
            let message = || format!("these settings need your trust; run `rhizo trust`:\n{}", list_claims(&new));
            if new.is_empty() { Ok(()) } else { Err(Error::new(ErrorCode::Untrusted, message())) }
        })
    }
}

fn agents_of(settings: &Settings) -> Vec<String> {
    settings.members().map(|(name, _)| name.into()).collect()
}
