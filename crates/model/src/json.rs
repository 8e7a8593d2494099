//! Reading the API server's JSON, including what Kubernetes stores and Rust's types cannot hold.
//!
//! Any tenant can store such a value, so it must not keep the rest of a list from being read.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::de::{DeserializeOwned, Error};
use serde_json::Value;
use serde_json::value::RawValue;

/// serde_json stops at 128 levels, and Kubernetes at 10,000. No field that is acted on comes near either.
const DEEPEST: usize = 100;
const EARLIEST_DATE: &str = "0001-01-01T00:00:00Z";
const LATEST_DATE: &str = "9999-01-01T00:00:00Z";

/// Reads an object. If that fails as it stands, it is read:
///
/// 1. with [dates in range](bring_dates_into_range), and without nulls, numbers beyond a float, broken text
///    and whatever is nested more than 100 deep;
/// 2. without its status as well. That errs on the safe side: a pod has then neither finished nor become
///    ready, a disruption budget allows nothing, and a claim may be for a GPU.
///
/// The error, if even that fails, names the object.
pub fn read<T: DeserializeOwned>(json: &str) -> Result<T, serde_json::Error> {
    if let Ok(object) = serde_json::from_str(json) {
        return Ok(object);
    }
    let mut object = salvage(serde_json::from_str(json)?, 0).unwrap_or_default();
    bring_dates_into_range(&mut object);
    // Through text, because reading from a `Value` would put a second parser for each type into the program.
    if let Ok(object) = serde_json::from_str(&object.to_string()) {
        return Ok(object);
    }
    if let Some(members) = object.as_object_mut() {
        members.remove("status");
    }
    serde_json::from_str(&object.to_string()).map_err(|error| naming(&object, error))
}

fn naming(object: &Value, error: serde_json::Error) -> serde_json::Error {
    let path = ["namespace", "name"].map(|field| object["metadata"][field].as_str());
    let path: Vec<_> = path.into_iter().flatten().collect();
    if path.is_empty() { error } else { Error::custom(format!("{}: {error}", path.join("/"))) }
}

/// As much of `raw` as a [`Value`] can hold.
fn salvage(raw: &RawValue, depth: usize) -> Option<Value> {
    let json = raw.get();
    match json.as_bytes().first()? {
        _ if depth > DEEPEST => None,
        b'{' => {
            let members: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
            Some(members.into_iter().filter_map(|(key, raw)| Some((key, salvage(raw, depth + 1)?))).collect())
        }
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
            Some(items.into_iter().filter_map(|raw| salvage(raw, depth + 1)).collect())
        }
        _ => serde_json::from_str(json).ok().filter(|value: &Value| !value.is_null()),
    }
}

/// Moves each date of an object that is out of range, such as 9999-12-31, to the start of the year 9999 or 1.
/// Users' own text stays as it is, and so do taints, which are written back.
pub fn bring_dates_into_range(object: &mut Value) {
    move_dates(object, false);
}

fn move_dates(value: &mut Value, holds_dates: bool) {
    match value {
        Value::Object(members) => {
            for (key, member) in
                members.iter_mut().filter(|(key, _)| !matches!(key.as_str(), "annotations" | "data"))
            {
                // Outside metadata and status, only a Lease has dates.
                let starts_dates =
                    matches!(key.as_str(), "metadata" | "status" | "acquireTime" | "renewTime");
                move_dates(member, holds_dates || starts_dates);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| move_dates(item, holds_dates)),
        Value::String(text) if holds_dates && is_far_date(text) => {
            *text = if text.starts_with('-') { EARLIEST_DATE } else { LATEST_DATE }.into();
        }
        _ => {}
    }
}

/// A time zone can push a date into the year 10000 or -1, which Go then writes as such.
fn is_far_date(text: &str) -> bool {
    let is_extreme = ["9999-12-3", "10000-01-0", "-0001-12-3"].iter().any(|start| text.starts_with(start));
    is_extreme && text.parse::<Timestamp>().is_err()
}
