//! What admission has said to a driver pod.

use gpu_driver_node::RequestError;

/// The answer to the dry run. Admission stops at its first refusal, and asks in the order of these variants.
pub(super) enum DryRun {
    NotMade(String),
    RefusedByPodSecurity,
    RefusedByPolicy(String),
    RefusedByQuota(String),
    Admitted,
}

impl DryRun {
    pub(super) fn new(namespace: &str, failure: Option<RequestError>) -> Self {
        let Some(failure) = failure else { return Self::Admitted };
        let message = failure.to_string();
        let says = |words: &[&str]| words.iter().any(|words| message.contains(words));
        match failure.code() {
            Some(404) => Self::NotMade(format!("namespace {namespace} does not exist yet")),
            Some(403) if says(&["cannot create resource"]) => {
                Self::NotMade(format!("you may not create pods in namespace {namespace}, even in a dry run"))
            }
            Some(403) if says(&["violates PodSecurity"]) => Self::RefusedByPodSecurity,
            Some(403) if says(&["exceeded quota", "failed quota", "insufficient quota"]) => {
                Self::RefusedByQuota(message)
            }
            // That of a new namespace, or of a new DaemonSet, is made a moment later.
            Some(403) if says(&["error looking up service account"]) => Self::NotMade(message),
            Some(400 | 403 | 422) => Self::RefusedByPolicy(message),
            _ => Self::NotMade(format!("the dry run of a driver pod has failed: {message}")),
        }
    }
}
