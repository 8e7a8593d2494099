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
