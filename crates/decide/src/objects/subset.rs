//! Comparing what we would apply with what the API server has made of it.

use serde_json::Value;

/// Whether `live` has everything that `wanted` sets. It may have more: defaults, and other people's fields.
pub(crate) fn is_subset(wanted: &Value, live: &Value) -> bool {
    field_is_subset("", wanted, live)
}

fn field_is_subset(field: &str, wanted: &Value, live: &Value) -> bool {
    match (wanted, live) {
        // The items of a list come without these two.
        (_, Value::Null) if ["apiVersion", "kind"].contains(&field) => true,
        (Value::Object(wanted), Value::Object(_)) => {
            wanted.iter().all(|(field, wanted)| field_is_subset(field, wanted, &live[field]))
        }
        (Value::Array(wanted), Value::Array(live)) => {
            let has_no_extra = live.len() == wanted.len() || field == "ownerReferences";
            has_no_extra && wanted.iter().all(|wanted| live.iter().any(|live| is_subset(wanted, live)))
        }
        _ => wanted == live,
    }
}
