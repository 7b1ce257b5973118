//! Git's settings as a command may read them.

use std::{fs, path::Path};

use super::plan::Rule;

/// The sections of git's config that it needs, and that hold no credential but in a URL.
const HARMLESS_SECTIONS: &str =
    "branch core diff extensions feature fetch gc index init lfs merge pack pull push remote safe submodule user";

/// Without these, each file that they filter shows as changed.
const HARMLESS_HEADERS: [&str; 2] = ["filter \"git-crypt\"]", "filter \"lfs\"]"];

/// Git needs its config, so a command reads it without whatever may be a credential.
pub(super) fn without_credentials(config: &Path) -> Rule {
    let is_small = fs::metadata(config).is_ok_and(|file| file.is_file() && file.len() < 1 << 20);
    let Some(text) = is_small.then(|| fs::read_to_string(config).ok()).flatten() else { return Rule::Hidden };
    let mut kept = String::new();
    let mut is_harmless = true;
    for line in text.split_inclusive('\n') {
        if let Some(header) = line.trim_start().strip_prefix('[') {
            let section = header.split([']', ' ', '.', '\t']).next().unwrap_or_default();
            is_harmless = HARMLESS_SECTIONS.split(' ').any(|harmless| harmless.eq_ignore_ascii_case(section))
                || HARMLESS_HEADERS.iter().any(|harmless| header.starts_with(harmless));
            // The settings under a header that is left out must not fall to the one before it.
            is_harmless &= !has_credential(line);
        }
        if is_harmless && !has_credential(line) {
            kept += line;
        }
    }
    if kept == text { Rule::Read } else { Rule::Replaced(kept) }
}

/// Whether a line has a URL with a password, a token or a query. The user's name for ssh is none of those.
pub(super) fn has_credential(line: &str) -> bool {
    let Some((scheme, rest)) = line.split_once("://") else { return false };
    let is_ssh_user =
        |(user, host): (&str, &str)| scheme.ends_with("ssh") && !user.contains(':') && !host.contains('@');
    line.contains('?') || line.contains('@') && !rest.split_once('@').is_some_and(is_ssh_user)
}

#[cfg(test)]
mod tests {
    use super::has_credential;

    #[test]
    fn only_a_url_that_may_hold_a_secret_counts_as_a_credential() {
        for url in [
            "ssh://git@example.com/a.git",
            "git+ssh://git@example.com:22/a",
            "git@example.com:a",
            "https://example.com/a",
        ] {
            assert!(!has_credential(&format!("url = {url}")), "{url}");
        }
        for url in ["https://token@example.com/a", "ssh://git:word@example.com/a", "https://example.com/a?key=1"] {
            assert!(has_credential(&format!("url = {url}")), "{url}");
        }
    }
}
