//! The commands of a migration. None deletes a resource or a DaemonSet, so none can take a driver away, in
//! whichever order they are run. That is why NVIDIA's release is forgotten, and not uninstalled.

use gpu_driver_api::{Reason, keys};
use gpu_driver_decide::ResourceId;
use serde::Serialize;
use serde_json::Value;

use super::installation::{Installation, Installer, RELEASE_NAME};
use super::release::Release;
use crate::Error;
use crate::fetch::name_of;
use crate::operator::has_flag;

const VALUES_FILE: &str = "gpu-driver-operator-values.yaml";
/// With these, Argo CD and Flux leave an object in place when it goes from Git.
const NOT_PRUNED: [&str; 2] = [
    "argocd.argoproj.io/sync-options=Delete=false,Prune=false",
    "kustomize.toolkit.fluxcd.io/prune=disabled",
];

/// What the commands of a [`Migration`](super::Migration) must know.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MigrateOptions {
    /// Where our image is. Without it, the commands take it from the variable `IMAGE_REPOSITORY`.
    pub repository: Option<String>,
    /// Our chart, as Helm is to be given it.
    pub chart: String,
    /// The kubeconfig file that the cluster was reached with, if one was named.
    pub kubeconfig: Option<String>,
    /// Its context, if one was named.
    pub context: Option<String>,
}

impl Default for MigrateOptions {
    fn default() -> Self {
        Self { repository: None, chart: "charts/gpu-driver-operator".into(), kubeconfig: None, context: None }
    }
}

/// One step of a [`Migration`](super::Migration).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MigrationStep {
    /// What it is for.
    pub purpose: String,
    /// For a POSIX shell.
    pub commands: Vec<String>,
}

fn step(purpose: impl Into<String>, commands: impl IntoIterator<Item = String>) -> MigrationStep {
    MigrationStep { purpose: purpose.into(), commands: commands.into_iter().collect() }
}

/// One word for a shell. A NUL, which no word can hold, is left out.
fn quoted(word: &str) -> String {
    shlex::try_quote(&word.replace('\0', "")).unwrap_or_default().into_owned()
}

/// Writes commands that reach the cluster which was inspected.
struct Shell<'a> {
    options: &'a MigrateOptions,
    namespace: &'a str,
}

impl Shell<'_> {
    fn command(&self, program: &str, words: &[&str], namespace: Option<&str>) -> String {
        let context_flag = if program == "helm" { "--kube-context" } else { "--context" };
        let flags = [
            ("--namespace", namespace),
            ("--kubeconfig", self.options.kubeconfig.as_deref()),
            (context_flag, self.options.context.as_deref()),
        ];
        let flags = flags.into_iter().filter_map(|(flag, value)| Some([flag, value?])).flatten();
        [program]
            .into_iter()
            .chain(words.iter().copied())
            .chain(flags)
            .map(quoted)
            .collect::<Vec<_>>()
            .join(" ")
    }

    fn kubectl(&self, words: &[&str]) -> String {
        self.command("kubectl", words, Some(self.namespace))
    }

    /// `None` if there is no resource.
    fn on_resources(&self, verb: &str, resources: &[String], rest: &[&str]) -> Option<String> {
        let names = resources.iter().map(String::as_str);
        let words: Vec<_> = [verb].into_iter().chain(names).chain(rest.iter().copied()).collect();
        (!resources.is_empty()).then(|| self.command("kubectl", &words, None))
    }
}

pub(super) fn left_to_do(
    found: &Installation,
    values: &Value,
    cordoned: &[String],
    options: &MigrateOptions,
) -> Result<Vec<MigrationStep>, Error> {
    let shell = Shell { options, namespace: &found.namespace };
    let resources = resources_where(found, |_| true);
    let is_installed = found.ours.as_ref().is_some_and(|ours| !has_flag(ours, "observe"));
    let steps = [
        (!cordoned.is_empty()).then(|| ask_about_cordons(cordoned)),
        (!is_installed).then(|| write_values(values, options)).transpose()?,
        (!is_installed).then(|| {
            let dry_run = format!("{} --dry-run=server > /dev/null", install(&shell));
            step("See that the chart can be installed, before anything is stopped.", [dry_run])
        }),
        found.installer().map(|installer| stop_installer(&shell, &installer, &resources)),
        found.theirs.as_ref().map(|theirs| {
            let scale = shell.kubectl(&["scale", "deployment", name_of(theirs), "--replicas", "0"]);
            let purpose = "Stop NVIDIA's operator. Drivers and components keep running. If ours does not start, scale it up again.";
            step(purpose, [scale])
        }),
        (!cordoned.is_empty()).then(|| hand_cordons_over(&shell, cordoned)),
        (!is_installed).then(|| {
            let purpose = "Install this operator. A hook replaces the CRDs with ours, which keep every stored field.";
            step(purpose, [install(&shell)])
        }),
        Some(await_takeover(&shell, &resources)),
        Some(remove_theirs(&shell, found)).filter(|step| !step.commands.is_empty()),
        Some(step("Confirm that all is done.", [shell.kubectl(&["gpu-driver", "migrate", "--check"])])),
    ];
    Ok(steps.into_iter().flatten().collect())
}

fn ask_about_cordons(nodes: &[String]) -> MigrationStep {
    let question = format!(
        "These nodes are cordoned in mid-upgrade, and nothing shows by whom: {}. Set LIFT_CORDONS=yes to have them \
         uncordoned after their upgrade, or LIFT_CORDONS=no to leave that to you.",
        nodes.join(", ")
    );
    let ask = format!(
        r#"case "${{LIFT_CORDONS:-}}" in yes|no) ;; *) echo {} >&2; exit 1 ;; esac"#,
        quoted(&question)
    );
    step(question, [ask])
}

/// A node that has finished since is left out, since its cordon would be someone's new one.
fn hand_cordons_over(shell: &Shell, nodes: &[String]) -> MigrationStep {
    let (record, in_upgrade) = (format!("{}=false", keys::OPERATOR_CORDON), super::cordons::in_upgrade());
    let annotate = |node| {
        let name = format!("metadata.name={node}");
        let words = ["annotate", "nodes", "--selector", &in_upgrade, "--field-selector", &name, &record];
        format!(r#"[ "$LIFT_CORDONS" = no ] || {}"#, shell.command("kubectl", &words, None))
    };
    step("Hand those cordons to this operator, if you have agreed.", nodes.iter().map(annotate))
}

/// Their names, for kubectl.
fn resources_where(found: &Installation, wanted: impl Fn(&Value) -> bool) -> Vec<String> {
    let chosen = found.resources.iter().filter(|(_, it)| wanted(it));
    chosen.map(|(kind, it)| ResourceId { kind: *kind, name: name_of(it).into() }.for_kubectl()).collect()
}

fn write_values(values: &Value, options: &MigrateOptions) -> Result<MigrationStep, Error> {
    let yaml = serde_saphyr::to_string(values).map_err(|error| Error::Format(error.to_string()))?;
    let asked =
        r#": "${IMAGE_REPOSITORY:?set it to where you pushed the image, such as registry.example.com/gpu}""#;
    // No line of the values can end the here-document: each is a known key, or is indented.
    let write = format!("cat > {VALUES_FILE} <<'END'\n{yaml}END");
    let commands = options.repository.is_none().then(|| asked.into()).into_iter().chain([write]);
    Ok(step("Write the values. With them the chart makes no resource, and so can delete none.", commands))
}

fn stop_installer(shell: &Shell, installer: &Installer, resources: &[String]) -> MigrationStep {
    // What would make such a tool's own settings again is out of sight, so a person must stop it.
    let by_hand = |what: String| {
        let advice = format!("{what}. Then run this script again with INSTALLER_IS_STOPPED=yes");
        let confirm = format!(
            r#"[ "${{INSTALLER_IS_STOPPED:-}}" = yes ] || {{ echo {} >&2; exit 1; }}"#,
            quoted(&advice)
        );
        let keep = shell.on_resources("annotate", resources, &["--overwrite", NOT_PRUNED[0], NOT_PRUNED[1]]);
        let purpose = "Keep Argo CD and Flux from pruning the resources, and with them every driver. Then stop whatever would put NVIDIA's operator back.";
        step(purpose, keep.into_iter().chain([confirm]))
    };
    match installer {
        Installer::Flux { namespace, name } => step(
            "Keep Flux from putting NVIDIA's operator back. Set `suspend: true` in Git too, and remove the HelmRelease only after the last step.",
            [shell.command(
                "kubectl",
                &["patch", "helmrelease", name, "--type", "merge", "--patch", r#"{"spec":{"suspend":true}}"#],
                Some(namespace),
            )],
        ),
        Installer::ArgoCd { application } => by_hand(format!(
            "Delete the Argo CD Application {application} with --cascade=false, and keep any ApplicationSet or parent Application from making it again"
        )),
        Installer::FluxKustomization { name } => {
            by_hand(format!("Take NVIDIA's operator out of the Flux Kustomization {name}, or suspend that"))
        }
        Installer::Unknown => by_hand(
            "NVIDIA's operator comes from a chart, but from no Helm release that can be seen. Stop whatever applies it, such as \
             Argo CD, without deleting what that has made"
                .into(),
        ),
        Installer::Olm { version } => step(
            "Keep OLM from putting NVIDIA's operator back. The resources stay.",
            [
                shell.kubectl(&[
                    "delete",
                    "subscriptions.operators.coreos.com",
                    "--selector",
                    &format!(
                        "operators.coreos.com/{}.{}",
                        version.split('.').next().unwrap_or_default(),
                        shell.namespace
                    ),
                ]),
                shell.kubectl(&["delete", "clusterserviceversion", version, "--cascade=orphan"]),
            ],
        ),
    }
}

fn install(shell: &Shell) -> String {
    let chart = &*shell.options.chart;
    let words =
        ["upgrade", "--install", "gpu-driver-operator", chart, "--skip-crds", "--values", VALUES_FILE];
    let mut command = shell.command("helm", &words, Some(shell.namespace));
    if shell.options.repository.is_none() {
        command += r#" --set-literal operator.repository="$IMAGE_REPOSITORY""#;
    }
    command
}

/// `Ready` would not do: NVIDIA's operator has left that on the resources.
fn await_takeover(shell: &Shell, resources: &[String]) -> MigrationStep {
    let wait = shell.on_resources("wait", resources, &["--for", "condition=FieldsKept", "--timeout", "5m"]);
    let refusals =
        format!(r#"jsonpath={{..conditions[?(@.reason=="{}")].message}}"#, Reason::ReconcileFailed);
    let read =
        shell.on_resources("get", resources, &["--output", &refusals]).map(|get| format!("refused=$({get})"));
    let stop = r#"[ -z "$refused" ] || { printf '%s\n' "$refused" >&2; exit 1; }"#;
    let purpose =
        "Wait for a condition that only this operator sets, and stop here if it cannot use a resource.";
    step(purpose, wait.into_iter().chain(read).chain([stop.into()]))
}

fn remove_theirs(shell: &Shell, found: &Installation) -> MigrationStep {
    let mut commands = Vec::new();
    for Release { namespace, name, wrapper } in found.likely_releases() {
        let its_own = resources_where(found, |it| it["metadata"]["annotations"][RELEASE_NAME] == *name);
        if wrapper.is_some() {
            // Its record must stay for its other contents. An upgrade that drops the resources then leaves them.
            commands.extend(shell.on_resources(
                "annotate",
                &its_own,
                &["--overwrite", "helm.sh/resource-policy=keep"],
            ));
            continue;
        }
        let values = shell.command("helm", &["get", "values", &name, "--output", "yaml"], Some(&namespace));
        let file = format!("{}-values-before-migration.yaml", name.replace('/', "-"));
        commands.push(format!("{values} > {}", quoted(&file)));
        // Without these annotations, a pipeline that installs NVIDIA's chart again stops before it has made anything.
        let disown = ["meta.helm.sh/release-name-", "meta.helm.sh/release-namespace-"];
        commands.extend(shell.on_resources("annotate", &its_own, &disown));
        let selector = format!("owner=helm,name={name}");
        commands.push(shell.command(
            "kubectl",
            &["delete", "secrets", "--selector", &selector],
            Some(&namespace),
        ));
    }
    if let Some(theirs) = &found.theirs {
        let kinds = "deployment,serviceaccount,role,rolebinding,clusterrole,clusterrolebinding";
        commands.push(shell.kubectl(&["delete", kinds, name_of(theirs), "--ignore-not-found"]));
    }
    step(
        "Remove NVIDIA's operator, and have Helm forget its release. Never `helm uninstall` that: it deletes every driver, and Node Feature Discovery.",
        commands,
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use gpu_driver_decide::ResourceKind;
    use serde_json::json;

    use super::super::values::for_our_chart;
    use super::*;

    fn commands(metadata: Value, options: &MigrateOptions) -> String {
        commands_with(metadata, options, BTreeSet::new())
    }

    fn commands_with(metadata: Value, options: &MigrateOptions, releases: BTreeSet<Release>) -> String {
        let of =
            |release: &str| json!({"metadata": {"name": release, "annotations": {RELEASE_NAME: release}}});
        let env = json!([{"name": "HTTPS_PROXY", "value": "a\nEND\nb"}, {"name": "VALIDATOR_IMAGE", "value": "theirs"}]);
        let pod = json!({"nodeSelector": {"pool": "system"}, "containers": [{"env": env}]});
        let found = Installation {
            namespace: "gpu".into(),
            theirs: Some(json!({"metadata": metadata, "spec": {"template": {"spec": pod}}})),
            ours: None,
            is_openshift: false,
            resources: vec![
                (ResourceKind::ClusterPolicy, of("gpu")),
                (ResourceKind::NvidiaDriver, of("team")),
            ],
            releases: Ok(releases),
        };
        let steps = left_to_do(&found, &for_our_chart(&found, None), &[], options).unwrap();
        steps.into_iter().flat_map(|step| step.commands).collect::<Vec<_>>().join("\n")
    }

    #[test]
    fn the_values_carry_the_operators_settings_and_stay_inside_their_file() {
        let all = commands(json!({"name": "gpu-operator"}), &MigrateOptions::default());
        let (_, rest) = all.split_once("<<'END'\n").unwrap();
        let values: Value = serde_saphyr::from_str(rest.split_once("\nEND\n").unwrap().0).unwrap();
        assert_eq!(values["operator"]["env"], json!([{"name": "HTTPS_PROXY", "value": "a\nEND\nb"}]));
        assert_eq!(values["operator"]["nodeSelector"]["pool"], "system");
    }

    #[test]
    fn every_command_goes_to_the_cluster_that_was_inspected() {
        let options = MigrateOptions { context: Some("prod; x".into()), ..MigrateOptions::default() };
        let all = commands(json!({"name": "gpu-operator"}), &options);
        let mut reaching =
            all.lines().filter(|line| line.starts_with("kubectl") || line.starts_with("helm")).peekable();
        assert!(
            reaching.peek().is_some() && reaching.all(|line| line.contains("context 'prod; x'")),
            "{all}"
        );
    }

    #[test]
    fn whatever_would_put_their_operator_back_is_stopped_before_it() {
        let flux = json!({"labels": {"helm.toolkit.fluxcd.io/name": "gpu", "helm.toolkit.fluxcd.io/namespace": "flux"}});
        let argo = json!({"annotations": {"argocd.argoproj.io/tracking-id": "$(gpu):apps/Deployment:gpu/gpu-operator"}});
        let olm = json!({"ownerReferences": [{"kind": "ClusterServiceVersion", "name": "gpu-operator-certified.v26.7.0"}]});
        for (metadata, command) in [
            (
                flux,
                r#"patch helmrelease gpu --type merge --patch '{"spec":{"suspend":true}}' --namespace flux"#,
            ),
            (argo.clone(), "echo 'Delete the Argo CD Application $(gpu) with"),
            (argo, "Delete=false,Prune=false"),
            (json!({"labels": {"kustomize.toolkit.fluxcd.io/name": "gpu"}}), "Kustomization gpu"),
            (json!({"labels": {"app.kubernetes.io/managed-by": "Helm"}}), "INSTALLER_IS_STOPPED"),
            (olm, "operators.coreos.com/gpu-operator-certified.gpu"),
        ] {
            let all = commands(metadata, &MigrateOptions::default());
            assert!(all.split_once("kubectl scale").unwrap().0.contains(command), "{all}");
        }
    }

    #[test]
    fn only_nvidias_own_release_is_forgotten_and_only_its_resources_are_touched() {
        let of_chart = |wrapper: Option<&str>| {
            let release =
                Release { namespace: "gpu".into(), name: "gpu".into(), wrapper: wrapper.map(Into::into) };
            commands_with(json!({"name": "gpu-operator"}), &MigrateOptions::default(), [release].into())
        };
        let (plain, wrapped) = (of_chart(None), of_chart(Some("platform")));
        assert!(
            plain.contains("annotate clusterpolicies.nvidia.com/gpu meta.helm.sh/release-name-"),
            "{plain}"
        );
        assert!(plain.contains("delete secrets") && !wrapped.contains("delete secrets"), "{wrapped}");
        assert!(
            wrapped.contains(
                "annotate clusterpolicies.nvidia.com/gpu --overwrite 'helm.sh/resource-policy=keep'"
            ),
            "{wrapped}"
        );
    }
}
