//! The JavaScript that Rhizo itself runs in a sandbox.

/// Each file, by the one function that it defines.
///
/// The first three run before the snapshot. A pass compiles any other when it first needs it, since every pass pays for
/// the size of the snapshot.
const FILES: [(&str, &str); 9] = [
    ("installPrelude", include_str!("prelude.js")),
    ("installPending", include_str!("pending.js")),
    ("installLazy", include_str!("lazy.js")),
    ("installCollation", include_str!("collation.js")),
    ("installCrypto", include_str!("crypto.js")),
    ("installGlobals", include_str!("globals.js")),
    ("installHints", include_str!("hints.js")),
    ("installLocale", include_str!("locale.js")),
    ("installUrl", include_str!("url.js")),
];

/// An expression whose value is the function of this name.
pub(super) fn source(function: &str) -> Option<String> {
    let (_, file) = FILES.iter().find(|(name, _)| *name == function)?;
    Some(format!("(() => {{ \"use strict\"; {file}\nreturn {function}; }})()"))
}
