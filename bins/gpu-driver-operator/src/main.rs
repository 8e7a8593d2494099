//! Installs and upgrades NVIDIA GPU drivers across a Kubernetes cluster.

mod args;
mod cleanup;
mod connect;
mod logging;
mod observe;

use std::process::ExitCode;

use anyhow::Result;
use gpu_driver_controller::run;
use gpu_driver_setup::{Error, apply_crds};
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{Args, Command};
use crate::connect::connect;

// One thread is plenty, and lets the liveness probe vouch for the loop that decides.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::read();
    args.logging.start();
    match execute(args).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            let is_refusal = error.downcast_ref().is_some_and(Error::is_refusal);
            if is_refusal { cleanup::REFUSED.into() } else { ExitCode::FAILURE }
        }
    }
}

async fn execute(args: Args) -> Result<()> {
    let kubeconfig = args.kubeconfig.as_deref();
    match &args.command {
        None => {
            let settings = args.settings()?;
            let (mut terminate, mut interrupt) =
                (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            let shutdown = async move {
                tokio::select! {
                    _ = terminate.recv() => {}
                    _ = interrupt.recv() => {}
                }
                tracing::info!("shutting down");
            };
            tracing::info!(
                version = env!("CARGO_PKG_VERSION"),
                namespace = settings.site.namespace,
                "starting"
            );
            tokio::select! {
                ended = run(connect(kubeconfig)?, settings, shutdown) => ended?,
                ended = observe::report(args.namespace()?, kubeconfig), if args.observe => ended?,
            }
        }
        Some(Command::ApplyCrds) => apply_crds(&connect(kubeconfig)?).await?,
        Some(Command::Cleanup(flags)) => {
            let namespace = args.namespace()?;
            flags.run(&connect(kubeconfig)?, namespace).await?;
        }
    }
    Ok(())
}
