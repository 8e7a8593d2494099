//! Specs and sites to start from, and ways to look into a stack.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_render::Site;
use gpu_driver_render::components::{Part, Platform, Runtime, Stack, of_gpu_cluster, of_policy};
use serde_json::{Value, from_value, json};

pub(crate) const FOR_MACHINES: [&str; 5] =
    ["vfioManager", "vgpuDeviceManager", "sandboxDevicePlugin", "kataSandboxDevicePlugin", "ccManager"];

/// A resource in a cluster.
#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) resource: Value,
    pub(crate) site: Site,
    pub(crate) platform: Platform,
}

impl Case {
    pub(crate) fn new(resource: Value) -> Self {
        let mut site = Site::from_environment("gpu-operator", |name| match name.strip_prefix("DEFAULT_") {
            Some(name) => format!("registry.example/{}:v1", name.to_lowercase()),
            None if ["VALIDATOR_IMAGE", "DRIVER_MANAGER_IMAGE"].contains(&name) => {
                "registry.example/ours:v1".into()
            }
            None => String::new(),
        });
        let mut platform = Platform::default();
        platform.runtimes = vec![Runtime::Containerd];
        platform.dra_version = Some("v1".into());
        (platform.has_service_monitors, site.has_admission_policies) = (true, true);
        Self { resource, site, platform }
    }

    /// A ClusterPolicy with every part on.
    pub(crate) fn policy() -> Self {
        let spec = json!({"nodeStatusExporter": {"enabled": true}});
        let metadata = json!({"name": "policy", "uid": "1"});
        Self::new(
            json!({"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": metadata, "spec": spec}),
        )
    }

    /// A ClusterPolicy with only the parts for virtual machines on, in this mode.
    pub(crate) fn for_machines(mode: &str) -> Self {
        let of_containers =
            "toolkit devicePlugin gfd dcgm dcgmExporter migManager nodeStatusExporter".split(' ');
        let case = Self::policy().with("sandboxWorkloads", json!({"enabled": true, "mode": mode}));
        let switches = of_containers.map(|it| (it, false)).chain(FOR_MACHINES.map(|it| (it, true)));
        switches.fold(case, |case, (section, is_on)| case.with(section, json!({"enabled": is_on})))
    }

    /// A GPUCluster with every part on.
    pub(crate) fn gpu_cluster() -> Self {
        let spec = json!({"dcgm": {"enabled": true}, "dcgmExporter": {}});
        let metadata = json!({"name": "gpu-cluster", "uid": "2"});
        Self::new(
            json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "GPUCluster", "metadata": metadata, "spec": spec}),
        )
    }

    /// The same with one field of the spec set, such as `toolkit.version`.
    pub(crate) fn with(&self, path: &str, value: Value) -> Self {
        let mut case = self.clone();
        *path.split('.').fold(&mut case.resource["spec"], |object, key| &mut object[key]) = value;
        case
    }

    pub(crate) fn with_config_map(&self, name: &str, data: Value) -> Self {
        let mut case = self.clone();
        case.site
            .config_maps
            .insert(name.into(), from_value(json!({"metadata": {"name": name}, "data": data})).unwrap());
        case
    }

    /// The same with a ConfigMap in every field that can name one.
    pub(crate) fn configured(&self) -> Self {
        let case = self
            .with("dcgmExporter.config.name", json!("metrics"))
            .with_config_map("metrics", json!({"dcgm-metrics.csv": "a"}));
        if self.resource["kind"] == "GPUCluster" {
            return case;
        }
        case.with("devicePlugin.config", json!({"name": "plugin.config", "default": "shared"}))
            .with_config_map("plugin.config", json!({"shared": "a", "other": "b"}))
            .with("migManager.config.name", json!("layouts"))
            .with_config_map("layouts", json!({"config.yaml": "a"}))
            .with("migManager.gpuClientsConfig.name", json!("clients"))
            .with_config_map("clients", json!({"clients.yaml": "a"}))
    }

    pub(crate) fn on(&self, runtimes: &[Runtime]) -> Self {
        let mut case = self.clone();
        case.platform.runtimes = runtimes.into();
        case
    }

    pub(crate) fn stack(&self) -> Stack {
        match self.resource["kind"].as_str() {
            Some("GPUCluster") => {
                of_gpu_cluster(&from_value(self.resource.clone()).unwrap(), &self.site, &self.platform)
            }
            _ => of_policy(&from_value(self.resource.clone()).unwrap(), &self.site, &self.platform),
        }
    }

    /// Every object, by kind and name. No part may have failed.
    pub(crate) fn objects(&self) -> BTreeMap<String, Value> {
        self.stack().parts.iter().flat_map(objects_of).map(|object| (title(&object), object)).collect()
    }

    /// The spec of a DaemonSet's pods.
    pub(crate) fn pod(&self, daemon_set: &str) -> Value {
        self.objects()[&format!("DaemonSet {daemon_set}")]["spec"]["template"]["spec"].clone()
    }

    /// The fingerprints of each part that has pods.
    pub(crate) fn fingerprints(&self) -> BTreeMap<&'static str, String> {
        let of = |object: Value| {
            object["spec"]["template"]["metadata"]["annotations"][keys::WORKLOAD_FINGERPRINT]
                .as_str()
                .map(String::from)
        };
        let parts = self.stack().parts;
        let all = parts.iter().map(|part| {
            (part.name, objects_of(part).into_iter().filter_map(of).collect::<Vec<_>>().join(" "))
        });
        all.filter(|(_, fingerprints)| !fingerprints.is_empty()).collect()
    }

    pub(crate) fn part_names(&self) -> String {
        self.stack().parts.iter().map(|part| part.name).collect::<Vec<_>>().join(" ")
    }
}

pub(crate) fn objects_of(part: &Part) -> Vec<Value> {
    let objects = part.objects.clone().unwrap_or_else(|error| panic!("{}: {error}", part.name));
    let daemon_sets = objects.daemon_sets.into_iter().map(|it| json!(it.daemon_set));
    objects.companions.into_iter().map(|it| it.body).chain(daemon_sets).collect()
}

pub(crate) fn title(object: &Value) -> String {
    format!("{} {}", object["kind"].as_str().unwrap(), object["metadata"]["name"].as_str().unwrap())
}

/// The item of a list that has this name, or null.
pub(crate) fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().into_iter().flatten().find(|item| item["name"] == name).unwrap_or(&Value::Null)
}

/// A variable of a pod's main container.
pub(crate) fn variable<'a>(pod: &'a Value, name: &str) -> Option<&'a str> {
    named(&pod["containers"][0]["env"], name)["value"].as_str()
}

pub(crate) fn env(name: &str, value: &str) -> Value {
    json!([{"name": name, "value": value}])
}
