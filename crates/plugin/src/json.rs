//! Editing JSON that a user wrote, and that may have any shape. A path is keys with dots between them.

use serde_json::{Value, json};

/// A JSON merge patch.
pub(crate) fn merge(target: &mut Value, changes: Value) {
    let Value::Object(changes) = changes else { return *target = changes };
    let mut members = if let Value::Object(members) = target.take() { members } else { Default::default() };
    for (key, change) in changes {
        match change {
            Value::Null => _ = members.remove(&key),
            change => merge(members.entry(key).or_insert(Value::Null), change),
        }
    }
    *target = members.into();
}

/// A copy, or an empty map in place of anything else.
pub(crate) fn as_map(values: &Value) -> Value {
    Some(values).filter(|it| it.is_object()).cloned().unwrap_or(json!({}))
}

/// Null if there is nothing.
pub(crate) fn at<'a>(value: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(value, |inner, key| &inner[key])
}

/// Replaces what is there, and whatever is in the way. Null removes it.
pub(crate) fn put(target: &mut Value, path: &str, value: Value) {
    if value.is_null() {
        remove(target, path);
        return;
    }
    let place = path.split('.').fold(target, |inner, key| {
        if !inner.is_object() {
            *inner = Value::Null;
        }
        &mut inner[key]
    });
    *place = value;
}

/// Gives what was there, or null.
pub(crate) fn remove(target: &mut Value, path: &str) -> Value {
    let mut keys = path.split('.');
    let last = keys.next_back().unwrap_or_default();
    let parent = keys.try_fold(target, |inner, key| inner.get_mut(key));
    parent.and_then(|it| it.as_object_mut()?.remove(last)).unwrap_or_default()
}

/// Everything that is not a map, with the keys that lead to it.
pub(crate) fn leaves(value: &Value) -> Vec<(Vec<&str>, &Value)> {
    let Some(members) = value.as_object() else { return vec![(Vec::new(), value)] };
    let below = members.iter().flat_map(|(key, member)| {
        leaves(member).into_iter().map(|(keys, leaf)| ([vec![key.as_str()], keys].concat(), leaf))
    });
    below.collect()
}
