//! The tools that would put an operator back, besides Helm, and how each is stopped.

use gpu_driver_decide::ResourceId;
use serde_json::Value;

use super::shell::{MigrationStep, Shell, quoted, step};
use crate::fetch::{items, text};

/// With these, Argo CD and Flux leave an object in place when it goes from Git.
const NOT_PRUNED: [&str; 2] = [
    "argocd.argoproj.io/sync-options=Delete=false,Prune=false",
    "kustomize.toolkit.fluxcd.io/prune=disabled",
];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Installer<'a> {
    Flux {
        namespace: &'a str,
        name: &'a str,
    },
    ArgoCd {
        application: &'a str,
    },
    Olm {
        version: &'a str,
    },
    FluxKustomization {
        name: &'a str,
    },
    /// A tool has applied what it rendered from the chart, as Argo CD does, or Helm's record is out of sight.
    Unknown,
}

impl<'a> Installer<'a> {
    /// The tool that has applied `object`. `has_release` says whether Helm has a record of it.
    pub(super) fn of(object: &'a Value, has_release: bool) -> Option<Self> {
        let meta = &object["metadata"];
        let label = |key: &str| meta["labels"][key].as_str();
        let flux = label("helm.toolkit.fluxcd.io/namespace").zip(label("helm.toolkit.fluxcd.io/name"));
        let tracked = meta["annotations"]["argocd.argoproj.io/tracking-id"].as_str();
        let application =
            tracked.and_then(|id| id.split(':').next()).or(label("argocd.argoproj.io/instance"));
        let version =
            items(&meta["ownerReferences"]).iter().find(|owner| owner["kind"] == "ClusterServiceVersion");
        let lacks_release = label("app.kubernetes.io/managed-by") == Some("Helm") && !has_release;
        flux.map(|(namespace, name)| Self::Flux { namespace, name })
            .or(application.map(|application| Self::ArgoCd { application }))
            .or(version.map(|owner| Self::Olm { version: text(&owner["name"]) }))
            .or(label("kustomize.toolkit.fluxcd.io/name").map(|name| Self::FluxKustomization { name }))
            .or(lacks_release.then_some(Self::Unknown))
    }

    /// The step that keeps it from putting `operator`, such as "NVIDIA's operator", back.
    pub(super) fn stop(
        &self,
        shell: &Shell,
        resources: impl Iterator<Item = ResourceId>,
        operator: &str,
    ) -> MigrationStep {
        let resources: Vec<_> = resources.map(|id| id.for_kubectl()).collect();
        // What would make such a tool's own settings again is out of sight, so a person must stop it.
        let by_hand = |what: String| {
            let advice = quoted(&format!("{what}. Then run this script again with INSTALLER_IS_STOPPED=yes"));
            let confirm =
                format!(r#"[ "${{INSTALLER_IS_STOPPED:-}}" = yes ] || {{ echo {advice} >&2; exit 1; }}"#);
            let names = resources.iter().map(String::as_str);
            let words: Vec<_> =
                ["annotate", "--overwrite"].into_iter().chain(names).chain(NOT_PRUNED).collect();
            let purpose = format!(
                "Keep Argo CD and Flux from pruning the resources, and with them every driver. Then stop whatever would put {operator} back."
            );
            step(purpose, [shell.command("kubectl", &words, None), confirm])
        };
        match self {
            Self::Flux { namespace, name } => {
                let words = [
                    "patch",
                    "helmrelease",
                    name,
                    "--type",
                    "merge",
                    "--patch",
                    r#"{"spec":{"suspend":true}}"#,
                ];
                let purpose = format!(
                    "Keep Flux from putting {operator} back. Set `suspend: true` in Git too, and remove the HelmRelease only after the last step."
                );
                step(purpose, [shell.command("kubectl", &words, Some(namespace))])
            }
            Self::ArgoCd { application } => by_hand(format!(
                "Delete the Argo CD Application {application} with --cascade=false, and keep any ApplicationSet or parent Application from making it again"
            )),
            Self::FluxKustomization { name } => {
                by_hand(format!("Take {operator} out of the Flux Kustomization {name}, or suspend that"))
            }
            Self::Unknown => by_hand(format!(
                "No Helm release can be seen for {operator}, though it comes from a chart. Stop whatever applies it, such as \
                 Argo CD, without deleting what that has made"
            )),
            Self::Olm { version } => {
                let package = version.split('.').next().unwrap_or_default();
                let selector = format!("operators.coreos.com/{package}.{}", shell.namespace);
                let commands = [
                    shell.kubectl(&["delete", "subscriptions.operators.coreos.com", "--selector", &selector]),
                    shell.kubectl(&[
                        "delete",
                        "clusterserviceversion",
                        version,
                        "--cascade=orphan",
                        "--ignore-not-found",
                    ]),
                ];
                step(format!("Keep OLM from putting {operator} back. The resources stay."), commands)
            }
        }
    }
}
