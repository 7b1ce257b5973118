//! Finding programs, and showing a command to a person.

use std::{
    env,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::disk::real_path;

/// The absolute folders of `PATH`.
pub(crate) fn folders() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).filter(|folder| folder.is_absolute()).collect()
}

/// The first program of this name in the folders of `PATH` that are `usable`.
pub(crate) fn on_path(name: &str, usable: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    folders().into_iter().filter(|folder| usable(folder)).map(|folder| folder.join(name)).find(runs)
}

/// The value that a command has been given for a variable.
pub(super) fn variable_of(command: &tokio::process::Command, name: &str) -> Option<std::ffi::OsString> {
    command.as_std().get_envs().find(|(key, _)| *key == name)?.1.map(Into::into)
}

/// Whether a path is in this real folder, by its name or by where any part of it leads.
pub(crate) fn is_inside(path: &Path, folder: &Path) -> bool {
    path.ancestors().any(|part| real_path(part).starts_with(folder))
}

/// Models write for bash.
pub(super) fn shell() -> &'static str {
    if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }
}

/// Text in which nothing is invisible, and nothing acts on a terminal.
pub(crate) fn visible(text: &str) -> String {
    text.chars().map(|c| if is_plain(c) { c.to_string() } else { c.escape_default().to_string() }).collect()
}

fn is_plain(character: char) -> bool {
    matches!(character, '\\' | '\'' | '"') || character.escape_debug().len() == 1
}

/// Words as a shell would need them. One with a character that cannot be seen is in `$'…'`, where a backslash is doubled.
pub(crate) fn quoted(words: &[String]) -> String {
    let word = |word: &String| match shlex::try_quote(word) {
        Ok(quoted) if word.chars().all(is_plain) => quoted.into_owned(),
        _ => format!("$'{}'", visible(&word.replace('\\', "\\\\").replace('\'', "\\'"))),
    };
    words.iter().map(word).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_two_commands_look_alike() {
        let words = ["rm", "a b", "a\nb", "a\\nb", "\u{1b}[2K\\'", "x\u{202e}y\u{200b}", "é"].map(String::from);
        assert_eq!(super::quoted(&words), r#"rm 'a b' $'a\nb' "a\\nb" $'\u{1b}[2K\\\'' $'x\u{202e}y\u{200b}' 'é'"#);
    }
}
