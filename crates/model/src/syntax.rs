//! What Kubernetes accepts as a name or label, and how outside text is made safe to show.

const MAX_LINE: usize = 400;

/// Whether `text` can be a label's value.
pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || is_name(text, 63, |c| c.is_ascii_alphanumeric(), "-_.")
}

/// Whether `text` can be the key of a label, annotation or taint.
pub fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').unwrap_or(("a", text));
    is_object_name(prefix) && !name.is_empty() && is_label_value(name)
}

/// Whether `text` can name a ConfigMap, a Secret or most other objects.
pub fn is_object_name(text: &str) -> bool {
    text.len() <= 253
        && text
            .split('.')
            .all(|part| is_name(part, 253, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-"))
}

/// Whether `text` is the name of an extended resource, or the start of one followed by `*`.
pub fn is_resource_pattern(text: &str) -> bool {
    let sample = text.strip_suffix('*').map_or_else(|| text.to_owned(), |start| format!("{start}x"));
    sample.contains('/') && is_label_key(&sample)
}

/// Whether `resource` is `pattern`, in which a final `*` matches any ending.
pub(crate) fn matches_resource(pattern: &str, resource: &str) -> bool {
    pattern.strip_suffix('*').map_or(resource == pattern, |start| resource.starts_with(start))
}

/// A switch as NVIDIA's programs read one. Empty text is off.
pub fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "" | "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

fn is_name(text: &str, longest: usize, edge: fn(char) -> bool, inner: &str) -> bool {
    text.len() <= longest
        && text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || inner.contains(c))
}

/// `text` as one short line without control characters, for a status, a log or a terminal.
pub fn one_line(text: &str) -> String {
    let words: Vec<_> =
        text.split(|c: char| c.is_control() || c.is_whitespace()).filter(|word| !word.is_empty()).collect();
    let mut line = words.join(" ");
    if line.len() > MAX_LINE {
        line.truncate(line.floor_char_boundary(MAX_LINE));
        line.push('…');
    }
    line
}
