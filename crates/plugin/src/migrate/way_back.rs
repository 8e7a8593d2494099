//! `migrate --back`: what handing the cluster back to NVIDIA's operator would do, and the commands for it.
//!
//! That operator rewrites each driver DaemonSet. It would then take every driver pod for outdated, and replace those
//! with an unchanged digest without evicting a job. So the nodes are held until the pods are marked as current.

use kube::Client;
use serde::Serialize;
use serde_json::Value;

use super::installation::Installation;
use super::installer::Installer;
use super::obstacles;
use super::release::{DISCOVERY, NVIDIA, Release, release_of};
use super::shell::{self, MigrateOptions, MigrationStep, Shell, Target, quoted, step, with_input};
use super::task::MigrationTask;
use super::values;
use crate::fetch::{items, text};
use crate::output::{self, Tone};
use crate::{Error, Format, Report};

const CHART: &str = "nvidia/gpu-operator";

/// The answer of `migrate --back`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WayBack {
    /// The namespace of both operators.
    pub namespace: String,
    /// The release to make of NVIDIA's chart.
    pub release: String,
    /// What must be put right first. The commands stop while there is any.
    pub obstacles: Vec<String>,
    /// The values for NVIDIA's chart.
    pub values: Value,
    /// What is left to do, in order.
    pub steps: Vec<MigrationStep>,
    /// What else the user should know.
    pub notes: Vec<String>,
}

/// Inspects a cluster that this operator manages. Without `namespace`, the operator's is looked up.
pub async fn way_back(
    client: &Client,
    namespace: Option<&str>,
    options: &MigrateOptions,
) -> Result<WayBack, Error> {
    let found = Installation::find(client, namespace).await?;
    found.expect_resources()?;
    let release = release_name(&found, options).to_owned();
    let values = values::for_nvidias_chart(&found, &release, options);
    Ok(WayBack {
        obstacles: obstacles::find(client, &found.namespace).await?,
        steps: left_to_do(&found, &release, &values, options)?,
        notes: notes(&found, &release, &values, options),
        namespace: found.namespace,
        release,
        values,
    })
}

/// Under any other name than the old one, the user's own commands would make a second release.
fn release_name<'a>(found: &'a Installation, options: &'a MigrateOptions) -> &'a str {
    let former = found.former_release();
    let in_namespace = found.discovery.iter().filter(|it| it["metadata"]["namespace"] == *found.namespace);
    let of_discovery = in_namespace.filter_map(release_of).find(|name| name.contains(NVIDIA));
    options.release.as_deref().or(former.map(|it| &*it.name)).or(of_discovery).unwrap_or(NVIDIA)
}

fn values_file(release: &str) -> String {
    format!("{}-values-for-way-back.yaml", release.replace('/', "-"))
}

fn left_to_do(
    found: &Installation,
    release: &str,
    values: &Value,
    options: &MigrateOptions,
) -> Result<Vec<MigrationStep>, Error> {
    let shell = Shell { options, namespace: &found.namespace };
    let former = found.former_release();
    let version = options.chart_version.as_deref().or(former.map(|it| &*it.chart_version));
    if version.is_none() && options.chart.is_none() {
        let problem =
            "no version of NVIDIA's chart is on record; name the one to install with --chart-version";
        return Err(Error::NotFound(problem.into()));
    }
    let is_others = |it: &&Release| it.name == release && ![NVIDIA, DISCOVERY].contains(&&*it.chart);
    if let Some(Release { chart, .. }) = found.releases.iter().find(is_others) {
        return Err(Error::NotApplicable(format!(
            "the release {release} is of the chart {chart}, and would lose its objects; give another name with --release"
        )));
    }
    let file = values_file(release);
    let target =
        Target { release, chart: options.chart.as_deref().unwrap_or(CHART), version, values_file: &file };
    let installer = found.ours.as_ref().and_then(|it| Installer::of(it, found.our_release().is_some()));
    let hand_over =
        format!("{} | {}", shell.render(&target), shell.task(MigrationTask::Adopt, &["--release", release]));

    let steps = [
        Some(step(
            "Write the values: your former ones, and whatever has changed since. See that the chart takes them.",
            [
                with_input(&format!("cat > {}", quoted(&file)), values)?,
                format!("{} > /dev/null", shell.render(&target)),
            ],
        )),
        installer.map(|installer| installer.stop(&shell, found.resource_ids(), "this operator")),
        Some(step(
            "Stop at any obstacle. Label the nodes so that neither operator replaces a driver.",
            [shell.task(MigrationTask::HoldDrivers, &[])],
        )),
        Some(step(
            "Give the resources to NVIDIA's release, and install its operator, which waits for the lease.",
            [hand_over].into_iter().chain(shell.install(&target)).chain([shell.await_deployment(NVIDIA)]),
        )),
        Some(step(
            "Stop this operator, and wait until NVIDIA's has the lease and has rewritten the DaemonSets.",
            [shell.task(MigrationTask::HandBack, &[])],
        )),
        Some(step(
            "Mark the running drivers as current, and take that label off.",
            [shell.task(MigrationTask::ReleaseDrivers, &[])],
        )),
        Some(step(
            "Remove this operator, and have Helm forget its release.",
            [shell.task(MigrationTask::RemoveOurs, &[])],
        )),
        Some(step(
            "Confirm that all is done.",
            [shell.kubectl(&["gpu-driver", "migrate", "--back", "--check"])],
        )),
    ];
    Ok(steps.into_iter().flatten().collect())
}

fn notes(found: &Installation, release: &str, values: &Value, options: &MigrateOptions) -> Vec<String> {
    let mut notes = Vec::new();
    let file = values_file(release);
    match values::given_to_nvidias(found, options) {
        Some(former) => notes.extend(values::changed_since(found, former, values).map(|changed| {
            format!(
                "your former values would undo what has changed since; use {file}, or copy from it {changed}"
            )
        })),
        None => notes.push(format!(
            "your former values are not on record; give them with --values, or use {file} from now on"
        )),
    }
    for (id, (_, resource)) in found.resource_ids().zip(&found.resources) {
        let kept = items(&resource["status"]["conditions"]).iter().find(|it| it["type"] == "FieldsKept");
        if let Some((_, fields)) = kept.and_then(|it| text(&it["message"]).split_once(": ")) {
            notes.push(format!("NVIDIA's operator ignores these fields of {}: {fields}", id.for_kubectl()));
        }
    }
    notes
}

impl WayBack {
    /// The steps as a shell script that stops at the first failure, and can be run again.
    pub fn script(&self) -> String {
        shell::script(&self.steps, &self.notes)
    }
}

impl Report for WayBack {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| {
            if self.obstacles.is_empty() {
                page.line(Tone::Heading, "Would replace no driver under a job");
                page.line(Tone::Plain, "  NVIDIA's operator would restart the pods of the other components.");
            } else {
                page.line(Tone::Heading, "Would stop, until you have put this right");
                self.obstacles.iter().for_each(|it| page.line(Tone::Bad, format!("  {it}")));
            }
            shell::write_steps(page, &self.steps, &self.notes);
            page.line(Tone::Good, "Nothing has been changed. With --script, only the commands are printed.");
        })
    }
}
