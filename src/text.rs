//! Showing a person what agents and files have said. Such text must never act on a terminal.
//!
//! ```
//! assert_eq!(rhizo::text::one_line("done\n\u{1b}[2J"), "done \\u{1b}[2J");
//! ```

pub use rhizo_schemas::text::{clip, suggest};

/// Whether a terminal would act on a character: it is a control character, or one that reorders text.
pub fn is_active(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Shows as escapes whatever a terminal would act on, except line breaks and tabs.
pub fn harmless(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        match character {
            '\n' | '\t' => shown.push(character),
            _ if is_active(character) => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

/// Puts text on one line, and makes it [harmless].
pub fn one_line(text: &str) -> String {
    harmless(&text.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Counts things in words: `1 task`, `2 tasks`.
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    match number.into() {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// Escapes every character that is invisible or that acts on a terminal, line breaks too.
pub fn visible(text: &str) -> String {
    text.chars().map(|c| if is_plain(c) { c.to_string() } else { c.escape_default().to_string() }).collect()
}

fn is_plain(character: char) -> bool {
    matches!(character, '\\' | '\'' | '"') || character.escape_debug().len() == 1
}

/// Writes a command's words as a shell would need them. A word with a character that cannot be seen is in `$'…'`, where a backslash is doubled.
pub fn quoted(words: &[String]) -> String {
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
