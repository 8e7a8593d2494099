//! The controller of compute domains, and what the pods that it starts need. Their kubelet plugin is in the DRA
//! driver's pod.

use gpu_driver_api::{FieldError, GpuClusterSpec, keys};
use k8s_openapi::api::core::v1::{
    Affinity, NodeAffinity, PodAntiAffinity, PreferredSchedulingTerm, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::access::{Account, MANAGE, READ, rule};
use crate::companion::DRA;
use crate::components::Objects;
use crate::components::claims::device_class;
use crate::components::context::{Context, Identity};
use crate::components::parts::dra::{DOMAINS, Driver};
use crate::components::parts::dra_driver;
use crate::lists::string_map;
use crate::pod::POD_NAME;
use crate::pod::placement::{beside, term, toleration};
use crate::{Companion, CompanionKind};

pub(crate) const IDENTITY: Identity =
    Identity { name: "computeDomains", deploy_label: None, ..dra_driver::IDENTITY };
const NAME: &str = "nvidia-dra-driver-controller";
const DRIVER: &str = "compute-domain.nvidia.com";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

pub(crate) fn objects(context: &Context, spec: &GpuClusterSpec) -> Result<Objects, FieldError> {
    let driver = Driver::read(context, spec)?;
    let given = driver.section.compute_domains.clone().and_then(|it| it.controller).unwrap_or_default();
    let program = driver.program("spec.draDriver.computeDomains.controller", &given.env, &given.resources)?;

    let mut pod = driver.pod(NAME, NAME);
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
        Companion::new(CompanionKind::Deployment, NAME, &context.deployment(pod)?),
    ]);
    Ok(Objects { daemon_sets: Vec::new(), companions })
}

/// On the control plane if it can be, and not beside the pod that it replaces.
fn affinity() -> Affinity {
    let preference = term(CONTROL_PLANE, "Exists", &[]);
    let pod_affinity_term = beside(LabelSelector {
        match_labels: Some(string_map([(keys::APP, NAME)])),
        match_expressions: None,
    });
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

/// Its pod acts for the whole cluster, and needs nothing of its host.
fn controller_account(context: &Context) -> Vec<Companion> {
    let here = vec![
        rule("apps", "daemonsets", MANAGE),
        rule(DOMAINS, "computedomaincliques", "get list watch update"),
        rule("coordination.k8s.io", "leases", "get create update"),
    ];
    let everywhere = vec![
        rule(DOMAINS, "computedomains", "get list watch update"),
        rule(DOMAINS, "computedomains/status", "update"),
        rule(DRA, "resourceclaimtemplates", "get list watch create update delete"),
        rule("", "nodes", "get list watch update"),
        rule("", "pods", READ),
    ];
    Account::new(&context.meta, NAME).role(NAME, here).cluster_role(NAME, everywhere).into_objects()
}

/// The account of the pods that the controller starts, one on each node of a domain.
fn daemon_account(context: &Context) -> Vec<Companion> {
    let rules = vec![
        rule(DOMAINS, "computedomains", READ),
        rule(DOMAINS, "computedomains/status", "update"),
        rule(DOMAINS, "computedomaincliques", "get list watch create update patch"),
        rule("", "pods", "get list watch patch"),
    ];
    context
        .account("compute-domain-daemon-service-account")
        .cluster_role("compute-domain-daemon", rules)
        .into_objects()
}
