//! The nodes that an NVIDIADriver selects, or why its selector cannot be used.

use gpu_driver_api::{FieldError, NvidiaDriver, Reason, keys};
use gpu_driver_model::Scheduling;
use gpu_driver_upgrade::{Wait, changes_in_upgrade};

use crate::store::Store;

/// Selecting on what the operator writes would move nodes back and forth.
fn is_reserved(key: &str, store: &Store) -> bool {
    let is_own =
        key == keys::OWNER || (key.starts_with("nvidia.com/gpu-driver") && key != keys::UPGRADE_SKIP);
    is_own || changes_in_upgrade(key) || store.labels_while_upgrading().contains(key)
}

pub(super) fn selection(driver: &NvidiaDriver, store: &Store) -> Result<Scheduling, Wait> {
    let name = driver.metadata.name.as_deref().unwrap_or_default();
    let spec = &driver.spec;
    let invalid = |field: &'static str| {
        move |error| Wait::new(Reason::ReconcileFailed, FieldError::new(field, error).to_string())
    };
    let conflict = |message: String| Wait::new(Reason::ConflictingNodeSelector, message);

    let by_labels =
        Scheduling::new(spec.node_selector.as_ref(), None).map_err(invalid("spec.nodeSelector"))?;
    let selects = Scheduling::new(spec.node_selector.as_ref(), spec.node_affinity.as_ref())
        .map_err(invalid("spec.nodeAffinity"))?;
    if let Some(key) = selects.keys().find(|key| is_reserved(key, store)) {
        return Err(conflict(format!(
            "NVIDIADriver {name:?} nodeSelector cannot use reserved label {key:?}; select on a label of your own"
        )));
    }
    if spec.default == Some(true) {
        if !by_labels.selector().is_empty() {
            return Err(conflict(format!(
                "default NVIDIADriver {name:?} cannot use nodeSelector; remove it, or unset spec.default"
            )));
        }
        check_is_oldest_default(name, store)?;
    }
    Ok(selects)
}

/// Of several default drivers, the oldest stays in force.
fn check_is_oldest_default(name: &str, store: &Store) -> Result<(), Wait> {
    let defaults = store.nvidia_drivers.iter().filter(|(_, other)| {
        other.object.spec.default == Some(true) && other.meta().deletion_timestamp.is_none()
    });
    match defaults.clone().min_by_key(|(name, other)| (&other.meta().creation_timestamp, *name)) {
        Some((oldest, _)) if oldest != name => {
            let names = defaults.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(" ");
            let message = format!(
                "multiple default NVIDIADrivers found: [{names}]; {oldest} is the oldest and stays in force, so unset spec.default here"
            );
            Err(Wait::new(Reason::ReconcileFailed, message))
        }
        _ => Ok(()),
    }
}
