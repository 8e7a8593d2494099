//! A DaemonSet with the objects that its pods need.

use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetSpec};

use crate::{Companion, Record, Trial, restart};

/// A DaemonSet as it should be, with its companions. Drivers and components are both deployed as bundles.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bundle {
    /// The DaemonSet.
    pub daemon_set: DaemonSet,
    /// Its ServiceAccount, RBAC objects and ConfigMaps. One that has no controlling owner may be in
    /// several bundles, and then belongs to the owners of all.
    pub companions: Vec<Companion>,
    /// What to remember on the DaemonSet. `None` keeps what the live one has.
    pub(crate) record: Option<Record>,
}

impl Bundle {
    /// A bundle of these objects.
    pub fn new(daemon_set: DaemonSet, companions: Vec<Companion>) -> Self {
        Self { daemon_set, companions, record: None }
    }

    /// The same for a DaemonSet that is to be created, and whose driver is not proven.
    #[must_use]
    pub fn on_trial(mut self, mut trial: Trial) -> Self {
        trial.is_enforced = true;
        self.record.get_or_insert_default().trial = Some(Box::new(trial));
        self
    }

    /// The name of its DaemonSet.
    pub fn name(&self) -> &str {
        self.daemon_set.metadata.name.as_deref().unwrap_or_default()
    }

    /// The DaemonSet to create or, if it has a resource version, to replace `live` with. `None` if `live` is
    /// what was last written, and nobody has edited it since.
    pub fn into_daemon_set_write(mut self, live: Option<&DaemonSet>) -> Option<DaemonSet> {
        if let Some((live, wanted)) = live.zip(self.daemon_set.spec.as_mut()) {
            // A selector cannot be changed, and an older release of NVIDIA's operator may have written another.
            if let Some(DaemonSetSpec { selector, .. }) = &live.spec {
                wanted.selector.clone_from(selector);
                let labels = wanted.template.metadata.get_or_insert_default().labels.get_or_insert_default();
                labels.extend(selector.match_labels.clone().unwrap_or_default());
            }
            restart::carry_over(live, &mut wanted.template);
        }
        let record = self.record.or_else(|| Record::read(live?)).unwrap_or_default();
        record.stamp(self.daemon_set, live)
    }
}
