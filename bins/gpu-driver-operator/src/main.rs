//! Installs and upgrades NVIDIA GPU drivers across a Kubernetes cluster.

mod args;
mod logging;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use gpu_driver_client::Source;
use gpu_driver_controller::{Cleanup, apply_crds, cleanup, run};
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
            ExitCode::FAILURE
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
            run(connect(kubeconfig)?, settings, shutdown).await?;
        }
        Some(Command::ApplyCrds) => apply_crds(&connect(kubeconfig)?).await?,
        Some(Command::Cleanup { stop_deployment, keep_shared_labels, delete_crds }) => {
            let mut options = Cleanup::default();
            options.namespace = args.namespace()?.into();
            options.stop_deployment.clone_from(stop_deployment);
            options.keep_shared_labels = *keep_shared_labels;
            options.delete_crds = *delete_crds;
            cleanup(&connect(kubeconfig)?, &options).await?;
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
