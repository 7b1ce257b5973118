//! Fixed-size identifiers: raw bytes on the wire, hexadecimal everywhere else.

use sha2::{Digest as _, Sha256};

use crate::Timestamp;

macro_rules! hex_id {
    ($(#[$doc:meta])* $name:ident, $len:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name([u8; $len]);

        impl $name {
            /// Wraps the raw bytes.
            pub const fn from_bytes(bytes: [u8; $len]) -> Self {
                Self(bytes)
            }

            /// The raw bytes.
            pub const fn as_bytes(&self) -> &[u8; $len] {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut digits = [0; 2 * $len];
                hex::encode_to_slice(self.0, &mut digits).map_err(|_| std::fmt::Error)?;
                f.pad(str::from_utf8(&digits).map_err(|_| std::fmt::Error)?)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let mut bytes = [0; $len];
                hex::decode_to_slice(text, &mut bytes).map_err(|_| {
                    let text = $crate::text::clip(text, 80);
                    let digits = 2 * $len;
                    let message = format!("`{text}` is not an id: expected {digits} hexadecimal digits");
                    $crate::Error::new($crate::ErrorCode::InvalidInput, message)
                })?;
                Ok(Self(bytes))
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    self.0.serialize(serializer)
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    let parsed = String::deserialize(deserializer)?.parse();
                    parsed.map_err(|error: $crate::Error| serde::de::Error::custom(error.message))
                } else {
                    <[u8; $len]>::deserialize(deserializer).map(Self)
                }
            }
        }

        impl schemars::JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({"type": "string", "pattern": format!("^[0-9a-f]{{{}}}$", 2 * $len)})
            }
        }
    };
}
pub(crate) use hex_id;

macro_rules! ordered_id {
    ($(#[$doc:meta])* $name:ident) => {
        hex_id!($(#[$doc])* $name, 16);

        impl $name {
            /// Makes an id that sorts by time, so that the ledger's indexes grow at one end.
            pub fn new(now: Timestamp, random: [u8; 10]) -> Self {
                let mut bytes = [0; 16];
                bytes[..6].copy_from_slice(&now.millis().to_be_bytes()[2..]);
                bytes[6..].copy_from_slice(&random);
                Self(bytes)
            }

            /// When its maker says that it was made.
            pub fn made_at(&self) -> Timestamp {
                self.0[..6].iter().fold(0, |millis, byte| millis << 8 | u64::from(*byte)).into()
            }
        }
    };
}

ordered_id!(
    /// Names one task, or one note.
    TaskId
);
ordered_id!(
    /// Names one mail of its sender.
    MailId
);
ordered_id!(
    /// Names an agent's work on one task.
    SessionId
);
hex_id!(
    /// A SHA-256 hash.
    Digest,
    32
);

impl Digest {
    /// Hashes a list of byte strings. Their boundaries are part of the hash.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        Self(hasher.finalize().into())
    }
}
