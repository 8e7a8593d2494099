//! The three objects that describe an OpenShift cluster.

use gpu_driver_render::OpenShift;
use serde_json::Value;

use super::object::Object;

#[derive(Clone, Debug, Default)]
pub(crate) struct OpenShiftObjects {
    pub(super) cluster_version: Option<Object>,
    pub(super) proxy: Option<Object>,
    pub(crate) image_stream: Option<Object>,
}

impl OpenShiftObjects {
    /// What rendering needs of them. `None` if this is not OpenShift.
    pub(super) fn settings(&self) -> Option<OpenShift> {
        let mut openshift = OpenShift::default();
        openshift.version = minor_version(self.cluster_version.as_ref()?);
        for tag in self.image_stream.iter().flat_map(|stream| items(stream, "/spec/tags")) {
            if let (Some(build), Some(image)) = (tag["name"].as_str(), tag["from"]["name"].as_str())
                && !["", "latest"].contains(&build)
            {
                openshift.toolkit_images.insert(build.into(), image.into());
            }
        }
        if let Some(proxy) = &self.proxy {
            openshift.proxy.http = proxy.text("/spec/httpProxy").into();
            openshift.proxy.https = proxy.text("/spec/httpsProxy").into();
            openshift.proxy.no_proxy = proxy.text("/spec/noProxy").into();
            openshift.proxy.trusted_ca = proxy.text("/spec/trustedCA/name").into();
        }
        Some(openshift)
    }
}

/// `4.18`, if the last update that was completed went to 4.18.3.
fn minor_version(cluster_version: &Object) -> String {
    let completed = items(cluster_version, "/status/history").find(|update| update["state"] == "Completed");
    let version = completed.and_then(|update| update["version"].as_str()).unwrap_or_default();
    version.split('.').take(2).collect::<Vec<_>>().join(".")
}

fn items<'a>(object: &'a Object, pointer: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    object.json().pointer(pointer).and_then(Value::as_array).into_iter().flatten()
}
