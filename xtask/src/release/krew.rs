//! The manifest from which krew, kubectl's plugin manager, installs the plugin.

use serde_json::{Value, json};

use super::parts::Platform;
use super::{PLUGIN, VERSION};

/// krew wants the file named after the plugin.
pub(super) const MANIFEST: &str = "gpu-driver.yaml";

pub(super) struct Archive {
    pub(super) platform: Platform,
    pub(super) sha256: String,
}

pub(super) fn archive_name(platform: &Platform) -> String {
    format!("{PLUGIN}-{VERSION}-{platform}.tar.gz")
}

pub(super) fn manifest(homepage: &str, archives: &[Archive]) -> Value {
    let homepage = homepage.trim_end_matches('/');
    let entry = |Archive { platform, sha256 }: &Archive| {
        json!({
            "selector": {"matchLabels": {"os": platform.os, "arch": platform.architecture}},
            "uri": format!("{homepage}/releases/download/v{VERSION}/{}", archive_name(platform)),
            "sha256": sha256,
            "bin": PLUGIN,
        })
    };
    json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": {"name": "gpu-driver"},
        "spec": {
            "version": format!("v{VERSION}"),
            "homepage": homepage,
            "shortDescription": "Watch, plan and steer GPU driver rollouts",
            "description": "Shows how far gpu-driver-operator has come and why a node waits, and steers its rollouts.",
            "platforms": archives.iter().map(entry).collect::<Value>(),
        },
    })
}
