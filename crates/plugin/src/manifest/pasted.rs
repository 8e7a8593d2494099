//! Manifests with more in them than YAML. Lines are emptied and never removed, so that errors name the right one.

const NO_BREAK_SPACE: char = '\u{a0}';

/// Only the release's objects, if `text` is what Helm prints for a dry run.
pub(super) fn without_helms_report(text: &str) -> Option<String> {
    let has_line = |start| text.lines().any(|line| line.starts_with(start));
    let mut is_manifest = false;
    let kept = text.lines().map(|line| match line.trim_end() {
        heading @ ("MANIFEST:" | "NOTES:") => {
            is_manifest = heading == "MANIFEST:";
            ""
        }
        _ if is_manifest => line,
        _ => "",
    });
    (has_line("REVISION: ") && has_line("MANIFEST:")).then(|| kept.flat_map(|line| [line, "\n"]).collect())
}

/// Whether lines are indented with no-break spaces, which YAML would take for the start of a key.
pub(super) fn has_false_indents(text: &str) -> bool {
    text.lines().any(|line| line.starts_with(NO_BREAK_SPACE))
}

/// Undoes what a chat, a web page or an editor does to YAML: code fences, `//` comments, no-break spaces and tabs.
pub(super) fn tidied(text: &str) -> String {
    // A tab is one level, as deep as those that the file indents with spaces.
    let indents = text.lines().map(|line| line.len() - line.trim_start_matches(' ').len());
    let level = " ".repeat(indents.filter(|width| *width > 0).min().unwrap_or(2).min(8));
    let tidy = |line: &str| {
        let content = line.trim_start_matches([' ', '\t', NO_BREAK_SPACE]);
        let indent = line.strip_suffix(content).unwrap_or_default().replace(NO_BREAK_SPACE, " ");
        let rest = indent.trim_start_matches('\t');
        let indent = level.repeat(indent.len() - rest.len()) + rest;
        match content.split_once(':') {
            _ if line.starts_with("```") || line.starts_with("//") => "\n".into(),
            Some((key, value)) if value.starts_with(NO_BREAK_SPACE) => {
                format!("{indent}{key}: {}\n", value.trim_start())
            }
            _ => format!("{indent}{content}\n"),
        }
    };
    text.lines().map(tidy).collect()
}
