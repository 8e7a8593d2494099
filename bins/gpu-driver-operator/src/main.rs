//! Installs and upgrades NVIDIA GPU drivers across a Kubernetes cluster.

mod args;
mod logging;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use gpu_driver_controller::{Cleanup, apply_crds, cleanup, run};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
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
            run(connect(kubeconfig).await?, settings, shutdown).await?;
        }
        Some(Command::ApplyCrds) => apply_crds(&connect(kubeconfig).await?).await?,
        Some(Command::Cleanup { stop_deployment, keep_shared_labels, delete_crds }) => {
            let mut options = Cleanup::default();
            options.namespace = args.namespace()?.into();
            options.stop_deployment.clone_from(stop_deployment);
            options.keep_shared_labels = *keep_shared_labels;
            options.delete_crds = *delete_crds;
            cleanup(&connect(kubeconfig).await?, &options).await?;
        }
    }
    Ok(())
}

async fn connect(kubeconfig: Option<&Path>) -> Result<Client> {
    let mut config = match kubeconfig {
        Some(path) => {
            let file = Kubeconfig::read_from(path)
                .with_context(|| format!("cannot read --kubeconfig {}", path.display()))?;
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
        }
        None => Config::infer()
            .await
            .context("no cluster to talk to; run in a pod, or set --kubeconfig or KUBECONFIG")?,
    };
    config.default_retry = false;
    prefer_x25519();
    Ok(Client::try_from(config)?)
}

/// Each watch and each write in flight takes a connection, and P-384 would cost a millisecond for every one.
fn prefer_x25519() {
    #[allow(deprecated, reason = "it is what kube would choose; ring lacks post-quantum key exchange")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    // It fails only if a provider is in place already.
    _ = provider.install_default();
}
