//! Pools: nodes that can run the same driver image.

use std::collections::BTreeMap;

use gpu_driver_api::keys::nfd;
use gpu_driver_model::Node;
use serde::{Deserialize, Serialize};

/// How the kubelet's `osImage` starts, with the OS id that goes with it. The first match wins. An empty id
/// means that the image's name does not give the OS tag.
const OS_IMAGES: &[(&str, &str)] = &[
    ("Ubuntu", "ubuntu"),
    ("Debian", "debian"),
    ("Red Hat Enterprise Linux CoreOS", ""),
    ("Red Hat Enterprise Linux", "rhel"),
    ("Rocky Linux", "rocky"),
    ("Oracle Linux", "ol"),
    ("CentOS", "centos"),
    ("Amazon Linux", "amzn"),
    ("SUSE Linux Enterprise Server", "sles"),
    ("SUSE Linux Micro", "sl-micro"),
];

/// Nodes that can run the same driver image.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Pool {
    /// The OS and its version, such as `ubuntu24.04`. Empty if the node does not reveal it, in which case the
    /// driver needs `osTag`.
    pub os_tag: String,
    /// The kernel release, for precompiled modules.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<String>,
    /// The RHCOS build, on OpenShift.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rhcos: Option<String>,
}

/// What, besides the OS, divides a driver's nodes into pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// Nothing.
    Os,
    /// The kernel.
    Kernel,
    /// The RHCOS build, where a node has one.
    Rhcos,
}

impl Pool {
    /// The pool of a node, from discovery labels or else from what its kubelet reports. `None` if its
    /// kernel is needed and unknown. An unknown OS gives an empty tag.
    pub fn of(node: &Node, split: Split) -> Option<Self> {
        let label = |key| node.labels.get(key).filter(|value| !value.is_empty());
        let discovered =
            label(nfd::OS_ID).zip(label(nfd::OS_VERSION)).map(|(id, version)| os_tag(id, version));
        let reported = || Self::reported_by(node);
        let kernel = || label(nfd::KERNEL).map(Into::into).or_else(|| reported().kernel);
        Some(Self {
            os_tag: discovered.unwrap_or_else(|| reported().os_tag),
            kernel: if split == Split::Kernel { Some(kernel()?) } else { None },
            rhcos: label(nfd::OSTREE).filter(|_| split == Split::Rhcos).map(Into::into),
        })
    }

    /// The OS and the kernel that a node's kubelet reports, whatever its labels say.
    pub fn reported_by(node: &Node) -> Self {
        Self {
            os_tag: os_tag_of_image(&node.os_image).unwrap_or_default(),
            // Discovery writes `+` as `_`, and so do image tags.
            kernel: (!node.kernel.is_empty()).then(|| node.kernel.replace('+', "_")),
            rhcos: None,
        }
    }

    /// Whether the node has every discovery label that this pool is defined by: the OS, and the kernel or the
    /// RHCOS build if the pool has one.
    pub fn is_discovered_on(&self, node: &Node) -> bool {
        let needed = [
            Some(nfd::OS_ID),
            Some(nfd::OS_VERSION),
            self.kernel.as_ref().map(|_| nfd::KERNEL),
            self.rhcos.as_ref().map(|_| nfd::OSTREE),
        ];
        needed.into_iter().flatten().all(|key| node.labels.contains(key))
    }

    /// The pool that a node selector on discovery labels describes.
    pub fn selected_by(selector: &BTreeMap<String, String>) -> Self {
        let version = selector.get(nfd::OS_VERSION).or(selector.get(nfd::OS_MAJOR));
        Self {
            os_tag: selector
                .get(nfd::OS_ID)
                .zip(version)
                .map(|(id, version)| os_tag(id, version))
                .unwrap_or_default(),
            kernel: selector.get(nfd::KERNEL).cloned(),
            rhcos: selector.get(nfd::OSTREE).cloned(),
        }
    }
}

fn os_tag(id: &str, version: &str) -> String {
    match id {
        "rhel" | "rocky" | "ol" => [id, version.split('.').next().unwrap_or(version)].concat(),
        _ => [id, version].concat(),
    }
}

fn os_tag_of_image(image: &str) -> Option<String> {
    let (_, id) =
        OS_IMAGES.iter().find(|(name, _)| image.starts_with(name)).filter(|(_, id)| !id.is_empty())?;
    let version = image.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()))?;
    let parts = |count| version.split('.').take(count).collect::<Vec<_>>().join(".");
    let version = match (*id, image.split_once(" SP")) {
        ("sles", Some((_, service_pack))) => format!("{version}.{}", service_pack.split_whitespace().next()?),
        ("amzn", _) => parts(1),
        _ => parts(2),
    };
    Some(os_tag(id, &version))
}
