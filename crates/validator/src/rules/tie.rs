//! Whether a ready file speaks of the driver that is loaded now.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::DriverRoots;

/// A restart of the kubelet renews the driver container's marker too. After a real change of driver, a
/// validator has removed or rewritten its files within this time.
const SETTLED_AFTER: Duration = Duration::from_secs(300);

/// One loaded driver. Loading the same version again gives another.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Instance {
    pub(crate) boot: String,
    /// The inode of `/sys/module/nvidia`. The kernel does not use one again.
    pub(crate) module: Option<u64>,
    pub(crate) version: Option<String>,
    /// Whether a driver container says that it is ready.
    pub(crate) container: bool,
}

/// Why a ready file starts nothing.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub(crate) enum Stale {
    #[error("the validator has not written it yet")]
    Missing,
    #[error("the nvidia module is not loaded")]
    Unloaded,
    #[error("the driver container is not ready")]
    ContainerNotReady,
    #[error("the driver was replaced after it was validated")]
    Replaced,
    #[error("it is older than the driver container")]
    OlderThanContainer,
}

impl Instance {
    /// Whether this driver, which was validated, is still the one on the node.
    pub(crate) fn is_still(&self, now: &Self) -> Result<(), Stale> {
        if self.module.is_some() && now.module.is_none() {
            Err(Stale::Unloaded)
        } else if self.container && !now.container {
            Err(Stale::ContainerNotReady)
        } else if (&self.boot, self.module, &self.version) != (&now.boot, now.module, &now.version) {
            Err(Stale::Replaced)
        } else {
            Ok(())
        }
    }
}

/// What is on the node for one ready file.
pub(crate) struct Evidence<'a> {
    /// The driver in our record, and when that was written, which is never before our file.
    pub(crate) record: Option<(&'a Instance, SystemTime)>,
    /// When the file was written.
    pub(crate) file: Option<SystemTime>,
    /// When the driver container last said that it is ready.
    pub(crate) marker: Option<SystemTime>,
    pub(crate) roots: Option<&'a DriverRoots>,
    pub(crate) time: SystemTime,
}

/// Who vouches for the driver.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Source {
    /// Our record, which outlasts a file that NVIDIA's validator removed as it stopped.
    Record,
    /// A file from NVIDIA's validator.
    File,
}

impl Evidence<'_> {
    pub(crate) fn is_our_file(&self) -> bool {
        self.record.zip(self.file).is_some_and(|((_, recorded), written)| written <= recorded)
    }

    pub(crate) fn judge(&self, now: &Instance) -> Result<Source, Stale> {
        let ours = self.record.map_or(Err(Stale::Missing), |(driver, _)| driver.is_still(now));
        match (ours, self.file) {
            (Ok(()), _) => Ok(Source::Record),
            (Err(_), Some(written)) if !self.is_our_file() => self.judge_foreign(written, now),
            (Err(stale), _) => Err(stale),
        }
    }

    /// Such a file names no driver, so its age has to tell.
    fn judge_foreign(&self, written: SystemTime, now: &Instance) -> Result<Source, Stale> {
        match self.marker {
            _ if now.module.is_none() => Err(Stale::Unloaded),
            Some(ready) if written < ready && self.time < ready + SETTLED_AFTER => {
                Err(Stale::OlderThanContainer)
            }
            None if self.roots.is_none_or(DriverRoots::is_container) => Err(Stale::ContainerNotReady),
            _ => Ok(Source::File),
        }
    }
}
