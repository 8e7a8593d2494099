//! The Helm releases that a migration is about.

use gpu_driver_setup::helm_record;
use serde_json::Value;

use crate::fetch::text;

/// Of NVIDIA's operator: its chart, its Deployment and its `app` label.
pub(super) const NVIDIA: &str = "gpu-operator";
/// Of this one: the same, and the usual name of its release.
pub(crate) const OURS: &str = "gpu-driver-operator";
pub(super) const DISCOVERY: &str = "node-feature-discovery";
/// The Secret that keeps the last record of NVIDIA's release, for the way back.
pub(super) const SAVED_RELEASE: &str = "gpu-driver-operator-before-migration";
/// The annotation with which Helm leaves an object in place when it goes from a release.
pub(crate) const KEEP: (&str, &str) = ("helm.sh/resource-policy", "keep");
pub(super) const RELEASE_NAME: &str = "meta.helm.sh/release-name";
pub(super) const RELEASE_NAMESPACE: &str = "meta.helm.sh/release-namespace";

#[derive(Clone, Debug, Default)]
pub(super) struct Release {
    /// Where the record is.
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) chart: String,
    pub(super) chart_version: String,
    pub(super) revision: u64,
    pub(super) is_deployed: bool,
    /// What its user gave it.
    pub(super) values: Value,
    /// Its chart's.
    pub(super) defaults: Value,
    /// Whether it has the Deployment of NVIDIA's operator.
    pub(super) is_theirs: bool,
    /// Whether it has a ClusterPolicy or a GPUCluster.
    pub(super) has_resources: bool,
    /// The record as it is stored.
    pub(super) data: Value,
}

impl Release {
    pub(super) fn in_secret(secret: &Value) -> Option<Self> {
        let record = helm_record(secret)?;
        let chart = &record["chart"]["metadata"];
        let documents = text(&record["manifest"]).split("\n---\n");
        let objects: Vec<Value> = documents.filter_map(|it| serde_saphyr::from_str(it).ok()).collect();
        let is_resource =
            |it: &Value| text(&it["apiVersion"]).starts_with("nvidia.com/") && it["kind"] != "NVIDIADriver";
        Some(Self {
            namespace: text(&secret["metadata"]["namespace"]).into(),
            name: text(&record["name"]).into(),
            chart: text(&chart["name"]).into(),
            chart_version: text(&chart["version"]).into(),
            revision: record["version"].as_u64().unwrap_or(0),
            is_deployed: record["info"]["status"] == "deployed",
            values: record["config"].clone(),
            defaults: record["chart"]["values"].clone(),
            is_theirs: chart["name"] == NVIDIA
                || objects.iter().any(|it| it["kind"] == "Deployment" && is_theirs(it)),
            has_resources: objects.iter().any(is_resource),
            data: secret["data"].clone(),
        })
    }

    /// Whether NVIDIA's chart is only a part of it. It may then hold anything besides.
    pub(super) fn is_wrapper(&self) -> bool {
        self.is_theirs && self.chart != NVIDIA
    }

    /// What its user gave NVIDIA's chart.
    pub(super) fn values_for_nvidia(&self) -> &Value {
        if self.is_wrapper() { &self.values[NVIDIA] } else { &self.values }
    }
}

/// Whether a Deployment is that of NVIDIA's operator.
pub(super) fn is_theirs(deployment: &Value) -> bool {
    deployment["spec"]["selector"]["matchLabels"]["app"] == NVIDIA
}

/// The release that Helm takes an object to be of.
pub(crate) fn release_of(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"][RELEASE_NAME].as_str()
}

/// Whether this chart has labelled the object, whichever tool applied it.
pub(crate) fn is_from_chart(object: &Value, chart: &str) -> bool {
    let version = text(&object["metadata"]["labels"]["helm.sh/chart"]).strip_prefix(chart);
    version
        .is_some_and(|it| it.trim_start_matches("-v").trim_start_matches('-').starts_with(char::is_numeric))
}
