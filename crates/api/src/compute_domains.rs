//! The kinds that NVIDIA's DRA driver keeps compute domains in. The operator installs them and never reads them.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionNames, CustomResourceDefinitionSpec,
    CustomResourceDefinitionVersion, CustomResourceSubresourceStatus, CustomResourceSubresources,
    CustomResourceValidation, JSON, JSONSchemaProps as Schema, JSONSchemaPropsOrArray, ValidationRule,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;

use crate::keys;

const GROUP: &str = "resource.nvidia.com";
/// Raise it with each change to a schema, so that an older release leaves the newer CRD alone.
const REVISION: u32 = 2;

/// The definitions of ComputeDomain and ComputeDomainClique, in that order.
pub fn compute_domain_crds() -> Vec<CustomResourceDefinition> {
    vec![compute_domain(), clique()]
}

/// Whether `ours`, one of [`compute_domain_crds`], may be written over the `installed` CRD of its name: this
/// project wrote that, and not in a later release.
///
/// Helm and GitOps tools install the chart's CRDs too, and another DRA driver's chart may have replaced the schema
/// under our metadata. So only the schema tells whose it is, by the kind's description, which must never change.
pub fn may_replace_compute_domain_crd(
    installed: &CustomResourceDefinition,
    ours: &CustomResourceDefinition,
) -> bool {
    fn purposes(crd: &CustomResourceDefinition) -> Vec<Option<&String>> {
        let schemas =
            crd.spec.versions.iter().map(|version| version.schema.as_ref()?.open_api_v3_schema.as_ref());
        schemas.map(|schema| schema?.description.as_ref()).collect()
    }
    let revision = installed.annotations().get(keys::CRD_REVISION);
    purposes(installed) == purposes(ours)
        && revision.is_none_or(|it| it.parse().is_ok_and(|it: u32| it <= REVISION))
}

fn compute_domain() -> CustomResourceDefinition {
    let template = object(
        "The ResourceClaimTemplate that the controller creates for the workload's pods.",
        &["name"],
        [("name", plain("string", "Its name."))],
    );
    let mode = choice("Whether a claim gets one channel or all of them.", &["All", "Single"], "Single");
    let channel = object(
        "How pods claim an IMEX channel of the domain.",
        &["resourceClaimTemplate"],
        [("resourceClaimTemplate", template), ("allocationMode", mode)],
    );
    let nodes = Schema {
        default: Some(JSON(0.into())),
        minimum: Some(0.0),
        ..plain(
            "integer",
            "Deprecated. How many nodes must join before the domain is ready; 0 for any number.",
        )
    };
    let mut spec = object(
        "What is asked for. It cannot be changed.",
        &["channel"],
        [("channel", channel), ("numNodes", nodes)],
    );
    spec.x_kubernetes_validations = Some(vec![ValidationRule {
        rule: "self == oldSelf".into(),
        message: Some("the spec of a ComputeDomain cannot be changed; create another".into()),
        ..ValidationRule::default()
    }]);
    let status = object(
        "What the DRA driver reports.",
        &["status"],
        [("status", readiness("Whether the domain can be used.")), ("nodes", members("name"))],
    );
    let purpose = "A set of nodes whose GPUs share memory over NVLink for one workload.";
    definition("ComputeDomain", purpose, vec![("spec", spec), ("status", status)])
}

fn clique() -> CustomResourceDefinition {
    let purpose = "The nodes of a compute domain that are in one NVLink partition.";
    definition("ComputeDomainClique", purpose, vec![("daemons", members("nodeName"))])
}

/// A list of nodes, each named in the field `key`.
fn members(key: &str) -> Schema {
    let fields = [
        (key, plain("string", "The node's name.")),
        ("cliqueID", plain("string", "Its NVLink partition.")),
        ("index", plain("integer", "Its number in that partition, which gives it a stable DNS name.")),
        ("ipAddress", plain("string", "The address of its IMEX daemon.")),
        ("status", readiness("Whether that daemon is ready.")),
    ];
    let member = object("One node.", &["cliqueID", "ipAddress", key], fields);
    Schema {
        items: Some(JSONSchemaPropsOrArray::Schema(Box::new(member))),
        x_kubernetes_list_type: Some("map".into()),
        x_kubernetes_list_map_keys: Some(vec![key.into()]),
        ..plain("array", "The nodes that have joined.")
    }
}

fn readiness(description: &str) -> Schema {
    choice(description, &["Ready", "NotReady"], "NotReady")
}

fn plain(type_: &str, description: &str) -> Schema {
    Schema { type_: Some(type_.into()), description: Some(description.into()), ..Schema::default() }
}

fn choice(description: &str, values: &[&str], default: &str) -> Schema {
    Schema {
        enum_: Some(values.iter().map(|&value| JSON(value.into())).collect()),
        default: Some(JSON(default.into())),
        ..plain("string", description)
    }
}

fn object<'a>(
    description: &str,
    required: &[&str],
    fields: impl IntoIterator<Item = (&'a str, Schema)>,
) -> Schema {
    Schema {
        properties: Some(fields.into_iter().map(|(name, field)| (name.into(), field)).collect()),
        required: (!required.is_empty()).then(|| required.iter().map(|&name| name.into()).collect()),
        ..plain("object", description)
    }
}

fn definition(kind: &str, purpose: &str, fields: Vec<(&str, Schema)>) -> CustomResourceDefinition {
    let singular = kind.to_lowercase();
    let plural = format!("{singular}s");
    let subresources = fields.iter().any(|(name, _)| *name == "status").then(|| CustomResourceSubresources {
        status: Some(CustomResourceSubresourceStatus(serde_json::json!({}))),
        scale: None,
    });
    let version = CustomResourceDefinitionVersion {
        name: "v1beta1".into(),
        served: true,
        storage: true,
        schema: Some(CustomResourceValidation { open_api_v3_schema: Some(object(purpose, &[], fields)) }),
        subresources,
        ..CustomResourceDefinitionVersion::default()
    };
    CustomResourceDefinition {
        metadata: ObjectMeta {
            name: Some(format!("{plural}.{GROUP}")),
            annotations: Some([(keys::CRD_REVISION.into(), REVISION.to_string())].into()),
            ..ObjectMeta::default()
        },
        spec: CustomResourceDefinitionSpec {
            group: GROUP.into(),
            names: CustomResourceDefinitionNames {
                kind: kind.into(),
                plural,
                singular: Some(singular),
                ..CustomResourceDefinitionNames::default()
            },
            scope: "Namespaced".into(),
            versions: vec![version],
            ..CustomResourceDefinitionSpec::default()
        },
        status: None,
    }
}
