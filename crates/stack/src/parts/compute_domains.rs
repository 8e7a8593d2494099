//! The controller of compute domains, and what the pods that it starts need. Their kubelet plugin is in the DRA
//! driver's pod.

use gpu_driver_api::{FieldError, GpuClusterSpec, keys};
use gpu_driver_render::{Companion, CompanionKind};
use k8s_openapi::api::core::v1::{
    Affinity, NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm, PodAntiAffinity,
    PreferredSchedulingTerm, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::Objects;
use crate::access::{Account, MANAGE, READ, rule};
use crate::claims::{self, device_class};
use crate::context::{Context, Identity, string_map};
use crate::parts::dra_driver::{self, Driver};
use crate::pod::{POD_NAME, toleration};

pub(crate) const IDENTITY: Identity =
    Identity { name: "computeDomains", deploy_label: None, ..dra_driver::IDENTITY };
pub(crate) const GROUP: &str = "resource.nvidia.com";
const NAME: &str = "nvidia-dra-driver-controller";
const DRIVER: &str = "compute-domain.nvidia.com";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

pub(crate) fn is_on(spec: &GpuClusterSpec) -> bool {
    spec.dra_driver.as_ref().and_then(|driver| driver.compute_domains.as_ref()?.enabled) != Some(false)
}

pub(crate) fn objects(context: &Context, spec: &GpuClusterSpec) -> Result<Objects, FieldError> {
    let driver = Driver::read(context, spec)?;
    let given = driver.section.compute_domains.clone().and_then(|it| it.controller).unwrap_or_default();
    let program = driver.program("spec.draDriver.computeDomains.controller", &given.env, &given.resources)?;

    let mut pod = driver.pod(context, NAME, NAME);
    pod.depends_on("program", program.settings());
    pod.spec.affinity = Some(affinity());
    pod.spec.tolerations = Some(vec![
        toleration(CONTROL_PLANE, Some("NoSchedule")),
        toleration("node-role.kubernetes.io/master", Some("NoSchedule")),
        toleration("CriticalAddonsOnly", None),
    ]);
    let main = driver
        .container("compute-domain", &program, ":8080")
        .unprivileged()
        .command(&["compute-domain-controller", "-v", "$(LOG_VERBOSITY)"])
        .env("PPROF_PATH", "")
        .env("LOG_VERBOSITY_CD_DAEMON", "4")
        .env_from("POD_NAME", POD_NAME)
        .env("IMAGE_NAME", &driver.image.reference)
        .env("LEADER_ELECTION_ENABLED", "false")
        .env("LEADER_ELECTION_LEASE_LOCK_NAME", NAME)
        .env("LEADER_ELECTION_LEASE_LOCK_NAMESPACE", &context.site().namespace)
        .env("LEADER_ELECTION_LEASE_DURATION", "15s")
        .env("LEADER_ELECTION_RENEW_DEADLINE", "10s")
        .env("LEADER_ELECTION_RETRY_PERIOD", "2s");
    pod.containers.push(main);

    let mut companions = [controller_account(context), daemon_account(context)].concat();
    companions.extend([
        device_class(context, "compute-domain-daemon.nvidia.com", DRIVER, &["type == 'daemon'"])?,
        device_class(
            context,
            "compute-domain-default-channel.nvidia.com",
            DRIVER,
            &["type == 'channel'", "id == 0"],
        )?,
        Companion::new(CompanionKind::Deployment, NAME, &pod.into_deployment()?),
    ]);
    Ok(Objects { daemon_sets: Vec::new(), companions })
}

/// On the control plane if it can be, and not beside the pod that it replaces.
fn affinity() -> Affinity {
    let is_control_plane =
        NodeSelectorRequirement { key: CONTROL_PLANE.into(), operator: "Exists".into(), values: None };
    let preference = NodeSelectorTerm { match_expressions: Some(vec![is_control_plane]), match_fields: None };
    let pod_affinity_term = PodAffinityTerm {
        label_selector: Some(LabelSelector {
            match_labels: Some(string_map([(keys::APP, NAME)])),
            match_expressions: None,
        }),
        topology_key: keys::HOSTNAME.into(),
        ..PodAffinityTerm::default()
    };
    Affinity {
        node_affinity: Some(NodeAffinity {
            preferred_during_scheduling_ignored_during_execution: Some(vec![PreferredSchedulingTerm {
                weight: 100,
                preference,
            }]),
            ..NodeAffinity::default()
        }),
        pod_anti_affinity: Some(PodAntiAffinity {
            preferred_during_scheduling_ignored_during_execution: Some(vec![WeightedPodAffinityTerm {
                weight: 100,
                pod_affinity_term,
            }]),
            ..PodAntiAffinity::default()
        }),
        pod_affinity: None,
    }
}

fn controller_account(context: &Context) -> Vec<Companion> {
    let here = vec![
        rule("apps", "daemonsets", MANAGE),
        rule(GROUP, "computedomaincliques", "get list watch update"),
        rule("coordination.k8s.io", "leases", "get create update"),
    ];
    let everywhere = vec![
        rule(GROUP, "computedomains", "get list watch update"),
        rule(GROUP, "computedomains/status", "update"),
        rule(claims::GROUP, "resourceclaimtemplates", "get list watch create update delete"),
        rule("", "nodes", "get list watch update"),
        rule("", "pods", READ),
    ];
    Account::of_controller(context, NAME).role(NAME, here).cluster_role(NAME, everywhere).into_objects()
}

/// The account of the pods that the controller starts, one on each node of a domain.
fn daemon_account(context: &Context) -> Vec<Companion> {
    let rules = vec![
        rule(GROUP, "computedomains", READ),
        rule(GROUP, "computedomains/status", "update"),
        rule(GROUP, "computedomaincliques", "get list watch create update patch"),
        rule("", "pods", "get list watch patch"),
    ];
    Account::new(context, "compute-domain-daemon-service-account")
        .cluster_role("compute-domain-daemon", rules)
        .into_objects()
}
