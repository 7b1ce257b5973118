//! Asking for the user's trust in a project's settings, and keeping it.

use rhizo_schemas::{Error, ErrorCode};

use super::{Claim, Project, console::require_consent};
use crate::{
    settings::{Overrides, Settings, import, pins::Pins},
    text::one_line,
};

/// Trust. A project's file gains nothing beyond the defaults until the user has seen it and said so.
impl Project {
    /// The project's settings that need trust, and do not have it.
    pub fn untrusted(&self) -> Result<Vec<Claim>, Error> {
        let mut claims = self.checked_settings()?.claims(&self.root);
        let pins = self.pins()?;
        claims.retain(|claim| !pins.holds(claim));
        Ok(claims)
    }

    /// Trusts all of the project's settings as they stand, until they change. Returns those that need trust.
    pub fn trust(&self) -> Result<Vec<Claim>, Error> {
        self.pin_all(&self.settings_to_trust()?)
    }

    /// Does as [`trust`](Self::trust) does if the [console](Self::with_console)'s person agrees to what is new.
    pub fn ask_for_trust(&self) -> Result<Vec<Claim>, Error> {
        self.require_trust(&self.settings_to_trust()?)
    }

    fn settings_to_trust(&self) -> Result<Settings, Error> {
        let settings = self.checked_settings()?;
        if settings.project.is_none() && settings.markdown.is_empty() && !self.root.join(import::FILE).is_file() {
            return Err(Error::new(
                ErrorCode::InvalidConfig,
                "there is no rhizo.toml to trust; `rhizo init` writes one",
            ));
        }
        self.warn_of(&settings.additions.left_out);
        Ok(settings)
    }

    pub(super) fn checked_settings(&self) -> Result<Settings, Error> {
        let settings = self.settings(false, Overrides::default())?;
        settings.fleet(&self.root).map(|_| settings)
    }

    pub(crate) fn pins(&self) -> Result<Pins, Error> {
        Pins::read(&self.state, &self.fleet_name(false))
    }

    /// Trusts the fleet file that `init` has written, and not the servers and agents that were there before.
    pub(super) fn trust_starter(&self) -> Result<(), Error> {
        self.pin_all(&Settings { imported: Default::default(), markdown: Vec::new(), ..self.checked_settings()? })
            .map(drop)
    }

    fn pin_all(&self, settings: &Settings) -> Result<Vec<Claim>, Error> {
        let claims = settings.claims(&self.root);
        if !claims.is_empty() {
            self.pins()?.pin(&claims)?;
        }
        Ok(claims)
    }

    /// Passes if all that needs trust has it, and asks for what does not.
    pub(super) fn require_trust(&self, settings: &Settings) -> Result<Vec<Claim>, Error> {
        let claims = settings.claims(&self.root);
        let mut pins = self.pins()?;
        let new: Vec<Claim> = claims.iter().filter(|claim| !pins.holds(claim)).cloned().collect();
        if new.is_empty() {
            return Ok(claims);
        }
        let holder = match &settings.project {
            _ if !settings.markdown.is_empty() => "the project".into(),
            Some(_) => self.fleet_name(false),
            None => import::FILE.into(),
        };
        let asked = format!("{holder} has settings that need your trust:\n{}", list(&new));
        let otherwise = match self.console {
            Some(_) => "Run `rhizo trust` (with --yes in a script), or pass --trust for one run",
            None => "Run `rhizo trust` or call `Project::trust`, or set `LoadOptions::trust` for one mesh",
        };
        require_consent(self.console(), &asked, "Trust them?", otherwise)?;
        pins.pin(&claims)?;
        Ok(claims)
    }
}

/// Each claim on an indented line of its own.
pub(crate) fn list(claims: &[Claim]) -> String {
    claims.iter().map(|claim| format!("  {}", one_line(&claim.to_string()))).collect::<Vec<_>>().join("\n")
}
