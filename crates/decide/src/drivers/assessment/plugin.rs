//! Changing a node between the device plugin and DRA. Jobs have their GPUs from the plugin that runs, so a node
//! changes only when it is empty, and only to a plugin that is there to take over.

use gpu_driver_api::UpgradeState;
use gpu_driver_api::keys::deploy::{DEVICE_PLUGIN, DRA_DRIVER};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_model::{DaemonSetOutline, Requirement};
use gpu_driver_placement::Components;
use gpu_driver_upgrade::{Cause, Impact, Work};

use super::assessor::Assessor;
use super::result::{PluginChange, PluginTurn};
use crate::store::{Plugin, plugin_of};

impl Assessor<'_> {
    /// Whether the node is labelled for DRA, and some plugin, ours or not, offers its GPUs that way.
    pub(super) fn is_served_by_dra(&self) -> bool {
        self.node.labels.contains(DRA_DRIVER)
            && (self.would_run(Plugin::Dra) || !self.entry.slices.is_empty())
    }

    /// Whether the node keeps its deploy labels for now. One that falls under an upgrade policy takes a slot for the
    /// change, and any other is changed as a component is restarted.
    pub(super) fn must_wait_to_change_plugin(&mut self, components: Components) -> bool {
        let Some((from, to, plugin)) = self.change_of_plugin(components) else { return false };
        let (pods, claims) = (&self.entry.pods, &self.store.claims);
        let turn = match self.upgraded_by() {
            _ if !self.would_run(plugin) => PluginTurn::AwaitsDaemonSet,
            None if self.entry.has_gpu_pod(claims) => PluginTurn::AwaitsIdle,
            None => PluginTurn::IsIdle,
            Some(driver) => {
                self.found.work.push(Work::new(Cause::Workload, Impact::NeedsNodeEmpty));
                let is_emptied = self.found.standing.state() == Some(UpgradeState::PodRestartRequired);
                if is_emptied && !pods.iter().any(|pod| driver.policy.holds_gpu(pod, claims)) {
                    return false;
                }
                PluginTurn::TakesSlot
            }
        };
        self.found.plugin_change = Some(PluginChange { from, to, turn });
        true
    }

    /// The deploy labels of the old plugin and of the new one, unless the change would take nothing away.
    fn change_of_plugin(&mut self, components: Components) -> Option<(&'static str, &'static str, Plugin)> {
        let labels = &self.node.labels;
        let (from, to, plugin) =
            [(DEVICE_PLUGIN, DRA_DRIVER, Plugin::Dra), (DRA_DRIVER, DEVICE_PLUGIN, Plugin::Device)]
                .into_iter()
                .find(|(from, to, _)| {
                    components.includes(to) && !labels.contains(to) && labels.contains(from)
                })?;
        self.found.depends_on_other_pods = true;
        let mut of_components = self.entry.pods.iter().filter(|pod| pod.component.is_some());
        let old_plugin_runs = of_components.any(|pod| pod.selects_on.iter().any(|it| it == from));
        // The chart switches the device plugin off as it makes a GPUCluster, and DRA would hand out the jobs' GPUs.
        let has_its_jobs = plugin == Plugin::Dra
            && self.config.deploys_components
            && self.entry.has_gpu_pod(&self.store.claims);
        (old_plugin_runs || has_its_jobs).then_some((from, to, plugin))
    }

    /// Whether a DaemonSet would run this plugin on the node, given the labels that are ours to set.
    fn would_run(&self, plugin: Plugin) -> bool {
        let is_met = |it: &Requirement| {
            let is_ours = it.key().starts_with(deploy::PREFIX) || it.key() == keys::OTHER_PLUGIN;
            is_ours || it.accepts(self.node.labels.get(it.key()))
        };
        let runs_it = |it: &DaemonSetOutline| {
            plugin_of(it) == Some(plugin)
                && it.scheduling.selects_by(&self.node.name, is_met)
                && it.scheduling.untolerated(self.node).is_none()
        };
        self.store.outlines.plugins.iter().any(runs_it)
    }
}
