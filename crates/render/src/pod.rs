//! The driver pod of one pool, and its fingerprints.

use gpu_driver_api::FieldError;
use gpu_driver_placement::Pool;
use k8s_openapi::api::core::v1::{
    ConfigMapVolumeSource, EmptyDirVolumeSource, LocalObjectReference, PodSpec, Volume,
};
use serde_json::json;

use crate::companions::PROBE_CONFIG_MAP;
use crate::describe::drop_repeats;
use crate::driver::{Install, PodOnly};
use crate::mounts::{self, Mounts, host_volume};
use crate::{Error, Kind, Proxy, Recipe, Site, fingerprint, image};

pub(crate) const HOST_ROOT_VOLUME: &str = "host-root";
pub(crate) const PROBE_VOLUME: &str = "driver-startup-probe-script";
pub(crate) const VFIO_VOLUME: &str = "vfio";
pub(crate) const TOOLKIT_VOLUME: &str = "shared-nvidia-driver-toolkit";

/// A recipe, resolved for one pool at one site.
pub(crate) struct Blueprint<'a> {
    pub(crate) install: &'a Install,
    pub(crate) pod: &'a PodOnly,
    pub(crate) site: &'a Site,
    pub(crate) os_tag: &'a str,
    pub(crate) image: String,
    pub(crate) optional: Mounts,
    pub(crate) toolkit: Option<Toolkit<'a>>,
    /// OpenShift's version and proxy, where the pod is told of them.
    pub(crate) openshift: Option<(&'a str, &'a Proxy)>,
    /// Changes when the modules must be installed anew.
    pub(crate) install_fingerprint: String,
    /// Changes with the contents of the ConfigMaps and Secrets.
    pub(crate) contents_fingerprint: String,
    /// Changes when the pod must be replaced.
    pub(crate) workload_fingerprint: String,
    /// The same, but not with the keys or values of a ConfigMap or Secret. `None` if the pod reads none.
    pub(crate) settings_fingerprint: Option<String>,
}

pub(crate) struct Toolkit<'a> {
    pub(crate) rhcos: &'a str,
    /// `None` if the Driver Toolkit has no image for this build.
    pub(crate) image: Option<&'a str>,
}

impl<'a> Blueprint<'a> {
    pub(crate) fn new(recipe: &'a Recipe, pool: &'a Pool, site: &'a Site) -> Result<Self, Error> {
        let Recipe { install, pod } = recipe;
        let path = install.kind.path();
        let contents_fingerprint = fingerprint(&mounts::contents(install, site)?);
        let os_tag = if install.os_tag.is_empty() { &pool.os_tag } else { &install.os_tag };
        let image = image::with_suffix(
            &install.image,
            &pool.kernel.iter().chain([os_tag]).cloned().collect::<Vec<_>>().join("-"),
        );
        if !image::is_reference(&image) || (os_tag.is_empty() && !recipe.suits_any_os()) {
            return Err(FieldError::new(
                format!("{path}.osTag"),
                format!("the nodes' OS and kernel make the invalid image {image:?}; set osTag"),
            )
            .into());
        }
        if pod.manager_image.is_empty() && site.manager_image.is_empty() {
            return Err(FieldError::new(
                format!("{path}.manager.image"),
                "is missing; set it, or DRIVER_MANAGER_IMAGE on the operator",
            )
            .into());
        }
        let toolkit =
            site.openshift.as_ref().zip(pool.rhcos.as_deref()).filter(|_| recipe.uses_toolkit(site));
        let toolkit = toolkit.map(|(openshift, rhcos)| Toolkit {
            rhcos,
            image: openshift.toolkit_images.get(rhcos).map(String::as_str),
        });
        let told = toolkit.is_some() || recipe.is_always_told_of_openshift();
        let openshift = site
            .openshift
            .as_ref()
            .filter(|_| told)
            .map(|openshift| (openshift.version.as_str(), &openshift.proxy));

        // Fingerprints come from what was asked for, not from the rendered pod, so that a release
        // which renders differently restarts nothing.
        let mut optional = Mounts::of_spec(install, os_tag, site)?;
        let mut unordered =
            Install { image: image.clone(), os_tag: String::new(), no_toolkit: false, ..install.clone() };
        for env in [
            Some(&mut unordered.env),
            unordered.gds.as_mut().map(|gds| &mut gds.env),
            unordered.gdrcopy.as_mut().map(|gdrcopy| &mut gdrcopy.env),
        ] {
            env.into_iter().for_each(|env| env.sort_by(|one, other| one.name.cmp(&other.name)));
        }
        let mut installed = json!({
            "install": unordered,
            "kernel": pool.kernel,
            "moduleSuffix": (install.gds.is_some() || install.gdrcopy.is_some()).then_some(os_tag),
            "toolkit": toolkit.as_ref().map(|toolkit| (toolkit.rhcos, toolkit.image)),
            "openshift": openshift,
        });
        let reads_contents = mounts::sources(install).next().is_some();
        let settings_fingerprint = reads_contents.then(|| fingerprint(&(&installed, pod)));
        installed["files"] = optional.mounts.iter().map(|mount| mount.mount_path.as_str()).collect();
        let install_fingerprint = fingerprint(&installed);
        let workload_fingerprint = fingerprint(&(&install_fingerprint, &contents_fingerprint, pod));
        optional.add_host_files(install, os_tag, site);
        Ok(Self {
            install,
            pod,
            site,
            os_tag,
            image,
            optional,
            toolkit,
            openshift,
            install_fingerprint,
            contents_fingerprint,
            workload_fingerprint,
            settings_fingerprint,
        })
    }

    pub(crate) fn trusts_proxy_ca(&self) -> bool {
        self.openshift.is_some_and(|(_, proxy)| !proxy.trusted_ca.is_empty())
    }

    /// The pod, less its placement and account.
    pub(crate) fn spec(&self, digest: &str) -> PodSpec {
        let (init, containers) = (self.manager(digest), self.containers(digest));
        let mut volumes = self.volumes();
        volumes.retain(|volume| {
            containers
                .iter()
                .chain([&init])
                .flat_map(|each| each.volume_mounts.iter().flatten())
                .any(|mount| mount.name == volume.name)
        });
        let mut pull_secrets = self.pod.pull_secrets.clone();
        if self.pod.manager_image.is_empty() {
            pull_secrets.extend(self.site.manager_pull_secrets.iter().cloned());
            drop_repeats(&mut pull_secrets);
        }
        PodSpec {
            init_containers: Some(vec![init]),
            containers,
            volumes: Some(volumes),
            host_pid: Some(true),
            host_ipc: (self.install.kind == Kind::PolicyVgpuManager).then_some(true),
            host_network: self.pod.host_network.then_some(true),
            dns_policy: self.pod.host_network.then(|| "ClusterFirstWithHostNet".into()),
            image_pull_secrets: (!pull_secrets.is_empty())
                .then(|| pull_secrets.into_iter().map(|name| LocalObjectReference { name }).collect()),
            priority_class_name: Some(self.pod.priority_class.clone()),
            security_context: self.pod.security_context.clone(),
            termination_grace_period_seconds: self.install.kind.is_vgpu_host().then_some(120),
            ..PodSpec::default()
        }
    }

    /// Every volume that some container might mount.
    fn volumes(&self) -> Vec<Volume> {
        let (created, existing) = (Some("DirectoryOrCreate"), Some("Directory"));
        let on_host = [
            ("run-nvidia", "/run/nvidia", created),
            ("var-log", "/var/log", None),
            ("dev-log", "/dev/log", None),
            ("host-os-release", "/etc/os-release", None),
            ("cgroup", "/sys/fs/cgroup", None),
            (VFIO_VOLUME, "/dev/vfio", None),
            ("run-nvidia-fabricmanager", "/run/nvidia-fabricmanager", created),
            ("run-nvidia-topologyd", "/run/nvidia-topologyd", created),
            (
                "mlnx-ofed-usr-src",
                if self.pod.host_mofed_sources { "/usr/src" } else { "/run/mellanox/drivers/usr/src" },
                created,
            ),
            ("run-mellanox-drivers", "/run/mellanox/drivers", created),
            (HOST_ROOT_VOLUME, &self.install.host_root, None),
            ("host-sys", "/sys", existing),
            ("firmware-search-path", "/sys/module/firmware_class/parameters/path", None),
            ("host-sys-devices-system", "/sys/devices/system", existing),
            ("nv-firmware", "/run/nvidia/driver/lib/firmware", created),
        ];
        let script = ConfigMapVolumeSource {
            name: PROBE_CONFIG_MAP.into(),
            default_mode: Some(0o755),
            ..ConfigMapVolumeSource::default()
        };
        let others = [
            Volume { name: PROBE_VOLUME.into(), config_map: Some(script), ..Volume::default() },
            Volume {
                name: TOOLKIT_VOLUME.into(),
                empty_dir: Some(EmptyDirVolumeSource::default()),
                ..Volume::default()
            },
            Mounts::trusted_ca().0,
        ];
        on_host
            .map(|(name, path, kind)| host_volume(name, path, kind))
            .into_iter()
            .chain(others)
            .chain(self.optional.volumes.clone())
            .collect()
    }
}
