//! Whether a driver pod is let in. As the operator does, this creates one in a dry run, which also shows a
//! cluster's default Pod Security level and its exemptions. No object shows those.

use gpu_driver_node::send;
use gpu_driver_placement::Pool;
use gpu_driver_render::{Driver, render};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::Client;
use kube::api::PostParams;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::dry_run::DryRun;
use super::rehearsal::default_driver;
use super::remark::{Checked, Remark, Verdict};
use super::survey::Survey;
use crate::fetch::{Collection, text};

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";

pub(super) async fn try_driver_pod(client: &Client, survey: &mut Survey) {
    let Some(pod) = driver_pod(survey) else { return };
    let pods = Collection::v1("", "pods", Some(&survey.namespace));
    let only_try = PostParams { dry_run: true, ..PostParams::default() };
    let answer = send::<IgnoredAny>(client, pods.0.create(&only_try, pod.to_string().into())).await;
    survey.dry_run = DryRun::new(&survey.namespace, answer.err());
}

fn live_driver(survey: &Survey) -> Option<&DaemonSet> {
    survey.daemon_sets.iter().find(|set| set.runs_driver()).map(|set| &*set.0)
}

/// A pod of a driver's DaemonSet or, while there is none, of the default driver.
fn driver_pod(survey: &Survey) -> Option<Value> {
    let daemon_set = live_driver(survey).cloned().or_else(|| made_up_driver(survey))?;
    let name = daemon_set.metadata.name?;
    let mut pod = json!(daemon_set.spec?.template);
    pod["metadata"]["name"] = json!(format!("{name}-dry-run"));
    // Policies often go by a pod's owner.
    if let Some(uid) = daemon_set.metadata.uid {
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": uid, "controller": true});
        pod["metadata"]["ownerReferences"] = json!([owner]);
    }
    Some(json!({"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"], "spec": pod["spec"]}))
}

fn made_up_driver(survey: &Survey) -> Option<DaemonSet> {
    let driver = Driver::of_nvidia_driver(&serde_json::from_value(default_driver()).ok()?, "/").ok()?;
    let mut pool = Pool::default();
    pool.os_tag = "ubuntu24.04".into();
    let mut daemon_set = render(&driver, &pool, &survey.site(), None).ok()?.write?;
    // It does not exist yet.
    daemon_set.spec.as_mut()?.template.spec.as_mut()?.service_account_name = None;
    Some(daemon_set)
}

pub(super) fn pod_security(survey: &Survey) -> Checked {
    let namespace = &survey.namespace;
    let label = format!("kubectl label --overwrite namespace {namespace} {ENFORCE}=privileged");
    let refused = |by: &str| {
        let message = format!("{by} refuses privileged pods in namespace {namespace}");
        Ok(vec![Remark::new(Verdict::Problem, message, format!("Run `{label}`."))])
    };
    let level =
        survey.namespace_object.as_ref().map(|it| Some(text(&it.as_ref()?["metadata"]["labels"][ENFORCE])));
    match (&survey.dry_run, level) {
        (DryRun::RefusedByPodSecurity, Ok(Some(""))) => refused("the cluster's default Pod Security level"),
        (
            DryRun::RefusedByPodSecurity | DryRun::NotMade(_),
            Ok(Some(level @ ("baseline" | "restricted"))),
        ) => refused(&format!("the Pod Security level {level}")),
        (DryRun::RefusedByPodSecurity, _) => refused("Pod Security"),
        (DryRun::NotMade(_), Ok(None)) => Ok(vec![Remark::new(
            Verdict::Unchecked,
            format!(
                "namespace {namespace} does not exist yet, so the cluster's default level cannot be tried"
            ),
            format!("To be safe, run `kubectl create namespace {namespace}` and `{label}`."),
        )]),
        (DryRun::NotMade(why), Ok(Some(""))) => Err(format!("the namespace sets no level, and {why}")),
        (DryRun::NotMade(why), Err(missing_right)) => Err(format!("{missing_right}, and {why}")),
        _ => Ok(vec![Remark::ok(format!("namespace {namespace} admits privileged pods"))]),
    }
}

pub(super) fn other_policies(survey: &Survey) -> Checked {
    let remark = match &survey.dry_run {
        DryRun::NotMade(why) => return Err(why.clone()),
        DryRun::RefusedByPodSecurity => {
            return Err("policies are asked only once Pod Security admits the pod".into());
        }
        DryRun::Admitted | DryRun::RefusedByQuota(_) => {
            Remark::ok("no policy or webhook refuses a driver pod")
        }
        // Only a warning: a policy may tell the user from the DaemonSet controller, or object to a made-up image.
        DryRun::RefusedByPolicy(refusal) => {
            let pod = if live_driver(survey).is_some() { "a driver pod" } else { "a made-up driver pod" };
            let fix = format!("Exempt the pods of namespace {} from that policy.", survey.namespace);
            Remark::new(Verdict::Warning, format!("{pod} was refused in a dry run: {refusal}"), fix)
        }
    };
    Ok(vec![remark])
}
