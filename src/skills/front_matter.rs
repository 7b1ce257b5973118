//! The head of a `SKILL.md`, or of an agent in Markdown: YAML between two lines of dashes.

use std::collections::BTreeMap;

use yaml_rust2::{Event, parser::Parser};

const MAX_BYTES: usize = 16 * 1024;

/// Its keys, each with its text or with its list's texts between commas, and the body after it.
pub(crate) fn split(text: &str) -> Result<(BTreeMap<String, String>, &str), String> {
    let mut lines = text.trim_start().split_inclusive('\n');
    let opening = lines.next().filter(|line| line.trim_end() == "---").ok_or("it must start with a line of `---`")?;
    let head: String = lines.clone().take_while(|line| !["---", "..."].contains(&line.trim_end())).collect();
    let closing = lines.nth(head.lines().count()).ok_or("its front matter has no closing line of `---`")?;
    if head.len() > MAX_BYTES {
        return Err("its front matter is over 16 KiB".into());
    }
    // Text that was pasted from a web page has no-break spaces, which YAML takes for letters.
    let yaml = head.replace('\u{a0}', " ");
    let keys = scalars(&quoted(&yaml)).or_else(|_| scalars(&yaml))?;
    Ok((keys, text.trim_start()[opening.len() + head.len() + closing.len()..].trim()))
}

/// Read as events, so that no alias is ever expanded.
fn scalars(yaml: &str) -> Result<BTreeMap<String, String>, String> {
    let mut parser = Parser::new_from_str(yaml);
    let mut depth = 0;
    let mut items = Vec::new();
    loop {
        let (event, _) = parser
            .next_token()
            .map_err(|error| format!("line {} is not YAML: {}", error.marker().line() + 1, error.info()))?;
        match event {
            Event::StreamEnd => break,
            Event::Scalar(text, ..) if depth == 1 => items.push(Some(text)),
            Event::Scalar(text, ..) if depth == 2 => {
                if let Some(Some(list)) = items.last_mut() {
                    *list += &format!("{}{text}", if list.is_empty() { "" } else { ", " });
                }
            }
            Event::Alias(_) if depth == 1 => items.push(None),
            Event::MappingStart(..) | Event::SequenceStart(..) => {
                if depth == 1 {
                    items.push(Some(String::new()));
                }
                depth += 1;
            }
            Event::MappingEnd | Event::SequenceEnd => depth -= 1,
            _ => {}
        }
    }
    Ok(items.as_chunks().0.iter().filter_map(|[key, value]| key.clone().zip(value.clone())).collect())
}

/// People write `description: Use when: issue #12`, which YAML refuses or cuts short. As a folded block it is whole.
fn quoted(yaml: &str) -> String {
    let fold = |line: &str| match line.split_once(": ").map(|(key, value)| (key, value.trim())) {
        Some((key, value))
            if key == "description" && !value.is_empty() && !value.starts_with(['"', '\'', '>', '|']) =>
        {
            format!("{key}: >-\n {value}\n")
        }
        _ => format!("{line}\n"),
    };
    yaml.lines().map(fold).collect()
}
