//! How a named step is tried again.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorCode};

/// How often a step is tried, and how long it waits between two tries. Each wait is twice the one before.
///
/// ```
/// # use std::time::Duration;
/// # use rhizo_schemas::Retry;
/// let patient = Retry::attempts(10).delay(Duration::from_secs(5)).max_delay(Duration::from_secs(3600));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Retry {
    /// Tries in all
    #[schemars(range(min = 1, max = 1000))]
    attempts: u32,
    /// The first wait. Default 1,000
    delay_ms: Option<u64>,
    /// The longest wait. Default 60,000, or the first if that is longer
    max_delay_ms: Option<u64>,
}

impl Retry {
    /// At most so many tries, the first included: from 1 to 1,000.
    pub const fn attempts(attempts: u32) -> Self {
        Self { attempts, delay_ms: None, max_delay_ms: None }
    }

    /// Sets the first wait. Default: a second.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay_ms: Some(millis(delay)), ..self }
    }

    /// Sets the longest wait. Default: a minute, or the first wait if that is longer.
    pub fn max_delay(self, max_delay: Duration) -> Self {
        Self { max_delay_ms: Some(millis(max_delay)), ..self }
    }

    /// Refuses a number of tries that is out of bounds.
    pub fn check(self) -> Result<(), Error> {
        if (1..=1000).contains(&self.attempts) {
            return Ok(());
        }
        Err(Error::new(ErrorCode::InvalidInput, "a step can have from 1 to 1,000 `attempts`"))
    }

    /// The wait after so many failed tries, or `None` if no try is left.
    pub fn wait_after(self, failures: u32) -> Option<Duration> {
        if failures >= self.attempts {
            return None;
        }
        let first = self.delay_ms.unwrap_or(1000);
        let longest = self.max_delay_ms.unwrap_or(first.max(60_000));
        let doubled = first.saturating_mul(2_u64.saturating_pow(failures.saturating_sub(1)));
        Some(Duration::from_millis(doubled.min(longest)))
    }
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_longest_and_end_with_the_last_try() {
        let seconds = |retry: Retry, failures| retry.wait_after(failures).map(|wait| wait.as_secs());
        let waits = [1, 2, 3, 7, 99, 100].map(|failures| seconds(Retry::attempts(100), failures));
        assert_eq!(waits, [Some(1), Some(2), Some(4), Some(60), Some(60), None]);
        assert_eq!(seconds(Retry::attempts(3).delay(Duration::from_secs(300)), 2), Some(300));
    }
}
