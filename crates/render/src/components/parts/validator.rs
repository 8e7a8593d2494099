//! The validator of a ClusterPolicy: it checks each link from the driver to the kubelet, and then keeps watch.

use gpu_driver_api::FieldError;
use gpu_driver_api::keys::deploy;

use crate::access::{READ, rule};
use crate::components::Objects;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::helper::{helper, watcher, watcher_rules};
use crate::components::policy::Policy;
use crate::pod::{Mount, NODE_NAME, PART_OF, Pod};
use crate::program::program;

pub(crate) const IDENTITY: Identity = Identity {
    name: "validator",
    state: "state-operator-validation",
    deploy_label: Some(deploy::OPERATOR_VALIDATOR),
    gpus: Gpus::FromToolkit,
};
pub(crate) const NAME: &str = "nvidia-operator-validator";
const ALL_GPUS: [(&str, &str); 2] =
    [("NVIDIA_VISIBLE_DEVICES", "all"), ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility")];
const TO_WATCH: [(&str, &str); 3] =
    [("NVIDIA_VISIBLE_DEVICES", "all"), ("NVIDIA_DRIVER_CAPABILITIES", "utility"), ("WATCH_GPUS", "true")];

pub(crate) fn objects(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    let section = policy.spec.validator.clone().unwrap_or_default();
    let program = program!("spec.validator", section)?;
    let (driver, toolkit, cuda) = (policy.check("driver")?, policy.check("toolkit")?, policy.check("cuda")?);
    let plugin = policy.has_plugin.then(|| policy.check("plugin")).transpose()?;

    let mut pod = Pod::new(NAME, NAME);
    pod.selector.insert(PART_OF.into(), "gpu-operator".into());
    pod.runs(None, &program);
    pod.depends_on("driverEnv", driver.env.settings());
    pod.depends_on("toolkitEnv", toolkit.env.settings());
    pod.depends_on("cudaEnv", cuda.env.settings());
    pod.depends_on("pluginEnv", plugin.as_ref().map(|plugin| plugin.env.settings()));
    pod.depends_on("withoutPlugin", plugin.is_none());
    pod.depends_on("withoutToolkit", !context.shared.has_toolkit);
    policy.give_gpus(context, &mut pod, &["toolkit-validation", "cuda-validation", NAME])?;

    let results = || Mount::validations().shared_with_host();
    pod.init_containers = vec![
        policy.driver_check(context, &mut pod, &driver)?.flag("WAIT_FOR_TOOLKIT", context.shared.has_toolkit),
        helper(context, "toolkit-validation", "toolkit", &toolkit)?.envs(ALL_GPUS).mount(results()),
        helper(context, "cuda-validation", "cuda", &cuda)?
            .envs(ALL_GPUS)
            .env_from("NODE_NAME", NODE_NAME)
            .mount(results()),
    ];
    if let Some(plugin) = &plugin {
        let check = helper(context, "plugin-validation", "plugin", plugin)?;
        pod.init_containers.push(check.env_from("NODE_NAME", NODE_NAME).mount(results()));
    }
    let main = watcher(context, NAME, &program)?.envs(TO_WATCH).mount(results());
    pod.containers.push(main.reading_host(&context.host_root()?).reading_driver(&context.driver_dir()?));

    let account = context
        .account(NAME)
        .role("nvidia-operator-validator-restart", watcher_rules())
        .cluster_role("nvidia-operator-validator-read-nodes", vec![rule("", "nodes", READ)]);
    Ok(Objects::new(context.daemon_set(pod)?, account.into_objects()))
}
