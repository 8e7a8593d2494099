//! NVIDIA's chart and operator: the real ones, or stand-ins that behave as those do.

mod stand_in;

use std::convert::Infallible;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpu_driver_lab::{Lab, workspace_root};
use serde_json::json;

pub(super) enum Nvidia {
    StandIn,
    /// A checkout of NVIDIA/gpu-operator, and a folder with its programs `gpu-operator` and `manage-crds`.
    Real {
        source: PathBuf,
        programs: PathBuf,
    },
}

impl Nvidia {
    pub(super) fn real() -> Result<Self> {
        let path = |name| {
            std::env::var_os(name)
                .map(PathBuf::from)
                .with_context(|| format!("set {name}; see docs/node-test.md"))
        };
        Ok(Self::Real {
            source: path("NVIDIA_OPERATOR_SOURCE")?,
            programs: path("NVIDIA_OPERATOR_PROGRAMS")?,
        })
    }

    /// A cluster in which the chart is `theirs`, with the CRDs that installing it gives.
    pub(super) async fn lab(&self) -> Result<Lab> {
        let (lab, chart) = match self {
            Self::StandIn => {
                let lab = Lab::start().await?;
                lab.run_program(write_crd_stand_in(&lab)?, &[]).await?;
                (lab, workspace_root().join("bins/gpu-driver-operator/tests/cluster/migrating/nvidia/chart"))
            }
            Self::Real { source, programs } => {
                let lab = Lab::builder().without_crds().start().await?;
                write_launcher(
                    &lab,
                    source,
                    &programs.join("gpu-operator"),
                    "--leader-elect-namespace=gpu-operator",
                )?;
                write_launcher(&lab, source, &programs.join("manage-crds"), "")?;
                (lab, source.join("deployments/gpu-operator"))
            }
        };
        symlink(chart, lab.folder().join("theirs"))?;
        Ok(lab)
    }

    /// Runs the operator whenever its Deployment has a pod.
    pub(super) async fn run(&self, lab: &Lab) -> Result<Infallible> {
        match self {
            Self::StandIn => stand_in::run(lab).await,
            Self::Real { .. } => {
                lab.run_in_pods("gpu-operator", &lab.hook_programs().join("gpu-operator")).await
            }
        }
    }
}

fn write_program(lab: &Lab, name: &Path, script: &str) -> Result<PathBuf> {
    let path = lab.hook_programs().join(name.file_name().context("no name")?);
    std::fs::create_dir_all(lab.hook_programs())?;
    std::fs::write(
        &path,
        format!("#!/bin/sh\nset -eu\nexport PATH=/usr/sbin:/usr/bin:/sbin:/bin\n{script}\n"),
    )?;
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755))?;
    Ok(path)
}

/// In namespaces of its own, the program has its pod's name, and the files of its image.
fn write_launcher(lab: &Lab, source: &Path, program: &Path, flags: &str) -> Result<PathBuf> {
    let (source, path) = (source.display(), program.display());
    let inside = format!(
        r#"hostname "$HOSTNAME"; mount -t tmpfs none /opt; mkdir /opt/gpu-operator; cd /opt/gpu-operator
        cp -r "{source}"/assets/* "{source}"/manifests "{source}"/deployments/gpu-operator/crds/* .
        cp "{source}"/deployments/gpu-operator/charts/node-feature-discovery/crds/* .
        exec "{path}" "$@" {flags}"#
    );
    write_program(
        lab,
        program,
        &format!(r#"exec unshare --map-root-user --mount --uts sh -euc '{inside}' sh "$@""#),
    )
}

/// NVIDIA's CRDs lack our fields, of which these stand for all.
fn write_crd_stand_in(lab: &Lab) -> Result<PathBuf> {
    let schema = "/spec/versions/0/schema/openAPIV3Schema/properties";
    let kubectl =
        format!("'{}' --kubeconfig '{}'", lab.tools().path("kubectl").display(), lab.kubeconfig().display());
    let strip = |(crd, driver)| {
        let fields =
            ["status/properties/rollout", "status/properties/observedGeneration", "status/properties/nodes"]
                .map(String::from);
        let fields =
            fields.into_iter().chain([format!("{driver}/properties/upgradePolicy/properties/paused")]);
        let paths: Vec<_> = fields.map(|field| format!("{schema}/{field}")).collect();
        // Adding first lets it run twice.
        let add = paths.iter().map(|path| json!({"op": "add", "path": path, "value": {"type": "object"}}));
        let patch: Vec<_> =
            add.chain(paths.iter().map(|path| json!({"op": "remove", "path": path}))).collect();
        format!(
            "{kubectl} --cache-dir '{}' patch crd {crd}.nvidia.com --type json --patch '{}'",
            lab.folder().join("cache").display(),
            json!(patch)
        )
    };
    let script =
        [("nvidiadrivers", "spec"), ("clusterpolicies", "spec/properties/driver")].map(strip).join("\n");
    write_program(lab, Path::new("manage-crds"), &script)
}
