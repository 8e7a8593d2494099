//! The validator of a GPUCluster. Its pod starts only once the node's DRA plugin has handed it a device.

use gpu_driver_api::keys::{self, deploy};
use gpu_driver_api::{FieldError, GpuClusterSpec};

use crate::components::Objects;
use crate::components::claims::{Claim, GPUS, device_class};
use crate::components::context::{Context, Gpus, Identity};
use crate::components::helper::{helper, watcher, watcher_rules};
use crate::components::parts::{dra, validator};
use crate::lists::string_map;
use crate::pod::placement::{require, term};
use crate::pod::{APP_NAME, Mount, Pod, VALIDATIONS_DIR};
use crate::program::Program;

pub(crate) const IDENTITY: Identity = Identity {
    name: "validator",
    state: "state-dra-validation",
    deploy_label: Some(deploy::DRA_VALIDATOR),
    gpus: Gpus::FromClaim,
};
const NAME: &str = "nvidia-dra-validator";
/// Its class takes MIG devices too, since a node may offer no whole GPU. It takes no VFIO device: preparing one
/// would unbind the GPU from the driver.
const CLAIM: Claim = Claim {
    template: "nvidia-dra-validator-device",
    name: "validation-gpu",
    class: "validation.gpu.nvidia.com",
    takes_all: false,
};

pub(crate) fn objects(context: &Context, spec: &GpuClusterSpec) -> Result<Objects, FieldError> {
    let driver = spec.dra_driver.clone().unwrap_or_default();
    // A fault in these two is the DRA driver's to report.
    let program = Program::default()
        .pulled_with(dra::PATH, &driver.image_pull_policy, &driver.image_pull_secrets)
        .unwrap_or_default();

    let mut pod = Pod::new(NAME, NAME);
    pod.selector = string_map([(APP_NAME, NAME)]);
    pod.labels = string_map([(keys::APP, validator::NAME), (keys::COMPONENT, NAME)]);
    require(&mut pod.spec, vec![term(keys::GPU_PRESENT, "In", &["true"])]);
    CLAIM.give_to(&mut pod);
    let results = || Mount::empty_dir("validations", VALIDATIONS_DIR);
    let check = helper(context, "gpu-validation", "claim", &program)?;
    pod.init_containers.push(check.unprivileged().claim(CLAIM.name).mount(results()));
    pod.containers.push(watcher(context, NAME, &program)?.unprivileged().mount(results()));
    let mut daemon_set = context.daemon_set(pod)?;
    daemon_set.metadata.labels.get_or_insert_default().insert(keys::APP.into(), NAME.into());

    let mut companions = context.account(NAME).role(NAME, watcher_rules()).into_objects();
    companions.extend([
        device_class(context, CLAIM.class, GPUS, &["type in ['gpu', 'mig']"])?,
        CLAIM.template(context)?,
    ]);
    Ok(Objects::new(daemon_set, companions))
}
