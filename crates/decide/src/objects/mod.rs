//! From bundles and the objects that exist to writes: create, repair, remove.
//!
//! Nothing here knows a driver or a component. Give each [`Bundle`] to one [`Reconciler`], which
//! answers with the write for its DaemonSet, and in the end with those for all companions.

mod companions;
mod subset;

use gpu_driver_render::{Bundle, Companion};
use k8s_openapi::api::apps::v1::DaemonSet;

use self::companions::WantedCompanions;
pub(crate) use self::companions::{CompanionWrites, Owner, owner_uids};
use crate::decision::Write;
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
    use gpu_driver_model::Update;
    use gpu_driver_render::CompanionKind;
    use serde_json::{from_value, json};

    use super::*;
    use crate::store::Input;

    /// A bundle that is no driver's: an exporter with a ConfigMap that it shares.
    fn exporter(name: &str, owner: &str) -> Bundle {
        let settings = json!({"metadata": {"name": "settings", "ownerReferences": [{"uid": owner}]}});
        let settings = Companion::new(CompanionKind::ConfigMap, "settings", &settings);
        Bundle::new(from_value(json!({"metadata": {"name": name}})).unwrap(), vec![settings])
    }

    fn reconcile(store: &Store) -> (usize, CompanionWrites) {
        let mut reconciler = Reconciler::new(store);
        let bundles = [exporter("one", "b"), exporter("two", "a")];
        let created = bundles.into_iter().filter_map(|bundle| reconciler.add(bundle)).count();
        (created, reconciler.finish(&[]))
    }

    #[test]
    fn any_bundle_is_created_and_what_bundles_share_belongs_to_all() {
        let mut store = Store::default();
        let (created, companions) = reconcile(&store);
        let [Write::ApplyCompanion(shared)] = &companions.writes[..] else { panic!("{companions:?}") };
        assert_eq!((created, owner_uids(shared).collect::<Vec<_>>()), (2, vec!["a", "b"]));

        store.apply(Input::Companions(shared.kind, Update::Applied(shared.body.clone().into())));
        assert_eq!(reconcile(&store).1.writes, []);
    }
}
