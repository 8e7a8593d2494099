//! A volume together with the place where one container has it.

use k8s_openapi::api::core::v1::{
    ConfigMapVolumeSource, EmptyDirVolumeSource, HostPathVolumeSource, KeyToPath, SecretVolumeSource, Volume,
    VolumeMount,
};

use crate::fields::HostPath;

pub(crate) const VALIDATIONS_DIR: &str = "/run/nvidia/validations";
pub(crate) const HOST_ROOT_VOLUME: &str = "host-root";

#[derive(Clone)]
pub(crate) struct Mount {
    pub(crate) volume: Volume,
    pub(crate) place: VolumeMount,
}

impl Mount {
    fn new(name: &str, path: &str, volume: Volume) -> Self {
        let place = VolumeMount { name: name.into(), mount_path: path.into(), ..VolumeMount::default() };
        Self { volume: Volume { name: name.into(), ..volume }, place }
    }

    /// A path of the host, under the same path in the container.
    pub(crate) fn host(name: &str, path: &str) -> Self {
        let source = HostPathVolumeSource { path: path.into(), type_: None };
        Self::new(name, path, Volume { host_path: Some(source), ..Volume::default() })
    }

    pub(crate) fn empty_dir(name: &str, path: &str) -> Self {
        Self::new(
            name,
            path,
            Volume { empty_dir: Some(EmptyDirVolumeSource::default()), ..Volume::default() },
        )
    }

    /// The volume is named by its purpose, since not every name of a ConfigMap can name a volume.
    pub(crate) fn config_map(name: &str, config_map: &str, path: &str) -> Self {
        let source = ConfigMapVolumeSource { name: config_map.into(), ..ConfigMapVolumeSource::default() };
        Self::new(name, path, Volume { config_map: Some(source), ..Volume::default() })
    }

    pub(crate) fn secret(name: &str, secret: &str, path: &str) -> Self {
        let source = SecretVolumeSource { secret_name: Some(secret.into()), ..SecretVolumeSource::default() };
        Self::new(name, path, Volume { secret: Some(source), ..Volume::default() })
    }

    /// The files that say how far the node has come.
    pub(crate) fn validations() -> Self {
        Self::host("run-nvidia-validations", VALIDATIONS_DIR).created()
    }

    pub(crate) fn host_root(root: &str) -> Self {
        Self::host(HOST_ROOT_VOLUME, root).at("/host").following_host()
    }

    /// The driver container's files, where NVIDIA's programs look for them.
    pub(crate) fn driver_root(directory: &HostPath) -> Self {
        Self::host("driver-install-dir", &directory.path).created().at("/driver-root").following_host()
    }

    pub(crate) fn cdi_specs() -> Self {
        Self::host("cdi-root", "/var/run/cdi").created()
    }

    /// The kubelet creates the directory if it is missing.
    pub(crate) fn created(self) -> Self {
        self.of_type("DirectoryOrCreate")
    }

    /// The pod does not start without the directory.
    pub(crate) fn required(self) -> Self {
        self.of_type("Directory")
    }

    pub(crate) fn of_type(mut self, type_: &str) -> Self {
        self.volume.host_path.iter_mut().for_each(|source| source.type_ = Some(type_.into()));
        self
    }

    /// Only these keys of the ConfigMap or Secret, each under the name of a file.
    pub(crate) fn only(mut self, files: &[(&str, &str)]) -> Self {
        let item = |&(key, file): &(&str, &str)| KeyToPath {
            key: key.into(),
            path: file.into(),
            ..KeyToPath::default()
        };
        let items = || Some(files.iter().map(item).collect());
        self.volume.config_map.iter_mut().for_each(|source| source.items = items());
        self.volume.secret.iter_mut().for_each(|source| source.items = items());
        self
    }

    pub(crate) fn executable(mut self) -> Self {
        self.volume.config_map.iter_mut().for_each(|source| source.default_mode = Some(0o755));
        self
    }

    /// The pod starts without the ConfigMap.
    pub(crate) fn optional(mut self) -> Self {
        self.volume.config_map.iter_mut().for_each(|source| source.optional = Some(true));
        self
    }

    pub(crate) fn at(mut self, path: &str) -> Self {
        self.place.mount_path = path.into();
        self
    }

    pub(crate) fn sub_path(mut self, file: &str) -> Self {
        self.place.sub_path = Some(file.into());
        self
    }

    pub(crate) fn read_only(mut self) -> Self {
        self.place.read_only = Some(true);
        self
    }

    /// What the host mounts below it later shows in the container.
    pub(crate) fn following_host(mut self) -> Self {
        self.place.mount_propagation = Some("HostToContainer".into());
        self
    }

    /// What the container mounts below it shows on the host too.
    pub(crate) fn shared_with_host(mut self) -> Self {
        self.place.mount_propagation = Some("Bidirectional".into());
        self
    }
}
