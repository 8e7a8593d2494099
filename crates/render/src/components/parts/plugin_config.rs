//! What the device plugin's section gives to the plugin, MPS and feature discovery: its image, and the config
//! manager, which fetches the file that their node asks for.

use gpu_driver_api::{ClusterPolicySpec, DevicePlugin, FieldError};

use crate::components::context::Context;
use crate::components::profiles;
use crate::fields::text;
use crate::pod::{Container, Mount, NODE_NAME, Pod};
use crate::program::{Image, Program, image};

const FILE: &str = "/config/config.yaml";
pub(crate) const PATH: &str = "spec.devicePlugin";
/// The name of the plugin's ServiceAccount, its container and its process.
pub(crate) const NAME: &str = "nvidia-device-plugin";

pub(crate) fn image(context: &Context, section: &DevicePlugin) -> Result<Image, FieldError> {
    image!(PATH, section, context.site(), device_plugin)
}

pub(crate) fn config_map(spec: &ClusterPolicySpec) -> Option<&str> {
    spec.device_plugin.as_ref()?.config.as_ref()?.name.as_deref().filter(|name| !name.is_empty())
}

/// Adds `main`, and the config manager if there is a ConfigMap. `process` is the `argv[0]` of the program to
/// signal when the node's label changes.
pub(crate) fn add_with_config(
    context: &Context,
    spec: &ClusterPolicySpec,
    pod: &mut Pod,
    main: Container,
    program: &Program,
    process: &str,
) -> Result<(), FieldError> {
    let Some(name) = config_map(spec) else {
        pod.containers.push(main);
        return Ok(());
    };
    let plugin = spec.device_plugin.clone().unwrap_or_default();
    let default = plugin.config.as_ref().map_or("", |config| text(&config.default));
    context.config_map("spec.devicePlugin.config.name", name, "")?;
    let content = context.config_map("spec.devicePlugin.config.default", name, default)?;
    let image = image(context, &plugin)?;
    pod.depends_on("config", [name, default, &content.fingerprint]);
    // Without a default, the config manager chooses by which keys there are.
    pod.profiles = content
        .by_key
        .as_ref()
        .map(|all| ("config", profiles::describe(all, all.get(default).unwrap_or(&content.fingerprint))));
    pod.depends_on("configImage", &image.in_spec);

    // The resources are those of the pod's component, but the image is the plugin's.
    let settings = program.without_arguments().pulled_with(
        PATH,
        &plugin.image_pull_policy,
        &plugin.image_pull_secrets,
    )?;
    pod.depends_on("configPullPolicy", &settings.pull_policy);
    let mounts = || {
        [
            Mount::config_map("available-configs", name, "/available-configs"),
            Mount::empty_dir("config", "/config"),
        ]
    };
    let manager = |name: &str| {
        Container::new(name, &image.reference, &settings)
            .command(&["config-manager"])
            .env("KUBECONFIG", "")
            .env_from("NODE_NAME", NODE_NAME)
            .env("NODE_LABEL", profiles::PLUGIN_LABEL)
            .env("CONFIG_FILE_SRCDIR", "/available-configs")
            .env("CONFIG_FILE_DST", FILE)
            .env("DEFAULT_CONFIG", default)
            .env("FALLBACK_STRATEGIES", "empty")
            .mounts(mounts())
    };
    let once = [("ONESHOT", "true"), ("SEND_SIGNAL", "false"), ("SIGNAL", ""), ("PROCESS_TO_SIGNAL", "")];
    let on_change =
        [("ONESHOT", "false"), ("SEND_SIGNAL", "true"), ("SIGNAL", "1"), ("PROCESS_TO_SIGNAL", process)];
    pod.init_containers.push(manager("config-manager-init").unprivileged().envs(once));
    pod.containers.push(main.env("CONFIG_FILE", FILE).mounts(mounts()));
    pod.containers.push(manager("config-manager").envs(on_change));
    pod.spec.share_process_namespace = pod.spec.host_pid.is_none().then_some(true);
    Ok(())
}
