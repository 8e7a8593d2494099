//! How a container is told which GPUs it may use, where CDI does not do that.

/// In a container: its GPUs, as `all` or as a list.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
/// In the toolkit: whether the runtime honours [`VISIBLE_DEVICES`] in an unprivileged container.
pub const ACCEPT_VARIABLE: &str = "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED";
/// In the toolkit: whether the runtime honours a list that is given as mounts.
pub const ACCEPT_MOUNTS: &str = "ACCEPT_NVIDIA_VISIBLE_DEVICES_AS_VOLUME_MOUNTS";
/// In the toolkit: where the runtime looks the names of a list up.
pub const RUNTIME_MODE: &str = "NVIDIA_CONTAINER_RUNTIME_MODE";
/// In a device plugin: the ways in which it hands GPUs out.
pub const STRATEGY: &str = "DEVICE_LIST_STRATEGY";

/// The lists of GPUs that a device plugin writes, or that a toolkit honours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceLists {
    /// In [`VISIBLE_DEVICES`].
    pub variable: bool,
    /// As mounts.
    pub mounts: bool,
    /// Whether a list may name a GPU by its bare UUID. In the mode `cdi` the runtime knows only `all` and CDI names.
    pub uuids: bool,
}

/// What NVIDIA's programs do unless told otherwise.
impl Default for DeviceLists {
    fn default() -> Self {
        Self { variable: true, mounts: false, uuids: true }
    }
}

impl DeviceLists {
    /// Those of a toolkit or a device plugin that has these variables. Of a repeated name the last counts.
    pub fn of<'a>(env: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let (mut lists, mut uses_nri) = (Self::default(), false);
        for (name, value) in env {
            let is_on = crate::syntax::switch(value) == Some(true);
            match name {
                ACCEPT_VARIABLE => lists.variable = is_on,
                ACCEPT_MOUNTS => lists.mounts = is_on,
                RUNTIME_MODE => lists.uuids = value != "cdi",
                STRATEGY if !value.is_empty() => {
                    (lists.variable, lists.mounts) =
                        (value.contains("envvar"), value.contains("volume-mounts"));
                }
                "ENABLE_NRI_PLUGIN" => uses_nri = is_on,
                _ => {}
            }
        }
        // With NRI, no container is started by NVIDIA's runtime.
        if uses_nri { Self { variable: false, mounts: false, uuids: false } } else { lists }
    }

    /// Whether each list of `other` is among these.
    pub fn covers(self, other: Self) -> bool {
        self.variable >= other.variable && self.mounts >= other.mounts && self.uuids >= other.uuids
    }
}
