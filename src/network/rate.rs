//! How fast one node may send.

use std::{sync::Mutex, time::Duration};

use tokio::time::{Instant, sleep_until};

use crate::system::lock;

/// What one node may send in a second, over all of its connections. Beyond that it is read more slowly.
const FRAMES_IN_A_SECOND: u32 = 10_000;
const BYTES_IN_A_SECOND: u32 = 64 << 20;
const SECOND: Duration = Duration::from_secs(1);

/// The generic cell rate algorithm (GCRA): each frame costs a span of time, and a sender may be one second ahead.
#[derive(Default)]
pub(super) struct RateLimiter {
    /// The time up to which the sender has used its allowance.
    used_until: Mutex<Option<Instant>>,
}

impl RateLimiter {
    /// Charges for a frame, and waits until the sender is no more than a second ahead.
    pub(super) async fn admit(&self, bytes: usize) {
        let used_until = self.charge(bytes);
        if used_until > Instant::now() + SECOND {
            sleep_until(used_until - SECOND).await;
        }
    }

    /// Charges for a frame if there is room. It is for a transport that cannot slow one sender alone, and so drops.
    #[cfg(feature = "nats")]
    pub(super) fn try_admit(&self, bytes: usize) -> bool {
        let has_room = lock(&self.used_until).is_none_or(|used_until| used_until <= Instant::now() + SECOND);
        if has_room {
            self.charge(bytes);
        }
        has_room
    }

    /// Returns the time up to which the allowance is used now.
    fn charge(&self, bytes: usize) -> Instant {
        let cost = (SECOND / FRAMES_IN_A_SECOND).max(SECOND * bytes as u32 / BYTES_IN_A_SECOND);
        let now = Instant::now();
        let mut used_until = lock(&self.used_until);
        // Allowance that was not used in its time is gone.
        let until = used_until.unwrap_or(now).max(now) + cost;
        *used_until = Some(until);
        until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_sender_is_slowed_to_its_frames_and_bytes_in_a_second() {
        for (frames, bytes) in [(3 * FRAMES_IN_A_SECOND, 1), (3 * 64, 1 << 20)] {
            let limiter = RateLimiter::default();
            let began = Instant::now();
            for _ in 0..frames {
                limiter.admit(bytes).await;
            }
            assert_eq!(began.elapsed().as_secs_f32().round(), 2.0);
        }
    }
}
