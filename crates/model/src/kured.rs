//! kured's lock: an annotation on its DaemonSet, with a place for each node that it may reboot at once.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

/// No node can have this name. kured would take a place under a node's name for its own.
const OWN_ID: &str = "nvidia.com/gpu-driver-operator";
/// So kured goes on if the operator is removed while it holds the lock.
const OWN_TTL: SignedDuration = SignedDuration::from_hours(1);
/// An annotation has room for this many.
const MOST_PLACES: usize = 500;

/// kured's lock, and who holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct KuredLock {
    /// The key of the annotation.
    pub key: String,
    places: usize,
    holders: Vec<Value>,
}

/// kured reads the key in any case, and people who lock by hand rely on that.
fn id(holder: &Value) -> &str {
    let mut fields = holder.as_object().into_iter().flatten();
    fields
        .find(|(key, _)| key.eq_ignore_ascii_case("nodeID"))
        .and_then(|(_, it)| it.as_str())
        .unwrap_or_default()
}

fn created(holder: &Value) -> Option<Timestamp> {
    holder["created"].as_str()?.parse().ok()
}

impl KuredLock {
    pub(crate) fn read(key: &str, places: usize, text: Option<&str>) -> Self {
        let lock: Value = text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let mut holders = lock["locks"].as_array().cloned().unwrap_or_else(|| vec![lock]);
        holders.retain(|holder| !id(holder).is_empty());
        Self { key: key.into(), places: places.clamp(1, MOST_PLACES), holders }
    }

    fn others(&self) -> impl Iterator<Item = &Value> {
        self.holders.iter().filter(|holder| id(holder) != OWN_ID)
    }

    /// The nodes that kured is rebooting, each with when it began.
    pub fn nodes(&self) -> impl Iterator<Item = (&str, Option<Timestamp>)> {
        self.others().map(|holder| (id(holder), created(holder)))
    }

    /// Whether kured has every place.
    pub fn is_full(&self) -> bool {
        self.others().count() >= self.places
    }

    /// When the operator's places should be renewed. `None` unless it has all that kured has not.
    pub fn renewal(&self) -> Option<Timestamp> {
        let own = self.holders.iter().find(|holder| id(holder) == OWN_ID)?;
        created(own).filter(|_| self.holders.len() >= self.places)?.checked_add(OWN_TTL / 2).ok()
    }

    /// Whether the operator has a place.
    pub fn is_held(&self) -> bool {
        self.others().count() < self.holders.len()
    }

    /// The annotation with every free place taken. kured reads the list or the single lock, by its `--concurrency`.
    pub fn taken(&self, now: Timestamp) -> String {
        let ttl = u64::try_from(OWN_TTL.as_nanos()).unwrap_or_default();
        let mut lock = json!({"nodeID": OWN_ID, "created": now.to_string(), "TTL": ttl});
        let locks: Vec<_> =
            self.others().chain(std::iter::repeat(&lock)).take(self.places).cloned().collect();
        (lock["maxOwners"], lock["locks"]) = (json!(self.places), json!(locks));
        lock.to_string()
    }

    /// The annotation without the operator's places.
    pub fn released(&self) -> Option<String> {
        let others: Vec<_> = self.others().collect();
        (!others.is_empty()).then(|| json!({"maxOwners": self.places, "locks": others}).to_string())
    }
}
