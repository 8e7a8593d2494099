//! NVIDIA's toolkit under the launcher, with real builds of containerd in a root and a network of their own.
//!
//! `GPU_DRIVER_TOOLKIT_ROOT` names the toolkit image's files, and `GPU_DRIVER_CONTAINERDS` the programs, joined by `:`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use super::{CONFIG, CONTAINERD, DROP_IN, Runtime, SET_UP};
use crate::node::{Container, Node};

const OLD: &str = "plugins.'io.containerd.grpc.v1.cri'";
const NEW: &str = "plugins.'io.containerd.cri.v1.runtime'";
/// containerd 2 must find the mount that its data is on. The libraries are for builds that are not static. There is no
/// program to run and no device to open.
const IN_ITS_OWN_ROOT: &str = r#"
    mount --bind "$0" "$0" || exit
    for path in lib lib64 usr/lib usr/lib64 proc; do
        [ ! -d /$path ] || { mkdir -p "$0/$path" && mount --rbind /$path "$0/$path"; } || exit
    done
    exec env -i "$(command -v chroot)" "$0" /containerd --config "$1" --address /run/containerd.sock"#;

fn containerds() -> Vec<(PathBuf, (u32, u32))> {
    let paths = std::env::var_os("GPU_DRIVER_CONTAINERDS").unwrap();
    let with_version = |path: PathBuf| {
        let line = String::from_utf8(Command::new(&path).arg("--version").output().unwrap().stdout).unwrap();
        let mut numbers = line.split(' ').nth(2).unwrap().trim_start_matches('v').split('.');
        let mut next = || numbers.next().unwrap().parse().unwrap();
        (path, (next(), next()))
    };
    std::env::split_paths(&paths).map(with_version).collect()
}

fn with_systemd_cgroups(version: u32) -> String {
    let section = ["plugins.cri", OLD, NEW, NEW][version as usize - 1];
    format!(
        "[{section}.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\n\
         options.SystemdCgroup = true\n[{section}.cni]\nconf_dir = '/own/cni'\n"
    )
}

struct Host(Node);

impl Host {
    fn new(containerd: &Path) -> Self {
        let node = Node::with_driver();
        let image = PathBuf::from(std::env::var_os("GPU_DRIVER_TOOLKIT_ROOT").unwrap());
        assert!(
            Command::new("cp").arg("-a").arg(image.join(".")).arg(node.path("")).status().unwrap().success()
        );
        fs::copy(containerd, node.place("host/containerd")).unwrap();
        fs::copy("/proc/sys/kernel/random/boot_id", node.path("proc/sys/kernel/random/boot_id")).unwrap();
        node.write("host/dev/null", "");
        node.passes("COMPONENT=driver");
        Self(node)
    }

    /// Plays the service manager, which calls `before_start` each time.
    fn serving(&self, config: &str, before_start: impl Fn() + Sync, test: impl FnOnce()) {
        struct Finally<'a>(&'a AtomicBool);
        impl Drop for Finally<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let is_over = AtomicBool::new(false);
        scope(|threads| {
            threads.spawn(|| {
                let mut running: Option<Runtime> = None;
                while !is_over.load(Ordering::Relaxed) {
                    if running.as_mut().is_none_or(|it| it.0.try_wait().unwrap().is_some()) {
                        before_start();
                        let mut command = Command::new("unshare");
                        command
                            .args(["--mount", "--net", "sh", "-c", IN_ITS_OWN_ROOT])
                            .arg(self.0.path("host"));
                        command.arg(config).stderr(File::create(self.0.path("containerd.log")).unwrap());
                        running = Some(Runtime(command.spawn().unwrap()));
                    }
                    sleep(Duration::from_millis(500));
                }
            });
            let _finally = Finally(&is_over);
            test();
        });
    }

    fn launch(&self, variables: &str) -> Container {
        // The last folder is for this machine, where `unshare` is looked up.
        let own =
            "PATH=/work:/busybox:/usr/bin RUNTIME_SOCKET=/host/run/containerd.sock RUNTIME_ENABLE_CDI=true";
        self.0.start_with(&["--mount-proc"], &format!("{CONTAINERD} {own} {variables} launch toolkit"))
    }

    /// Sets the runtime up, with one restart, and then again, with none.
    fn check(&self, variables: &str, has_systemd_cgroups: bool) {
        for restarts in [1, 0] {
            let mut toolkit = self.launch(variables);
            toolkit.says(SET_UP);
            let log = toolkit.terminated().ends_with(0);
            assert_eq!(log.matches("sending SIGHUP").count(), restarts, "{log}");
            self.expect_handlers(has_systemd_cgroups);
        }
    }

    /// By the settings that containerd's CRI plugin logs as it starts.
    fn expect_handlers(&self, has_systemd_cgroups: bool) {
        let log = self.0.read("containerd.log").replace(['\\', '"'], "");
        let is_failure = |line: &&str| line.contains("failed to load plugin") && line.contains(".cri");
        assert_eq!(log.lines().find(is_failure), None);
        let settings = log.lines().find(|it| it.contains("cri plugin")).unwrap_or_else(|| panic!("{log}"));
        for handler in
            ["runc:", "nvidia:", "nvidia-cdi:", "nvidia-legacy:", "/nvidia/toolkit/nvidia-container-runtime"]
        {
            assert!(settings.contains(handler), "{handler} is not in {settings}");
        }
        assert_eq!(
            settings.matches("SystemdCgroup:true").count(),
            if has_systemd_cgroups { 4 } else { 0 },
            "{settings}"
        );
        assert_eq!(settings.contains("/own/cni"), has_systemd_cgroups, "{settings}");
    }
}

#[test]
#[ignore = "needs GPU_DRIVER_TOOLKIT_ROOT and GPU_DRIVER_CONTAINERDS"]
fn every_containerd_loads_the_handlers_with_every_config_that_it_accepts() {
    for (containerd, release) in containerds() {
        let newest = 2 + u32::from(release >= (2, 0)) + u32::from(release >= (2, 3));
        let mut cases = vec![(None, None), (Some("version = 2".to_owned()), None)];
        // 2.1 starts with a config of version 1, and ignores what that says of CRI.
        cases.extend((release != (2, 1)).then(|| (Some(with_systemd_cgroups(1)), None)));
        for version in 2..=newest {
            let (head, settings) = (format!("version = {version}\n"), with_systemd_cgroups(version));
            cases.push((Some(format!("{head}{settings}")), None));
            cases.push((Some(format!("{head}imports = ['own.toml']")), Some(format!("{head}{settings}"))));
        }
        if release >= (2, 0) {
            // The last file that has the section says nothing of the cgroup driver.
            let root = format!("version = 2\nimports = ['own.toml']\n{}", with_systemd_cgroups(2));
            cases.push((Some(root), Some(format!("version = 2\n[{OLD}]\nsandbox_image = 'pause'"))));
        }
        for (root, import) in cases {
            println!("containerd {release:?}: {root:?} {import:?}");
            let host = Host::new(&containerd);
            host.0.write(CONFIG, root.as_deref().unwrap_or_default());
            host.0.write("host/etc/containerd/own.toml", import.as_deref().unwrap_or_default());
            let has_systemd_cgroups =
                [root, import].into_iter().flatten().any(|it| it.contains("SystemdCgroup"));
            host.serving("/etc/containerd/config.toml", || (), || host.check("", has_systemd_cgroups));
        }
    }
}

#[test]
#[ignore = "needs GPU_DRIVER_TOOLKIT_ROOT and GPU_DRIVER_CONTAINERDS"]
fn the_handlers_outlast_a_config_that_is_written_anew_at_each_start() {
    for (containerd, release) in containerds() {
        let version = if release >= (2, 0) { 3 } else { 2 };
        let directory = if version == 3 { "config-v3.toml.d" } else { "config.toml.d" };
        let source = "RUNTIME_CONFIG_SOURCE=file=/host/own/config.toml";
        println!("containerd {release:?}");

        let host = Host::new(&containerd);
        let generated = format!(
            "version = {version}\nimports = ['/own/{directory}/*.toml']\n{}",
            with_systemd_cgroups(version)
        );
        let k3s = format!("KUBERNETES_DISTRIBUTION=k3s RUNTIME_CONFIG=/host/own/config.toml {source}");
        host.serving(
            "/own/config.toml",
            || host.0.write("host/own/config.toml", &generated),
            || host.check(&k3s, true),
        );

        let host = Host::new(&containerd);
        let template = with_systemd_cgroups(2).replace("io.containerd.runc.v2", "${RUNTIME_TYPE}");
        host.0.write(CONFIG, &format!("version = 2\n{template}"));
        let fill_in = || {
            host.0.write(
                "host/own/config.toml",
                &host.0.read(CONFIG).replace("${RUNTIME_TYPE}", "io.containerd.runc.v2"),
            )
        };
        host.serving("/own/config.toml", fill_in, || {
            host.check(&format!("KUBERNETES_DISTRIBUTION=microk8s {source}"), true)
        });

        if release >= (2, 3) {
            let host = Host::new(&containerd);
            let generated = format!(
                "# k0s_managed=true\nversion = 3\nimports = ['/etc/containerd/conf.d/*.toml']\n{}",
                with_systemd_cgroups(3)
            );
            host.0.write(CONFIG, &generated);
            let mut toolkit = host.launch("KUBERNETES_DISTRIBUTION=k0s");
            host.serving(
                "/etc/containerd/config.toml",
                || (),
                || drop(toolkit.says("containerd has not restarted yet")),
            );
            host.serving("/etc/containerd/config.toml", || (), || drop(toolkit.says(SET_UP)));
            host.expect_handlers(true);
            toolkit.terminated().ends_with(0);
            assert_eq!((host.0.read(CONFIG), host.0.version_of(DROP_IN)), (generated, Some(3)));
            assert!(!host.0.read(DROP_IN).contains("io.containerd.grpc.v1.cri"));
        }
    }
}

#[test]
#[ignore = "needs GPU_DRIVER_TOOLKIT_ROOT and GPU_DRIVER_CONTAINERDS"]
fn a_containerd_that_refuses_the_drop_in_is_freed_of_it() {
    let (containerd, _) =
        containerds().into_iter().find(|(_, release)| *release == (2, 3)).expect("containerd 2.3");
    let host = Host::new(&containerd);
    host.0.write(CONFIG, "version = 4");
    let mut toolkit = host.launch("");
    host.serving("/etc/containerd/config.toml", || (), || drop(toolkit.says(SET_UP)));
    host.0.write(CONFIG, &host.0.read(CONFIG).replace("version = 4", "version = 2"));
    host.serving(
        "/etc/containerd/config.toml",
        || (),
        || {
            let mut was_refused = false;
            for _ in (0..1800).take_while(|_| host.0.has(DROP_IN)) {
                was_refused |= fs::read_to_string(host.0.path("containerd.log"))
                    .unwrap()
                    .contains("higher than root config");
                sleep(Duration::from_millis(100));
            }
            assert!(was_refused);
            toolkit.says(SET_UP);
            host.expect_handlers(false);
        },
    );
    assert_eq!(host.0.version_of(DROP_IN), Some(2));
    toolkit.terminated().ends_with(0);
}

#[test]
#[ignore = "needs GPU_DRIVER_TOOLKIT_ROOT and GPU_DRIVER_CONTAINERDS"]
fn the_other_modes_get_ready_and_docker_gets_its_config_back() {
    let host = Host::new(&containerds()[0].0);
    let docker = "RUNTIME=docker RUNTIME_CONFIG=/daemon.json";
    host.0.write("daemon.json", r#"{"debug": true}"#);
    let mut toolkit = host.launch(&format!("{docker} RUNTIME_RESTART_MODE=systemd"));
    toolkit.says("writing /daemon.json");
    // This host has no systemctl.
    toolkit.says("undoing");
    toolkit.says("WARN");
    toolkit.terminated().ends_with(0);
    assert!(host.0.read("daemon.json").contains("debug") && !host.0.read("daemon.json").contains("nvidia"));

    for (variables, file) in [
        ("NO_RUNTIME_CONFIG=true", None),
        (&format!("{docker} RUNTIME_RESTART_MODE=none"), Some("daemon.json")),
        ("RUNTIME=crio RUNTIME_DROP_IN_CONFIG=/crio/99.conf RUNTIME_RESTART_MODE=none", Some("crio/99.conf")),
        ("RUNTIME=crio CRIO_CONFIG_MODE=hook CRIO_HOOKS_DIR=/hooks", Some("hooks/oci-nvidia-hook.json")),
    ] {
        let mut toolkit = host.launch(variables);
        toolkit.says(SET_UP);
        assert!(file.is_none_or(|it| host.0.read(it).contains("/nvidia/toolkit/nvidia-container-runtime")));
        toolkit.terminated().ends_with(0);
        assert!(!host.0.has(DROP_IN));
    }
    assert!(host.0.has("crio/99.conf") && !host.0.has("hooks/oci-nvidia-hook.json"));
}
