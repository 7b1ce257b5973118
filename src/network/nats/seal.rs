//! Frames that only their node can read. Each is a one-way Noise session with that node's key, so it can wait in the
//! broker for a node that is away. Who sent it is for the signatures inside to prove.

use rhizo_schemas::{MAX_FRAME_BYTES, MeshId, NodeId, Refusal, SecretKey};
use snow::{
    Builder,
    resolvers::{DefaultResolver, FallbackResolver, RingResolver},
};

const PROTOCOL: &str = "Noise_N_25519_ChaChaPoly_SHA256";

/// The first byte of a frame in clear text, and of a sealed one. The first release refuses the latter as unknown.
const CLEAR: u8 = 1;
pub(super) const SEALED: u8 = 2;

const TAG_BYTES: usize = 16;
const HANDSHAKE_BYTES: usize = 32 + TAG_BYTES;

/// The longest message of Noise.
const MESSAGE_BYTES: usize = 65_535;
const PIECE_BYTES: usize = MESSAGE_BYTES - TAG_BYTES;

pub(super) const MAX_SEALED_BYTES: usize = sealed_bytes(MAX_FRAME_BYTES);

const fn sealed_bytes(frame: usize) -> usize {
    1 + HANDSHAKE_BYTES + frame + TAG_BYTES * frame.div_ceil(PIECE_BYTES)
}

/// Seals frames for the other nodes of a mesh, and opens those for this one.
pub(super) struct Seal {
    prologue: Vec<u8>,
    secret: [u8; 32],
}

impl Seal {
    pub(super) fn new(mesh: MeshId, key: &SecretKey) -> Self {
        Self { prologue: format!("rhizo frame {mesh}").into(), secret: key.for_decryption() }
    }

    fn builder(&self) -> Result<Builder<'_>, snow::Error> {
        let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
        Builder::with_resolver(PROTOCOL.parse()?, Box::new(resolver)).prologue(&self.prologue)
    }

    pub(super) fn seal(&self, to: NodeId, frame: &[u8]) -> Result<Vec<u8>, snow::Error> {
        let key = to.for_encryption().ok_or(snow::Error::Dh)?;
        let mut handshake = self.builder()?.remote_public_key(&key)?.build_initiator()?;
        let mut sealed = vec![SEALED; sealed_bytes(frame.len())];
        let mut end = 1 + handshake.write_message(&[], &mut sealed[1..])?;
        let mut session = handshake.into_transport_mode()?;
        for piece in frame.chunks(PIECE_BYTES) {
            end += session.write_message(piece, &mut sealed[end..])?;
        }
        Ok(sealed)
    }

    pub(super) fn open(&self, sealed: &[u8]) -> Result<Vec<u8>, Refusal> {
        match sealed.split_first() {
            Some((&CLEAR, _)) => Err(Refusal::ClearText),
            _ if sealed.len() > MAX_SEALED_BYTES => Err(Refusal::TooLarge),
            Some((&SEALED, messages)) => self.decrypt(messages).map_err(|_| Refusal::Malformed),
            _ => Err(Refusal::UnknownFormat),
        }
    }

    fn decrypt(&self, messages: &[u8]) -> Result<Vec<u8>, snow::Error> {
        let (first, rest) = messages.split_at_checked(HANDSHAKE_BYTES).ok_or(snow::Error::Input)?;
        let mut handshake = self.builder()?.local_private_key(&self.secret)?.build_responder()?;
        let mut frame = vec![0; messages.len()];
        let mut end = handshake.read_message(first, &mut frame)?;
        let mut session = handshake.into_transport_mode()?;
        for message in rest.chunks(MESSAGE_BYTES) {
            end += session.read_message(message, &mut frame[end..])?;
        }
        frame.truncate(end);
        Ok(frame)
    }
}

#[cfg(test)]
mod tests {
    use rhizo_schemas::Frame;

    use super::*;

    #[test]
    fn only_its_node_opens_a_sealed_frame_and_clear_text_is_refused() -> Result<(), snow::Error> {
        let [mesh, a, b] = [0, 1, 2].map(|seed| SecretKey::from_seed([seed; 32]));
        let [sender, receiver] = [&a, &b].map(|key| Seal::new(mesh.public(), key));
        for size in [20, PIECE_BYTES, PIECE_BYTES + 1, MAX_FRAME_BYTES] {
            let frame = vec![b'x'; size];
            let mut sealed = sender.seal(b.public(), &frame)?;
            assert!(memchr::memmem::find(&sealed, &frame[..20]).is_none());
            assert!(receiver.open(&sealed) == Ok(frame));
            assert_eq!(sender.open(&sealed), Err(Refusal::Malformed));
            assert_eq!(Seal::new(a.public(), &b).open(&sealed), Err(Refusal::Malformed));
            // What the first release makes of it: nothing takes effect, and nothing is acknowledged.
            assert!(Frame::decode(&sealed).is_err());
            sealed[60] ^= 1;
            assert_eq!(receiver.open(&sealed), Err(Refusal::Malformed));
            assert!((0..70).all(|end| Frame::decode(&receiver.open(&sealed[..end]).unwrap_or_default()).is_err()));
        }
        let clear = Frame::Items { from: a.public(), items: Vec::new() }.encode();
        assert_eq!(receiver.open(&clear), Err(Refusal::ClearText));
        Ok(())
    }
}
