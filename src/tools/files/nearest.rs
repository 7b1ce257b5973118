//! Where a file comes nearest to a text that it does not hold.

use rhizo_schemas::text::clip;

const MAX_SHOWN_LINES: usize = 30;
const MAX_LINE_BYTES: usize = 200;

/// Less alike than this, by the Sørensen–Dice coefficient, a line is no help.
const MIN_LIKENESS: f64 = 0.5;

/// What to tell a model whose edit has found no place.
pub(super) fn describe(file: &str, old: &str) -> String {
    let quote = |first: usize, count: usize| {
        let lines = file.lines().enumerate().skip(first).take(count.min(MAX_SHOWN_LINES));
        lines.map(|(place, line)| format!("\n{}\t{}", place + 1, clip(line, MAX_LINE_BYTES))).collect::<String>()
    };
    if let Some((first, count)) = without_white_space(file, old) {
        let found = quote(first, count);
        let has_tabs = file.lines().skip(first).take(count).any(|line| line.contains('\t'));
        let how = match (has_tabs, old.contains('\t')) {
            (true, false) => " (the file has tabs)",
            (false, true) => " (the file has spaces, and no tabs)",
            _ => "",
        };
        return format!("At line {} only white space differs{how}:{found}", first + 1);
    }
    match most_alike(file, old) {
        Some(first) => format!("The nearest place is at line {}:{}", first + 1, quote(first, old.lines().count())),
        None => "Nothing there is like it; read it again".into(),
    }
}

/// The index of the first line, and the number of lines, of a match that ignores white space.
fn without_white_space(file: &str, old: &str) -> Option<(usize, usize)> {
    let wanted: String = old.split_whitespace().collect();
    let mut squeezed = String::new();
    let mut line_ends = Vec::new();
    for line in file.lines() {
        squeezed.extend(line.split_whitespace());
        line_ends.push(squeezed.len());
    }
    let start = squeezed.find(&wanted).filter(|_| !wanted.is_empty())?;
    let first = line_ends.partition_point(|end| *end <= start);
    let last = line_ends.partition_point(|end| *end < start + wanted.len());
    Some((first, last + 1 - first))
}

/// The index of the line from which the file is most like the first lines of `old`.
fn most_alike(file: &str, old: &str) -> Option<usize> {
    let short = |line: &str| clip(line.trim(), MAX_LINE_BYTES).into_owned();
    let wanted: Vec<String> = old.lines().take(4).map(short).collect();
    let lines: Vec<String> = file.lines().map(short).collect();
    let length: usize = wanted.iter().map(String::len).sum();
    let mut best = (MIN_LIKENESS, None);
    for first in 0..lines.len() {
        // A line counts by its length, so that braces and blank lines decide nothing.
        let alike = wanted
            .iter()
            .zip(&lines[first..])
            .map(|(wanted, line)| strsim::sorensen_dice(wanted, line) * wanted.len() as f64);
        let likeness = alike.sum::<f64>() / length as f64;
        if likeness > best.0 {
            best = (likeness, Some(first));
        }
    }
    best.1
}

#[cfg(test)]
mod tests {
    use super::describe;

    const FILE: &str = "fn main() {\n\n\tlet total = price * count;\n\tprint(total);\n}\n";

    #[test]
    fn white_space_is_named_as_the_only_difference() {
        assert_eq!(
            describe(FILE, "    let total = price * count;\n    print(total);"),
            "At line 3 only white space differs (the file has tabs):\n3\t\tlet total = price * count;\n4\t\tprint(total);"
        );
    }

    #[test]
    fn a_near_line_is_quoted_and_a_far_one_is_not() {
        assert_eq!(
            describe(FILE, "let total = price * number;"),
            "The nearest place is at line 3:\n3\t\tlet total = price * count;"
        );
        assert!(describe(FILE, "import os").starts_with("Nothing"));
        assert!(describe(FILE, "  \n  ").starts_with("Nothing"));
    }
}
