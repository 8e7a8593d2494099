//! One case: the release runs, today's operator takes its place, and no pod restarts for it.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NAMESPACE, NodeSpec, OPERATOR, OperatorOptions, Pods, condition, is_ready};
use serde_json::{Value, json};

use super::Version;
use super::case::{Case, Method, Setup};
use super::pods::PodLog;
use crate::json::{items, text};

const OLD_DRIVER: &str = "580.10.01";
const NEW_DRIVER: &str = "595.20.02";
const NODES: [&str; 3] = ["gpu-0", "gpu-1", "gpu-2"];
/// Someone else's DaemonSet, which follows a deploy label.
const NEIGHBOUR: &str = "neighbour";
/// How long today's operator is watched for doing nothing, once it has written its status.
const QUIET: Duration = Duration::from_secs(3);

struct Cluster<'a> {
    lab: &'a Lab,
    case: Case,
    values: Value,
}

pub(super) async fn run(case: Case, released: &Version, current: &Version) -> Result<()> {
    let lab = Lab::builder().crd_folder(released.chart.join("crds")).start().await?;
    let mut cluster = Cluster { lab: &lab, case, values: case.values() };
    cluster.install(released).await?;
    let waiting = case.moment.waiting_node();
    let slow_driver = lab.hold_unready(Pods::drivers().on(NODES[waiting.unwrap_or(0)]).image(NEW_DRIVER));
    if let Some(waiting) = waiting {
        cluster.begin_rollout(released, NODES[waiting]).await?;
    }

    let mut pods = PodLog::start(&lab).await?;
    let objects = cluster.objects().await?;
    cluster.replace_operator(current).await?;
    cluster.stays_as_it_was(&objects).await?;
    expect("the upgrade", pods.changes().await?, &[])?;

    if let Some(waiting) = waiting {
        lab.release(slow_driver);
        cluster.drivers_run(NEW_DRIVER).await?;
        let (later, mut changes) = (&NODES[waiting + 1..], pods.changes().await?);
        let mut rest_of_rollout = Vec::new();
        for node in later {
            let components = if case.release.has_components { case.setup.components() } else { &[] };
            let restarted = components.iter().chain(&["driver", NEIGHBOUR]);
            rest_of_rollout.extend(
                restarted.flat_map(|it| ["starts", "stops"].map(|verb| format!("{node}: {it} {verb}"))),
            );
            rest_of_rollout.push(format!("{node}: job stops"));
        }
        rest_of_rollout.sort();
        // These were paused when the operator was replaced.
        let resumed = case.setup.components().iter().map(|it| format!("{}: {it} starts", NODES[waiting]));
        // A validator from the old template waits there for its claim, and may be bound just before it is replaced.
        let resumed: Vec<_> =
            resumed.chain([format!("{}: nvidia-dra-validator stops", NODES[waiting])]).collect();
        changes.retain(|change| !resumed.contains(change));
        expect("the rest of the rollout", changes, &rest_of_rollout)?;
        cluster.stays_as_it_was(&objects).await?;
    }
    if case.release.has_components {
        return cluster.components_are_ready().await;
    }

    cluster.ask_for_components(current).await?;
    let mut changes = pods.changes().await?;
    changes.retain(|change| change.ends_with("stops") || change.ends_with(": driver starts"));
    expect("asking for the components", changes, &[])
}

fn expect(step: &str, changes: Vec<String>, expected: &[String]) -> Result<()> {
    ensure!(changes == expected, "{step} led to {changes:#?}, and not to {expected:#?}");
    Ok(())
}

impl Cluster<'_> {
    async fn install(&mut self, released: &Version) -> Result<()> {
        let lab = self.lab;
        let nodes = lab.add_nodes(NodeSpec::new("gpu").times(NODES.len())).await?;
        if !self.case.release.has_components {
            lab.label_node(NODES[0], json!({"nvidia.com/mig.capable": "true"})).await?;
        }
        let is_dra = self.case.setup == Setup::GpuCluster;
        let label = if is_dra { keys::deploy::DCGM_DRA } else { keys::deploy::DCGM };
        lab.add_operand(NEIGHBOUR, label).await?;

        self.values["driver"]["version"] = OLD_DRIVER.into();
        self.apply_values(released).await?;
        lab.start_operator(&released.operator, OperatorOptions::default()).await?;
        self.drivers_run(OLD_DRIVER).await?;
        if self.case.release.has_components {
            self.components_are_ready().await?;
        }
        lab.run_jobs_on(&nodes).await.map(drop)
    }

    async fn begin_rollout(&mut self, released: &Version, waiting: &str) -> Result<()> {
        let lab = self.lab;
        let template = async || anyhow::Ok(lab.get("Deployment", OPERATOR).await?["spec"]["template"].take());
        let before = template().await?;
        self.values["driver"]["version"] = NEW_DRIVER.into();
        self.apply_values(released).await?;
        // Some charts put the driver's version into the operator's pod, and the lab starts no process by itself.
        if template().await? != before {
            lab.start_operator(&released.operator, OperatorOptions::default()).await?;
        }
        self.lab
            .eventually("the release waits for a node's new driver", || async {
                let pod = self.lab.driver_pod(waiting).await?;
                ensure!(image_of(&pod).contains(NEW_DRIVER) && pod["status"]["phase"] == "Running", "{pod}");
                self.runs_everywhere(NEIGHBOUR).await
            })
            .await
    }

    /// As in a real cluster, the release's operator sees the new resources before the new pod is ready.
    async fn replace_operator(&mut self, current: &Version) -> Result<()> {
        let lab = self.lab;
        let slow_start = lab.hold_unready(Pods::all().label("app", OPERATOR).image(current.tag));
        // At rest, the version stands for the released chart's default: no value names it, and today's is newer.
        if let (None, Some(driver)) = (self.case.moment.waiting_node(), self.values["driver"].as_object_mut())
        {
            driver.remove("version");
        }
        match self.case.method {
            Method::ReuseValues => self.set(current, &format!("operator.version={}", current.tag)).await?,
            _ => self.apply_values(current).await?,
        }
        lab.eventually("the release's operator has seen the new spec", || async {
            let resource = self.resource().await?;
            let seen = &condition(&resource, "Ready")["observedGeneration"];
            ensure!(*seen == resource["metadata"]["generation"], "its status is {}", resource["status"]);
            Ok(())
        })
        .await?;
        lab.release(slow_start);
        lab.start_operator(&current.operator, OperatorOptions::default()).await.map(drop)
    }

    async fn stays_as_it_was(&self, objects: &[String]) -> Result<()> {
        let lab = self.lab;
        lab.label_node(NODES[2], json!({keys::VERSION: null})).await?;
        lab.eventually("today's operator is at work, and has put a label back", || async {
            let labels = lab.get("Node", NODES[2]).await?["metadata"]["labels"].take();
            ensure!(labels[keys::VERSION].is_string(), "the node has {labels}");
            Ok(())
        })
        .await?;
        lab.eventually("status says whether there are components, and how to ask for them", || async {
            let resource = self.resource().await?;
            let managed = condition(&resource, "ComponentsManaged");
            let is_right = if self.case.release.has_components {
                managed["status"] == "True"
            } else {
                managed["status"] == "False" && text(&managed["message"]).contains(keys::DEPLOY_COMPONENTS)
            };
            ensure!(is_right, "its status is {}", resource["status"]);
            Ok(())
        })
        .await?;
        self.lab
            .consistently(QUIET, "no component comes or goes", || async {
                let now = self.objects().await?;
                ensure!(now == objects, "there were {objects:?}, and there are {now:?}");
                let node = self.lab.get("Node", NODES[0]).await?;
                let profile = &node["metadata"]["labels"][keys::MIG_CONFIG];
                ensure!(profile.is_null(), "the MIG profile is {profile}");
                Ok(())
            })
            .await
    }

    async fn ask_for_components(&mut self, current: &Version) -> Result<()> {
        if self.case.method == Method::ReuseValues {
            self.set(current, "deployComponents=true").await?;
        } else {
            self.values["deployComponents"] = true.into();
            self.apply_values(current).await?;
        }
        self.components_are_ready().await
    }

    async fn components_are_ready(&self) -> Result<()> {
        self.lab
            .eventually("the components are ready", || async {
                for name in self.case.setup.components() {
                    self.runs_everywhere(name).await?;
                }
                let resource = self.resource().await?;
                let is_true = |kind| condition(&resource, kind)["status"] == "True";
                ensure!(
                    is_true("ComponentsManaged") && is_true("Ready"),
                    "its status is {}",
                    resource["status"]
                );
                let ignored = &resource["status"]["notActedOn"];
                let has_old_crds = self.case.method == Method::TemplateWithoutCrds;
                ensure!(has_old_crds || items(ignored).next().is_none(), "not acted on: {ignored}");
                Ok(())
            })
            .await
    }

    /// Installs or upgrades to this version's defaults and the case's values.
    async fn apply_values(&mut self, version: &Version) -> Result<()> {
        let lab = self.lab;
        self.values["operator"]["version"] = version.tag.into();
        let (chart, file) = (version.chart.to_string_lossy(), lab.folder().join("input"));
        std::fs::write(&file, self.values.to_string())?;
        let path = file.to_string_lossy();
        let mut args = vec![OPERATOR, &chart, "--values", &path, "--namespace", NAMESPACE];
        if self.case.method.is_template() {
            args.extend((self.case.method == Method::Template).then_some("--include-crds"));
            std::fs::write(&file, lab.helm(&[&["template", "--no-hooks"], &args[..]].concat()).await?)?;
            let apply = ["apply", "--server-side", "--force-conflicts", "--filename", &path];
            return lab.kubectl(&apply).await.map(drop);
        }
        // The lab runs hooks with today's program, which would put today's CRDs under the release.
        args.extend((version.chart != gpu_driver_lab::chart_folder()).then_some("--no-hooks"));
        lab.helm(&[&["upgrade", "--install", "--skip-crds"], &args[..]].concat()).await.map(drop)
    }

    async fn set(&self, version: &Version, value: &str) -> Result<()> {
        let chart = version.chart.to_string_lossy();
        self.lab.helm(&["upgrade", OPERATOR, &chart, "--reuse-values", "--set", value]).await.map(drop)
    }

    async fn resource(&self) -> Result<Value> {
        let (kind, name) = self.case.setup.resource();
        self.lab.get(kind, name).await
    }

    /// The objects of the kinds that components bring.
    async fn objects(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for kind in ["DaemonSet", "Deployment", "Service", "RuntimeClass", "DeviceClass"] {
            let objects = self.lab.list(kind, "").await?;
            names
                .extend(objects.iter().map(|object| format!("{kind} {}", text(&object["metadata"]["name"]))));
        }
        Ok(names)
    }

    async fn drivers_run(&self, version: &str) -> Result<()> {
        self.lab
            .eventually(&format!("every node is in service with driver {version}"), || async {
                for name in NODES {
                    let (node, pod) = (self.lab.get("Node", name).await?, self.lab.driver_pod(name).await?);
                    ensure!(is_ready(&pod) && image_of(&pod).contains(version), "{name} has {pod}");
                    let state = &node["metadata"]["labels"][keys::UPGRADE_STATE];
                    ensure!(
                        state == "upgrade-done" && node["spec"]["unschedulable"] != true,
                        "{name} is {state}"
                    );
                }
                let resource = self.resource().await?;
                ensure!(condition(&resource, "Ready")["status"] == "True", "{}", resource["status"]);
                self.runs_everywhere(NEIGHBOUR).await
            })
            .await
    }

    async fn runs_everywhere(&self, daemon_set: &str) -> Result<()> {
        let status = self.lab.get("DaemonSet", daemon_set).await?["status"].take();
        ensure!(status["numberReady"] == NODES.len(), "{daemon_set} has {status}");
        Ok(())
    }
}

fn image_of(pod: &Value) -> &str {
    text(&pod["spec"]["containers"][0]["image"])
}
