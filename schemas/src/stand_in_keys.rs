//! Keys that a simulation uses in place of Ed25519, which takes most of its time in a build without optimisation.
//!
//! A signature is a hash of the public key and the message. That tells a wrong key and a changed message from the right
//! ones, as a simulation needs, and stops no real forger.

use std::cell::Cell;

use crate::Digest;

thread_local! {
    static IN_USE: Cell<bool> = const { Cell::new(false) };
}

/// While this lives, its thread makes and accepts only stand-in keys. No real node may run on that thread.
pub struct StandInKeys {
    was_in_use: bool,
    /// It must be dropped on its own thread.
    _thread: std::marker::PhantomData<*const ()>,
}

impl StandInKeys {
    /// Begins to use them.
    pub fn on_this_thread() -> Self {
        Self { was_in_use: IN_USE.replace(true), _thread: std::marker::PhantomData }
    }
}

impl Drop for StandInKeys {
    fn drop(&mut self) {
        IN_USE.set(self.was_in_use);
    }
}

pub(crate) fn are_in_use() -> bool {
    IN_USE.get()
}

pub(crate) fn public_half(seed: &[u8; 32]) -> [u8; 32] {
    *Digest::of(&[b"stand-in key", seed]).as_bytes()
}

pub(crate) fn signature(public: &[u8; 32], message: &[u8]) -> [u8; 64] {
    let mut signature = [0; 64];
    signature[..32].copy_from_slice(Digest::of(&[public, message]).as_bytes());
    signature
}
