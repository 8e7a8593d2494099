//! Keeping a local copy of what a watch reports.

use std::collections::BTreeMap;

use crate::{Claim, Claims, Named};

/// What a watch has seen.
#[derive(Clone, Debug)]
pub enum Update<T> {
    /// Every object that exists.
    Listed(Vec<T>),
    /// An object was created or changed.
    Applied(T),
    /// An object was deleted.
    Deleted(T),
}

impl<T> Update<T> {
    /// Brings a local copy up to date.
    pub fn fold_into(self, mirror: &mut impl Mirror<T>) {
        match self {
            Self::Listed(all) => mirror.replace_all(all),
            Self::Applied(object) => mirror.put(object),
            Self::Deleted(object) => mirror.delete(&object),
        }
    }

    /// Whether it adds or deletes an object, or replaces one with a copy that is not the `same`. A new
    /// list always counts as a change.
    pub fn changes(&self, mirror: &impl Mirror<T>, same: impl Fn(&T, &T) -> bool) -> bool {
        match self {
            Self::Listed(_) => true,
            Self::Applied(object) => !mirror.copy_of(object).is_some_and(|known| same(known, object)),
            Self::Deleted(object) => mirror.copy_of(object).is_some(),
        }
    }

    /// The same update, as if objects that are not `wanted` did not exist.
    #[must_use]
    pub fn only(self, wanted: impl Fn(&T) -> bool) -> Self {
        match self {
            Self::Listed(all) => Self::Listed(all.into_iter().filter(wanted).collect()),
            Self::Applied(object) if !wanted(&object) => Self::Deleted(object),
            other => other,
        }
    }
}

/// A local copy of the objects that one watch reports. See [`Update::fold_into`].
pub trait Mirror<T> {
    /// The copy that it has of this object.
    fn copy_of(&self, object: &T) -> Option<&T>;
    /// Adds or replaces an object.
    fn put(&mut self, object: T);
    /// Forgets an object.
    fn delete(&mut self, object: &T);
    /// Holds these objects from now on, and no other.
    fn replace_all(&mut self, all: Vec<T>);
}

/// By name, for a watch of one namespace or of a kind that has none.
impl<T: Named> Mirror<T> for BTreeMap<String, T> {
    fn copy_of(&self, object: &T) -> Option<&T> {
        self.get(object.key().1)
    }

    fn put(&mut self, object: T) {
        self.insert(object.key().1.into(), object);
    }

    fn delete(&mut self, object: &T) {
        self.remove(object.key().1);
    }

    fn replace_all(&mut self, all: Vec<T>) {
        *self = all.into_iter().map(|object| (object.key().1.into(), object)).collect();
    }
}

/// Sorted by namespace and name.
impl<T: Named> Mirror<T> for Vec<T> {
    fn copy_of(&self, object: &T) -> Option<&T> {
        self.get(position(self, object).ok()?)
    }

    fn put(&mut self, object: T) {
        match position(self, &object) {
            Ok(index) => self[index] = object,
            Err(index) => self.insert(index, object),
        }
    }

    fn delete(&mut self, object: &T) {
        if let Ok(index) = position(self, object) {
            self.remove(index);
        }
    }

    fn replace_all(&mut self, all: Vec<T>) {
        *self = all;
        self.sort_by(|one, other| one.key().cmp(&other.key()));
    }
}

fn position<T: Named>(sorted: &[T], object: &T) -> Result<usize, usize> {
    sorted.binary_search_by(|known| known.key().cmp(&object.key()))
}

/// For a watch of one object, by its name.
impl<T> Mirror<T> for Option<T> {
    fn copy_of(&self, _: &T) -> Option<&T> {
        self.as_ref()
    }

    fn put(&mut self, object: T) {
        *self = Some(object);
    }

    fn delete(&mut self, _: &T) {
        *self = None;
    }

    fn replace_all(&mut self, all: Vec<T>) {
        *self = all.into_iter().next();
    }
}

impl Mirror<Claim> for Claims {
    fn copy_of(&self, claim: &Claim) -> Option<&Claim> {
        self.get(&claim.namespace, &claim.name)
    }

    fn put(&mut self, claim: Claim) {
        self.insert(claim);
    }

    fn delete(&mut self, claim: &Claim) {
        self.remove(&claim.namespace, &claim.name);
    }

    fn replace_all(&mut self, all: Vec<Claim>) {
        *self = all.into_iter().collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(namespace: &str, name: &str, allocated: bool) -> Claim {
        Claim { namespace: namespace.into(), name: name.into(), allocated, ..Claim::default() }
    }

    #[test]
    fn a_list_keeps_objects_of_one_name_apart_by_namespace() {
        let mut list = vec![claim("gone", "gpu", false)];
        Update::Listed(vec![claim("c", "gpu", false), claim("a", "gpu", false)]).fold_into(&mut list);
        Update::Applied(claim("b", "gpu", false)).fold_into(&mut list);
        Update::Applied(claim("c", "gpu", true)).fold_into(&mut list);
        Update::Deleted(claim("a", "gpu", true)).fold_into(&mut list);
        assert_eq!(list, [claim("b", "gpu", false), claim("c", "gpu", true)]);
    }

    #[test]
    fn a_repeat_and_an_unknown_deletion_change_nothing() {
        let map = BTreeMap::from([("gpu".to_owned(), claim("", "gpu", false))]);
        let changes = |update: Update<Claim>| update.changes(&map, Claim::eq);
        assert!(!changes(Update::Applied(claim("", "gpu", false))));
        assert!(!changes(Update::Deleted(claim("", "other", false))));
        assert!(changes(Update::Applied(claim("", "gpu", true))));
        assert!(changes(Update::Applied(claim("", "gpu", false)).only(|claim| claim.allocated)));
    }
}
