//! The names of a driver's objects.

use gpu_driver_api::keys;
use gpu_driver_model::syntax;
use gpu_driver_placement::Pool;

use crate::names::{safe, shortened};
use crate::{Driver, Kind, fingerprint};

/// Every name that [`Driver::account_name`] gives, and that NVIDIA's operator does.
pub(crate) const ACCOUNTS: &[&str] = &[
    "nvidia-driver",
    "nvidia-vgpu-manager",
    "nvidia-gpu-driver-*",
    "nvidia-vgpu-driver-*",
    "nvidia-vgpu-manager-*",
];

/// FNV-1a in the alphabet of NVIDIA's operator, so that it finds the names it expects on the way back.
fn name_hash(text: &str) -> String {
    let hash =
        text.bytes().fold(2_166_136_261_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(16_777_619));
    hash.to_string().bytes().map(|digit| char::from(b"456789bcdf"[usize::from(digit - b'0')])).collect()
}

pub(crate) fn os_label(pool: &Pool) -> &str {
    if pool.os_tag.is_empty() { "any" } else { &pool.os_tag }
}

pub(crate) fn kernel_label(kernel: &str) -> String {
    let plain = ["x86_64_64k", "aarch64_64k", "x86_64", "aarch64"]
        .iter()
        .fold(kernel.to_owned(), |kernel, arch| kernel.replace(arch, ""));
    let plain = plain.replace('_', ".").to_lowercase();
    safe(plain.strip_suffix('.').unwrap_or(&plain))
}

impl Driver {
    /// The name that NVIDIA's operator gives a ClusterPolicy's only DaemonSet, and the `app` label of all of them.
    pub fn plain_name(&self) -> Option<&'static str> {
        match self.recipe.install.kind {
            Kind::PolicyDriver => Some(keys::POLICY_DRIVER_APP),
            Kind::PolicyVgpuManager => Some(keys::POLICY_VGPU_MANAGER_APP),
            _ => None,
        }
    }

    /// The name of a new DaemonSet for `pool`.
    pub fn daemon_set_name(&self, pool: &Pool) -> String {
        let head = match self.recipe.install.kind {
            Kind::Gpu => "nvidia-gpu-driver",
            Kind::Vgpu => "nvidia-vgpu-driver",
            Kind::VgpuHostManager => "nvidia-vgpu-host-manager-driver",
            Kind::PolicyDriver => keys::POLICY_DRIVER_APP,
            Kind::PolicyVgpuManager => keys::POLICY_VGPU_MANAGER_APP,
        };
        let hashed = [Some(&self.owner.uid), pool.kernel.as_ref(), pool.rhcos.as_ref()]
            .into_iter()
            .flatten()
            .cloned()
            .collect::<Vec<_>>();
        safe(&format!("{head}-{}-{}", os_label(pool), name_hash(&hashed.join("-"))))
    }

    /// The name of the ServiceAccount, and of the RBAC objects and the SCC that go with it.
    pub(crate) fn account_name(&self, pool: &Pool) -> String {
        let head = match self.recipe.install.kind {
            Kind::Gpu => "nvidia-gpu-driver",
            Kind::Vgpu => "nvidia-vgpu-driver",
            Kind::VgpuHostManager => "nvidia-vgpu-manager",
            Kind::PolicyDriver => return "nvidia-driver".into(),
            Kind::PolicyVgpuManager => return "nvidia-vgpu-manager".into(),
        };
        let (resource, os) = (&self.owner.name, os_label(pool));
        let name = format!("{head}-{resource}-{os}");
        // A dash in the tag would let two pairs of resource and tag spell the same name.
        if syntax::is_object_name(&name) && !os.contains('-') {
            name
        } else {
            shortened(&name, &fingerprint(&(resource, os)))
        }
    }
}
