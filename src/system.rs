//! The real clock and real randomness.

use std::time::{SystemTime, UNIX_EPOCH};

use rhizo_actors::ports::{Clock, Entropy};
use rhizo_schemas::Timestamp;

pub(crate) struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Timestamp {
        Timestamp::default() + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

pub(crate) struct SystemEntropy;

impl Entropy for SystemEntropy {
    fn fill(&self, bytes: &mut [u8]) {
        getrandom::fill(bytes).expect("the system gives no randomness, so no key or id would be safe");
    }
}
