//! Values that are cheap to copy, hash and compare, since a search holds millions of similar worlds.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

pub(crate) fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// An immutable value that is known by its 64-bit digest, as the model checker knows states.
pub struct Shared<T>(Arc<T>, u64);

impl<T> Shared<T> {
    /// For a value that cannot be hashed, but is identified by `identity`.
    pub(crate) fn known_by(identity: u64, value: T) -> Self {
        Self(Arc::new(value), identity)
    }
}

impl<T: Hash> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        Self::known_by(digest(&value), value)
    }
}

impl<T: Default + Hash> Default for Shared<T> {
    fn default() -> Self {
        T::default().into()
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1)
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.1);
    }
}

impl<T> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        self.1 == other.1
    }
}

impl<T: fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Something that a [`Table`] can hold.
pub(crate) trait Row {
    fn key(&self) -> &str;
}

/// Rows in the order of their keys.
pub(crate) struct Table<T>(Shared<Vec<Shared<T>>>);

impl<T: Row> Table<T> {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Shared<T>> + Clone {
        self.0.iter()
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Shared<T>> {
        self.iter().find(|row| row.key() == key)
    }

    /// Stores the row, or removes the one with its key.
    pub(crate) fn put(&mut self, row: &Shared<T>, exists: bool) {
        let mut rows = self.0.to_vec();
        rows.retain(|other| other.key() != row.key());
        if exists {
            rows.insert(rows.partition_point(|other| other.key() < row.key()), row.clone());
        }
        self.0 = rows.into();
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new().into())
    }
}

impl<T> Clone for Table<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Hash for Table<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

impl<T> PartialEq for Table<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}
