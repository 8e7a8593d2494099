//! The settings that have no effect, for `status.notActedOn`. Only those of parts that are on are named.

use std::collections::BTreeMap;

use gpu_driver_api::{ClusterPolicySpec, DaemonSetSettings, Dcgm, DcgmExporter, GpuClusterSpec, Variable};
use gpu_driver_model::syntax::one_line;
use serde_json::Value;

use crate::components::Part;
use crate::components::parts::{dcgm, plugin_config};
use crate::components::pods::is_reserved_label;
use crate::fields::text;

struct Notes<'a> {
    parts: &'a [Part],
    lines: Vec<String>,
}

pub(crate) fn of_policy(spec: &ClusterPolicySpec, parts: &[Part]) -> Vec<String> {
    let mut notes = Notes::new(parts, &spec.daemonsets);
    if let Some(cdi) = notes.if_on("validator", &spec.cdi) {
        notes.unknown("cdi", &cdi.other);
        notes.add_if(
            cdi.default == Some(true),
            "spec.cdi.default is deprecated: spec.cdi.enabled alone decides",
        );
    }
    if let Some(operator) = notes.if_on("validator", &spec.operator) {
        let has_monitor =
            operator.other.get("metrics").is_some_and(|it| it["serviceMonitor"]["enabled"] == true);
        notes.add_if(
            has_monitor,
            "spec.operator.metrics: the operator's own ServiceMonitor is set in the chart",
        );
    }
    if let Some(validator) = notes.if_on("validator", &spec.validator) {
        notes.unknown("validator", &validator.other);
        notes.own_image("validator", [&validator.repository, &validator.image, &validator.version]);
        let starts_pod =
            validator.plugin.as_ref().is_some_and(|it| value(&it.env, "WITH_WORKLOAD") == Some("true"));
        notes.add_if(starts_pod, "spec.validator.plugin.env WITH_WORKLOAD: the validator starts no test pod");
    }
    if let Some(exporter) = notes.if_on("nodeStatusExporter", &spec.node_status_exporter) {
        notes.unknown("nodeStatusExporter", &exporter.other);
        notes.own_image("nodeStatusExporter", [&exporter.repository, &exporter.image, &exporter.version]);
    }
    if let Some(toolkit) = notes.if_on("toolkit", &spec.toolkit) {
        notes.unknown("toolkit", &toolkit.other);
    }
    if let Some(plugin) = notes.if_on("devicePlugin", &spec.device_plugin) {
        notes.unknown("devicePlugin", &plugin.other);
        notes.unknown("devicePlugin.mps", plugin.mps.iter().flat_map(|it| &it.other));
        notes.unknown("devicePlugin.config", plugin.config.iter().flat_map(|it| &it.other));
        notes.unknown("mig", spec.mig.iter().flat_map(|it| &it.other));
        let has_default = plugin.config.as_ref().is_some_and(|it| !text(&it.default).is_empty());
        let lacks_name = has_default && plugin_config::config_map(spec).is_none();
        notes.add_if(lacks_name, "spec.devicePlugin.config.default needs spec.devicePlugin.config.name");
    }
    if let Some(discovery) = notes.if_on("gfd", &spec.gfd) {
        notes.unknown("gfd", &discovery.other);
        let strategy = spec.mig.as_ref().map_or("", |mig| text(&mig.strategy));
        let differs =
            !strategy.is_empty() && value(&discovery.env, "MIG_STRATEGY").is_some_and(|it| it != strategy);
        notes.add_if(differs, "spec.gfd.env MIG_STRATEGY: spec.mig.strategy wins");
        let has_two =
            plugin_config::config_map(spec).is_some() && value(&discovery.env, "CONFIG_FILE").is_some();
        notes.add_if(has_two, "spec.gfd.env CONFIG_FILE: spec.devicePlugin.config wins");
    }
    if let Some(manager) = notes.if_on("migManager", &spec.mig_manager) {
        notes.unknown("migManager", &manager.other);
        notes.unknown("migManager.config", manager.config.iter().flat_map(|it| &it.other));
        let is_other =
            manager.config.as_ref().is_some_and(|it| !["", "all-disabled"].contains(&text(&it.default)));
        notes.add_if(
            is_other,
            "spec.migManager.config.default can only be all-disabled: label nodes with nvidia.com/mig.config",
        );
    }
    let of_machines = [
        ("vfioManager", spec.vfio_manager.as_ref().map(|it| &it.other)),
        ("vgpuDeviceManager", spec.vgpu_device_manager.as_ref().map(|it| &it.other)),
        ("sandboxDevicePlugin", spec.sandbox_device_plugin.as_ref().map(|it| &it.other)),
        ("kataSandboxDevicePlugin", spec.kata_sandbox_device_plugin.as_ref().map(|it| &it.other)),
        ("ccManager", spec.cc_manager.as_ref().map(|it| &it.other)),
    ];
    for (name, fields) in of_machines {
        let fields = notes.if_on(name, &fields).copied();
        notes.unknown(name, fields.into_iter().flatten());
    }
    notes.monitoring(&spec.dcgm, &spec.dcgm_exporter);
    notes.lines
}

pub(crate) fn of_gpu_cluster(spec: &GpuClusterSpec, parts: &[Part]) -> Vec<String> {
    let mut notes = Notes::new(parts, &spec.daemonsets);
    if let Some(driver) = notes.if_on("draDriver", &spec.dra_driver) {
        notes.unknown("draDriver", &driver.other);
        if let Some(gpus) = &driver.gpus {
            notes.unknown("draDriver.gpus", &gpus.other);
            notes
                .unknown("draDriver.gpus.kubeletPlugin", gpus.kubelet_plugin.iter().flat_map(|it| &it.other));
        }
        if let Some(domains) = &driver.compute_domains {
            notes.unknown("draDriver.computeDomains", &domains.other);
            notes.unknown(
                "draDriver.computeDomains.controller",
                domains.controller.iter().flat_map(|it| &it.other),
            );
            notes.unknown(
                "draDriver.computeDomains.kubeletPlugin",
                domains.kubelet_plugin.iter().flat_map(|it| &it.other),
            );
        }
    }
    notes.monitoring(&spec.dcgm, &spec.dcgm_exporter);
    notes.lines
}

impl<'a> Notes<'a> {
    fn new(parts: &'a [Part], shared: &Option<DaemonSetSettings>) -> Self {
        let mut notes = Self { parts, lines: Vec::new() };
        let labels = notes.if_on("validator", shared).and_then(|it| it.labels.as_ref());
        for key in labels.into_iter().flat_map(BTreeMap::keys).filter(|key| is_reserved_label(key)) {
            notes.add_if(true, &format!("spec.daemonsets.labels {key}: components keep their own"));
        }
        notes
    }

    fn if_on<'s, T>(&self, part: &str, section: &'s Option<T>) -> Option<&'s T> {
        section.as_ref().filter(|_| self.parts.iter().any(|it| it.name == part))
    }

    fn add_if(&mut self, applies: bool, line: &str) {
        if applies {
            self.lines.push(one_line(line));
        }
    }

    fn unknown<'v>(&mut self, path: &str, fields: impl IntoIterator<Item = (&'v String, &'v Value)>) {
        for (name, value) in fields {
            let is_empty = value.is_null()
                || value == ""
                || value.as_array().is_some_and(Vec::is_empty)
                || value.as_object().is_some_and(|it| it.is_empty());
            self.add_if(!is_empty, &format!("spec.{path}.{name} is not a known field"));
        }
    }

    fn own_image(&mut self, section: &str, parts: [&Option<String>; 3]) {
        let is_named = parts.iter().any(|part| !text(part).is_empty());
        self.add_if(
            is_named,
            &format!("spec.{section} names an image, but new pods run the operator's own validator"),
        );
    }

    fn monitoring(&mut self, engine: &Option<Dcgm>, exporter: &Option<DcgmExporter>) {
        if let Some(engine) = self.if_on("dcgm", engine) {
            self.unknown("dcgm", &engine.other);
            let is_moved = engine.host_port.is_some_and(|port| ![0, dcgm::PORT].contains(&port));
            self.add_if(is_moved, "spec.dcgm.hostPort is deprecated: DCGM listens on port 5555");
        }
        if let Some(exporter) = self.if_on("dcgmExporter", exporter) {
            self.unknown("dcgmExporter", &exporter.other);
            self.unknown("dcgmExporter.service", exporter.service.iter().flat_map(|it| &it.other));
            self.unknown(
                "dcgmExporter.serviceMonitor",
                exporter.service_monitor.iter().flat_map(|it| &it.other),
            );
            self.unknown(
                "dcgmExporter.hpcJobMapping",
                exporter.hpc_job_mapping.iter().flat_map(|it| &it.other),
            );
        }
    }
}

fn value<'a>(env: &'a Option<Vec<Variable>>, name: &str) -> Option<&'a str> {
    env.iter().flatten().rfind(|it| text(&it.name) == name).map(|it| text(&it.value))
}
