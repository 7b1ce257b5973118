//! Names of agents and nodes.

use std::{borrow::Borrow, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorCode, text::clip};

const MAX_LEN: usize = 64;
const OPERATOR: &str = "operator";

/// The name of an agent or a node: 1 to 64 ASCII letters, digits, `-` and `_`.
///
/// The narrow alphabet makes a name safe to show anywhere, and leaves `@` free for `name@node`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(extend("pattern" = "^[A-Za-z0-9_-]{1,64}$"))]
pub struct Name(String);

impl Name {
    /// The name that every node keeps for its operator.
    pub fn operator() -> Self {
        Self(OPERATOR.into())
    }

    /// The name of a node that was given none.
    pub fn local() -> Self {
        Self("local".into())
    }

    /// Whether this is the operator's name, in any letter case.
    pub fn is_operator(&self) -> bool {
        self.0.eq_ignore_ascii_case(OPERATOR)
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::try_from(text.to_owned()).map_err(|message| Error::new(ErrorCode::InvalidInput, message))
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if (1..=MAX_LEN).contains(&text.len()) && text.bytes().all(allowed) {
            return Ok(Self(text));
        }
        let shown = clip(&text, 80);
        Err(format!("{shown:?} is not a valid name: use 1 to {MAX_LEN} letters, digits, `-` or `_`"))
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
