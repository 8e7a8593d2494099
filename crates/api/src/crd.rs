//! Finishes the derived CRDs. Kinds that share a Rust type differ in details that a derive cannot express.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition, JSON, JSONSchemaProps, JSONSchemaPropsOrArray,
    JSONSchemaPropsOrBool, ValidationRule,
};
use kube::CustomResourceExt;

use crate::{ClusterPolicy, GpuCluster, NvidiaDriver};

/// Fields whose types Kubernetes documents itself.
const KUBERNETES_TYPES: &[&str] =
    &["conditions", "limits", "nodeAffinity", "podSecurityContext", "requests", "tolerations"];

/// The sections of a ClusterPolicy's spec that the first release stored without looking at them.
const OPEN_IN_POLICY: &[&str] = &[
    "cdi",
    "dcgm",
    "dcgmExporter",
    "devicePlugin",
    "gfd",
    "mig",
    "migManager",
    "nodeStatusExporter",
    "toolkit",
    "validator",
];
/// The same for a GPUCluster.
const OPEN_IN_GPU_CLUSTER: &[&str] = &["daemonsets", "dcgm", "dcgmExporter", "draDriver"];

/// The definitions of NVIDIADriver, ClusterPolicy and GPUCluster, in that order.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let mut driver = NvidiaDriver::crd();
    add_count_columns(&mut driver);

    let mut policy = ClusterPolicy::crd();
    add_count_columns(&mut policy);
    if let Some(auto_upgrade) = property(&mut policy, &["spec", "driver", "upgradePolicy", "autoUpgrade"]) {
        auto_upgrade.default = Some(JSON(false.into()));
    }

    let mut cluster = GpuCluster::crd();
    if let Some(root) = property(&mut cluster, &[]) {
        root.x_kubernetes_validations = Some(vec![ValidationRule {
            rule: "self.metadata.name == 'gpu-cluster'".into(),
            message: Some("GPUCluster is a singleton, metadata.name must be 'gpu-cluster'".into()),
            ..ValidationRule::default()
        }]);
    }

    for (crd, sections) in [(&mut policy, OPEN_IN_POLICY), (&mut cluster, OPEN_IN_GPU_CLUSTER)] {
        for section in sections {
            property(crd, &["spec", section]).into_iter().for_each(keep_open);
        }
    }

    let mut all = vec![driver, policy, cluster];
    for root in all.iter_mut().filter_map(|crd| property(crd, &[])) {
        root.required = None;
        tidy(root, true);
    }
    all
}

fn add_count_columns(crd: &mut CustomResourceDefinition) {
    let column = |name: &str, type_: &str, json_path: String| CustomResourceColumnDefinition {
        name: name.into(),
        type_: type_.into(),
        json_path,
        ..CustomResourceColumnDefinition::default()
    };
    for version in &mut crd.spec.versions {
        let columns = version.additional_printer_columns.get_or_insert_default();
        // This column goes before the node counts, so that scripts which pick columns by position find it
        // where NVIDIA's CRDs have it.
        columns.push(column("Age", "string", ".metadata.creationTimestamp".into()));
        for name in ["Desired", "Ready", "Updated", "Upgrading", "Waiting", "Failed"] {
            columns.push(column(name, "integer", format!(".status.nodes.{}", name.to_lowercase())));
        }
    }
}

fn property<'a>(crd: &'a mut CustomResourceDefinition, path: &[&str]) -> Option<&'a mut JSONSchemaProps> {
    let root = crd.spec.versions.first_mut()?.schema.as_mut()?.open_api_v3_schema.as_mut()?;
    path.iter().try_fold(root, |schema, name| schema.properties.as_mut()?.get_mut(*name))
}

/// Lets the API server check types only. Values are checked where they are used, and status names a bad one.
fn keep_open(schema: &mut JSONSchemaProps) {
    (schema.enum_, schema.required) = (None, None);
    if let Some(properties) = &mut schema.properties {
        schema.x_kubernetes_preserve_unknown_fields = Some(true);
        properties.values_mut().for_each(keep_open);
    }
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        keep_open(item);
    }
}

/// Makes `null` mean "absent", so that it is defaulted, and drops the text of Kubernetes' own types.
fn tidy(schema: &mut JSONSchemaProps, described: bool) {
    schema.nullable = None;
    if let Some(values) = &mut schema.enum_ {
        values.retain(|value| !value.0.is_null());
    }
    for (name, child) in schema.properties.iter_mut().flatten() {
        let description = child.description.take().filter(|_| described);
        tidy(child, described && !KUBERNETES_TYPES.contains(&name.as_str()));
        child.description = description;
    }
    if let Some(JSONSchemaPropsOrArray::Schema(child)) = &mut schema.items {
        child.description = None;
        tidy(child, described);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(child)) = &mut schema.additional_properties {
        child.description = None;
        tidy(child, described);
    }
}
