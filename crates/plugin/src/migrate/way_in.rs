//! The commands that take a cluster over from NVIDIA's operator.
//!
//! None deletes a resource or a DaemonSet, which is why NVIDIA's release is forgotten and not uninstalled. Our
//! operator waits for the lease beside theirs, and the resources change only once theirs has stopped: it would
//! restart every driver for a changed label.

use serde_json::Value;

use super::installation::Installation;
use super::installer::Installer;
use super::release::OURS;
use super::shell::{MigrateOptions, MigrationStep, Shell, Target, quoted, step, with_input};
use super::task::MigrationTask;
use super::values;
use crate::Error;
use crate::fetch::name_of;
use crate::json::as_map;
use crate::operator::has_flag;

const VALUES_FILE: &str = "gpu-driver-operator-values.yaml";
const CHART: &str = "charts/gpu-driver-operator";
const ASK_FOR_REPOSITORY: &str =
    r#": "${IMAGE_REPOSITORY:?set it to where you pushed the image, such as registry.example.com/gpu}""#;

pub(super) fn left_to_do(
    found: &Installation,
    values: &Value,
    cordoned: &[String],
    options: &MigrateOptions,
) -> Result<Vec<MigrationStep>, Error> {
    let shell = Shell { options, namespace: &found.namespace };
    let target = Target {
        release: found.our_release_name(),
        chart: options.chart.as_deref().unwrap_or(CHART),
        version: options.chart_version.as_deref(),
        values_file: VALUES_FILE,
    };
    let acts = found.ours.as_ref().is_some_and(|ours| !has_flag(ours, "observe"));
    let is_installed = acts && found.our_release().is_none_or(|it| it.is_deployed || it.has_resources);
    let adopts = found.has_resources_to_adopt();
    let installer = found.theirs.as_ref().and_then(|it| Installer::of(it, found.their_release().is_some()));
    let of_ours = found
        .ours
        .as_ref()
        .filter(|_| adopts)
        .and_then(|it| Installer::of(it, found.our_release().is_some()));

    let steps = [
        (!cordoned.is_empty()).then(|| ask_about_cordons(cordoned)),
        (!is_installed || adopts).then(|| write_values(&shell, &target, found, values)).transpose()?,
        installer.map(|installer| installer.stop(&shell, found.resource_ids(), "NVIDIA's operator")),
        of_ours
            .map(|installer| installer.stop(&shell, found.resource_ids(), "this operator's former values")),
        (!cordoned.is_empty()).then(|| {
            step(
                "Hand those cordons to this operator, if you have agreed.",
                [with_answer(&shell, MigrationTask::Cordons)],
            )
        }),
        (!is_installed).then(|| install_on_standby(&shell, &target, values)).transpose()?,
        Some(step(
            "Stop NVIDIA's operator, and wait until ours has the lease and has written each resource's status.",
            [
                shell.await_deployment(found.ours.as_ref().map_or(OURS, name_of)),
                with_answer(&shell, MigrationTask::TakeOver),
            ],
        )),
        adopts.then(|| adopt(&shell, &target)),
        Some(step(
            "Remove NVIDIA's operator, and have Helm forget its release. Never `helm uninstall` that: it deletes every driver.",
            [shell.task(MigrationTask::RemoveNvidias, &[])],
        )),
        Some(step("Confirm that all is done.", [shell.kubectl(&["gpu-driver", "migrate", "--check"])])),
    ];
    Ok(steps.into_iter().flatten().collect())
}

pub(super) fn notes(found: &Installation, values: &Value, options: &MigrateOptions) -> Vec<String> {
    let mut notes = Vec::new();
    notes
        .extend(found.hidden_releases.iter().map(|cause| format!("Helm's releases cannot be read: {cause}")));
    if found.has_resources_to_adopt() {
        notes.push(format!("from now on, give Helm, Argo CD or Flux this chart and {VALUES_FILE}"));
        let overruled = values::overruled(&values::given_to_ours(found, options), values);
        notes.extend(overruled.map(|it| format!("your values differ from what runs, so the file has {it}")));
    }
    let is_charts =
        |resource: &Value| found.resources.iter().any(|(kind, _)| found.of_chart(*kind) == Some(resource));
    let others = found.resource_ids().zip(&found.resources).filter(|(_, (_, resource))| !is_charts(resource));
    notes.extend(others.map(|(id, _)| format!("no chart made {}, so edit it as before", id.for_kubectl())));
    notes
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

/// A task that is told the answer to that question.
fn with_answer(shell: &Shell, task: MigrationTask) -> String {
    shell.task(task, &[]) + r#" --lift-cordons "${LIFT_CORDONS:-no}""#
}

fn write_values(
    shell: &Shell,
    target: &Target,
    found: &Installation,
    values: &Value,
) -> Result<MigrationStep, Error> {
    let mut commands = Vec::new();
    if values::names_image(values) {
        commands.push(with_input(&format!("cat > {VALUES_FILE}"), values)?);
    } else {
        let add_repository =
            r#"awk '1; $0 == "operator:" { print "  repository: " ENVIRON["IMAGE_REPOSITORY"] }'"#;
        commands.extend([ASK_FOR_REPOSITORY.into(), "export IMAGE_REPOSITORY".into()]);
        commands.push(with_input(&format!("{add_repository} > {VALUES_FILE}"), values)?);
    }
    if let Some(theirs) = found.their_release().filter(|it| !it.is_wrapper()) {
        let file = quoted(&format!("{}-values-before-migration.yaml", theirs.name.replace('/', "-")));
        commands.push(with_input(&format!("cat > {file}"), &as_map(&theirs.values))?);
    }
    commands.push(format!("{} > /dev/null", shell.render(target)));
    Ok(step(
        "Write the values: yours, and whatever else keeps the pods as they are. See that the chart takes them.",
        commands,
    ))
}

fn install_on_standby(shell: &Shell, target: &Target, values: &Value) -> Result<MigrationStep, Error> {
    let [unstick, mut install] = shell.install(&Target { values_file: "-", ..*target });
    if !values::names_image(values) {
        install += r#" --set-literal operator.repository="$IMAGE_REPOSITORY""#;
    }
    // When the script is run again, this must not take from the release what it has adopted since.
    let manifest = shell.command("helm", &["get", "manifest", target.release], Some(shell.namespace));
    let has_resources = format!("{manifest} 2> /dev/null | grep -qE '^kind: (ClusterPolicy|GPUCluster)$'");
    let install =
        with_input(&format!("{has_resources} || {install} > /dev/null"), &values::for_standby(values))?;
    let purpose = "Install this operator, which waits for the lease. A hook replaces the CRDs with ours, which keep every field.";
    Ok(step(purpose, [unstick, install]))
}

fn adopt(shell: &Shell, target: &Target) -> MigrationStep {
    let hand_over = shell.task(MigrationTask::Adopt, &["--release", target.release]);
    let earlier = format!("owner=helm,name={},status=superseded", target.release);
    let commands =
        [format!("{} | {hand_over}", shell.render(target))].into_iter().chain(shell.install(target)).chain([
            // A rollback to one of those would take the resources out of the release again.
            shell.kubectl(&["delete", "secrets", "--selector", &earlier]) + " > /dev/null",
            shell.await_deployment(OURS),
            shell.task(MigrationTask::TakeOver, &[]),
        ]);
    step("Give the resources to our release. This stops if the values would restart a pod.", commands)
}

#[cfg(test)]
mod tests {
    use gpu_driver_decide::ResourceKind;
    use serde_json::json;

    use super::*;

    const TEXT: &str = "a\nEND\n\tb\n\n";

    fn script(metadata: Value, options: &MigrateOptions) -> String {
        let env =
            json!([{"name": "HTTPS_PROXY", "value": TEXT}, {"name": "VALIDATOR_IMAGE", "value": "theirs"}]);
        let pod = json!({"nodeSelector": {"pool": "system"}, "containers": [{"env": env}]});
        let policy = json!({"metadata": {"name": "cluster-policy", "labels": {"helm.sh/chart": "gpu-operator-v26.7.0"}}});
        let found = Installation {
            namespace: "gpu".into(),
            theirs: Some(json!({"metadata": metadata, "spec": {"template": {"spec": pod}}})),
            resources: vec![(ResourceKind::ClusterPolicy, policy)],
            ..Installation::default()
        };
        let values = values::for_our_chart(&found, options).unwrap();
        super::super::shell::script(&left_to_do(&found, &values, &[], options).unwrap(), &[])
    }

    #[test]
    fn the_values_carry_the_operators_settings_and_stay_inside_their_file() {
        let all = script(json!({"name": "gpu-operator"}), &MigrateOptions::default());
        let (_, rest) = all.split_once("<<'END'\n").unwrap();
        let values: Value = serde_saphyr::from_str(rest.split_once("\nEND\n").unwrap().0).unwrap();
        assert_eq!(values["operator"]["env"], json!([{"name": "HTTPS_PROXY", "value": TEXT}]));
        assert_eq!(values["operator"]["nodeSelector"]["pool"], "system");
    }

    #[test]
    fn every_command_goes_to_the_cluster_that_was_inspected() {
        let options = MigrateOptions { context: Some("prod; x".into()), ..MigrateOptions::default() };
        let all = script(json!({"name": "gpu-operator"}), &options);
        let commands = all.lines().flat_map(|line| line.split('|')).map(str::trim);
        let mut reaching =
            commands.filter(|it| it.starts_with("kubectl") || it.starts_with("helm")).peekable();
        assert!(reaching.peek().is_some() && reaching.all(|it| it.contains("context 'prod; x'")), "{all}");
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
            let all = script(metadata, &MigrateOptions::default());
            assert!(all.split_once("--task take-over").unwrap().0.contains(command), "{all}");
        }
    }
}
