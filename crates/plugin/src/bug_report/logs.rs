//! The logs of the operator and of failing pods.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use gpu_driver_api::keys;
use kube::Client;
use kube::api::LogParams;
use serde_json::Value;

use super::Gathered;
use super::references::References;
use crate::fetch::{Collection, exchange, items, name_of, text};

const MOST_PODS: usize = 20;
const MOST_LINES: i64 = 2000;
const MOST_BYTES: usize = 2 << 20;
const AT_ONCE: usize = 16;

pub(super) fn is_operator(pod: &Value) -> bool {
    pod["metadata"]["labels"][keys::COMPONENT] == "gpu-driver-operator"
}

pub(super) fn is_failing(pod: &Value) -> bool {
    let mut conditions = items(&pod["status"]["conditions"]).iter();
    let is_ready = conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
    pod["status"]["phase"] != "Succeeded" && !is_ready
}

/// One run of one container.
struct Log<'a> {
    pod: &'a str,
    container: &'a str,
    is_previous: bool,
}

impl<'a> Log<'a> {
    /// A container that has never started has no log.
    fn all_of(pod: &'a Value) -> impl Iterator<Item = Self> {
        let containers =
            ["initContainerStatuses", "containerStatuses"].map(|list| items(&pod["status"][list]));
        containers.into_iter().flatten().flat_map(move |container| {
            let has_run = |state: &Value| state.get("running").or(state.get("terminated")).is_some();
            let runs = [("state", false), ("lastState", true)].into_iter();
            runs.filter(move |(state, _)| has_run(&container[state])).map(move |(_, is_previous)| Self {
                pod: name_of(pod),
                container: text(&container["name"]),
                is_previous,
            })
        })
    }

    fn file(&self) -> String {
        format!("logs/{}/{}{}.log", self.pod, self.container, if self.is_previous { ".previous" } else { "" })
    }

    fn request(&self) -> LogParams {
        LogParams {
            container: Some(self.container.into()),
            previous: self.is_previous,
            tail_lines: Some(MOST_LINES),
            limit_bytes: Some(MOST_BYTES as i64),
            ..LogParams::default()
        }
    }
}

/// The operator first. Then owners take turns, so that a DaemonSet which fails everywhere hides no other.
fn most_telling_first(pods: &[Value]) -> Vec<&Value> {
    let mut turns = BTreeMap::<_, usize>::new();
    let ranked = pods.iter().filter(|pod| Log::all_of(pod).next().is_some()).map(|pod| {
        let turn = turns.entry(text(&pod["metadata"]["ownerReferences"][0]["uid"])).or_default();
        *turn += 1;
        ((!is_operator(pod), *turn), pod)
    });
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, pod)| pod).collect()
}

impl Gathered {
    pub(super) async fn add_logs(
        &mut self,
        client: &Client,
        pods: &[Value],
        unread_secrets: &BTreeSet<String>,
    ) {
        let mut pods = most_telling_first(pods);
        if pods.len() > MOST_PODS {
            self.left_out.push(format!("the logs of {} more failing pods", pods.len() - MOST_PODS));
            pods.truncate(MOST_PODS);
        }
        pods.retain(|pod| {
            let secrets = References::of([*pod]).secrets;
            let Some(secret) = secrets.intersection(unread_secrets).next() else { return true };
            self.left_out.push(format!("the logs of pod {}, which may quote Secret {secret}", name_of(pod)));
            false
        });
        let kind = Collection::v1("", "pods", Some(&self.namespace));
        let requests: Vec<_> = pods
            .into_iter()
            .flat_map(|pod| Log::all_of(pod).map(move |log| (pod, log)))
            .map(|(pod, log)| (pod, log.file(), kind.0.logs(log.pod, &log.request())))
            .collect();
        let reads = stream::iter(requests)
            .map(|(pod, file, request)| async move { (pod, file, exchange(client, request).await) });
        for (pod, file, answer) in reads.buffered(AT_ONCE).collect::<Vec<_>>().await {
            match answer {
                Ok(mut log) => {
                    if log.body.len() >= MOST_BYTES {
                        // The last line may end within a credential.
                        log.body.truncate(log.body.rfind('\n').unwrap_or(0));
                        self.left_out.push(format!("the end of {file}, for its size"));
                    }
                    self.texts.push((file, self.mask.for_pod(pod).cover(&log.body)));
                }
                Err(error) => self.left_out.push(format!("{file}: {error}")),
            }
        }
    }
}
