//! A node with a driver image. Its files are in memory, so that no test depends on how full a disk is.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpu_driver_model::build::{DIRECTORY, Entry};
use rustix::process::geteuid;
use tempfile::TempDir;

use crate::node::{Container, MARKER};

pub(super) const ENTRY_POINT: &str = "usr/bin/nvidia-driver";
const LAUNCHER: &str = "/launcher/ld.so --library-path /launcher /launcher/nvidia-validator build-cache";
const BUILD: &str = "build -- nvidia-driver init";
/// What a container writes into its own files.
const OF_ONE_RUN: [&str; 5] = ["lib/modules", "usr/src", "var/log", ".nvidia-build-cache.json", "journal"];

pub(super) struct Machine {
    /// It keeps the mounts.
    holder: Container,
    root: TempDir,
    pub(super) variables: Vec<(&'static str, &'static str)>,
}

impl Machine {
    pub(super) fn with(entry_point: &str) -> Self {
        let root = TempDir::new().unwrap();
        let mounts = r#"for place in "$0" "$0$1"; do mkdir -p "$place"; mount -t tmpfs -o size=16g disk "$place"; done"#;
        let mut unshare = Command::new("unshare");
        unshare.args((!geteuid().is_root()).then_some("--map-root-user"));
        unshare.args(["--mount", "sh", "-ec", &format!("{mounts}; echo mounted; exec sleep 600")]);
        let mut holder = Container::spawn(unshare.arg(root.path()).arg(DIRECTORY));
        holder.says("mounted");

        let machine = Self { holder, root, variables: vec![("DRIVER_VERSION", "580.1")] };
        let mut install = Command::new(env!("CARGO_BIN_EXE_nvidia-validator"));
        Container::spawn(install.args(["build-cache", "install"]).arg(machine.path("launcher"))).ends_with(0);
        machine.add_programs(&["/bin/bash", "/bin/sh", "/usr/bin/mkdir", "/usr/bin/sleep", "/usr/bin/uname"]);
        for (path, text) in [
            (ENTRY_POINT, entry_point),
            ("steps.sh", include_str!("steps.sh")),
            ("usr/bin/nvidia-installer", include_str!("installer.sh")),
            ("drivers/NVIDIA.run", "exec nvidia-installer \"$@\""),
            ("usr/bin/lsmod", "#!/bin/sh\necho nvidia"),
            ("usr/bin/make", "#!/bin/sh\necho make \"$@\""),
            ("proc/version", "Linux 1"),
            ("dev/null", ""),
            ("dev/termination-log", ""),
        ] {
            machine.write(path, text);
        }
        machine
    }

    /// From this machine, with their libraries.
    pub(super) fn add_programs(&self, programs: &[&str]) {
        let listed = Command::new("ldd").args(programs).output().unwrap().stdout;
        let listed = String::from_utf8(listed).unwrap();
        let libraries =
            listed.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'));
        for file in libraries.chain(programs.iter().copied()) {
            fs::copy(file, self.place(&file[1..])).unwrap();
        }
    }

    pub(super) fn path(&self, path: &str) -> PathBuf {
        Path::new(&format!("/proc/{}/root{}", self.holder.pid(), self.root.path().display())).join(path)
    }

    fn place(&self, path: &str) -> PathBuf {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        self.path(path)
    }

    pub(super) fn write(&self, path: &str, text: &str) {
        fs::write(self.place(path), text).unwrap();
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub(super) fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap_or_default()
    }

    pub(super) fn remove(&self, path: &str) {
        fs::remove_dir_all(self.path(path)).or_else(|_| fs::remove_file(self.path(path))).ok();
    }

    /// What the last run has done.
    pub(super) fn journal(&self) -> String {
        self.read("journal").lines().collect::<Vec<_>>().join(", ")
    }

    pub(super) fn entry_path(&self, entry: &Entry) -> PathBuf {
        self.path(&format!("{}/entries/{entry}", &DIRECTORY[1..]))
    }

    pub(super) fn entries(&self) -> Vec<Entry> {
        let files = fs::read_dir(self.path(&format!("{}/entries", &DIRECTORY[1..]))).into_iter().flatten();
        files.filter_map(|file| Entry::parse(file.unwrap().file_name().to_str()?)).collect()
    }

    /// Of the disk that has `path`.
    pub(super) fn resize(&self, path: &str, size: &str) {
        let place = format!("{}{path}", self.root.path().display());
        Container::spawn(self.entering().args(["mount", "-o", &format!("remount,size={size}"), &place]))
            .ends_with(0);
    }

    fn entering(&self) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--target", &self.holder.pid().to_string(), "--mount"]);
        nsenter.args(
            (!geteuid().is_root()).then_some(["--user", "--preserve-credentials"]).into_iter().flatten(),
        );
        nsenter
    }

    /// Starts a container from the image. All its processes end with it.
    fn run(&self, line: &str) -> Container {
        OF_ONE_RUN.iter().for_each(|path| self.remove(path));
        self.place("var/log/any");
        let mut command = self.entering();
        command.args(["unshare", "--pid", "--fork", "--kill-child", "--root"]).arg(self.root.path());
        command.args(line.split(' ')).env_clear();
        command.envs([("PATH", "/usr/bin:/bin"), ("BASH_ENV", "/launcher/hook.sh")]);
        Container::spawn(command.envs(self.variables.iter().copied()))
    }

    pub(super) fn build_cache(&self, arguments: &str) -> Container {
        self.run(&format!("{LAUNCHER} {arguments}"))
    }

    /// The container that builds, in a new pod.
    pub(super) fn build(&self) -> Container {
        self.remove("dev/shm");
        self.place("dev/shm/any");
        self.build_cache(BUILD)
    }

    /// Returns the termination message.
    #[track_caller]
    pub(super) fn builds(&self, status: i32) -> String {
        self.build().ends_with(status);
        self.read("dev/termination-log")
    }

    /// The same, when the kubelet restarts the container.
    #[track_caller]
    pub(super) fn builds_again(&self, status: i32) -> String {
        self.build_cache(BUILD).ends_with(status);
        self.read("dev/termination-log")
    }

    /// The driver container, over whatever is loaded.
    pub(super) fn restart(&self) -> Container {
        self.run("nvidia-driver init")
    }

    pub(super) fn boot(&self) -> Container {
        ["sys/module", MARKER].iter().for_each(|path| self.remove(path));
        self.restart()
    }

    /// Passes the startup probe once the root is mounted. Returns what is then said of the modules.
    #[track_caller]
    pub(super) fn becomes_ready(&self, mut driver: Container) -> String {
        driver.says("the root is mounted");
        self.write(MARKER, "");
        let line = driver.says("the driver is ready");
        line.split_once("with modules ").unwrap().1.into()
    }

    #[track_caller]
    pub(super) fn boots(&self) -> String {
        self.becomes_ready(self.boot())
    }
}
