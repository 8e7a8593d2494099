//! The record through which the probes and the validator learn how the toolkit is doing.

use std::path::PathBuf;
use std::time::SystemTime;

use tracing::info;

use crate::ready::Validations;
use crate::rules::runtime::Launch;
use crate::{Error, files};

pub(super) const FILE: &str = ".toolkit-launch.json";
pub(super) const NOT_SET_UP: &str = "the toolkit has not set the runtime up yet";

#[derive(Debug)]
pub(super) struct Record {
    path: PathBuf,
    launch: Launch,
}

impl Record {
    pub(super) fn of_this_process(validations: Validations<'_>) -> Self {
        let (pid, driver) = (std::process::id(), validations.driver_now());
        let launch = Launch { at: SystemTime::now(), pid, driver, set_up: None, cause: None };
        Self { path: validations.0.join(FILE), launch }
    }

    pub(super) fn ready(&self) -> Result<(), Error> {
        self.store(Launch { set_up: Some(Vec::new()), ..self.launch.clone() })
    }

    pub(super) fn unready(&self, cause: &str) -> Result<(), Error> {
        self.store(Launch { cause: Some(cause.into()), ..self.launch.clone() })
    }

    fn store(&self, launch: Launch) -> Result<(), Error> {
        if files::load(&self.path).as_ref() != Some(&launch) {
            files::store(&self.path, &launch)?;
            info!("{}", launch.cause.as_deref().unwrap_or("the runtime is set up"));
        }
        Ok(())
    }
}
