//! Uploads: the image and the chart to a registry, and the crates.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{Tools, parse_yaml};

use super::assemble::CHECKSUMS;
use super::{Layout, Registry, output};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transport {
    Tls,
    /// For a registry on loopback.
    PlainHttp,
}

pub(super) fn push(layout: &Layout, registry: &Registry, transport: Transport) -> Result<()> {
    let advice = || format!("{} is incomplete: run `cargo xtask release assemble`", layout.assets.display());
    ensure!(layout.assets.join(CHECKSUMS).is_file(), advice());
    let mut check = Command::new("sha256sum");
    output(check.args(["--check", "--quiet", CHECKSUMS]).current_dir(&layout.assets)).with_context(advice)?;
    let helm = Tools::find()?.path("helm");
    let values = output(Command::new(&helm).args(["show", "values"]).arg(layout.chart()))?;
    let values = parse_yaml(&values)?.pop().unwrap_or_default();
    let assembled_for = &values["operator"]["repository"];
    ensure!(
        *assembled_for == registry.0,
        "the chart takes its image from {assembled_for}: assemble it for {}",
        registry.0
    );
    let is_plain = transport == Transport::PlainHttp;

    // The image first, so that no published chart lacks it.
    let mut skopeo = Command::new("skopeo");
    skopeo.args(["copy", "--all", "--preserve-digests"]).args(is_plain.then_some("--dest-tls-verify=false"));
    skopeo.arg(format!("oci-archive:{}", layout.image().display()));
    output(skopeo.arg(format!("docker://{}", registry.image())))?;
    println!("Pushed {}.", registry.image());

    let mut helm = Command::new(helm);
    helm.arg("push").arg(layout.chart()).arg(registry.charts()).args(is_plain.then_some("--plain-http"));
    print!("{}", output(&mut helm)?);
    Ok(())
}

/// Cargo takes every package that may be published, in the order of their dependencies.
pub(super) fn crates(uploads: bool) -> Result<()> {
    let mut cargo = crate::cargo::command();
    cargo.args(["publish", "--workspace", "--locked"]).args((!uploads).then_some("--dry-run"));
    // Libraries leave the choice of a Kubernetes version to the program.
    output(cargo.env("K8S_OPENAPI_ENABLED_VERSION", "1.33")).map(drop)
}
