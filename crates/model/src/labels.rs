use std::fmt;

use serde::de::{Deserialize, DeserializeSeed, Deserializer, MapAccess, Visitor};

/// A read-only map of labels or annotations, packed into two allocations.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Labels {
    text: Box<str>,
    /// Ordered by key length, then key: real keys share long prefixes, and lengths compare faster.
    spans: Box<[Span]>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Span {
    start: u32,
    key_end: u32,
    end: u32,
}

impl Span {
    fn key(self, text: &str) -> &str {
        text.get(self.start as usize..self.key_end as usize).unwrap_or_default()
    }

    fn value(self, text: &str) -> &str {
        text.get(self.key_end as usize..self.end as usize).unwrap_or_default()
    }
}

impl Labels {
    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        let order = |span: &Span| {
            let range = span.start as usize..span.key_end as usize;
            // Sliced as bytes: slicing a `str` reads it to check character boundaries, which costs a cache
            // miss.
            range
                .len()
                .cmp(&key.len())
                .then_with(|| self.text.as_bytes().get(range).cmp(&Some(key.as_bytes())))
        };
        let index = self.spans.binary_search_by(order).ok()?;
        Some(self.spans[index].value(&self.text))
    }

    /// Whether `key` is present.
    pub fn contains(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// Whether `key` has the value `true`.
    pub fn is_true(&self, key: &str) -> bool {
        self.get(key) == Some("true")
    }

    /// Every key with its value, in a stable order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.spans.iter().map(|span| (span.key(&self.text), span.value(&self.text)))
    }

    /// A copy with `key` set, or removed if `value` is `None`.
    #[must_use]
    pub fn with(&self, key: &str, value: Option<&str>) -> Self {
        if self.get(key) == value {
            return self.clone();
        }
        self.iter().filter(|(other, _)| *other != key).chain(value.map(|value| (key, value))).collect()
    }

    /// Packs entries in order, so that equal maps are equal values. The last of a repeated key wins.
    fn pack(mut entries: Vec<(&str, &str)>) -> Self {
        entries.reverse();
        entries.sort_by_key(|(key, _)| (key.len(), *key));
        entries.dedup_by_key(|(key, _)| *key);
        let mut text =
            String::with_capacity(entries.iter().map(|(key, value)| key.len() + value.len()).sum());
        let mut append = |part: &str| {
            text.push_str(part);
            text.len() as u32
        };
        let spans = entries.iter().map(|(key, value)| Span {
            start: append(""),
            key_end: append(key),
            end: append(value),
        });
        Self { spans: spans.collect(), text: text.into() }
    }
}

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let entries: Vec<_> = entries.into_iter().collect();
        Self::pack(entries.iter().map(|(key, value)| (key.as_ref(), value.as_ref())).collect())
    }
}

impl fmt::Debug for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries)
    }
}

struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = Labels;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of strings")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Labels, A::Error> {
        let (mut text, mut spans, mut start) = (String::new(), Vec::new(), 0);
        while let Some(key_end) = map.next_key_seed(Append(&mut text))? {
            let end = map.next_value_seed(Append(&mut text))?;
            spans.push(Span { start, key_end, end });
            start = end;
        }
        Ok(Labels::pack(spans.iter().map(|span| (span.key(&text), span.value(&text))).collect()))
    }
}

/// Reads a string onto the end of a buffer, and gives the new length.
struct Append<'a>(&'a mut String);

impl<'de> DeserializeSeed<'de> for Append<'_> {
    type Value = u32;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<u32, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for Append<'_> {
    type Value = u32;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<u32, E> {
        self.0.push_str(text);
        Ok(self.0.len() as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_maps_are_equal_whatever_their_order() {
        let parsed: Labels = serde_json::from_str(r#"{"bb": "é\n", "a": "", "ab": "2"}"#).unwrap();
        assert_eq!(parsed, Labels::from_iter([("ab", "1"), ("a", ""), ("bb", "é\n"), ("ab", "2")]));
        assert_eq!(
            ["a", "ab", "bb", "b"].map(|key| parsed.get(key)),
            [Some(""), Some("2"), Some("é\n"), None]
        );
        assert_eq!(parsed.with("ab", None).with("c", Some("3")).iter().count(), 3);
    }
}
