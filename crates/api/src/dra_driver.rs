//! The section of a GPUCluster's DRA driver.

use std::collections::BTreeMap;

use crate::{Resources, Variable};

section! {
    /// The DRA driver.
    pub struct DraDriver {
        /// Whether it runs. With it and all else off, the GPUCluster only turns NVIDIADriver resources on.
        #[schemars(extend("default" = true))]
        enabled: bool,
        /// Registry and path of its image.
        repository: String,
        /// Name of its image, or a whole reference.
        image: String,
        /// Tag or `sha256:` digest of its image.
        version: String,
        /// `Always`, `Never` or `IfNotPresent` (the default). It holds for the validator too.
        image_pull_policy: String,
        /// Names of pull secrets. They hold for the validator too.
        image_pull_secrets: Vec<String>,
        /// Its feature gates, such as `MPSSupport`.
        feature_gates: BTreeMap<String, bool>,
        /// The part that offers GPUs.
        gpus: DraGpus,
        /// The part that joins GPUs of several nodes over NVLink.
        compute_domains: ComputeDomains,
    } ..
}

section! {
    /// The part of the DRA driver that offers GPUs.
    pub struct DraGpus {
        /// Its container on each node.
        kubelet_plugin: KubeletPlugin,
    } ..
}

section! {
    /// The part of the DRA driver that joins GPUs of several nodes over NVLink.
    pub struct ComputeDomains {
        /// Whether it runs.
        #[schemars(extend("default" = true))]
        enabled: bool,
        /// Its controller.
        controller: DomainController,
        /// Its container on each node.
        kubelet_plugin: KubeletPlugin,
    } ..
}

section! {
    /// The controller of compute domains.
    pub struct DomainController {
        /// Its environment. A variable replaces a built-in one of the same name.
        env: Vec<Variable>,
        /// Its compute resources.
        resources: Resources,
    } ..
}

section! {
    /// A container of the DRA driver's pod on each node.
    pub struct KubeletPlugin {
        /// Its environment. A variable replaces a built-in one of the same name.
        env: Vec<Variable>,
        /// Its compute resources.
        resources: Resources,
        /// The service through which the kubelet probes it.
        healthcheck: Healthcheck,
    } ..
}

section! {
    /// The health service of a kubelet plugin.
    pub struct Healthcheck {
        /// Whether it is served and probed.
        #[schemars(extend("default" = true))]
        enabled: bool,
        /// Its port. When unset, 51516 for GPUs and 51515 for compute domains.
        port: i32,
    } ..
}
