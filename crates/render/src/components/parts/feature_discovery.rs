//! GPU Feature Discovery, which labels nodes through Node Feature Discovery.

use gpu_driver_api::FieldError;
use gpu_driver_api::keys::deploy;

use crate::access::{READ, rule};
use crate::components::Objects;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::parts::plugin_config;
use crate::components::policy::Policy;
use crate::fields::text;
use crate::pod::{Container, Mount, NAMESPACE, NODE_NAME, PART_OF, POD_NAME, Pod};
use crate::program::{image, program};

pub(crate) const IDENTITY: Identity = Identity {
    name: "gfd",
    state: NAME,
    deploy_label: Some(deploy::GPU_FEATURE_DISCOVERY),
    gpus: Gpus::FromToolkit,
};
const PATH: &str = "spec.gfd";
const NAME: &str = "gpu-feature-discovery";
const ACCOUNT: &str = "nvidia-gpu-feature-discovery";

pub(crate) fn objects(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    let section = policy.spec.gfd.clone().unwrap_or_default();
    let (image, mut program) = (image!(PATH, section, context.site(), gfd)?, program!(PATH, section)?);
    // Its labels must describe the devices as the plugin offers them.
    if policy.spec.mig.as_ref().is_some_and(|mig| !text(&mig.strategy).is_empty()) {
        program.env.take("MIG_STRATEGY");
    }
    if plugin_config::config_map(policy.spec).is_some() {
        program.env.take("CONFIG_FILE");
    }

    let mut pod = Pod::new(NAME, ACCOUNT);
    pod.selector.insert(PART_OF.into(), "nvidia-gpu".into());
    pod.runs(Some(&image), &program);
    policy.give_gpus(context, &mut pod, &[NAME])?;
    pod.init_containers.push(policy.toolkit_wait(context)?);

    let main = Container::new(NAME, &image.reference, &program)
        .command(&[NAME])
        .env("GFD_SLEEP_INTERVAL", "60s")
        .env("GFD_FAIL_ON_INIT_ERROR", "true")
        .env_from("NAMESPACE", NAMESPACE)
        .env_from("NODE_NAME", NODE_NAME)
        .env_from("POD_NAME", POD_NAME)
        .env_if_some("USE_NODE_FEATURE_API", context.site().openshift.as_ref().map(|_| "false"))
        .mount(Mount::host("output-dir", "/etc/kubernetes/node-feature-discovery/features.d"))
        .mount(Mount::host("host-sys", "/sys").read_only());
    let main = policy.offering_mig(&mut pod, main)?;
    plugin_config::add_with_config(context, policy.spec, &mut pod, main, &program, NAME)?;

    let account = context
        .account(ACCOUNT)
        .role(
            ACCOUNT,
            vec![
                rule("nfd.k8s-sigs.io", "nodefeatures", "get list watch create update"),
                rule("", "pods", "get"),
            ],
        )
        .cluster_role(ACCOUNT, vec![rule("", "nodes", READ)]);
    Ok(Objects::new(context.daemon_set(pod)?, account.into_objects()))
}
