//! Taking in an edit of one NVIDIADriver, or of one of its DaemonSets, without deriving all others anew.

use std::collections::BTreeMap;

use gpu_driver_model::Named;
use gpu_driver_render::companions;

use crate::cluster::{Entry, Objects};
use crate::sets::LiveSet;
use crate::setup::{Setup, runs_cri_o, takes_unlabelled_nodes};
use crate::units::Unit;
use crate::view::View;
use crate::{Input, Update};

impl Setup {
    /// The unit of the NVIDIADriver that `input` edits, itself or in one of its DaemonSets.
    pub(crate) fn unit_edited_by(&self, input: &Input) -> Option<usize> {
        let unit = match input {
            Input::Drivers(Update::Applied(driver)) => {
                self.units.iter().position(|unit| unit.owner_label() == Some(driver.key().1))
            }
            Input::Sets(Update::Applied(edited)) | Input::SetReadBack(edited) => {
                self.sets.iter().find(|set| set.name == edited.key().1)?.unit
            }
            _ => None,
        };
        unit.filter(|unit| !self.units[*unit].kind.is_policy())
    }

    /// Derives one unit and its DaemonSets anew. `None` if the edit reaches further, to who owns which
    /// node or to what drivers share; the setup must then be dropped.
    pub(crate) fn refresh(
        &mut self,
        index: usize,
        objects: &Objects,
        entries: &BTreeMap<String, Entry>,
    ) -> Option<()> {
        let seen_by_others = |setup: &Self| {
            let (unit, sets) =
                (&setup.units[index], setup.sets_of[index].iter().map(|set| &setup.sets[*set]));
            let pools = sets.filter(|set| !set.deleting).map(|set| &set.record.pool);
            let wanted = |driver| companions(pools.map(|pool| (driver, pool)), &objects.site);
            (unit.uid.clone(), unit.kind, unit.claim.clone(), unit.driver.as_ref().map(wanted))
        };
        let before = seen_by_others(self);
        let resource = objects.drivers.get(&self.units[index].id.name)?;
        self.units[index] = Unit::of_nvidia_driver(resource, self.gate, &self.host_root, objects);
        for &set in &self.sets_of[index] {
            let old = &self.sets[set];
            let new = LiveSet::new(&objects.sets.get(&old.name)?.0, &self.units, objects, entries);
            if (&new.uid, new.unit, &new.account) != (&old.uid, old.unit, &old.account) {
                return None;
            }
            self.sets[set] = LiveSet { lacks_companion: old.lacks_companion, ..new };
        }
        let is_local = seen_by_others(self) == before
            && takes_unlabelled_nodes(&self.sets) == self.takes_unlabelled_nodes
            && runs_cri_o(entries) == objects.site.cri_o;
        is_local.then_some(())
    }

    /// The units that a view has read more of than their claims.
    pub(crate) fn units_in(&self, view: &View) -> impl Iterator<Item = usize> {
        [view.owner, view.fleet, view.source.and_then(|set| self.sets[set].unit)].into_iter().flatten()
    }
}
