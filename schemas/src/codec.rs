//! The one place that knows the wire encoding. Golden bytes in `tests/wire.rs` pin it.

use serde::{Serialize, de::DeserializeOwned};

use crate::{MAX_FRAME_BYTES, Refusal};

/// The first byte of everything that is signed or sent.
const FORMAT: u8 = 1;

/// Without a limit, a forged length prefix makes the decoder allocate until the process aborts.
/// The decoder counts integers at full width, hence the headroom.
const DECODE_LIMIT: usize = 2 * MAX_FRAME_BYTES;

pub(crate) fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    bincode::serde::encode_to_vec((FORMAT, value), bincode::config::standard())
        .expect("wire types hold nothing that bincode cannot encode")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], max_bytes: usize) -> Result<T, Refusal> {
    if bytes.len() > max_bytes {
        return Err(Refusal::TooLarge);
    }
    let (&format, rest) = bytes.split_first().ok_or(Refusal::Malformed)?;
    if format != FORMAT {
        return Err(Refusal::UnknownFormat);
    }
    let config = bincode::config::standard().with_limit::<DECODE_LIMIT>();
    match bincode::serde::decode_from_slice(rest, config) {
        Ok((value, used)) if used == rest.len() => Ok(value),
        _ => Err(Refusal::Malformed),
    }
}
