//! A toleration that running driver pods still need. Without it, Kubernetes would remove them with no drain.

use gpu_driver_model::{Node, Scheduling, pod_spec};
use k8s_openapi::api::apps::v1::DaemonSet;

use crate::Driver;

impl Driver {
    /// Keeps each toleration of `live` without which one of `nodes`, which have its pods, would lose its pod.
    pub fn keep_needed_tolerations<'a>(&mut self, live: &DaemonSet, nodes: impl Iterator<Item = &'a Node>) {
        let before = pod_spec(live).and_then(|spec| spec.tolerations.as_deref()).unwrap_or_default();
        if before.iter().all(|toleration| self.tolerations.contains(toleration)) {
            return;
        }
        for node in nodes {
            for taint in node.taints.iter().filter(|taint| taint.effect == "NoExecute") {
                let covers = |toleration: &&_| Scheduling::covers(toleration, taint);
                let Some(needed) = before.iter().find(covers) else { continue };
                if !self.tolerations.iter().any(|toleration| covers(&toleration)) {
                    self.tolerations.push(needed.clone());
                    self.not_acted_on.push(format!(
                        "the toleration of the taint {} stays while a node such as {} has that taint and a driver; \
                         to drain the node and take its driver off, label it nvidia.com/gpu.deploy.driver=false",
                        Scheduling::show(taint),
                        node.name
                    ));
                }
            }
        }
    }
}
