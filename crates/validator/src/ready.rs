//! The ready files, and beside each the record that ties it to one loaded driver.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tracing::info;

use crate::files::{self, Draft};
use crate::rules::tie::{Evidence, Instance, Source, Stale};
use crate::{DriverRoots, Error};

const MODULE: &str = "/sys/module/nvidia";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Step {
    Driver,
    Toolkit,
    Cuda,
    Plugin,
}

impl Step {
    pub(crate) const ALL: [Self; 4] = [Self::Driver, Self::Toolkit, Self::Cuda, Self::Plugin];

    pub(crate) fn previous(self) -> Option<Self> {
        Self::ALL.into_iter().take_while(|step| *step != self).last()
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Driver => "driver",
            Self::Toolkit => "toolkit",
            Self::Cuda => "cuda",
            Self::Plugin => "plugin",
        }
    }
}

/// What a step found, and for which driver.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Record {
    pub(crate) driver: Instance,
    pub(crate) roots: Option<DriverRoots>,
    /// The device nodes that must stay.
    #[serde(default)]
    pub(crate) devices: Vec<String>,
    /// The user has asked that no device node be made.
    #[serde(default)]
    pub(crate) leaves_devices: bool,
    /// Every GPU is in MIG mode and has no instance, so the device plugin will offer nothing.
    #[serde(default)]
    pub(crate) nothing_to_offer: bool,
}

impl Record {
    pub(crate) fn of(driver: Instance) -> Self {
        Self { driver, roots: None, devices: Vec::new(), leaves_devices: false, nothing_to_offer: false }
    }
}

/// The directory of the ready files.
#[derive(Clone, Copy)]
pub(crate) struct Validations<'a>(pub(crate) &'a Path);

impl Validations<'_> {
    fn file(self, step: Step) -> PathBuf {
        self.0.join(format!("{}-ready", step.name()))
    }

    /// NVIDIA's validator removes `*-ready` as it stops, which spares this name.
    fn record_file(self, step: Step) -> PathBuf {
        self.0.join(format!(".{}.json", step.name()))
    }

    /// The driver pod's probe writes it.
    pub(crate) fn container_marker(self) -> PathBuf {
        self.0.join(".driver-ctr-ready")
    }

    pub(crate) fn driver_now(self) -> Instance {
        let line = |path: &Path| files::text(path).map(|text| text.trim().to_owned());
        Instance {
            boot: line(Path::new("/proc/sys/kernel/random/boot_id")).unwrap_or_default(),
            module: Path::new(MODULE).metadata().ok().map(|module| module.ino()),
            version: line(&Path::new(MODULE).join("version")),
            container: self.container_marker().exists(),
        }
    }

    pub(crate) fn record(self, step: Step) -> Option<Record> {
        files::load(&self.record_file(step))
    }

    pub(crate) fn publish(self, step: Step, record: &Record) -> Result<(), Error> {
        let (path, content) = (self.file(step), record.roots.as_ref().map(ToString::to_string));
        let mode = if content.is_some() { 0o600 } else { 0o644 };
        // The record is the younger of the two, which is how a reader knows that the file is ours.
        let draft = Draft::new(&path, content.unwrap_or_default().as_bytes(), mode)?;
        files::store(&self.record_file(step), record)?;
        draft.publish()?;
        info!("wrote {}-ready", step.name());
        Ok(())
    }

    pub(crate) fn withdraw(self, step: Step) -> Result<(), Error> {
        files::remove(&self.file(step))?;
        files::remove(&self.record_file(step))
    }

    pub(crate) fn check(self, step: Step) -> Result<Source, Error> {
        self.judge(step)
            .0
            .map_err(|stale| Error::Driver(format!("{}-ready does not hold: {stale}", step.name())))
    }

    /// Where the driver is, if `driver-ready` holds.
    pub(crate) fn roots(self) -> Result<DriverRoots, Error> {
        let roots = match self.check(Step::Driver)? {
            Source::Record => self.record(Step::Driver).and_then(|record| record.roots),
            Source::File => self.roots_in_file(),
        };
        roots.ok_or_else(|| Error::driver("driver-ready does not say where the driver is"))
    }

    /// Where the driver was, if all that is wrong with `driver-ready` is that a newer one has come up since.
    pub(crate) fn roots_of_replaced_driver(self) -> Option<DriverRoots> {
        match self.judge(Step::Driver).0 {
            Err(Stale::Replaced) => self.record(Step::Driver)?.roots,
            Err(Stale::OlderThanContainer) => self.roots_in_file(),
            _ => None,
        }
    }

    /// Puts back a file that still holds, and removes one of ours that does not, for readers that know no records.
    pub(crate) fn repair(self, step: Step) -> Result<(), Error> {
        match (self.judge(step), self.record(step)) {
            ((Ok(Source::Record), _), Some(record)) if !self.file(step).exists() => {
                self.publish(step, &record)
            }
            _ => self.remove_if_stale(step),
        }
    }

    /// Removes a file of ours that no longer holds.
    pub(crate) fn remove_if_stale(self, step: Step) -> Result<(), Error> {
        let (Err(stale), true) = self.judge(step) else { return Ok(()) };
        info!("removing {}-ready: {stale}", step.name());
        files::remove(&self.file(step))
    }

    /// The verdict, and whether the file is ours.
    fn judge(self, step: Step) -> (Result<Source, Stale>, bool) {
        // The file first: one that is published in between then looks older than its record, as it is.
        let file = files::modified(self.file(step));
        let (recorded, record) = (files::modified(self.record_file(step)), self.record(step));
        let roots = self.roots_in_file().or_else(|| self.record(Step::Driver)?.roots);
        let record = record.as_ref().map(|record| &record.driver).zip(recorded);
        let marker = files::modified(self.container_marker());
        let evidence = Evidence { record, file, marker, roots: roots.as_ref(), time: SystemTime::now() };
        (evidence.judge(&self.driver_now()), evidence.is_our_file())
    }

    fn roots_in_file(self) -> Option<DriverRoots> {
        DriverRoots::parse(&files::text(self.file(Step::Driver))?)
    }
}
