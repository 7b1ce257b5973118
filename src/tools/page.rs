//! Bytes as text that fits a call's result.

/// As much text as fits so many bytes of JSON.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Page {
    pub(crate) text: String,
    /// The bytes that it stands for.
    pub(crate) used: usize,
    /// Whether some of them were not UTF-8.
    pub(crate) lossy: bool,
}

impl Page {
    /// With `more` to come, a character that is cut in two is left for the next page.
    pub(crate) fn decode(bytes: &[u8], more: bool, mut room: usize) -> Self {
        let mut page = Self::default();
        let surely_fits = bytes.len() * 6 <= room;
        for chunk in bytes.utf8_chunks() {
            let overflows = |&(_, character): &(usize, char)| {
                room.checked_sub(json_width(character)).map(|left| room = left).is_none()
            };
            let cut = if surely_fits { None } else { chunk.valid().char_indices().find(overflows) };
            let valid = &chunk.valid()[..cut.map_or(chunk.valid().len(), |(at, _)| at)];
            page.text += valid;
            page.used += valid.len();
            let invalid = chunk.invalid().len();
            if cut.is_some() || invalid == 0 || room < 3 || more && page.used + invalid == bytes.len() {
                break;
            }
            page.text.push(char::REPLACEMENT_CHARACTER);
            page.used += invalid;
            page.lossy = true;
            room -= 3;
        }
        page
    }
}

/// How many bytes a character takes inside a JSON string.
pub(super) fn json_width(character: char) -> usize {
    match character {
        '"' | '\\' | '\n' | '\r' | '\t' => 2,
        ..' ' => 6,
        _ => character.len_utf8(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_page_ends_between_characters() {
        assert_eq!(
            Page::decode(&"aaa€".as_bytes()[..4], true, 100),
            Page { text: "aaa".into(), used: 3, lossy: false }
        );
    }

    #[test]
    fn bytes_that_are_not_text_are_marked() {
        assert_eq!(
            Page::decode(b"a\xffb\xe2", false, 100),
            Page { text: "a\u{fffd}b\u{fffd}".into(), used: 4, lossy: true }
        );
    }

    #[test]
    fn a_page_fits_a_result_however_it_is_escaped() {
        for byte in [0, b'"', 0xff] {
            let page = Page::decode(&vec![byte; 1000], false, 1000);
            assert!(page.used > 0 && json!(page.text).to_string().len() <= 1002, "{byte}");
        }
    }
}
