//! SECURITY.md names every permission that the chart grants, and no other; and each account of a node's pods.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{Tools, chart_folder, parse_yaml, workspace_root};
use gpu_driver_placement::Pool;
use gpu_driver_render::components::{Platform, Runtime, of_gpu_cluster, of_policy};
use gpu_driver_render::{CompanionKind, Driver, Site, companions};
use serde_json::{Value, from_value, json};

/// The values under which the hooks have their widest roles.
const WIDEST: &str = "uninstall.hook=true,uninstall.gpuPods=Drain,operator.cleanupCRD=true";

const NODES_HEADING: &str = "## The nodes' permissions";
/// Its pod is on no particular node.
const UNCONFINED: &str = "nvidia-dra-driver-controller";

/// Each as `KIND NAME: VERB RESOURCE`.
type Permissions = BTreeSet<String>;

fn chart() -> Result<Vec<Value>> {
    let mut helm = Command::new(Tools::find()?.path("helm"));
    let output = helm.args(["template", "--set", WIDEST]).arg(chart_folder()).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    parse_yaml(&String::from_utf8(output.stdout)?)
}

/// The parts before and after [`NODES_HEADING`].
fn page() -> Result<(String, String)> {
    let page = std::fs::read_to_string(workspace_root().join("SECURITY.md"))?;
    let (chart, nodes) = page.split_once(NODES_HEADING).context("the page has no section on nodes")?;
    Ok((chart.into(), nodes.into()))
}

fn granted() -> Result<Permissions> {
    let words = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone());
    let mut permissions = Permissions::new();
    for role in chart()? {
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
    let (granted, explained) = (granted()?, explained(&page()?.0));
    let [lacking, stale] = [&granted - &explained, &explained - &granted];
    ensure!(!granted.is_empty(), "the chart has no role");
    ensure!(
        lacking.is_empty() && stale.is_empty(),
        "add to SECURITY.md: {lacking:#?}\nremove from it: {stale:#?}"
    );
    Ok(())
}

/// The companions of every kind of driver and of every component.
fn operators_objects() -> Result<Vec<Value>> {
    let mut site = Site::from_environment("gpu-operator", |_| "registry.example/image:v1".into());
    (site.has_admission_policies, site.validator_pull_secrets) = (true, Vec::new());
    let mut platform = Platform::default();
    (platform.runtimes, platform.dra_version) = (vec![Runtime::Containerd], Some("v1".into()));
    let resource = |spec| json!({"metadata": {"name": "any", "uid": "1"}, "spec": spec});
    let on = json!({"enabled": true});
    let exporter = json!({"enablePodLabels": true});
    let policy =
        from_value(resource(json!({"nodeStatusExporter": on, "dcgm": on, "dcgmExporter": exporter})))?;
    let dra = json!({"featureGates": {"MPSSupport": true}});
    let cluster = from_value(resource(json!({"dcgm": on, "dcgmExporter": exporter, "draDriver": dra})))?;

    let mut drivers = vec![
        Driver::of_policy_driver(&policy, "/", &site.fallbacks)?,
        Driver::of_policy_vgpu_manager(&policy, "/", &site.fallbacks)?,
    ];
    for kind in ["gpu", "vgpu", "vgpu-host-manager"] {
        let spec =
            json!({"driverType": kind, "version": "1", "repository": "registry.example", "image": "driver"});
        drivers.push(Driver::of_nvidia_driver(&from_value(resource(spec))?, "/")?);
    }
    let pool = Pool::default();
    let mut all = companions(drivers.iter().map(|driver| (driver, &pool)), &site);
    let mut stacks = vec![of_policy(&policy, &site, &platform), of_gpu_cluster(&cluster, &site, &platform)];
    for mode in ["kubevirt", "kata"] {
        let sandbox = json!({
            "sandboxWorkloads": {"enabled": true, "mode": mode}, "vfioManager": on, "vgpuDeviceManager": on,
            "sandboxDevicePlugin": on, "kataSandboxDevicePlugin": on, "ccManager": on,
        });
        stacks.push(of_policy(&from_value(resource(sandbox))?, &site, &platform));
    }
    for stack in stacks {
        for part in stack.parts {
            all.extend(part.objects?.companions);
        }
    }
    Ok(all.into_iter().map(|it| it.body).collect())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn of_kind(objects: &[Value], kind: CompanionKind) -> impl Iterator<Item = &Value> {
    objects.iter().filter(move |it| it["kind"] == format!("{kind:?}"))
}

/// By account, each verb that does more than read, with its resource.
fn writes(objects: &[Value]) -> BTreeMap<&str, Vec<(&str, &str)>> {
    let accounts = of_kind(objects, CompanionKind::ServiceAccount);
    let mut all: BTreeMap<_, Vec<_>> =
        accounts.map(|it| (text(&it["metadata"]["name"]), Vec::new())).collect();
    for binding in objects.iter().filter(|it| it["roleRef"].is_object()) {
        let role = &binding["roleRef"];
        let roles =
            objects.iter().filter(|it| it["kind"] == role["kind"] && it["metadata"]["name"] == role["name"]);
        for rule in roles.flat_map(|role| items(&role["rules"])) {
            let verbs =
                items(&rule["verbs"]).map(text).filter(|it| !["get", "list", "watch", "use"].contains(it));
            let pairs = verbs.flat_map(|verb| items(&rule["resources"]).map(move |it| (verb, text(it))));
            all.entry(text(&binding["subjects"][0]["name"])).or_default().extend(pairs);
        }
    }
    all
}

#[test]
fn the_security_page_has_each_account_with_what_it_writes() -> Result<()> {
    let (objects, (_, page)) = (operators_objects()?, page()?);
    let quoted = |cell: &str| cell.split('`').skip(1).step_by(2).map(String::from).collect::<BTreeSet<_>>();
    let mut listed = BTreeMap::new();
    for cells in
        page.lines().filter(|line| line.starts_with("| `")).map(|line| line.split('|').collect::<Vec<_>>())
    {
        listed.extend(
            quoted(cells[1]).into_iter().map(|account| (account.replace('*', "any-any"), quoted(cells[3]))),
        );
    }
    let resources =
        |writes: Vec<(_, &str)>| writes.into_iter().map(|(_, resource)| resource.into()).collect();
    let granted: BTreeMap<_, _> =
        writes(&objects).into_iter().map(|(name, it)| (name.into(), resources(it))).collect();
    assert_eq!(listed, granted);
    Ok(())
}

#[test]
fn each_write_of_a_nodes_pod_has_a_limit_in_a_policy_that_the_operator_may_make() -> Result<()> {
    let (objects, chart) = (operators_objects()?, chart()?);
    for (account, writes) in writes(&objects).into_iter().filter(|(account, _)| *account != UNCONFINED) {
        let user = format!("system:serviceaccount:gpu-operator:{account}");
        let is_for_account = |policy: &&Value| {
            let mut tests = text(&policy["spec"]["matchConditions"][0]["expression"]).split(" || ");
            tests.any(|test| {
                let name = test.split('"').nth(1).unwrap_or_default();
                user == name || (test.contains("startsWith") && user.starts_with(name))
            })
        };
        let policies = || of_kind(&objects, CompanionKind::ValidatingAdmissionPolicy).filter(is_for_account);
        for (verb, resource) in writes {
            let write = format!("'{} {resource}'", verb.replace("patch", "update").to_uppercase());
            let mut limits =
                policies().flat_map(|it| items(&it["spec"]["validations"])).map(|it| text(&it["expression"]));
            ensure!(
                limits.any(|limit| limit.contains(&write) && !limit.ends_with("(false)")),
                "{account} may {verb} {resource}; say how far in crates/render/src/own_node/limits.rs"
            );
        }
    }

    let rules = chart.iter().flat_map(|role| items(&role["rules"]));
    let for_policies =
        rules.filter(|it| it["resources"][0] == "validatingadmissionpolicies" && it["verbs"][0] == "create");
    let allowed: BTreeSet<_> =
        for_policies.flat_map(|rule| items(&rule["resourceNames"])).map(text).collect();
    for kind in [CompanionKind::ValidatingAdmissionPolicy, CompanionKind::ValidatingAdmissionPolicyBinding] {
        assert_eq!(
            of_kind(&objects, kind).map(|it| text(&it["metadata"]["name"])).collect::<BTreeSet<_>>(),
            allowed
        );
    }
    Ok(())
}
