//! The names under which the built-in guarantees are reported.

pub(crate) const DURABLE: &str = "G1 durable";
pub(crate) const ONCE: &str = "G2 once";
pub(crate) const AUTHENTIC: &str = "G3 authentic";
pub(crate) const NO_BLIND_REPLAY: &str = "G4 no blind replay";
pub(crate) const BOUNDED: &str = "G5 bounded";
pub(crate) const LEAST_AUTHORITY: &str = "G6 least authority";
pub(crate) const CONFIRMED: &str = "confirmed";
pub(crate) const PROCESSES: &str = "processes";
pub(crate) const FILES: &str = "no write is lost";
pub(crate) const LEASES: &str = "workspaces are released";
pub(crate) const MERGES: &str = "a merge makes one workspace";
pub(crate) const EXTENSIONS: &str = "extensions keep their state and timers";
pub(crate) const HANDLERS: &str = "handlers resume as they ran";
pub(crate) const RESTORES: &str = "a restore repeats nothing";
pub(crate) const BOOKS: &str = "the books balance";
pub(crate) const BACKOFF: &str = "providers are left alone";
pub(crate) const LIVENESS: &str = "liveness";
pub(crate) const RUNTIME: &str = "the runtime stays up";
pub(crate) const NO_PANICS: &str = "no panics";
pub(crate) const STUBS: &str = "stubs are played as written";
pub(crate) const STRIKES: &str = "scripted faults strike";
pub(crate) const EXPECTED: &str = "tasks end as expected";
