//! The labels, annotations and taints that a node needs, whatever the state machine does.

use gpu_driver_api::keys;
use gpu_driver_model::cordon::Holder;
use gpu_driver_model::operands;
use gpu_driver_placement::Components;
use gpu_driver_upgrade::{Profile, Standing};

use super::assessor::Assessor;
use super::result::Situation;
use crate::drivers::index::DaemonSetIndex;

impl Assessor<'_> {
    /// Sets the labels that make a DaemonSet run its pod on the node.
    pub(super) fn label_for(&mut self, index: DaemonSetIndex, has_pod: bool) {
        let (node, daemon_set) = (self.node, &self.catalog.daemon_sets[index]);
        let Some(driver) = daemon_set.driver.map(|driver| &self.catalog.drivers[driver]) else { return };
        if !daemon_set.record.is_adopted() && daemon_set.replacement.is_none() {
            return;
        }
        self.patch.label(node, keys::POOL, Some(&daemon_set.pool_label));
        // A selector from NVIDIA's operator may need an owner label, so none is removed until ours is in force.
        if daemon_set.follows_labels() || driver.owner_label().is_some() {
            self.patch.label(node, keys::OWNER, driver.owner_label());
        }
        if has_pod && node.labels.get(driver.kind.deploy_label()).is_none_or(str::is_empty) {
            self.patch.label(node, driver.kind.deploy_label(), Some("true"));
        }
        let joins = node.labels.get(keys::POOL) != Some(&daemon_set.pool_label);
        if joins || !node.annotations.contains(keys::POOL_BOOT_ID) {
            self.patch.annotate(node, keys::POOL_BOOT_ID, Some(&node.boot_id));
        }
    }

    /// While some DaemonSet still takes nodes without a pool label, the label `none` keeps it off this one.
    pub(super) fn label_for_no_daemon_set(&mut self) {
        let is_configured = self.config.gate.closed_because().is_none() || self.config.policy.is_some();
        let must_keep_off = self.found.has_gpu && self.catalog.takes_unlabelled_nodes && is_configured;
        self.patch.label(self.node, keys::POOL, must_keep_off.then_some(keys::NO_POOL));
        self.patch.label(self.node, keys::OWNER, self.owner().and_then(|owner| owner.owner_label()));
        self.patch.annotate(self.node, keys::POOL_BOOT_ID, None);
    }

    /// Everything that follows from the node's situation.
    pub(super) fn label(&mut self, components: Option<Components>) {
        // Changing a deploy label removes pods, so those wait until the node is where it belongs.
        let has_arrived = matches!(self.found.situation, Situation::NoPod | Situation::InPlace { .. });
        if let Some(components) = components.filter(|_| has_arrived) {
            self.set_deploy_labels(components);
        }
        self.found.awaited_components =
            components.filter(|_| self.found.situation == Situation::WaitingToJoin);
        self.mark_who_empties_it(has_arrived);
        self.remove_trial_labels();
        self.name_driver_users();
        self.note_build_cache();
        self.look_for_dead_manager();
    }

    fn set_deploy_labels(&mut self, components: Components) {
        let node = self.node;
        if self.found.has_gpu || node.labels.is_true(keys::GPU_PRESENT) {
            self.patch.label(
                node,
                keys::GPU_PRESENT,
                Some(if self.found.has_gpu { "true" } else { "false" }),
            );
        }
        if self.must_wait_to_change_plugin(components) {
            return;
        }
        // A pod with a claim cannot end without the DRA plugin, which therefore stays as long as it does.
        let dra_plugin_is_to_go =
            node.labels.contains(keys::deploy::DRA_DRIVER) && !components.includes(keys::deploy::DRA_DRIVER);
        self.found.depends_on_other_pods |= dra_plugin_is_to_go;
        let has_claims = || self.entry.pods.iter().any(|pod| pod.may_hold_gpu_claim(&self.store.claims));
        components.label(node, dra_plugin_is_to_go && has_claims(), &mut self.patch);
    }

    /// driver-manager learns of `podDeletion` from the node. In its environment, a change would restart driver pods.
    fn name_driver_users(&mut self) {
        let driver = self.upgraded_by();
        // Once a driver pod's resource is gone, only the annotation says which pods use that driver.
        let has_orphan = driver.is_none() && !self.driver_pods.is_empty();
        if has_orphan || driver.is_some_and(|driver| driver.has_unreadable_pod_selector) {
            return;
        }
        let users = driver.and_then(|driver| driver.policy.driver_users().to_annotation());
        self.patch.annotate(self.node, keys::DRIVER_USERS, users.as_deref());
    }

    /// By this an uninstall finds the caches, also on nodes where no driver has started with one.
    fn note_build_cache(&mut self) {
        let mut pods = self.entry.own_pods.iter().filter(|pod| !pod.terminating);
        let uses_cache = pods.any(|pod| pod.driver.as_ref().is_some_and(|it| it.has_build_cache));
        if uses_cache && !self.node.annotations.contains(keys::BUILD_CACHE) {
            self.patch.annotate(self.node, keys::BUILD_CACHE, Some("{}"));
        }
    }

    /// The annotation `upgrade-enabled` tells driver-manager to leave cordons and evictions to the operator.
    /// A node with no driver, and none to come, loses it with every other trace of an upgrade.
    fn mark_who_empties_it(&mut self, has_arrived: bool) {
        let node = self.node;
        let Some(driver) = self.upgraded_by() else {
            let has_traces = self.found.standing != Standing::default()
                || node.annotations.contains(keys::UPGRADE_ENABLED)
                || node.annotations.contains(keys::LAST_UPGRADE);
            if has_traces && self.found.caretaker.is_none() && !self.is_upgraded_by_other_operator() {
                self.patch.merge(Profile::default().forget_as(node, &self.found.standing));
            }
            return;
        };
        if !has_arrived && self.found.driver_pod.is_none() {
            return;
        }
        if driver.upgrades_automatically() {
            self.patch.annotate(node, keys::UPGRADE_ENABLED, Some("true"));
        } else if driver.fault.is_none() && !self.found.standing.is_admitted() {
            self.patch.annotate(node, keys::UPGRADE_ENABLED, None);
        }
    }

    /// A driver-manager that is killed leaves its cordon and the paused deploy labels behind.
    fn look_for_dead_manager(&mut self) {
        let (node, found) = (self.node, &mut self.found);
        let has_cordon = node.annotations.contains(Holder::Manager.record())
            && !found.standing.is_admitted()
            && node.claim().is_none();
        if !has_cordon && !operands::any_paused(&node.labels) {
            return;
        }
        found.depends_on_other_pods = true;
        let one_is_coming = found.is_due_pod && found.hold.is_none() && !found.is_in_place();
        let one_is_running = self.entry.pods.iter().chain(&self.entry.own_pods).any(|pod| pod.runs_manager);
        found.is_abandoned = !one_is_coming && !one_is_running;
    }
}
