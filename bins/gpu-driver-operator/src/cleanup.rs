//! The subcommand `cleanup`.

use anyhow::{Context, Result};
use clap::{ArgGroup, ValueEnum};
use gpu_driver_setup::{Cleanup, Error, GpuPods, ResourceId, ResourceKind, call_off_uninstall, cleanup};
use kube::Client;

/// The exit status of a clean-up that has refused to start. The chart's Job does not try again after it.
pub(crate) const REFUSED: u8 = 3;

#[derive(Debug, clap::Args)]
#[command(group = ArgGroup::new("removed").multiple(true))]
pub(crate) struct CleanupArgs {
    /// Scale this Deployment to zero first; a running operator would undo the clean-up
    #[arg(long, value_name = "NAME")]
    stop_deployment: Option<String>,
    /// Keep the node labels that NVIDIA's operator and the other GPU components select on
    #[arg(long)]
    keep_shared_labels: bool,
    /// Also delete the CRDs, and with them every driver resource and driver pod
    #[arg(long, group = "removed")]
    delete_crds: bool,
    /// What to do while GPU pods need a driver that goes with --resource or --delete-crds [default: ignore]
    #[arg(long, value_name = "ACTION", ignore_case = true, requires = "removed")]
    gpu_pods: Option<Action>,
    /// A resource that is deleted afterwards, such as nvidiadriver/default; may be repeated
    #[arg(long, value_name = "KIND/NAME", value_parser = resource, group = "removed", requires = "gpu_pods")]
    resource: Vec<ResourceId>,
    /// The Helm release that is being uninstalled; after a refusal it is marked as deployed again
    #[arg(long, value_name = "NAME", env = "HELM_RELEASE")]
    helm_release: Option<String>,
    /// The operator's image, to empty the nodes' build caches with
    #[arg(long, value_name = "IMAGE", env = "VALIDATOR_IMAGE")]
    image: Option<String>,
    /// A pull secret for that image; may be repeated
    #[arg(long, value_name = "NAME")]
    pull_secret: Vec<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Action {
    /// Change nothing, and exit with status 3
    Refuse,
    /// Delete the resources, and wait until the running operator has drained their nodes
    Drain,
    /// Go ahead
    Ignore,
}

fn resource(text: &str) -> Result<ResourceId> {
    const FORM: &str = "write nvidiadriver/NAME, clusterpolicy/NAME or gpucluster/NAME";
    let (kind, name) = text.split_once('/').filter(|(_, name)| !name.is_empty()).context(FORM)?;
    let known = ResourceKind::ALL.iter().find(|known| known.api().kind.eq_ignore_ascii_case(kind));
    Ok(ResourceId { kind: *known.context(FORM)?, name: name.into() })
}

impl CleanupArgs {
    pub(crate) async fn run(&self, client: &Client, namespace: &str) -> Result<()> {
        let outcome = cleanup(client, &self.options(namespace)).await;
        if let Some(release) = &self.helm_release
            && outcome.as_ref().is_err_and(Error::is_refusal)
            && let Err(error) = call_off_uninstall(client, namespace, release).await
        {
            tracing::warn!("{:#}; run `helm rollback` to its present revision", anyhow::Error::from(error));
        }
        Ok(outcome?)
    }

    fn options(&self, namespace: &str) -> Cleanup {
        let mut options = Cleanup::default();
        options.namespace = namespace.into();
        options.stop_deployment.clone_from(&self.stop_deployment);
        options.keep_shared_labels = self.keep_shared_labels;
        options.delete_crds = self.delete_crds;
        options.resources.clone_from(&self.resource);
        options.image = self.image.clone().unwrap_or_default();
        options.pull_secrets.clone_from(&self.pull_secret);
        options.gpu_pods = match self.gpu_pods {
            Some(Action::Refuse) => GpuPods::Refuse,
            Some(Action::Drain) => GpuPods::Drain,
            Some(Action::Ignore) | None => GpuPods::Ignore,
        };
        options
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::args::{Args, Command};

    fn parse(flags: &str) -> Result<Cleanup> {
        let words = ["gpu-driver-operator", "cleanup"].into_iter().chain(flags.split_whitespace());
        match Args::try_parse_from(words)?.command {
            Some(Command::Cleanup(args)) => Ok(args.options("gpu-operator")),
            other => anyhow::bail!("{other:?}"),
        }
    }

    #[test]
    fn gpu_pods_are_ignored_unless_the_flag_is_given() -> Result<()> {
        assert_eq!(parse("")?.gpu_pods, GpuPods::Ignore);
        assert_eq!(parse("--delete-crds")?.gpu_pods, GpuPods::Ignore);
        let options = parse("--gpu-pods=Drain --resource=NVIDIADriver/a --resource=clusterpolicy/b")?;
        assert_eq!((options.gpu_pods, options.resources.len()), (GpuPods::Drain, 2));
        Ok(())
    }

    #[test]
    fn flags_that_would_protect_nothing_are_refused() {
        for (flags, advice) in [
            ("--gpu-pods=refuse", "--resource"),
            ("--resource=nvidiadriver/a", "--gpu-pods"),
            ("--gpu-pods=refuse --resource=default", "nvidiadriver/NAME"),
            ("--gpu-pods=refuse --resource=pod/a", "nvidiadriver/NAME"),
        ] {
            let error = parse(flags).unwrap_err().to_string();
            assert!(error.contains(advice), "{flags}: {error}");
        }
    }
}
