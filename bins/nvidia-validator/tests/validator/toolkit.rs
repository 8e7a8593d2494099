//! The launcher around a stand-in for the toolkit, with a stand-in for the runtime.

mod real_programs;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::process::{Child, Command};

use anyhow::Result;
use gpu_driver_lab::Lab;
use serde_json::json;

use crate::node::{Container, Node};

const CONTAINERD: &str = "RUNTIME=containerd ROOT=/nvidia RUNTIME_SOCKET=/runtime.sock \
    RUNTIME_CONFIG=/host/etc/containerd/config.toml RUNTIME_DROP_IN_CONFIG=/host/etc/containerd/conf.d/99.toml \
    RUNTIME_DROP_IN_CONFIG_HOST_PATH=/etc/containerd/conf.d/99.toml";
const CONFIG: &str = "host/etc/containerd/config.toml";
const DROP_IN: &str = "host/etc/containerd/conf.d/99.toml";
const PROGRAM: &str = "nvidia/toolkit/nvidia-container-runtime";
const RECORD: &str = "run/nvidia/validations/.toolkit-launch.json";
const SET_UP: &str = "the runtime is set up";

struct Runtime(Child);

impl Drop for Runtime {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl Node {
    fn for_toolkit() -> Self {
        let node = Self::with_driver();
        node.passes("COMPONENT=driver");
        node.compile("toolkit.c", "usr/bin/nvidia-toolkit", &["-static", "-w"]);
        node.compile("runtime.c", "runtime", &["-w"]);
        node.write("host/proc/1/comm", "");
        node
    }

    fn runtime(&self) -> Command {
        let mut command = Command::new(self.path("runtime"));
        command.stdout(File::options().create(true).append(true).open(self.path("restarts")).unwrap());
        command
    }

    fn start_containerd(&self) -> Runtime {
        Runtime(self.runtime().arg(self.path("runtime.sock")).spawn().unwrap())
    }

    fn restarts(&self) -> usize {
        self.read("restarts").len()
    }

    fn launch(&self, variables: &str, arguments: &str) -> Container {
        let launcher = self.start(&format!("{variables} launch toolkit -- {arguments}"));
        for root in ["proc", "host/proc"] {
            self.write(&format!("{root}/{}/comm", launcher.pid()), "");
        }
        launcher
    }

    #[track_caller]
    fn set_up(&self, variables: &str) -> Container {
        let mut launcher = self.launch(variables, "");
        launcher.says(SET_UP);
        launcher
    }

    fn version_of(&self, path: &str) -> Option<i64> {
        self.read(path).parse::<toml::Table>().unwrap()["version"].as_integer()
    }
}

#[test]
fn containerd_restarts_once_and_keeps_its_handlers_while_the_toolkit_is_away() {
    let node = Node::for_toolkit();
    node.write(CONFIG, "version = 2");
    let mut validator = node.start("COMPONENT=driver WAIT_FOR_TOOLKIT=true");
    validator.says("the toolkit has not started on this node");
    node.fails("probe toolkit", "has not started yet");

    let mut toolkit = node.launch(CONTAINERD, "");
    toolkit.says("cannot reach the runtime");
    node.fails("probe toolkit", "cannot reach the runtime at /runtime.sock");
    validator.says("cannot reach the runtime");
    node.passes("probe toolkit-alive");
    let _containerd = node.start_containerd();
    toolkit.says(SET_UP);
    node.passes("probe toolkit");
    validator.ends_with(0);
    assert_eq!(node.restarts(), 1);
    assert!(
        node.read(CONFIG).contains("/etc/containerd/conf.d/*.toml") && node.read(DROP_IN).contains("nvidia")
    );

    // As in a shutdown, there is no API server to ask.
    toolkit.terminated().ends_with(0);
    node.fails("probe toolkit", "is stopping");
    assert!(node.has(DROP_IN));

    let config = format!("# The administrator's comment\n{}", node.read(CONFIG));
    node.write(CONFIG, &config);
    node.backdate(CONFIG, 60);
    let toolkit = node.set_up(CONTAINERD);
    assert_eq!((node.restarts(), node.read(CONFIG)), (1, config));

    // A launcher that died between writing and restarting leaves a containerd that is older than its files.
    drop(toolkit);
    node.write(DROP_IN, &node.read(DROP_IN));
    let _toolkit = node.set_up(CONTAINERD);
    assert_eq!(node.restarts(), 2);

    node.unload();
    node.passes("probe toolkit-alive");
    node.load("590.1");
    node.fails("probe toolkit-alive", "another version of the driver");
}

#[test]
fn the_handlers_programs_are_never_missing() {
    let node = Node::for_toolkit();
    let _containerd = node.start_containerd();
    node.write(PROGRAM, "old");
    node.write("broken", "");
    node.fails(&format!("{CONTAINERD} launch toolkit"), "the toolkit ended");
    node.remove("broken");
    assert!(!node.has(DROP_IN));

    node.write("hold", "");
    let mut toolkit = node.launch(CONTAINERD, "");
    toolkit.says("Removed the old installation");
    assert_eq!(node.read(PROGRAM), "old");
    node.fails("probe toolkit", "has not set the runtime up yet");
    node.remove("hold");
    toolkit.says(SET_UP);
    assert!(node.read(PROGRAM) != "old" && !node.has("nvidia/.draft"));
}

#[test]
fn an_edit_that_someone_makes_meanwhile_is_kept() {
    let node = Node::for_toolkit();
    let _containerd = node.start_containerd();
    let edited_under = |before: &str, after: &str| {
        node.write(CONFIG, before);
        node.write("hold", "");
        let mut toolkit = node.launch(CONTAINERD, "");
        toolkit.says("Removed the old installation");
        node.write(CONFIG, after);
        node.remove("hold");
        toolkit
    };
    assert!(edited_under("version = 2", "version = 3").ends_with(1).contains("was changed"));
    assert!(node.read(CONFIG) == "version = 3" && !node.has(DROP_IN));

    let config = "imports = ['/etc/containerd/conf.d/*.toml']\nversion = 2";
    edited_under(config, &format!("{config}\noom_score = 1")).says(SET_UP);
    assert!(node.read(CONFIG).contains("oom_score"));
}

#[test]
fn a_lost_config_is_restored_once() {
    let node = Node::for_toolkit();
    let _containerd = node.start_containerd();
    node.write(CONFIG, "version = 3");
    let mut toolkit = node.set_up(CONTAINERD);
    node.write(CONFIG, "version = 2");
    toolkit.says("no longer imports");
    toolkit.says(SET_UP);
    assert_eq!((node.restarts(), node.version_of(DROP_IN)), (2, Some(2)));

    let drop_in = node.read(DROP_IN);
    node.remove(DROP_IN);
    toolkit.says("no longer names");
    node.fails("probe toolkit", "at most once an hour");
    node.write(DROP_IN, &drop_in);
    toolkit.says(SET_UP);
    assert_eq!(node.restarts(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_config_goes_only_when_no_toolkit_will_take_it_over() -> Result<()> {
    let lab = Lab::builder().without_crds().without_manager().start().await?;
    let node = Node::for_toolkit();
    let _containerd = node.start_containerd();
    let (label, app) =
        ("nvidia.com/gpu.deploy.container-toolkit", json!({"app": "nvidia-container-toolkit-daemonset"}));
    lab.create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu-0"}})).await?;
    let pod = |variables: &str| {
        let pairs = variables.split_whitespace().filter_map(|it| it.split_once('='));
        let env: Vec<_> = pairs.map(|(name, value)| json!({"name": name, "value": value})).collect();
        json!({"metadata": {"labels": app}, "spec": {"containers": [{"name": "main", "image": "new", "env": env}]}})
    };
    let spec = json!({"selector": {"matchLabels": app}, "template": pod(CONTAINERD)});
    let metadata = json!({"name": "toolkit", "labels": app});
    lab.create(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}))
        .await?;
    let rules = json!([
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]},
        {"apiGroups": ["apps"], "resources": ["daemonsets"], "verbs": ["list"]},
    ]);
    let (rbac, metadata) = ("rbac.authorization.k8s.io", json!({"name": "toolkit"}));
    let version = format!("{rbac}/v1");
    lab.create(json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": rules}))
        .await?;
    lab.create(json!({
        "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": metadata,
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "toolkit"},
        "subjects": [{"kind": "ServiceAccount", "name": "toolkit", "namespace": gpu_driver_lab::NAMESPACE}],
    }))
    .await?;
    for name in ["toolkit", "without-roles"] {
        lab.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})).await?;
        node.write(&format!("{name}.yaml"), &std::fs::read_to_string(lab.kubeconfig_for(name).await?)?);
    }
    let authority = lab.folder().join("apiserver.crt");
    std::fs::copy(&authority, node.place(authority.strip_prefix("/")?.to_str().unwrap()))?;

    let stays = |more: &str| {
        let pod = format!(
            "KUBECONFIG=/toolkit.yaml NODE_NAME=gpu-0 OPERATOR_NAMESPACE={}",
            gpu_driver_lab::NAMESPACE
        );
        let log = node.set_up(&format!("{CONTAINERD} {pod} {more}")).terminated().ends_with(0);
        assert!(!log.contains("cannot ask"), "{log}");
        assert_eq!(
            log.matches("sending SIGHUP").count()
                > log.matches("writing /host/etc/containerd/conf.d").count(),
            !node.has(DROP_IN)
        );
        node.has(DROP_IN)
    };
    for (value, expected) in [
        (json!(null), false),
        (json!("false"), false),
        (json!("paused-for-driver-upgrade"), true),
        (json!("true"), true),
    ] {
        lab.label_node("gpu-0", json!({label: value})).await?;
        assert_eq!(stays(""), expected, "{value}");
    }
    assert!(!stays("KUBECONFIG=/without-roles.yaml"));
    lab.patch(
        "DaemonSet",
        "toolkit",
        json!({"spec": {"template": pod("RUNTIME=containerd ENABLE_NRI_PLUGIN=true")}}),
    )
    .await?;
    assert!(!stays(""));
    lab.delete("DaemonSet", "toolkit").await?;
    assert!(!stays(""));
    assert!(stays("NO_DAEMON=true"));
    Ok(())
}

#[test]
fn k0s_gets_a_drop_in_of_its_own_version_and_keeps_its_config() {
    let node = Node::for_toolkit();
    let (config, drop_in) = ("host/etc/k0s/containerd.toml", "host/etc/k0s/containerd.d/99.toml");
    let variables = format!(
        "{CONTAINERD} KUBERNETES_DISTRIBUTION=k0s RUNTIME_CONFIG=/{config} RUNTIME_CONFIG_SOURCE=file=/{config} \
         RUNTIME_DROP_IN_CONFIG=/{drop_in} RUNTIME_DROP_IN_CONFIG_HOST_PATH=/etc/k0s/containerd.d/99.toml"
    );
    for (version, import) in [(2, "/run/k0s/containerd-cri.toml"), (3, "/etc/k0s/containerd.d/*.toml")] {
        let text = format!("# k0s_managed=true\nversion = {version}\nimports = ['{import}']");
        node.write(config, &text);
        let containerd = node.start_containerd();
        let mut toolkit = node.launch(&variables, "");
        // It is k0s that restarts containerd.
        toolkit.says("containerd has not restarted yet");
        drop(containerd);
        let _containerd = node.start_containerd();
        toolkit.says(SET_UP);
        assert_eq!((node.restarts(), node.read(config), node.version_of(drop_in)), (0, text, Some(version)));
        assert_eq!(node.read(drop_in).contains("io.containerd.grpc.v1.cri"), version == 2);
    }
}

#[test]
fn k3s_finds_the_handler_itself_or_gets_a_drop_in_where_it_looks() {
    let node = Node::for_toolkit();
    let _containerd = node.start_containerd();
    // Guides name the template, of which a file with only an import would leave nothing.
    let variables = format!(
        "{CONTAINERD} KUBERNETES_DISTRIBUTION=k3s RUNTIME_CONFIG=/host/k3s/config.toml.tmpl \
         RUNTIME_CONFIG_SOURCE=file=/host/k3s/config.toml"
    );
    node.write("host/k3s/config.toml", "version = 3");
    let mut toolkit = node.launch(&variables, "");
    toolkit.says("k3s has not added the handler");
    let handler = "plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.nvidia.options.BinaryName";
    node.write("host/k3s/config.toml", &format!("version = 3\n{handler} = '/{PROGRAM}'"));
    toolkit.says(SET_UP);
    drop(toolkit);
    drop(node.set_up(&variables));
    assert_eq!(node.restarts(), 1);

    let config = "version = 3\nimports = ['/k3s/config-v3.toml.d/*.toml']";
    node.write("host/k3s/config.toml", config);
    drop(node.set_up(&variables));
    assert_eq!((node.restarts(), node.version_of("host/k3s/config-v3.toml.d/99.toml")), (2, Some(3)));
    assert_eq!(node.read("host/k3s/config.toml"), config);
    assert!(!node.has("host/k3s/config.toml.tmpl") && !node.has(DROP_IN));
}

#[test]
fn a_config_that_cannot_take_a_drop_in_is_edited_and_one_that_cannot_be_read_is_not() {
    let node = Node::for_toolkit();
    let _containerd = node.start_containerd();
    node.link(CONFIG, "/elsewhere");
    let mut toolkit = node.launch(CONTAINERD, "");
    toolkit.says("cannot read");
    node.write("elsewhere", "password = secret");
    assert!(!toolkit.says("is not TOML").contains("secret"));
    node.write("next", "[plugins.cri]\nsandbox_image = 'pause'");
    std::fs::rename(node.path("next"), node.path("elsewhere")).unwrap();
    toolkit.says(SET_UP);
    assert!(
        ["pause", "runtimes.runc", "runtimes.nvidia"].iter().all(|it| node.read("elsewhere").contains(it))
    );
    assert!(node.path(CONFIG).is_symlink() && !node.has(DROP_IN));
}

#[test]
fn docker_gets_the_signal_and_not_the_process_that_made_its_socket() {
    let node = Node::for_toolkit();
    let socket = OwnedFd::from(UnixListener::bind(node.path("runtime.sock")).unwrap());
    let _docker = Runtime(node.runtime().stdin(socket).spawn().unwrap());
    let _toolkit =
        node.set_up("RUNTIME=docker ROOT=/nvidia DOCKER_SOCKET=/runtime.sock DOCKER_CONFIG=/daemon.json");
    // It answers again only after the signal.
    std::io::Read::read(
        &mut std::os::unix::net::UnixStream::connect(node.path("runtime.sock")).unwrap(),
        &mut [0],
    )
    .unwrap();
    assert!(node.restarts() == 1 && node.read("daemon.json").contains("nvidia"));
}

#[test]
fn a_runtime_that_does_not_come_back_loses_the_config() {
    let node = Node::for_toolkit();
    let cri_o = "RUNTIME=crio ROOT=/nvidia RUNTIME_DROP_IN_CONFIG=/crio/99.conf";
    node.add_program("usr/bin/chroot");
    let log = node.set_up(cri_o).terminated().ends_with(0);
    assert_eq!(log.matches("chroot /host systemctl restart crio").count(), 1, "{log}");

    node.remove("usr/bin/chroot");
    let mut toolkit = node.launch(cri_o, "");
    toolkit.says("removing /crio/99.conf");
    node.fails("probe toolkit", "cannot run chroot");
}

#[test]
fn options_that_leave_the_runtime_alone_need_none() {
    let node = Node::for_toolkit();
    node.write("nvidia/.keep", "");
    for (variables, arguments) in [
        ("NO_RUNTIME_CONFIG=true CDI_ENABLED=true", ""),
        ("", "--no-runtime-config"),
        ("ENABLE_NRI_PLUGIN=true NO_DAEMON=true", ""),
        ("RUNTIME=crio CRIO_CONFIG_MODE=hook CRIO_HOOKS_DIR=/", ""),
    ] {
        node.launch(&format!("{CONTAINERD} {variables}"), arguments).says(SET_UP);
        assert!(!node.has(DROP_IN) && !node.has(CONFIG), "{variables} {arguments}");
    }

    let mut toolkit = node.launch(CONTAINERD, "--restart-mode none --config=/other.toml -n --debug");
    assert!(toolkit.says("argument").ends_with("--debug"));
    toolkit.says(SET_UP);
    assert!(node.has(DROP_IN) && node.has("other.toml") && !node.has(CONFIG));
    node.fails(&format!("{CONTAINERD} RUNTIME_RESTART_MODE=gentle launch toolkit"), "cannot be \"gentle\"");
}

#[test]
fn a_toolkit_from_the_first_release_counts_and_so_does_one_from_nvidias_operator() {
    let node = Node::for_toolkit();
    node.write("host/run/nvidia/toolkit/toolkit.pid", "2\n");
    let mut validator = node.start("COMPONENT=driver WAIT_FOR_TOOLKIT=true");
    validator.says("the toolkit has not started on this node");
    node.write("host/proc/2/comm", "");
    validator.ends_with(0);

    let time = json!({"secs_since_epoch": 1, "nanos_since_epoch": 0});
    let driver = json!({"boot": "first boot", "module": 1, "version": "580.1", "container": true});
    let record = |marks| json!({"at": time, "pid": 2, "driver": driver, "configured": time, "setUp": marks});
    node.write(RECORD, &record(json!(null)).to_string());
    let mut validator = node.start("COMPONENT=driver WAIT_FOR_TOOLKIT=true");
    validator.says("the toolkit has not set the runtime up yet");
    node.write(RECORD, &record(json!(["dropIn", "import"])).to_string());
    validator.ends_with(0);
}
