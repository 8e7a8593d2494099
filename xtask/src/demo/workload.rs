//! A user's application that asks for one GPU, and that the real scheduler places.

use anyhow::Result;
use gpu_driver_lab::{CLAIM_TEMPLATE, Lab, OPENS_GPU, WORKLOAD_NAMESPACE, condition};
use serde_json::json;

pub(super) const NAME: &str = "inference";

pub(super) async fn create(lab: &Lab, by_claim: bool) -> Result<()> {
    let mut pod = json!({"containers": [{"name": "serve", "image": "registry.example/inference:v1"}]});
    if by_claim {
        lab.add_claim_template().await?;
        pod["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": CLAIM_TEMPLATE}]);
        pod["containers"][0]["resources"] = json!({"claims": [{"name": "gpu"}]});
    } else {
        pod["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": "1"}});
    }
    let template = json!({"metadata": {"labels": {"app": NAME, OPENS_GPU: "job"}}, "spec": pod});
    let deployment = json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": NAME, "namespace": WORKLOAD_NAMESPACE},
        "spec": {"selector": {"matchLabels": {"app": NAME}}, "template": template},
    });
    lab.create(deployment).await.map(drop)
}

/// Waits until the scheduler has turned the pod down, and returns the first sentence of its reason.
pub(super) async fn refusal(lab: &Lab) -> Result<String> {
    lab.eventually("the scheduler finds no GPU", || async {
        let pods = lab.list("Pod", &format!("app={NAME}")).await?;
        let message = pods.first().and_then(|pod| condition(pod, "PodScheduled")["message"].as_str());
        let sentence = message.and_then(|message| message.split(". ").next());
        sentence.map(Into::into).ok_or_else(|| anyhow::anyhow!("it has said nothing"))
    })
    .await
}
