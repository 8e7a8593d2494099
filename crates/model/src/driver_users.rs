use gpu_driver_api::{FieldError, PodDeletion};

use crate::{Claims, Phase, Pod, Selector, syntax};

/// Which pods use the driver: those that [`Pod::uses_gpu`] finds, and those that an administrator has named.
///
/// The operator and driver-manager both ask this, so that they agree on when a node is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DriverUsers {
    selector: Option<Selector>,
    resources: Vec<String>,
    /// As `namespace/name`.
    daemon_sets: Vec<String>,
}

impl DriverUsers {
    /// Checks `podSelector`, `resources` and `daemonSets`. An error's field is relative to `podDeletion`.
    pub fn new(given: &PodDeletion) -> Result<Self, FieldError> {
        let selector = given.pod_selector.as_deref().unwrap_or_default().parse::<Selector>();
        let selector = selector.map_err(|error| FieldError::new("podSelector", error))?;

        let resources = given.resources.clone().unwrap_or_default();
        if let Some(name) = resources.iter().find(|name| !syntax::is_resource_pattern(name)) {
            let problem = format!(
                "{name:?} is not an extended resource; write one such as example.com/vgpu or example.com/*"
            );
            return Err(FieldError::new("resources", problem));
        }

        let daemon_sets = given.daemon_sets.clone().unwrap_or_default();
        if let Some(path) = daemon_sets.iter().find(|path| !is_path(path)) {
            let problem = format!(
                "{path:?} is not a namespace and a name; write one such as kube-system/device-plugin"
            );
            return Err(FieldError::new("daemonSets", problem));
        }
        Ok(Self { selector: (!selector.is_empty()).then_some(selector), resources, daemon_sets })
    }

    /// Reads the node annotation [`DRIVER_USERS`](gpu_driver_api::keys::DRIVER_USERS).
    pub fn from_annotation(text: &str) -> Result<Self, FieldError> {
        let given = serde_json::from_str(text).map_err(|error| FieldError::new("podDeletion", error))?;
        Self::new(&given)
    }

    /// The value of that annotation. `None` if nothing has been named.
    pub fn to_annotation(&self) -> Option<String> {
        if *self == Self::default() {
            return None;
        }
        let unless_empty = |names: &Vec<String>| (!names.is_empty()).then(|| names.clone());
        let mut named = PodDeletion::default();
        named.pod_selector = self.selector.as_ref().map(ToString::to_string);
        named.resources = unless_empty(&self.resources);
        named.daemon_sets = unless_empty(&self.daemon_sets);
        serde_json::to_string(&named).ok()
    }

    /// Adds what `other` names. Its selector is taken only if there is none here.
    pub fn extend(&mut self, other: Self) {
        self.selector = self.selector.take().or(other.selector);
        self.resources.extend(other.resources);
        self.daemon_sets.extend(other.daemon_sets);
    }

    /// Whether `pod` must have left its node before the driver pod does.
    pub fn is_gpu_pod(&self, pod: &Pod, claims: &Claims) -> bool {
        pod.driver.is_none() && (pod.uses_gpu(claims) || self.names(pod)) && !self.restarts(pod)
    }

    /// Whether `pod` is on a node and unfinished, and matches the selector or asks for a named resource.
    pub fn names(&self, pod: &Pod) -> bool {
        let is_requested =
            |pattern: &String| pod.resources.iter().any(|name| syntax::matches_resource(pattern, name));
        let is_selected = self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels));
        pod.occupies_node() && (is_selected || self.resources.iter().any(is_requested))
    }

    /// Whether `pod` belongs to one of the DaemonSets whose pods are restarted for an unload.
    pub fn restarts(&self, pod: &Pod) -> bool {
        let is_owner = |path: &String| {
            path.split_once('/').is_some_and(|(namespace, name)| pod.is_of_daemon_set(namespace, name))
        };
        self.daemon_sets.iter().any(is_owner) && pod.driver.is_none() && pod.phase != Phase::Finished
    }
}

fn is_path(text: &str) -> bool {
    text.split_once('/')
        .is_some_and(|(namespace, name)| syntax::is_object_name(namespace) && syntax::is_object_name(name))
}
