//! What the commands of one run of a container pass on to each other.

use std::fs;
use std::io;
use std::time::SystemTime;

use gpu_driver_model::build::{Entry, Source};
use serde::{Deserialize, Serialize};

use crate::outcome::{Doing, Error};

/// Each run has a new root.
const FILE: &str = "/.nvidia-build-cache.json";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct State {
    /// Empty if the image was declined.
    pub(crate) key: String,
    /// `None` until the entry point has asked for modules.
    pub(crate) source: Option<Source>,
    pub(crate) found: Option<Entry>,
    /// The date of a ready marker that an earlier container has left.
    pub(crate) stale_marker: Option<SystemTime>,
}

impl State {
    pub(crate) fn declined(why: String) -> Self {
        Self { source: Some(Source::Declined(why)), ..Self::default() }
    }

    pub(crate) fn load() -> Result<Self, Error> {
        fs::read(FILE).and_then(|text| Ok(serde_json::from_slice(&text)?)).doing(format!("read {FILE}"))
    }

    /// Also says in the container's log where the modules come from.
    pub(crate) fn store(&self) -> Result<(), Error> {
        self.source.iter().for_each(|source| tracing::info!("build cache: the modules are {source}"));
        let draft = format!("{FILE}.draft");
        let write = || -> io::Result<()> {
            fs::write(&draft, serde_json::to_vec(self)?)?;
            fs::rename(&draft, FILE)
        };
        write().doing(format!("write {FILE}"))
    }
}
