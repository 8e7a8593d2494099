//! How the device plugin hands GPUs to containers, and which of those ways the toolkit's runtime honours.
//!
//! Most CUDA images set `NVIDIA_VISIBLE_DEVICES=all`, so a runtime that honours the variable gives them every GPU
//! unasked. One that ignores it starts the jobs of HAMi, KAI and their like with none.

use gpu_driver_api::Variable;
use gpu_driver_model::device_list::{ACCEPT_MOUNTS, ACCEPT_VARIABLE, DeviceLists, RUNTIME_MODE, STRATEGY};

use crate::components::Grants;
use crate::components::context::Context;
use crate::components::policy::Policy;
use crate::fields::text;

/// What follows from the cluster as well as from the spec. It is in no fingerprint: the operator reads it from
/// each pod, and so replaces only those that lack something.
pub(crate) const VARIABLES: [&str; 4] = [ACCEPT_VARIABLE, ACCEPT_MOUNTS, RUNTIME_MODE, STRATEGY];

pub(crate) struct Handover {
    /// The plugin's strategy, unless the user sets one.
    pub(crate) strategy: &'static str,
    /// Why the runtime honours the variable, where the user has not said whether it should.
    pub(crate) why_honoured: Option<String>,
    /// The toolkit's variables, unless the user sets them.
    pub(crate) toolkit_env: Vec<(&'static str, &'static str)>,
}

impl Handover {
    pub(crate) fn of(context: &Context, policy: &Policy) -> Self {
        Self::new(policy, context.shared.has_toolkit, &context.platform().grants)
    }

    pub(crate) fn new(policy: &Policy, has_toolkit: bool, grants: &Grants) -> Self {
        let toolkit = policy.spec.toolkit.clone().unwrap_or_default();
        let is_chosen = |name| pairs(&toolkit.env).any(|(given, _)| given == name);
        let chosen = DeviceLists::of(pairs(&toolkit.env));
        let refuses_mounts = is_chosen(ACCEPT_MOUNTS) && !chosen.mounts;
        // A plugin and a toolkit cannot change together, so a plugin that uses the variable goes on until told.
        let keeps_variable = grants.own_plugin_sets_variable && chosen.variable;
        let strategy = match () {
            () if policy.has_cdi() => "cdi-annotations,cdi-cri",
            () if !has_toolkit || refuses_mounts || keeps_variable => "envvar",
            () => "volume-mounts",
        };

        let own = policy.has_plugin.then(|| own_lists(policy, strategy));
        let others = &grants.other_plugins;
        let grantor = if let Some((name, _)) = others.iter().find(|(_, lists)| lists.variable) {
            Some(format!("DaemonSet {name} grants GPUs by it"))
        } else if grants.has_sharing_scheduler {
            Some("KAI or Run:ai shares GPUs by it".into())
        } else if own.is_some_and(|lists| lists.variable) {
            Some("the device plugin grants GPUs by it".into())
        } else if own.is_none() && others.is_empty() {
            Some("the device plugin is off, and most others grant GPUs by it".into())
        } else {
            None
        };
        let has_mounts = own.iter().chain(others.iter().map(|(_, lists)| lists)).any(|lists| lists.mounts);
        let names_uuids =
            has_mounts || (chosen.variable && (grantor.is_some() || is_chosen(ACCEPT_VARIABLE)));
        let why = grantor.or_else(|| grants.was_taken_over.then(|| "it was under NVIDIA's operator".into()));

        let mut toolkit_env = vec![(ACCEPT_VARIABLE, if why.is_some() { "true" } else { "false" })];
        toolkit_env.extend(has_mounts.then_some((ACCEPT_MOUNTS, "true")));
        toolkit_env
            .extend(policy.has_cdi().then_some((RUNTIME_MODE, if names_uuids { "auto" } else { "cdi" })));
        let is_ours_to_say = has_toolkit && !is_chosen(ACCEPT_VARIABLE) && !policy.asks_for_nri();
        Self { strategy, why_honoured: why.filter(|_| is_ours_to_say), toolkit_env }
    }
}

/// An argument wins over a variable, and that over the plugin's ConfigMap.
fn own_lists(policy: &Policy, strategy: &str) -> DeviceLists {
    let plugin = policy.spec.device_plugin.clone().unwrap_or_default();
    let arguments = plugin.args.unwrap_or_default().join(" ");
    let in_arguments = arguments.split_once("-device-list-strategy").map(|(_, rest)| (STRATEGY, rest));
    DeviceLists::of([(STRATEGY, strategy)].into_iter().chain(pairs(&plugin.env)).chain(in_arguments))
}

fn pairs(env: &Option<Vec<Variable>>) -> impl Iterator<Item = (&str, &str)> {
    env.iter().flatten().map(|it| (text(&it.name), text(&it.value)))
}
