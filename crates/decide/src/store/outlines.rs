//! The DaemonSets of all namespaces, in outline.

use gpu_driver_model::{DaemonSetOutline, Update};

use super::change::Change;
use super::others::{hands_out_gpus, is_in_table, plugin_of, runs_others_driver};

#[derive(Clone, Debug, Default)]
pub(crate) struct Outlines {
    pub(crate) all: Vec<DaemonSetOutline>,
    /// The driver DaemonSets of other namespaces.
    pub(crate) others_drivers: Vec<DaemonSetOutline>,
    /// Those of other people that run a plugin or have a component's name. Ours are told by name, because this watch
    /// may show one before the other watch does.
    pub(crate) others_components: Vec<DaemonSetOutline>,
    /// Those that run a device plugin or a DRA plugin, ours among them.
    pub(crate) plugins: Vec<DaemonSetOutline>,
    /// Those of kured, which alone keep their versions.
    pub(crate) kured: Vec<DaemonSetOutline>,
    /// The nodes that its lock names.
    pub(crate) rebooting: Vec<String>,
}

impl Outlines {
    pub(super) fn update(&mut self, mut update: Update<DaemonSetOutline>, own_namespace: &str) -> Change {
        // The version changes with every count in their status.
        let forget_version = |outline: &mut DaemonSetOutline| {
            if outline.kured.is_none() {
                outline.resource_version.clear();
            }
        };
        match &mut update {
            Update::Listed(all) => all.iter_mut().for_each(forget_version),
            Update::Applied(outline) | Update::Deleted(outline) => forget_version(outline),
        }
        if !update.changes(&self.all, DaemonSetOutline::eq) {
            return Change::Nothing;
        }
        update.fold_into(&mut self.all);
        let those = |is_wanted: &dyn Fn(&DaemonSetOutline) -> bool| -> Vec<_> {
            self.all.iter().filter(|it| is_wanted(it)).cloned().collect()
        };
        let drivers = those(&|it| runs_others_driver(it, own_namespace));
        let components = those(&|it| match is_in_table(&it.name) {
            true => it.namespace != own_namespace,
            false => plugin_of(it).is_some() || hands_out_gpus(it),
        });
        let plugins = those(&|it| plugin_of(it).is_some());
        let kured = those(&|it| it.kured.is_some());
        let locks = kured.iter().filter_map(|it| it.kured.as_ref());
        let rebooting: Vec<_> = locks.flat_map(|it| it.nodes()).map(|(node, _)| node.to_owned()).collect();
        let change = if drivers != self.others_drivers || components != self.others_components {
            Change::Configuration
        } else if plugins != self.plugins || rebooting != self.rebooting {
            Change::AllNodes
        } else if kured != self.kured {
            Change::OtherTool
        } else {
            Change::Outline
        };
        (self.others_drivers, self.others_components, self.plugins) = (drivers, components, plugins);
        (self.kured, self.rebooting) = (kured, rebooting);
        change
    }
}
