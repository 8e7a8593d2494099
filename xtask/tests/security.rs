//! SECURITY.md names every permission that the chart grants, and no other.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Result, ensure};
use gpu_driver_lab::{Tools, chart_folder, parse_yaml, workspace_root};
use serde_json::Value;

/// The values under which the hooks have their widest roles.
const WIDEST: &str = "uninstall.hook=true,uninstall.gpuPods=Drain,operator.cleanupCRD=true";

/// Each as `KIND NAME: VERB RESOURCE`.
type Permissions = BTreeSet<String>;

fn granted() -> Result<Permissions> {
    let mut helm = Command::new(Tools::find()?.path("helm"));
    let output = helm.args(["template", "--set", WIDEST]).arg(chart_folder()).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let words = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone());
    let mut permissions = Permissions::new();
    for role in parse_yaml(&String::from_utf8(output.stdout)?)? {
        let [kind, name] =
            [&role["kind"], &role["metadata"]["name"]].map(|it| it.as_str().unwrap_or_default());
        for rule in role["rules"].as_array().into_iter().flatten() {
            for verb in words(&rule["verbs"])? {
                let resources = words(&rule["resources"])?;
                permissions
                    .extend(resources.iter().map(|resource| format!("{kind} {name}: {verb} {resource}")));
            }
        }
    }
    Ok(permissions)
}

/// Reads the rows of resources, verbs and a reason, under headings that name a role.
fn explained(page: &str) -> Permissions {
    let (mut role, mut permissions) = ("", Permissions::new());
    for line in page.lines() {
        role = line.strip_prefix("### ").unwrap_or(role);
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        if let ["", resources, verbs, why, ""] = cells[..]
            && !why.is_empty()
        {
            for resource in resources.split('`').skip(1).step_by(2) {
                permissions.extend(verbs.split(", ").map(|verb| format!("{role}: {verb} {resource}")));
            }
        }
    }
    permissions
}

#[test]
fn the_security_page_explains_exactly_the_permissions_of_the_chart() -> Result<()> {
    let (granted, explained) =
        (granted()?, explained(&std::fs::read_to_string(workspace_root().join("SECURITY.md"))?));
    let [lacking, stale] = [&granted - &explained, &explained - &granted];
    ensure!(!granted.is_empty(), "the chart has no role");
    ensure!(
        lacking.is_empty() && stale.is_empty(),
        "add to SECURITY.md: {lacking:#?}\nremove from it: {stale:#?}"
    );
    Ok(())
}
