//! DCGM as a service of its own, which the exporter on the same node talks to.

use gpu_driver_api::keys::deploy;
use gpu_driver_api::{Dcgm, FieldError, GpuClusterSpec};
use k8s_openapi::api::core::v1::{Probe, TCPSocketAction};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::Companion;
use crate::access::{READ, rule};
use crate::companion::DRA;
use crate::components::Objects;
use crate::components::claims::Claim;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::policy::Policy;
use crate::components::service::Endpoint;
use crate::pod::{Container, Pod, Timing};
use crate::program::{image, program};

pub(crate) const IN_POLICY: Identity =
    Identity { name: "dcgm", state: "state-dcgm", deploy_label: Some(deploy::DCGM), gpus: Gpus::FromToolkit };
pub(crate) const IN_GPU_CLUSTER: Identity =
    Identity { deploy_label: Some(deploy::DCGM_DRA), gpus: Gpus::FromClaim, ..IN_POLICY };
pub(crate) const NAME: &str = "nvidia-dcgm";
pub(crate) const DRA_NAME: &str = "nvidia-dcgm-dra";
pub(crate) const PORT: i32 = 5555;
const PATH: &str = "spec.dcgm";
const CONTAINER: &str = "nvidia-dcgm-ctr";
const CLAIM: Claim = Claim::all_gpus("nvidia-dcgm-admin");

pub(crate) fn is_on_in_gpu_cluster(spec: &GpuClusterSpec) -> bool {
    spec.dcgm.as_ref().is_some_and(|section| section.enabled == Some(true))
}

pub(crate) fn in_policy(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    let mut pod = Pod::new(NAME, NAME);
    let main = container(context, &mut pod, &policy.spec.dcgm)?;
    policy.give_gpus(context, &mut pod, &[CONTAINER])?;
    pod.init_containers.push(policy.toolkit_wait(context)?);
    pod.containers.push(main);

    let mut companions = context.account(NAME).into_objects();
    companions.push(service(context, NAME));
    Ok(Objects::new(context.daemon_set(pod)?, companions))
}

pub(crate) fn in_gpu_cluster(context: &Context, spec: &GpuClusterSpec) -> Result<Objects, FieldError> {
    let mut pod = Pod::new(DRA_NAME, DRA_NAME);
    let main = container(context, &mut pod, &spec.dcgm)?;
    CLAIM.give_to(&mut pod);
    pod.containers.push(main.claim(CLAIM.name));

    let account = context.account(DRA_NAME).role(DRA_NAME, vec![rule(DRA, "resourceclaims", READ)]);
    let mut companions = account.into_objects();
    companions.extend([CLAIM.template(context)?, service(context, DRA_NAME)]);
    Ok(Objects::new(context.daemon_set(pod)?, companions))
}

fn container(context: &Context, pod: &mut Pod, section: &Option<Dcgm>) -> Result<Container, FieldError> {
    let section = section.clone().unwrap_or_default();
    let (image, program) = (image!(PATH, section, context.site(), dcgm)?, program!(PATH, section)?);
    pod.runs(Some(&image), &program);
    Ok(probed(Container::new(CONTAINER, &image.reference, &program).port("dcgm", PORT), &port_probe(PORT)))
}

fn service(context: &Context, name: &str) -> Companion {
    Endpoint { traffic_policy: "Local", has_metrics: false, ..Endpoint::metrics(name, "dcgm", PORT) }
        .service(context)
}

pub(crate) fn port_probe(port: i32) -> Probe {
    Probe {
        tcp_socket: Some(TCPSocketAction { port: IntOrString::Int(port), host: None }),
        ..Probe::default()
    }
}

/// DCGM takes minutes to start on some nodes, and is slow to answer on a busy one.
pub(crate) fn probed(mut container: Container, probe: &Probe) -> Container {
    container.spec.startup_probe = Timing { period: 2, timeout: 5, failures: 300 }.of(probe);
    container.spec.readiness_probe = Timing { period: 10, timeout: 5, failures: 3 }.of(probe);
    container.spec.liveness_probe = Timing { period: 10, timeout: 5, failures: 6 }.of(probe);
    container
}
