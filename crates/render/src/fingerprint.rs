use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

/// Sixteen hex digits that identify a value.
///
/// Members of objects that are null, false or empty do not count, so a later release can add a field
/// without changing the fingerprint of anything that does not use it.
pub fn fingerprint(value: &impl Serialize) -> String {
    let mut text = Vec::with_capacity(4096);
    canonical(&serde_json::to_value(value).unwrap_or_default(), &mut text);
    Sha256::digest(text).iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_unset),
        _ => false,
    }
}

fn canonical(value: &Value, text: &mut Vec<u8>) {
    match value {
        Value::Array(items) => {
            text.push(b'[');
            items.iter().for_each(|item| canonical(item, text));
            text.push(b']');
        }
        Value::Object(members) => {
            // Sorted here, because another crate can switch serde_json to insertion order.
            let mut members: Vec<_> = members.iter().filter(|(_, value)| !is_unset(value)).collect();
            members.sort_by_key(|(key, _)| *key);
            text.push(b'{');
            for (key, value) in members {
                write(key, b':', text);
                canonical(value, text);
            }
            text.push(b'}');
        }
        plain => write(plain, b',', text),
    }
}

fn write(plain: &impl Serialize, separator: u8, text: &mut Vec<u8>) {
    // Neither a string nor a number can fail to be written to memory.
    serde_json::to_writer(&mut *text, plain).ok();
    text.push(separator);
}
