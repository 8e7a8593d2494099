//! Services, and the ServiceMonitors that have Prometheus scrape them.

use gpu_driver_api::{FieldError, Relabeling, ServiceMonitorSettings, keys};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Serialize;
use serde_json::json;

use crate::components::context::Context;
use crate::fields::{labels, text};
use crate::lists::string_map;
use crate::meta::labelled;
use crate::{Companion, CompanionKind};

const ACTIONS: &[&str] = &[
    "replace",
    "keep",
    "drop",
    "hashmod",
    "labelmap",
    "labeldrop",
    "labelkeep",
    "lowercase",
    "uppercase",
    "keepequal",
    "dropequal",
];

/// One port of the pods whose `app` is `name`.
pub(crate) struct Endpoint<'a> {
    pub(crate) name: &'a str,
    pub(crate) port_name: &'a str,
    pub(crate) port: i32,
    pub(crate) target_port: i32,
    pub(crate) service_type: &'a str,
    pub(crate) traffic_policy: &'a str,
    pub(crate) has_metrics: bool,
}

/// An item of a ServiceMonitor's `endpoints`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Scrape<'a> {
    port: &'a str,
    path: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    interval: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    scrape_timeout: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    honor_labels: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    relabelings: Vec<Relabeling>,
}

impl<'a> Endpoint<'a> {
    pub(crate) fn metrics(name: &'a str, port_name: &'a str, port: i32) -> Self {
        Self {
            name,
            port_name,
            port,
            target_port: port,
            service_type: "ClusterIP",
            traffic_policy: "Cluster",
            has_metrics: true,
        }
    }

    pub(crate) fn service(&self, context: &Context) -> Companion {
        let app = string_map([(keys::APP, self.name)]);
        let mut metadata = labelled(context.meta.namespaced(self.name), app.clone());
        metadata.annotations = self.has_metrics.then(|| string_map([("prometheus.io/scrape", "true")]));
        let spec = ServiceSpec {
            selector: Some(app),
            ports: Some(vec![ServicePort {
                name: Some(self.port_name.into()),
                port: self.port,
                target_port: Some(IntOrString::Int(self.target_port)),
                protocol: Some("TCP".into()),
                ..ServicePort::default()
            }]),
            type_: Some(self.service_type.into()),
            internal_traffic_policy: Some(self.traffic_policy.into()),
            ..ServiceSpec::default()
        };
        Companion::new(
            CompanionKind::Service,
            self.name,
            &Service { metadata, spec: Some(spec), status: None },
        )
    }

    /// `None` in a cluster without the Prometheus operator. `path` is that of `settings` in the spec.
    pub(crate) fn monitor(
        &self,
        context: &Context,
        job_label: &str,
        path: &str,
        settings: &ServiceMonitorSettings,
    ) -> Result<Option<Companion>, FieldError> {
        if !context.platform().has_service_monitors {
            return Ok(None);
        }
        let app = string_map([(keys::APP, self.name)]);
        let more = labels(&format!("{path}.additionalLabels"), &settings.additional_labels)?;
        let scrape = Scrape {
            port: self.port_name,
            path: "/metrics",
            interval: duration(&format!("{path}.interval"), &settings.interval)?,
            scrape_timeout: duration(&format!("{path}.scrapeTimeout"), &settings.scrape_timeout)?,
            honor_labels: settings.honor_labels,
            relabelings: settings
                .relabelings
                .iter()
                .flatten()
                .map(|it| relabeling(path, it))
                .collect::<Result<_, _>>()?,
        };
        let monitor = json!({
            "apiVersion": "monitoring.coreos.com/v1",
            "kind": "ServiceMonitor",
            "metadata": labelled(labelled(context.meta.namespaced(self.name), app.clone()), more),
            "spec": {
                "jobLabel": job_label,
                "selector": {"matchLabels": app},
                "namespaceSelector": {"matchNames": [context.site().namespace]},
                "endpoints": [scrape],
            },
        });
        Ok(Some(Companion::new(CompanionKind::ServiceMonitor, self.name, &monitor)))
    }
}

/// Prometheus' form of a duration: numbers with units, the largest first.
fn duration<'a>(field: &str, given: &'a Option<String>) -> Result<&'a str, FieldError> {
    let given = text(given);
    let mut rest = given;
    for unit in ["y", "w", "d", "h", "m", "s", "ms"] {
        let after_number = rest.trim_start_matches(|c: char| c.is_ascii_digit());
        let after_unit = after_number.trim_start_matches(|c: char| c.is_ascii_alphabetic());
        if after_number.len() < rest.len() && after_number.strip_suffix(after_unit) == Some(unit) {
            rest = after_unit;
        }
    }
    if rest.is_empty() || given == "0" {
        Ok(given)
    } else {
        Err(FieldError::new(field, format!("{given:?} is not a duration; write one such as 15s or 1m30s")))
    }
}

fn relabeling(path: &str, given: &Relabeling) -> Result<Relabeling, FieldError> {
    let action = text(&given.action);
    if !action.is_empty() && !ACTIONS.iter().any(|known| known.eq_ignore_ascii_case(action)) {
        let problem = format!("the action {action:?} is unknown; use one of {}", ACTIONS.join(", "));
        return Err(FieldError::new(format!("{path}.relabelings"), problem));
    }
    let mut rule = given.clone();
    // The API server would prune them, and the object would never look as it was written.
    rule.other.clear();
    Ok(rule)
}
