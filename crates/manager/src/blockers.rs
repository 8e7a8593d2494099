//! Naming what stands in the way of an unload.

use gpu_driver_host::{Holder, Host, Use};
use gpu_driver_model::{Claims, Pod};

/// Who uses the driver's modules, at one moment.
#[derive(Debug)]
pub(crate) struct Usage {
    uses: Vec<Use>,
    holders: Vec<Holder>,
}

impl Usage {
    pub(crate) fn of(host: &dyn Host) -> Result<Self, gpu_driver_host::Error> {
        let uses = host.modules()?.in_use();
        // Finding the holders reads every process, so it is done only when there are some.
        Ok(Self { holders: if uses.is_empty() { Vec::new() } else { host.holders() }, uses })
    }

    pub(crate) fn has_holders(&self) -> bool {
        !self.holders.is_empty()
    }

    pub(crate) fn is_held_by(&self, pod: &Pod) -> bool {
        self.holders.iter().any(|holder| holder.pod_uid.as_ref() == Some(&pod.uid))
    }

    /// Everything that holds the modules now, with the pod of each process.
    pub(crate) fn describe(&self, pods: &[&Pod]) -> Vec<String> {
        let holders = self.holders.iter().map(|holder| name(holder, pods));
        holders.chain(self.uses.iter().map(ToString::to_string)).collect()
    }

    /// What would still hold the modules after the pods for which `will_go` holds have gone.
    pub(crate) fn remaining_after(&self, pods: &[&Pod], will_go: impl Fn(&Pod) -> bool) -> Vec<String> {
        // A process whose pod the API server no longer has is being killed.
        let stays = |holder: &&Holder| {
            holder.pod_uid.is_none() || pod_of(holder, pods).is_some_and(|pod| !will_go(pod))
        };
        let modules = self.uses.iter().filter(|reason| matches!(reason, Use::Dependent(..)));
        let with_remedy = |holder| name(holder, pods) + &pod_of(holder, pods).map(remedy).unwrap_or_default();
        let holders = self.holders.iter().filter(stays).map(with_remedy);
        holders.chain(modules.map(ToString::to_string)).collect()
    }
}

/// Whether the modules may be in use only by each other. One module can raise another's use count at run time
/// without the kernel saying so, and only unloading the first shows whether that was the cause.
pub(crate) fn may_be_held_only_by_itself(host: &dyn Host) -> Result<bool, gpu_driver_host::Error> {
    let modules = host.modules()?;
    let has_dependents = |name| modules.get(name).is_some_and(|module| !module.dependents.is_empty());
    let uses = modules.in_use();
    let is_below_another =
        uses.iter().all(|reason| matches!(reason, Use::Users(name, _) if has_dependents(name)));
    Ok(is_below_another && host.sees_all_processes() && host.holders().is_empty())
}

/// The pods that need the DRA plugin in order to stop, except those that `will_go` before it does.
pub(crate) fn claim_holders(pods: &[&Pod], claims: &Claims, will_go: impl Fn(&Pod) -> bool) -> Vec<String> {
    let holders = pods.iter().filter(|pod| pod.may_hold_gpu_claim(claims) && !will_go(pod));
    holders.map(|pod| format!("pod {} holds a GPU claim{}", pod.path(), remedy(pod))).collect()
}

/// The setting that gets a DaemonSet's pod off the driver. Empty for any other pod.
fn remedy(pod: &Pod) -> String {
    let advice = |daemon_set| format!(" (to have it restarted, add {daemon_set} to podDeletion.daemonSets)");
    pod.daemon_set().filter(|_| !pod.is_placeholder()).map(advice).unwrap_or_default()
}

fn pod_of<'a>(holder: &Holder, pods: &[&'a Pod]) -> Option<&'a Pod> {
    pods.iter().copied().find(|pod| holder.pod_uid.as_ref() == Some(&pod.uid))
}

fn name(holder: &Holder, pods: &[&Pod]) -> String {
    match (pod_of(holder, pods), &holder.pod_uid) {
        (Some(pod), _) => format!("{holder} in pod {}", pod.path()),
        (None, Some(uid)) => format!("{holder} in the pod with UID {uid}"),
        (None, None) => format!("{holder} outside any pod"),
    }
}

#[cfg(test)]
mod tests {
    use gpu_driver_host::MemoryHost;

    use super::*;

    #[test]
    fn holders_that_are_about_to_go_do_not_outlast() {
        let host = MemoryHost::new();
        host.load_driver("1");
        host.load_module("nv_peer_mem", Some("nvidia"));
        host.open(Holder::new(1, "Xorg", "/dev/nvidia0"));
        let pods = [(2, "job"), (3, "operand"), (4, "deleted")].map(|(pid, name)| {
            host.open(Holder::new(pid, name, "/dev/nvidia0").in_pod(name));
            let mut pod = Pod::default();
            (pod.namespace, pod.name, pod.uid) = ("ml".into(), name.into(), name.into());
            pod
        });
        let (usage, pods) = (Usage::of(&host).unwrap(), [&pods[0], &pods[1]]);

        let expected = [
            "process 1 (Xorg) holds /dev/nvidia0 outside any pod",
            "process 2 (job) holds /dev/nvidia0 in pod ml/job",
            "nvidia is needed by module nv_peer_mem",
        ];
        assert_eq!(usage.remaining_after(&pods, |pod| pod.name == "operand"), expected);
        assert_eq!(
            usage.describe(&pods)[3],
            "process 4 (deleted) holds /dev/nvidia0 in the pod with UID deleted"
        );
    }
}
