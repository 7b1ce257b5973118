//! Wording that error messages share.

use std::borrow::Cow;

/// Cuts `text` to at most `max_bytes`, between characters, and marks a cut with `…`.
pub fn clip(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let end = text.floor_char_boundary(max_bytes.saturating_sub('…'.len_utf8()));
    format!("{}…", &text[..end]).into()
}

/// Cuts the middle out of a `text` that is over `max_bytes`, and says there how much is missing.
pub fn elide(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let mark = |cut: usize| format!("\n[{cut} bytes are cut here]\n");
    let kept = max_bytes.saturating_sub(mark(text.len()).len());
    let start = text.floor_char_boundary(kept / 2);
    let end = text.ceil_char_boundary(text.len() - kept / 2);
    format!("{}{}{}", &text[..start], mark(end - start), &text[end..]).into()
}

/// Offers the known name nearest to a mistyped one, and lists the first few: a sentence's tail.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LISTED: usize = 20;
    let known: Vec<&str> = known.into_iter().collect();
    if known.is_empty() {
        return "there are none".into();
    }
    let mut list = known[..known.len().min(LISTED)].join(", ");
    if known.len() > LISTED {
        list += &format!(" and {} more", known.len() - LISTED);
    }
    match nearest(typed, known) {
        Some(name) => format!("did you mean `{name}`? Valid names: {list}"),
        None => format!("valid names: {list}"),
    }
}

/// The known name that a mistyped one is most like, if any is close.
pub(crate) fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = clip(typed, 128).to_lowercase();
    let distances = known.into_iter().map(|name| (strsim::damerau_levenshtein(&typed, &name.to_lowercase()), name));
    let (distance, name) = distances.min()?;
    (distance <= 1 + typed.len() / 3).then_some(name)
}

/// Drops a byte-order mark and turns CRLF and CR into LF, so that typed files read alike on every system.
pub fn normalise(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clip_never_splits_a_character() {
        assert_eq!(clip("aaa€€", 8), "aaa…");
        assert_eq!(clip("aaa€", 6), "aaa€");
    }

    #[test]
    fn elide_keeps_both_ends_and_counts_the_rest() {
        let text = format!("ab{}yz", "€".repeat(100));
        assert_eq!(elide(&text, 40), "ab€\n[294 bytes are cut here]\n€yz");
    }

    #[test]
    fn only_a_near_name_is_suggested() {
        assert_eq!(suggest("testr", ["lead", "tester"]), "did you mean `tester`? Valid names: lead, tester");
        assert_eq!(suggest("zzzzzz", ["lead"]), "valid names: lead");
    }
}
