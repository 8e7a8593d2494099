//! The commands of a migration. None deletes a resource or a DaemonSet, so none can take a driver away, in
//! whichever order they are run. That is why NVIDIA's release is forgotten, and not uninstalled.

use serde::Serialize;
use serde_json::Value;

use super::MigrateOptions;
use super::installation::{Installation, Installer, RELEASE_NAME};
use crate::Error;
use crate::fetch::name_of;
use crate::operator::has_flag;

const VALUES_FILE: &str = "gpu-driver-operator-values.yaml";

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
}

pub(super) fn left_to_do(
    found: &Installation,
    values: &Value,
    options: &MigrateOptions,
) -> Result<Vec<MigrationStep>, Error> {
    let shell = Shell { options, namespace: &found.namespace };
    let resources: Vec<_> = found
        .resources
        .iter()
        .map(|(kind, it)| format!("{}/{}", kind.api().kind.to_lowercase(), name_of(it)))
        .collect();
    let is_installed = found.ours.as_ref().is_some_and(|ours| !has_flag(ours, "observe"));
    let steps = [
        (!is_installed).then(|| write_values(values, options)).transpose()?,
        found.installer().map(|installer| stop_installer(&shell, &installer)),
        found.theirs.as_ref().map(|theirs| {
            let scale = shell.kubectl(&["scale", "deployment", name_of(theirs), "--replicas", "0"]);
            step("Stop NVIDIA's operator. Drivers and components keep running.", [scale])
        }),
        (!is_installed).then(|| install(&shell)),
        Some(await_takeover(&shell, &resources)),
        Some(remove_theirs(&shell, found, &resources)).filter(|step| !step.commands.is_empty()),
        Some(step("Confirm that all is done.", [shell.kubectl(&["gpu-driver", "migrate", "--check"])])),
    ];
    Ok(steps.into_iter().flatten().collect())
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

fn stop_installer(shell: &Shell, installer: &Installer) -> MigrationStep {
    match installer {
        Installer::Flux { namespace, name } => step(
            "Keep Flux from putting NVIDIA's operator back. Set `suspend: true` in Git too, and remove the HelmRelease only after the last step.",
            [shell.command(
                "kubectl",
                &["patch", "helmrelease", name, "--type", "merge", "--patch", r#"{"spec":{"suspend":true}}"#],
                Some(namespace),
            )],
        ),
        Installer::ArgoCd { application } => step(
            "Keep Argo CD from putting NVIDIA's operator back. Do this before you remove the Application from Git: a cascade would delete every driver.",
            [format!("argocd app delete {} --cascade=false --yes", quoted(application))],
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

fn install(shell: &Shell) -> MigrationStep {
    let chart = &*shell.options.chart;
    let words =
        ["upgrade", "--install", "gpu-driver-operator", chart, "--skip-crds", "--values", VALUES_FILE];
    let mut command = shell.command("helm", &words, Some(shell.namespace));
    if shell.options.repository.is_none() {
        command += r#" --set-literal operator.repository="$IMAGE_REPOSITORY""#;
    }
    step(
        "Install this operator. A hook replaces the CRDs with ours, which keep every stored field.",
        [command],
    )
}

/// `Ready` would not do: NVIDIA's operator has left that on the resources.
fn await_takeover(shell: &Shell, resources: &[String]) -> MigrationStep {
    let words = ["wait", "--for", "condition=FieldsKept", "--timeout", "5m"];
    let words: Vec<_> = words.into_iter().chain(resources.iter().map(String::as_str)).collect();
    step("Wait for a condition that only this operator sets.", [shell.command("kubectl", &words, None)])
}

fn remove_theirs(shell: &Shell, found: &Installation, resources: &[String]) -> MigrationStep {
    let mut commands = Vec::new();
    for (namespace, name) in found.likely_releases() {
        let values = shell.command("helm", &["get", "values", &name, "--output", "yaml"], Some(&namespace));
        commands.push(format!("{values} > {}", quoted(&format!("{}-values.yaml", name.replace('/', "-")))));
        let selector = format!("owner=helm,name={name}");
        commands.push(shell.command(
            "kubectl",
            &["delete", "secrets", "--selector", &selector],
            Some(&namespace),
        ));
    }
    // Without these annotations, a pipeline that installs NVIDIA's chart again stops before it has made anything.
    let was_released = |it: &Value| it["metadata"]["annotations"][RELEASE_NAME].is_string();
    let released = resources.iter().zip(&found.resources).filter(|(_, (_, it))| was_released(it));
    let mut words: Vec<_> = released.map(|(name, _)| name.as_str()).collect();
    if !words.is_empty() {
        words.insert(0, "annotate");
        words.extend(["meta.helm.sh/release-name-", "meta.helm.sh/release-namespace-"]);
        commands.push(shell.command("kubectl", &words, None));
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
        let env = json!([{"name": "HTTPS_PROXY", "value": "a\nEND\nb"}, {"name": "VALIDATOR_IMAGE", "value": "theirs"}]);
        let pod = json!({"nodeSelector": {"pool": "system"}, "containers": [{"env": env}]});
        let found = Installation {
            namespace: "gpu".into(),
            theirs: Some(json!({"metadata": metadata, "spec": {"template": {"spec": pod}}})),
            ours: None,
            is_openshift: false,
            resources: vec![(ResourceKind::ClusterPolicy, json!({"metadata": {"name": "cluster-policy"}}))],
            releases: Ok(BTreeSet::new()),
        };
        let steps = left_to_do(&found, &for_our_chart(&found, None), options).unwrap();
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
            (argo, "argocd app delete '$(gpu)' --cascade=false"),
            (olm, "operators.coreos.com/gpu-operator-certified.gpu"),
        ] {
            let all = commands(metadata, &MigrateOptions::default());
            assert!(all.split_once("kubectl scale").unwrap().0.contains(command), "{all}");
        }
    }
}
