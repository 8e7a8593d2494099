//! The sick GPUs of a node. NVML tells of an XID once, so they are kept in a file until a reset or another driver.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use gpu_driver_api::Remedy;
use serde::{Deserialize, Serialize};

use crate::ready::Validations;
use crate::{Error, files};

/// A MIG manager that is killed leaves its mark behind.
const LONGEST_PARTITIONING: Duration = Duration::from_secs(1800);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GpuFault {
    pub(crate) remedy: Remedy,
    /// The GPU and its fault, in words.
    pub(crate) cause: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SickGpus {
    /// The boot, and the module in it.
    driver: (String, Option<u64>),
    /// By UUID.
    pub(crate) faults: BTreeMap<String, GpuFault>,
    /// Those whose driver has asked for a step, and so shows when someone has taken it.
    pub(crate) advised: BTreeSet<String>,
}

impl SickGpus {
    pub(crate) fn load(validations: Validations<'_>) -> Self {
        let now = validations.driver_now();
        let driver = (now.boot, now.module);
        let stored = files::load::<Self>(&validations.sick_gpus());
        stored.filter(|it| it.driver == driver).unwrap_or(Self { driver, ..Self::default() })
    }

    pub(crate) fn store(&self, validations: Validations<'_>) -> Result<(), Error> {
        match self.faults.is_empty() {
            true => files::remove(&validations.sick_gpus()),
            false => files::store(&validations.sick_gpus(), self),
        }
    }

    /// Takes in that the driver asks nothing for a GPU.
    pub(crate) fn note_no_advice(&mut self, uuid: &str) {
        if self.advised.remove(uuid) {
            self.faults.remove(uuid);
        }
    }

    pub(crate) fn await_reset(&self) -> bool {
        self.faults.values().any(|it| it.remedy == Remedy::Reset)
    }

    /// Keeps the first of the faults that call for the most. Returns whether that is this one.
    pub(crate) fn note(&mut self, uuid: &str, fault: GpuFault) -> bool {
        let is_worse = self.faults.get(uuid).is_none_or(|known| known.remedy < fault.remedy);
        if is_worse {
            self.faults.insert(uuid.into(), fault);
        }
        is_worse
    }
}

/// All faults as one, which calls for what the worst does.
pub(crate) fn summary(faults: impl Iterator<Item = GpuFault>) -> Option<GpuFault> {
    faults.reduce(|all, one| GpuFault {
        remedy: all.remedy.max(one.remedy),
        cause: format!("{}; {}", all.cause, one.cause),
    })
}

impl Validations<'_> {
    fn sick_gpus(self) -> PathBuf {
        self.0.join(".sick-gpus.json")
    }

    /// It exists while the MIG manager is at work. A GPU that anyone has open cannot change its mode.
    pub(crate) fn partitioning_mark(self) -> PathBuf {
        self.0.join(".partitioning")
    }

    pub(crate) fn is_being_partitioned(self) -> bool {
        let age = files::modified(self.partitioning_mark()).map(|at| at.elapsed().unwrap_or_default());
        age.is_some_and(|age| age < LONGEST_PARTITIONING)
    }
}
