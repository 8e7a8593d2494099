//! Whether the installed CRDs are those of this release.

use std::collections::BTreeSet;

use gpu_driver_decide::Schema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::remark::{Checked, Remark, Verdict, or_ok};
use super::survey::Survey;
use crate::fetch::{items, name_of, text};
use crate::output::some_of;

const APPLY: &str =
    "Run `gpu-driver-operator apply-crds`, or install or upgrade the chart, whose hook does that.";

pub(super) fn check(survey: &Survey) -> Checked {
    let installed = survey.crds.as_ref()?;
    if installed.is_empty() && !survey.is_installed() {
        return Ok(vec![Remark::ok("none is installed yet; the chart brings them")]);
    }
    // Before the install, the chart's hook has yet to have its turn.
    let verdict = if survey.is_installed() { Verdict::Problem } else { Verdict::Warning };
    let remarks = gpu_driver_api::crds().into_iter().map(|crd| json!(crd)).filter_map(|ours| match installed
        .iter()
        .find(|crd| name_of(crd) == name_of(&ours))
    {
        Some(installed) => compare(installed, ours, verdict),
        None => Some(Remark::new(verdict, format!("CRD {} is not installed", name_of(&ours)), APPLY)),
    });
    or_ok(remarks, "they are those of this release")
}

fn compare(installed: &Value, mut ours: Value, if_outdated: Verdict) -> Option<Remark> {
    ours["metadata"] = installed["metadata"].clone();
    let (name, our_version) = (name_of(installed), &ours["spec"]["versions"][0]);
    let wanted = &our_version["name"];
    if let Some(stored) = items(&installed["status"]["storedVersions"]).iter().find(|it| *it != wanted) {
        return Some(Remark::new(
            Verdict::Problem,
            format!(
                "CRD {name} stores version {}, and this release knows only {}",
                text(stored),
                text(wanted)
            ),
            "Use a release that knows it. The API server refuses a CRD that drops a stored version.",
        ));
    }
    let mut versions = items(&installed["spec"]["versions"]).iter();
    let Some(their_version) = versions.find(|it| it["name"] == *wanted && it["served"] == true) else {
        return Some(Remark::new(if_outdated, format!("CRD {name} does not serve {}", text(wanted)), APPLY));
    };
    let (our_fields, their_fields) = (fields(our_version), fields(their_version));
    // A `Schema` is what the operator finds missing from a CRD.
    if Schema::deserialize(installed).ok() != Schema::deserialize(&ours).ok() {
        let lacking = outermost(&our_fields, &their_fields);
        let message = format!("CRD {name} is NVIDIA's or an older release's, and drops {lacking}");
        return Some(Remark::new(if_outdated, message, APPLY));
    }
    (!their_fields.is_subset(&our_fields)).then(|| {
        let unknown = outermost(&their_fields, &our_fields);
        let message =
            format!("CRD {name} is of a later release than this plugin, which does not know {unknown}");
        Remark::new(Verdict::Warning, message, "Use the plugin of the operator's release.")
    })
}

/// The paths of a version's fields, such as `spec.upgradePolicy.paused`.
fn fields(version: &Value) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    let mut open = vec![(String::new(), &version["schema"]["openAPIV3Schema"])];
    while let Some((prefix, schema)) = open.pop() {
        for (name, child) in schema["properties"].as_object().into_iter().flatten() {
            found.insert(format!("{prefix}{name}"));
            open.push((format!("{prefix}{name}."), child));
        }
    }
    found
}

/// Some of the fields that only `one` has, less those inside another of them.
fn outermost(one: &BTreeSet<String>, other: &BTreeSet<String>) -> String {
    let has_shared_parent =
        |path: &&String| path.rsplit_once('.').is_none_or(|(parent, _)| other.contains(parent));
    some_of(&one.difference(other).filter(has_shared_parent).collect::<Vec<_>>())
}
