//! The subcommand `build-cache`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use gpu_driver_build_cache::{Command, Outcome};
use gpu_driver_model::build::BUILD_FAILED;
use gpu_driver_validator::{Error, copy_launcher, write_termination_message};

use crate::signals::with_signals;

pub(crate) fn run(command: &Command, connect: impl Fn() -> Result<kube::Client, String>) -> ExitCode {
    match carry_out(command, connect) {
        Ok(Outcome::Yes) => ExitCode::SUCCESS,
        Ok(Outcome::BuildEnded(message)) => end_with(&message, 0),
        Ok(Outcome::BuildFailed(message)) => end_with(&message, BUILD_FAILED),
        Ok(_) => ExitCode::FAILURE,
        Err(error) => {
            tracing::error!("build cache: {error}");
            // Without the hook the driver still starts, and compiles.
            if matches!(command, Command::Install { .. }) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
        }
    }
}

fn carry_out(command: &Command, connect: impl Fn() -> Result<kube::Client, String>) -> Result<Outcome> {
    if let Command::Install { directory } = command {
        copy_launcher(directory)?;
    }
    with_signals(async |stop| {
        tokio::select! {
            outcome = gpu_driver_build_cache::run(command, connect) => Ok(outcome?),
            () = stop => bail!(Error::Stopped),
        }
    })
}

fn end_with(message: &str, status: u8) -> ExitCode {
    tracing::info!("{message}");
    write_termination_message(message);
    status.into()
}
