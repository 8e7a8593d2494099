//! When the toolkit has set the container runtime up, and when it has to do so again.
//!
//! The toolkit reports nothing itself, so this goes by what it leaves behind.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::rules::tie::Instance;

/// How long complete files wait for a sign that the runtime has read them. Not every runtime gives one.
const PATIENCE: Duration = Duration::from_secs(30);
/// A toolkit that starts again this soon was probably killed by the restart of the runtime.
const KILLED_WITHIN: Duration = Duration::from_secs(120);
const PAUSE_AFTER_KILL: Duration = Duration::from_secs(5);
/// Each restore restarts the runtime twice, so a fight with another writer must stay slow.
const BETWEEN_RESTORES: Duration = Duration::from_secs(3600);

/// How the toolkit reaches the runtime.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Mode {
    Config,
    Hook,
    Nri,
}

/// A place that names NVIDIA's runtime.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Mark {
    DropIn,
    MainConfig,
    /// The main config imports the drop-in's directory.
    Import,
    Hook,
}

impl Mark {
    fn loss(self) -> &'static str {
        match self {
            Self::DropIn => "the runtime's drop-in config no longer names NVIDIA's runtime",
            Self::MainConfig => "the runtime's config no longer names NVIDIA's runtime",
            Self::Import => "the runtime's config no longer imports the toolkit's drop-in",
            Self::Hook => "NVIDIA's OCI hook is gone",
        }
    }
}

/// One run of the toolkit's container, as it is stored on the node.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Launch {
    pub(crate) at: SystemTime,
    pub(crate) pid: u32,
    pub(crate) driver: Instance,
    /// When its files were first seen complete.
    pub(crate) configured: Option<SystemTime>,
    /// What was there when the runtime was first seen set up.
    pub(crate) set_up: Option<BTreeSet<Mark>>,
}

/// What a probe finds.
#[derive(Debug)]
pub(crate) struct Sighting {
    pub(crate) mode: Mode,
    pub(crate) marks: BTreeSet<Mark>,
    pub(crate) needs_cdi: bool,
    /// When the CDI spec of the management devices was written.
    pub(crate) cdi_spec: Option<SystemTime>,
    /// Whether the runtime has restarted since the launch, or the NRI plugin has connected.
    pub(crate) taken_up: bool,
    pub(crate) runtime_answers: bool,
}

impl Launch {
    /// Takes a sighting in. An error says what is still missing, or what was lost.
    pub(crate) fn advance(&mut self, seen: &Sighting, now: SystemTime) -> Result<(), &'static str> {
        if self.set_up.is_some() {
            return self.lost(seen).map_or(Ok(()), Err);
        }
        if seen.needs_cdi && seen.cdi_spec.is_none() {
            return Err("the toolkit has not written its CDI spec yet");
        }
        if seen.mode != Mode::Nri && seen.marks.iter().all(|mark| *mark == Mark::Import) {
            return Err("the toolkit has not configured the runtime yet");
        }
        let patient = elapsed(*self.configured.get_or_insert(now), now) < PATIENCE;
        if patient && seen.needs_cdi && seen.cdi_spec < Some(self.at) {
            return Err("the toolkit has not renewed its CDI spec yet");
        }
        if !seen.runtime_answers || patient && !seen.taken_up {
            return Err("the runtime has not taken up the toolkit's configuration yet");
        }
        self.set_up = Some(seen.marks.clone());
        Ok(())
    }

    fn lost(&self, seen: &Sighting) -> Option<&'static str> {
        self.set_up.as_ref()?.difference(&seen.marks).next().map(|mark| mark.loss())
    }

    /// Why a restart should restore the config, given when the last one was asked for.
    pub(crate) fn needs_restore(
        &self,
        seen: &Sighting,
        last: Option<SystemTime>,
        now: SystemTime,
    ) -> Option<&'static str> {
        // A request since this launch stands, since the kubelet acts only on several failures in a row.
        let is_allowed = last.is_none_or(|last| last >= self.at || elapsed(last, now) >= BETWEEN_RESTORES);
        self.lost(seen).filter(|_| is_allowed)
    }

    /// The toolkit's CDI spec names the driver's files by version.
    pub(crate) fn is_for_other_version(&self, now: &Instance) -> bool {
        now.version.is_some() && now.version != self.driver.version
    }

    /// Some versions of containerd kill a container that restarts them just after its own start. Only a node
    /// that shows the symptom pays for the pause that avoids it.
    pub(crate) fn pause_before_next(&self, driver: &Instance, now: SystemTime) -> Option<Duration> {
        (self.driver == *driver && elapsed(self.at, now) < KILLED_WITHIN).then_some(PAUSE_AFTER_KILL)
    }
}

fn elapsed(since: SystemTime, now: SystemTime) -> Duration {
    now.duration_since(since).unwrap_or_default()
}
