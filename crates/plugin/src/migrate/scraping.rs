//! The Services and PodMonitors through which Prometheus has scraped NVIDIA's operator.

use kube::Client;
use kube::api::ListParams;
use serde_json::{Value, json};

use super::release::{NVIDIA, OURS};
use crate::Error;
use crate::fetch::{Collection, items, name_of, text};

/// On a Service: the selector that it had under NVIDIA's operator, as JSON.
const FORMER_SELECTOR: &str = "nvidia.com/gpu-driver.former-selector";

fn selects_nvidias(selector: &Value) -> bool {
    ["app", "app.kubernetes.io/component", "app.kubernetes.io/name"].iter().any(|key| selector[key] == NVIDIA)
}

fn former_selector(service: &Value) -> Option<Value> {
    serde_json::from_str(service["metadata"]["annotations"][FORMER_SELECTOR].as_str()?).ok()
}

async fn services(client: &Client, namespace: &str) -> Result<(Collection, Vec<Value>), Error> {
    let services = Collection::v1("", "services", Some(namespace));
    let all = services.list(client, ListParams::default()).await.map_err(Error::during("list services"))?;
    Ok((services, all))
}

/// A merge patch, which must name each old key to remove it.
fn reselect(service: &Value, mut selector: Value, former: Option<String>) -> Value {
    for key in service["spec"]["selector"].as_object().into_iter().flat_map(|it| it.keys()) {
        selector.as_object_mut().map(|it| it.entry(key).or_insert(Value::Null));
    }
    json!({"metadata": {"annotations": {FORMER_SELECTOR: former}}, "spec": {"selector": selector}})
}

/// The Services stay, so that scrapes keep their job label and alerts their queries.
pub(super) async fn point_to_ours(client: &Client, namespace: &str) -> Result<(), Error> {
    let (services, all) = services(client, namespace).await?;
    for service in all.iter().filter(|it| selects_nvidias(&it["spec"]["selector"])) {
        let patch = reselect(service, json!({"app": OURS}), Some(service["spec"]["selector"].to_string()));
        services.patch(client, name_of(service), &patch).await?;
    }
    Ok(())
}

pub(super) async fn point_back(client: &Client, namespace: &str) -> Result<(), Error> {
    let (services, all) = services(client, namespace).await?;
    for (service, selector) in all.iter().filter_map(|it| Some((it, former_selector(it)?))) {
        services.patch(client, name_of(service), &reselect(service, selector, None)).await?;
    }
    Ok(())
}

/// Why something that scraped NVIDIA's operator does not reach ours.
pub(super) async fn problem(client: &Client, namespace: &str) -> Result<Option<String>, Error> {
    let pods = Collection::v1("", "pods", Some(namespace));
    let pods: Vec<Value> = pods
        .list(client, ListParams::default().labels(&format!("app={OURS}")))
        .await
        .map_err(Error::during("list pods"))?;
    let (_, all) = services(client, namespace).await?;
    let mut scraped =
        all.iter().filter(|it| selects_nvidias(&it["spec"]["selector"]) || former_selector(it).is_some());
    if let Some(service) = scraped.find(|service| !pods.iter().any(|pod| reaches_metrics(service, pod))) {
        return Ok(Some(format!(
            "Service {} leads to no ready pod of this operator; run `kubectl gpu-driver migrate`, and if the Service \
             comes from Git, give it the selector app={OURS} there",
            name_of(service)
        )));
    }
    let monitors = Collection::v1("monitoring.coreos.com", "podmonitors", None);
    let monitors: Vec<Value> =
        monitors.list(client, ListParams::default()).await.map_err(Error::during("list podmonitors"))?;
    Ok(monitors.iter().find(|it| selects_nvidias(&it["spec"]["selector"]["matchLabels"])).map(|it| {
        let namespace = text(&it["metadata"]["namespace"]);
        format!(
            "PodMonitor {namespace}/{} selects NVIDIA's pod; give it the selector app={OURS}",
            name_of(it)
        )
    }))
}

fn reaches_metrics(service: &Value, pod: &Value) -> bool {
    let mut selector = service["spec"]["selector"].as_object().into_iter().flatten();
    let is_ready =
        items(&pod["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True");
    let metrics = items(&pod["spec"]["containers"][0]["ports"]).iter().find(|port| port["name"] == "metrics");
    let leads_there = |port: &Value| {
        metrics.is_some_and(|it| [&it["name"], &it["containerPort"]].contains(&&port["targetPort"]))
    };
    is_ready
        && selector.all(|(key, value)| pod["metadata"]["labels"][key] == *value)
        && items(&service["spec"]["ports"]).iter().any(leads_there)
}
