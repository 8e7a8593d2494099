//! Installs and upgrades NVIDIA GPU drivers across a Kubernetes cluster.

mod args;
mod cleanup;
mod logging;
mod observe;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use gpu_driver_client::Source;
use gpu_driver_controller::{Error, apply_crds, run};
use kube::Client;
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{Args, Command};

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
            let client = connect(kubeconfig)?;
            let report = observe::report(&client, settings.site.clone());
            tokio::select! {
                ended = run(client.clone(), settings, shutdown) => ended?,
                () = report, if args.observe => {}
            }
        }
        Some(Command::ApplyCrds) => apply_crds(&connect(kubeconfig)?).await?,
        Some(Command::Cleanup(flags)) => {
            let options = flags.options(args.namespace()?);
            gpu_driver_controller::cleanup(&connect(kubeconfig)?, &options).await?;
        }
    }
    Ok(())
}

fn connect(kubeconfig: Option<&Path>) -> Result<Client> {
    match kubeconfig {
        Some(path) => gpu_driver_client::connect(&Source::File(path.into()), None)
            .with_context(|| format!("cannot use --kubeconfig {}", path.display())),
        None => gpu_driver_client::connect(&Source::Usual, None)
            .context("no cluster to talk to; run in a pod, or set --kubeconfig or KUBECONFIG"),
    }
}
