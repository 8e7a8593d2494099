//! Writing renewed tokens to the kubeconfig. Many providers take a refresh token only once, so kubectl
//! would be locked out without the new one.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

pub(super) struct Change<'a> {
    pub(super) key: &'a str,
    pub(super) old: String,
    pub(super) new: &'a str,
}

/// As in kubectl, the request goes on even if a file cannot be written.
pub(super) fn save(kubeconfigs: &[PathBuf], changes: &[Change]) {
    for path in kubeconfigs {
        if let Err(error) = save_in(path, changes) {
            tracing::warn!("cannot save the renewed OIDC token in {}: {error}", path.display());
        }
    }
}

fn save_in(path: &Path, changes: &[Change]) -> io::Result<()> {
    let before = fs::read_to_string(path)?;
    let after = changes.iter().fold(before.clone(), |text, change| replaced(&text, change));
    if after == before {
        return Ok(());
    }
    // The lock that kubectl takes.
    let lock = path.with_added_extension("lock");
    File::create_new(&lock)?;
    // In place, which keeps the file's owner, mode and links.
    let written = fs::write(path, after);
    fs::remove_file(lock).and(written)
}

/// Replaces only the token, so that the file keeps its comments and its form, be that YAML or JSON.
fn replaced(text: &str, Change { key, old, new }: &Change) -> String {
    let needs_no_quotes =
        new.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.~+/=*!$:".contains(letter));
    if old.is_empty() || !needs_no_quotes {
        return text.into();
    }
    let mut result = String::new();
    for part in text.split_inclusive(old.as_str()) {
        let is_punctuation = |letter: char| letter.is_whitespace() || "\"':>|-".contains(letter);
        match part.strip_suffix(old.as_str()) {
            Some(before) if before.trim_end_matches(is_punctuation).ends_with(key) => {
                result.extend([before, new])
            }
            _ => result.push_str(part),
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_tokens_own_field_changes() {
        let change = |new| Change { key: "refresh-token", old: "abc".into(), new };
        let yaml = "# abc\nname: abc\nrefresh-token: abc\n";
        assert_eq!(replaced(yaml, &change("x.y")), "# abc\nname: abc\nrefresh-token: x.y\n");
        assert_eq!(replaced(r#"{"refresh-token":"abc"}"#, &change("x")), r#"{"refresh-token":"x"}"#);
        assert_eq!(replaced(yaml, &change("x\nexec: {}")), yaml);
    }
}
