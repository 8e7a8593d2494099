//! Each runtime's toolkit.

use gpu_driver_model::Labels;
use gpu_driver_render::components::Runtime::{self, Containerd, CriO, Docker, K0s, K3s, MicroK8s, Rke2};
use serde_json::{Value, json};

use super::fixture::{Case, env, named, variable};

const NAME: &str = "nvidia-container-toolkit-daemonset";

/// The file of the host that a variable leads to, through the container's mounts.
fn on_host(pod: &Value, name: &str) -> String {
    let Some(path) = variable(pod, name) else { return String::new() };
    let mut mounts = pod["containers"][0]["volumeMounts"].as_array().unwrap().iter();
    let (mount, file) =
        mounts.find_map(|it| Some((it, path.strip_prefix(it["mountPath"].as_str()?)?))).unwrap();
    let directory = &named(&pod["volumes"], mount["name"].as_str().unwrap())["hostPath"]["path"];
    format!("{}/{file}", directory.as_str().unwrap())
}

#[test]
fn a_runtime_is_told_from_what_the_node_reports() {
    for (runtime, kubelet, expected) in [
        ("containerd://2.0.0", "v1.34.0-eks-1", Some(Containerd)),
        ("containerd://2.1.5-k3s1", "v1.34.2+k3s1", Some(K3s)),
        ("containerd://2.1.5-k3s1", "v1.34.2+rke2r1", Some(Rke2)),
        ("containerd://1.7.28", "v1.34.1+k0s", Some(K0s)),
        ("cri-o://1.34.0", "v1.34.2+k3s1", Some(CriO)),
        ("docker://28.0.1", "v1.34.2+k3s1", Some(Docker)),
        ("other://1", "v1.34.0", None),
        ("", "", None),
    ] {
        assert_eq!(Runtime::of(runtime, kubelet, &Labels::default()), expected, "{runtime} {kubelet}");
    }
    let labels = Labels::default().with("microk8s.io/cluster", Some("true"));
    assert_eq!(Runtime::of("containerd://1.7.0", "v1.34.0", &labels), Some(MicroK8s));
    assert!(Runtime::ALL.iter().all(|&runtime| Runtime::parse(runtime.as_str()) == Some(runtime)));
}

#[test]
fn each_runtime_gets_its_own_files() {
    let case = Case::policy().on(Runtime::ALL);
    let k3s = "/run/k3s/containerd/containerd.sock";
    for (suffix, family, config, socket) in [
        ("", "containerd", "/etc/containerd/config.toml", "/run/containerd/containerd.sock"),
        ("-crio", "crio", "/etc/crio/config.toml", ""),
        ("-docker", "docker", "/etc/docker/daemon.json", "/var/run/docker.sock"),
        ("-k3s", "containerd", "/var/lib/rancher/k3s/agent/etc/containerd/config.toml", k3s),
        ("-rke2", "containerd", "/var/lib/rancher/rke2/agent/etc/containerd/config.toml", k3s),
        ("-k0s", "containerd", "/etc/k0s/containerd.toml", "/run/k0s/containerd.sock"),
        (
            "-microk8s",
            "containerd",
            "/var/snap/microk8s/current/args/containerd-template.toml",
            "/var/snap/microk8s/common/run/containerd.sock",
        ),
    ] {
        let pod = case.pod(&format!("{NAME}{suffix}"));
        assert_eq!(variable(&pod, "RUNTIME"), Some(family));
        assert_eq!([on_host(&pod, "RUNTIME_CONFIG"), on_host(&pod, "RUNTIME_SOCKET")], [config, socket]);
    }
    assert_eq!(
        on_host(&case.pod(&format!("{NAME}-k0s")), "RUNTIME_DROP_IN_CONFIG"),
        "/etc/k0s/containerd.d/99-nvidia.toml"
    );
    assert!(!case.on(&[]).objects().contains_key(&format!("DaemonSet {NAME}")));
}

#[test]
fn the_launcher_is_told_what_a_distribution_starts_containerd_from() {
    let told = |case: Case| {
        let pod = case.pod(NAME);
        ["KUBERNETES_DISTRIBUTION", "RUNTIME_CONFIG_SOURCE"]
            .map(|name| variable(&pod, name).unwrap_or("").to_owned())
    };
    for (runtime, source, from_a_guide) in [
        (K0s, "/etc/k0s/containerd.toml", "/etc/k0s/containerd.d/nvidia.toml"),
        (
            K3s,
            "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
            "/var/lib/rancher/k3s/agent/etc/containerd/config.toml.tmpl",
        ),
        (
            Rke2,
            "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
            "/var/lib/rancher/rke2/agent/etc/containerd/config.toml.tmpl",
        ),
        (
            MicroK8s,
            "/var/snap/microk8s/current/args/containerd.toml",
            "/var/snap/microk8s/current/args/containerd-template.toml",
        ),
    ] {
        let (case, expected) =
            (|| Case::policy().on(&[runtime]), [runtime.to_string(), format!("file=/host{source}")]);
        assert_eq!(told(case()), expected);
        assert_eq!(told(case().with("toolkit.env", env("CONTAINERD_CONFIG", from_a_guide))), expected);
    }
    assert_eq!(told(Case::policy().on(&[Containerd])), ["", ""]);
}

#[test]
fn every_runtime_gets_the_handler_that_the_pods_name() {
    for (runtime, name) in [
        (Containerd, "CONTAINERD_RUNTIME_CLASS"),
        (CriO, "NVIDIA_RUNTIME_NAME"),
        (Docker, "NVIDIA_RUNTIME_NAME"),
    ] {
        let case = Case::policy().on(&[runtime]).with("operator.runtimeClass", json!("gpu"));
        assert_eq!(case.pod("nvidia-dcgm")["runtimeClassName"], "gpu");
        assert_eq!(variable(&case.pod(NAME), name), Some("gpu"));
    }
    let from_an_old_guide = Case::policy().with("toolkit.env", env("CONTAINERD_RUNTIME_CLASS", "other"));
    assert_eq!(variable(&from_an_old_guide.pod(NAME), "CONTAINERD_RUNTIME_CLASS"), Some("nvidia"));
}

#[test]
fn a_runtime_that_is_left_alone_is_not_mounted() {
    for (field, value, is_mounted) in [
        ("toolkit.env", env("NO_RUNTIME_CONFIG", "true"), false),
        ("toolkit.env", env("NO_RUNTIME_CONFIG", "false"), true),
        ("toolkit.args", json!(["--no-runtime-config"]), false),
        ("toolkit.args", json!(["--no-runtime-config=false"]), true),
    ] {
        let volumes = Case::policy().with(field, value.clone()).pod(NAME)["volumes"].to_string();
        assert_eq!(volumes.contains("/etc/containerd"), is_mounted, "{value}");
    }
}

#[test]
fn nothing_is_written_where_the_host_cannot_see_it() {
    for (name, path, is_deployed) in [
        ("ROOT", "/opt/nvidia", false),
        ("TOOLKIT_INSTALL_DIR", "/usr/local/nvidia-2", false),
        ("CDI_OUTPUT_DIR", "/etc/cdi", false),
        ("ROOT", "/usr/local/nvidia/", true),
        ("CDI_OUTPUT_DIR", "", true),
    ] {
        let stack = Case::policy().with("toolkit.env", env(name, path)).stack();
        let toolkit = stack.parts.iter().find(|part| part.name == "toolkit").unwrap();
        assert_eq!(toolkit.objects.is_ok(), is_deployed, "{name}={path}");
    }
}

#[test]
fn what_the_user_sets_wins() {
    let pod = |name, value| Case::policy().on(&[K3s]).with("toolkit.env", env(name, value)).pod(NAME);
    assert_eq!(on_host(&pod("RUNTIME_SOCKET", "/run/own/c.sock"), "CONTAINERD_SOCKET"), "/run/own/c.sock");
    let moved = pod("CONTAINERD_CONFIG", "/data/k3s/config.toml");
    assert_eq!(on_host(&moved, "RUNTIME_CONFIG"), "/data/k3s/config.toml");
    assert_eq!(variable(&moved, "RUNTIME_CONFIG_SOURCE"), None);
    assert_eq!(
        variable(&pod("RUNTIME_CONFIG_SOURCE", "command, file=/a"), "RUNTIME_CONFIG_SOURCE"),
        Some("command,file=/host/a")
    );
    assert_eq!(on_host(&pod("RUNTIME", "crio"), "CRIO_CONFIG"), "/etc/crio/config.toml");
    let only_privileged = "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED";
    assert_eq!(variable(&moved, only_privileged), Some("false"));
    assert_eq!(variable(&pod(only_privileged, "true"), only_privileged), Some("true"));
}

#[test]
fn one_runtime_does_not_disturb_another() {
    let (alone, mixed) = (Case::policy().on(&[CriO]), Case::policy().on(&[CriO, K3s]));
    let mut objects = mixed.objects();
    objects.remove(&format!("DaemonSet {NAME}-k3s")).unwrap();
    assert_eq!(objects, alone.objects());
    assert_eq!(
        mixed.with("toolkit.env", env("CONTAINERD_SOCKET", "/run/own/c.sock")).pod(NAME),
        alone.pod(NAME)
    );
    assert!(mixed.on(&[K3s, CriO]).fingerprints()["toolkit"].ends_with(&alone.fingerprints()["toolkit"]));
}

#[test]
fn only_a_cluster_of_cri_o_alone_uses_hooks() {
    let mode = |runtimes: &[Runtime]| {
        let case = Case::policy().on(runtimes).with("cdi.enabled", json!(false));
        json!([variable(&case.pod(NAME), "CRIO_CONFIG_MODE"), case.pod("nvidia-dcgm")["runtimeClassName"]])
    };
    assert_eq!(mode(&[CriO]), json!(["hook", null]));
    assert_eq!(mode(&[CriO, Containerd]), json!(["config", "nvidia"]));
}
