//! The exporter of each node's validation results.

use gpu_driver_api::keys::deploy;
use gpu_driver_api::{FieldError, ServiceMonitorSettings};

use crate::access::{READ, rule};
use crate::components::Objects;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::helper::helper;
use crate::components::policy::Policy;
use crate::components::service::Endpoint;
use crate::pod::{Mount, NODE_NAME, Pod};
use crate::program::program;

pub(crate) const IDENTITY: Identity = Identity {
    name: "nodeStatusExporter",
    state: "state-node-status-exporter",
    deploy_label: Some(deploy::NODE_STATUS_EXPORTER),
    gpus: Gpus::Unaided,
};
const PATH: &str = "spec.nodeStatusExporter";
const NAME: &str = "nvidia-node-status-exporter";
const PORT_NAME: &str = "node-status";
const PORT: i32 = 8000;

pub(crate) fn objects(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    let section = policy.spec.node_status_exporter.clone().unwrap_or_default();
    let (program, root, driver_dir) = (program!(PATH, section)?, context.host_root()?, context.driver_dir()?);
    let port = program.env.port(PATH, "METRICS_PORT")?.unwrap_or(PORT);

    let mut pod = Pod::new(NAME, NAME);
    pod.runs(None, &program);
    pod.depends_on("hostRoot", root.custom());
    pod.depends_on("driverDir", driver_dir.custom());
    let main = helper(context, NAME, "metrics", &program)?
        .port(PORT_NAME, port)
        .env("NVIDIA_VISIBLE_DEVICES", "void")
        .env("METRICS_PORT", &port.to_string())
        .env_from("NODE_NAME", NODE_NAME)
        .mount(Mount::host("run-nvidia", "/run/nvidia").created().following_host())
        .reading_host(&root);
    // The default directory is in the mount above.
    pod.containers.push(if driver_dir.custom().is_some() { main.reading_driver(&driver_dir) } else { main });

    let endpoint = Endpoint { target_port: port, ..Endpoint::metrics(NAME, PORT_NAME, PORT) };
    let mut companions =
        context.account(NAME).cluster_role(NAME, vec![rule("", "nodes", READ)]).into_objects();
    companions.push(endpoint.service(context));
    companions.extend(endpoint.monitor(context, PORT_NAME, PATH, &ServiceMonitorSettings::default())?);
    Ok(Objects::new(context.daemon_set(pod)?, companions))
}
