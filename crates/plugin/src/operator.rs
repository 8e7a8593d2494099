//! Whether an operator is at work. Without one, a resource's status is only what was last written.

use gpu_driver_api::keys;
use gpu_driver_decide::ResourceKind;
use gpu_driver_model::syntax::is_object_name;
use gpu_driver_node::RequestError;
use jiff::Timestamp;
use kube::Client;
use kube::api::{GetParams, ListParams};
use serde::Serialize;
use serde_json::Value;

use crate::Error;
use crate::fetch::{Collection, exchange, items, text};
use crate::load::OPERATOR_SELECTOR;
use crate::output::duration;

/// Where the install guide puts the operator.
const USUAL_NAMESPACE: &str = "gpu-operator";

/// Which operator is at work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum OperatorState {
    /// This one.
    Running,
    /// NVIDIA's, which uses the same Lease.
    Nvidia,
    /// None.
    Absent,
    /// It cannot be told, mostly for lack of rights.
    Unknown,
}

/// Which operator is at work, and how that is known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct OperatorStatus {
    /// Which.
    pub state: OperatorState,
    /// The name under which it holds the Lease.
    pub holder: Option<String>,
    /// How that is known.
    pub message: String,
}

impl OperatorStatus {
    pub(crate) fn new(state: OperatorState, message: impl Into<String>) -> Self {
        Self { state, holder: None, message: message.into() }
    }

    /// Never fails: what cannot be read makes the answer less certain.
    pub(crate) async fn look_up(client: &Client, namespace: &str) -> Self {
        let mut lease = read_lease(client, namespace).await;
        if !lease.as_ref().is_ok_and(LeaseSighting::is_held) {
            // NVIDIA's operator may be in another namespace, and a flag can put our Lease there too.
            let elsewhere = read_all_leases(client).await.unwrap_or_default();
            lease = elsewhere.into_iter().find(LeaseSighting::is_held).map_or(lease, Ok);
        }
        let deployments = match &lease {
            Ok(lease) if lease.is_held() => Vec::new(),
            _ => deployments(client, Some(namespace)).await.unwrap_or_default(),
        };
        judge(namespace, lease.map_err(|error| error.to_string()), &deployments)
    }
}

/// The Lease at one moment. One that does not exist has no holder.
#[derive(Default)]
struct LeaseSighting {
    holder: String,
    seconds_since_renewal: i64,
    seconds_valid: i64,
}

impl LeaseSighting {
    /// `now` is the API server's time. It also dates managed fields, so neither the holder's clock nor the
    /// user's matters, unless those have been removed.
    fn new(lease: &Value, now: Timestamp) -> Self {
        let time = |value: &Value| text(value).parse::<Timestamp>().ok();
        let writers = items(&lease["metadata"]["managedFields"]).iter();
        let renewers = writers.filter(|writer| writer["fieldsV1"]["f:spec"].get("f:renewTime").is_some());
        let spec = &lease["spec"];
        let renewed = renewers.filter_map(|writer| time(&writer["time"])).max().or(time(&spec["renewTime"]));
        Self {
            holder: text(&spec["holderIdentity"]).into(),
            seconds_since_renewal: now.as_second() - renewed.unwrap_or_default().as_second(),
            seconds_valid: spec["leaseDurationSeconds"].as_i64().unwrap_or(0),
        }
    }

    fn is_held(&self) -> bool {
        !self.holder.is_empty() && self.seconds_since_renewal <= self.seconds_valid
    }

    /// NVIDIA's operator calls itself `HOST_UUID`. Ours uses its pod's name, or `HOST_PID_TIME`.
    fn is_nvidias(&self) -> bool {
        let is_uuid = |text: &str| text.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        self.holder.rsplit_once('_').is_some_and(|(_, suffix)| is_uuid(suffix))
    }
}

fn judge(namespace: &str, lease: Result<LeaseSighting, String>, deployments: &[Value]) -> OperatorStatus {
    use OperatorState::{Absent, Nvidia, Running, Unknown};
    let acting = || deployments.iter().filter(|deployment| !has_flag(deployment, "observe"));
    let ready = || acting().filter(|deployment| deployment["status"]["readyReplicas"].as_i64() > Some(0));
    let (state, message) = match lease {
        Ok(lease) if lease.is_held() => {
            let (state, who) =
                if lease.is_nvidias() { (Nvidia, "NVIDIA's operator") } else { (Running, "the operator") };
            let message = format!("{who} holds the lease, as {}", lease.holder);
            return OperatorStatus { state, holder: Some(lease.holder), message };
        }
        _ if ready().any(|deployment| !has_flag(deployment, "leader-elect")) => {
            (Running, "the operator's pod is ready, and runs without leader election".into())
        }
        Ok(lease) if lease.holder.is_empty() => {
            (Absent, format!("no operator holds the lease in namespace {namespace}"))
        }
        Ok(lease) => {
            let (holder, age) = (lease.holder, duration(lease.seconds_since_renewal));
            (Absent, format!("no operator holds the lease; {holder} last renewed it {age} ago"))
        }
        Err(_) if ready().next().is_some() => {
            (Running, "the operator's pod is ready; its lease cannot be read".into())
        }
        Err(_) if acting().next().is_some() => (
            Absent,
            format!("no operator is at work: its Deployment in namespace {namespace} has no ready pod"),
        ),
        Err(cause) => (Unknown, format!("cannot tell whether an operator holds the lease: {cause}")),
    };
    OperatorStatus::new(state, message)
}

/// The operator takes its flags with one dash or two, and with or without a value.
pub(crate) fn has_flag(deployment: &Value, flag: &str) -> bool {
    let containers = items(&deployment["spec"]["template"]["spec"]["containers"]).iter();
    let words = containers.flat_map(|container| [&container["command"], &container["args"]]).flat_map(items);
    words.filter_map(|word| text(word).strip_prefix('-')).any(|word| {
        let (name, value) = word.split_once('=').unwrap_or((word, "true"));
        name.trim_start_matches('-') == flag && value != "false"
    })
}

fn leases(namespace: Option<&str>) -> Collection {
    Collection::v1("coordination.k8s.io", "leases", namespace)
}

async fn read_lease(client: &Client, namespace: &str) -> Result<LeaseSighting, RequestError> {
    match exchange(client, leases(Some(namespace)).0.get(keys::LEASE, &GetParams::default())).await {
        Ok(answer) => {
            let lease = serde_json::from_str(&answer.body).map_err(kube::Error::SerdeError)?;
            Ok(LeaseSighting::new(&lease, answer.date.unwrap_or_else(Timestamp::now)))
        }
        Err(error) if error.code() == Some(404) => Ok(LeaseSighting::default()),
        Err(error) => Err(error),
    }
}

async fn read_all_leases(client: &Client) -> Result<Vec<LeaseSighting>, RequestError> {
    // From the API server's cache, since every node has a Lease too.
    let named = ListParams::default().fields(&format!("metadata.name={}", keys::LEASE)).match_any();
    let answer = exchange(client, leases(None).0.list(&named)).await?;
    let list: Value = serde_json::from_str(&answer.body).map_err(kube::Error::SerdeError)?;
    let now = answer.date.unwrap_or_else(Timestamp::now);
    Ok(items(&list["items"]).iter().map(|lease| LeaseSighting::new(lease, now)).collect())
}

pub(crate) async fn deployments(
    client: &Client,
    namespace: Option<&str>,
) -> Result<Vec<Value>, RequestError> {
    let of_operator = ListParams::default().labels(OPERATOR_SELECTOR);
    Collection::v1("apps", "deployments", namespace).list(client, of_operator).await
}

/// The namespace that the operator is in, or will be: the one given, the one that a status names, that of its
/// Deployment, or the usual one.
pub(crate) async fn namespace(client: &Client, given: Option<&str>) -> Result<String, Error> {
    // It goes into URLs.
    let is_valid = |name: &&str| is_object_name(name) && !name.contains('.');
    if let Some(given) = given {
        let problem = || Error::NotFound(format!("{given:?} is not the name of a namespace; check -n"));
        return Some(given).filter(is_valid).map(Into::into).ok_or_else(problem);
    }
    for kind in ResourceKind::ALL {
        let resources = Collection::of(&kind.api(), None).list::<Value>(client, ListParams::default()).await;
        if let Some(name) =
            resources.iter().flatten().map(|it| text(&it["status"]["namespace"])).find(is_valid)
        {
            return Ok(name.into());
        }
    }
    let deployed = deployments(client, None).await.unwrap_or_default();
    Ok(deployed.first().map_or(USUAL_NAMESPACE, |it| text(&it["metadata"]["namespace"])).into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::OperatorState::{Absent, Nvidia, Running, Unknown};
    use super::*;

    const NOW: &str = "2026-01-01T12:00:00Z";

    fn lease(holder: &str, by_holder: &str, by_server: Option<&str>) -> Result<LeaseSighting, String> {
        let writer = json!({"time": by_server, "fieldsV1": {"f:spec": {"f:renewTime": {}}}});
        let labeller = json!({"time": NOW, "fieldsV1": {"f:metadata": {}}});
        let lease = json!({
            "metadata": {"managedFields": [writer, labeller]},
            "spec": {"holderIdentity": holder, "renewTime": by_holder, "leaseDurationSeconds": 15},
        });
        Ok(LeaseSighting::new(&lease, NOW.parse().unwrap()))
    }

    fn deployment(args: &[&str], ready: i32) -> Value {
        json!({"spec": {"template": {"spec": {"containers": [{"args": args}]}}}, "status": {"readyReplicas": ready}})
    }

    #[test]
    fn the_api_servers_clock_decides_whether_the_lease_is_held() {
        let (recent, old) = ("2026-01-01T11:59:50Z", "2026-01-01T11:50:00Z");
        for (lease, expected) in [
            (lease("pod", old, Some(recent)), Running),
            (lease("pod", recent, Some(old)), Absent),
            (lease("pod", "9999-12-31T23:59:59Z", Some(old)), Absent),
            (lease("pod", recent, None), Running),
            (lease("", recent, Some(recent)), Absent),
            (lease("laptop_4711_1767268800000000000", recent, Some(recent)), Running),
            (
                lease("gpu-operator-5d9f-x2x_0b7c6f4e-58f1-4f0a-9f43-0d6a1c2b3e4f", recent, Some(recent)),
                Nvidia,
            ),
        ] {
            let status = judge("ns", lease, &[deployment(&["--leader-elect"], 1)]);
            assert_eq!(status.state, expected, "{status:?}");
        }
    }

    #[test]
    fn the_deployment_tells_what_the_lease_cannot() {
        let (unheld, hidden) = (|| Ok(LeaseSighting::default()), || Err("forbidden".to_owned()));
        for (lease, deployments, expected) in [
            (unheld(), vec![deployment(&["-leader-elect=false"], 1)], Running),
            (unheld(), vec![deployment(&["--leader-elect-namespace=a"], 1)], Running),
            (unheld(), vec![deployment(&[], 0)], Absent),
            (unheld(), vec![deployment(&["--observe"], 1)], Absent),
            (unheld(), vec![], Absent),
            (hidden(), vec![deployment(&["--leader-elect"], 1)], Running),
            (hidden(), vec![deployment(&["--leader-elect"], 0)], Absent),
            (hidden(), vec![], Unknown),
        ] {
            assert_eq!(judge("ns", lease, &deployments).state, expected, "{deployments:?}");
        }
    }
}
