//! Who may use the API, and how often.

use std::{sync::Mutex, time::Duration};

use rhizo_schemas::Digest;
use tokio::time::Instant;

use super::token::stored_token;
use crate::{Project, settings::DEFAULT_API_RATE, system::lock};

const SECOND: Duration = Duration::from_secs(1);

pub(super) struct Door {
    token: Token,
    /// The most requests in a second.
    pub(super) rate: u32,
    /// The time up to which the allowance is used.
    used_until: Mutex<Instant>,
}

enum Token {
    /// A dashboard's, which ends with it.
    Fixed(String),
    /// A project's. It is read for each request, so that a new one counts at once.
    Stored(Project),
}

impl Door {
    pub(super) fn of_project(project: &Project, rate: u32) -> Self {
        Self { token: Token::Stored(project.clone()), rate, used_until: Mutex::new(Instant::now()) }
    }

    pub(super) fn of_dashboard(token: &str) -> Self {
        Self { token: Token::Fixed(token.into()), rate: DEFAULT_API_RATE, used_until: Mutex::new(Instant::now()) }
    }

    pub(super) fn opens_to(&self, given: &str) -> bool {
        let own = match &self.token {
            Token::Fixed(token) => Some(token.clone()),
            Token::Stored(project) => stored_token(project).ok().flatten(),
        };
        // Hashes, so that the time of the comparison says nothing of the token.
        own.is_some_and(|own| Digest::of(&[own.as_bytes()]) == Digest::of(&[given.as_bytes()]))
    }

    /// Counts a request if there is room, by the generic cell rate algorithm: clients may be one second ahead.
    pub(super) fn try_admit(&self) -> bool {
        let now = Instant::now();
        let mut used_until = lock(&self.used_until);
        let next = (*used_until).max(now) + SECOND / self.rate;
        if next > now + SECOND {
            return false;
        }
        *used_until = next;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_gets_one_seconds_allowance_and_then_the_rate() {
        let door = Door::of_dashboard("token");
        let admitted = || (0..1000).filter(|_| door.try_admit()).count();
        assert_eq!(admitted(), 200);
        tokio::time::advance(SECOND / 4).await;
        assert_eq!(admitted(), 50);
        tokio::time::advance(60 * SECOND).await;
        assert_eq!(admitted(), 200);
    }
}
