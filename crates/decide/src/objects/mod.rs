//! From bundles and the objects that exist to writes: create, repair, remove.
//!
//! Nothing here knows a driver or a component. Give each [`Bundle`] to one [`Reconciler`], which
//! answers with the write for its DaemonSet, and in the end with those for all companions.

mod companions;
pub(crate) mod ownership;
mod subset;

use gpu_driver_render::{Bundle, Companion};
use k8s_openapi::api::apps::v1::DaemonSet;

use self::companions::WantedCompanions;
pub(crate) use self::companions::{CompanionWrites, Owner, owner_uids, serves_all_drivers};
pub(crate) use self::subset::is_subset;
use crate::decision::{Target, Write};
use crate::store::Store;

pub(crate) struct Reconciler<'a> {
    store: &'a Store,
    companions: WantedCompanions,
}

impl<'a> Reconciler<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self { store, companions: WantedCompanions::default() }
    }

    /// Takes in a bundle. Returns the DaemonSet to create or replace, unless the live one is right.
    pub(crate) fn add(&mut self, mut bundle: Bundle) -> Option<Box<DaemonSet>> {
        self.add_companions(std::mem::take(&mut bundle.companions));
        let live = self.store.daemon_set(bundle.name());
        bundle.into_daemon_set_write(live).map(Box::new)
    }

    /// Takes in the companions of a DaemonSet that is to stay as it is.
    pub(crate) fn add_companions(&mut self, companions: Vec<Companion>) {
        companions.into_iter().for_each(|companion| self.companions.add(companion));
    }

    /// The writes that create and repair the companions of all bundles, and remove those of `owners` that
    /// no bundle has any more.
    pub(crate) fn finish(self, owners: &[Owner]) -> CompanionWrites {
        self.companions.into_writes(owners, self.store)
    }
}

/// Creates a bundle's DaemonSet. Its companions follow once it exists and is given to a [`Reconciler`].
pub(crate) fn create_daemon_set(bundle: Bundle) -> Option<Write> {
    bundle.into_daemon_set_write(None).map(|daemon_set| Write::PutDaemonSet(Box::new(daemon_set)))
}

/// Replaces `live`. Its status, and so its version, may have changed since `wanted` was rendered.
pub(crate) fn replace_daemon_set(live: &DaemonSet, mut wanted: Box<DaemonSet>) -> Write {
    wanted.metadata.resource_version.clone_from(&live.metadata.resource_version);
    Write::PutDaemonSet(wanted)
}

/// A write that was worked out earlier, for the version that its DaemonSet has now.
pub(crate) fn at_present_version(write: &Write, store: &Store) -> Write {
    let Target::DaemonSet(name) = write.target() else { return write.clone() };
    match (write, store.daemon_set(&name)) {
        (Write::PutDaemonSet(wanted), Some(live)) => replace_daemon_set(live, wanted.clone()),
        (Write::DeleteDaemonSet { .. }, Some(live)) => delete_daemon_set(live),
        _ => write.clone(),
    }
}

/// `live`, to be written back with other metadata.
pub(crate) fn writable_copy(live: &DaemonSet) -> Box<DaemonSet> {
    Box::new(DaemonSet { status: None, ..live.clone() })
}

/// Deletes `live`, unless it has changed since it was seen.
pub(crate) fn delete_daemon_set(live: &DaemonSet) -> Write {
    Write::DeleteDaemonSet {
        name: live.metadata.name.clone().unwrap_or_default(),
        resource_version: live.metadata.resource_version.clone().unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use gpu_driver_api::keys;
    use gpu_driver_model::Update;
    use gpu_driver_render::CompanionKind;
    use serde_json::{from_value, json};

    use super::*;
    use crate::store::Input;

    /// A bundle that is no driver's: an exporter with a ConfigMap that it shares.
    fn exporter(name: &str, owner: &str) -> Bundle {
        let settings = json!({"metadata": {"name": "nvidia-settings", "ownerReferences": [{"uid": owner}]}});
        let settings = Companion::new(CompanionKind::ConfigMap, "nvidia-settings", &settings);
        let metadata = json!({"name": name, "labels": {keys::MANAGED.0: keys::MANAGED.1}});
        Bundle::new(from_value(json!({"metadata": metadata})).unwrap(), vec![settings])
    }

    /// Makes the writes that `bundles` need, and returns them.
    fn reconcile(store: &mut Store, bundles: &[Bundle]) -> Vec<Write> {
        let mut reconciler = Reconciler::new(store);
        let daemon_sets = bundles.iter().filter_map(|bundle| reconciler.add(bundle.clone()));
        let mut writes: Vec<_> = daemon_sets.map(Write::PutDaemonSet).collect();
        writes.extend(reconciler.finish(&[]).writes);
        for write in writes.clone() {
            match write {
                Write::ApplyCompanion(it) => {
                    _ = store.apply(Input::Companions(it.kind, Update::Applied(it.body.into())))
                }
                Write::PutDaemonSet(it) => edit(store, *it),
                _ => {}
            }
        }
        writes
    }

    fn edit(store: &mut Store, mut daemon_set: DaemonSet) {
        *daemon_set.metadata.generation.get_or_insert(0) += 1;
        store.apply(Input::Sets(Update::Applied(daemon_set.into())));
    }

    #[test]
    fn any_bundle_is_created_and_repaired() {
        let (mut store, both) =
            (Store::default(), [exporter("nvidia-one", "b"), exporter("nvidia-two", "a")]);
        let writes = reconcile(&mut store, &both);
        let [Write::PutDaemonSet(_), Write::PutDaemonSet(_), Write::ApplyCompanion(shared)] = &writes[..]
        else {
            panic!("{writes:?}")
        };
        assert_eq!(owner_uids(shared).collect::<Vec<_>>(), ["a", "b"]);
        assert_eq!(reconcile(&mut store, &both), []);

        let by_hand = store.daemon_set("nvidia-one").unwrap().clone();
        edit(&mut store, by_hand);
        let writes = reconcile(&mut store, &both);
        assert!(
            matches!(&writes[..], [Write::PutDaemonSet(it)] if it.metadata.name == both[0].daemon_set.metadata.name)
        );
    }
}
