//! A directory as the root of a container. It has no libc: the program runs from its own copy, as a launcher.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const MARKER: &str = "run/nvidia/validations/.driver-ctr-ready";
pub(crate) const DRIVER_READY: &str = "run/nvidia/validations/driver-ready";
pub(crate) const TOOLKIT_READY: &str = "run/nvidia/validations/toolkit-ready";
pub(crate) const CONTROL_NODES: [(&str, u32, u32); 4] =
    [("nvidiactl", 60, 255), ("nvidia-modeset", 60, 254), ("nvidia-uvm", 61, 0), ("nvidia-uvm-tools", 61, 1)];

pub(crate) struct Node(TempDir);

impl Node {
    pub(crate) fn new() -> Self {
        let node = Self(TempDir::new().unwrap());
        // The copy comes before any component. This one then only looks for a module.
        Command::new(env!("CARGO_BIN_EXE_nvidia-validator"))
            .env_clear()
            .envs([
                ("LAUNCHER_DIR", node.path("launcher")),
                ("OUTPUT_DIR", node.path("run/nvidia/validations")),
            ])
            .arg("--component=gdrcopy")
            .output()
            .unwrap();
        for file in
            ["dev/null", "dev/termination-log", "host-dev-char/.keep", "var/lib/nvidia-validator/.keep"]
        {
            node.write(file, "");
        }
        node.write("proc/sys/kernel/random/boot_id", "first boot");
        // Numbers that are set aside for local use, and so belong to no real device.
        node.write(
            "proc/devices",
            "Character devices:\n  1 mem\n 60 nvidia\n 61 nvidia-uvm\n 62 nvidia-caps\n",
        );
        node
    }

    /// One whose driver container is ready, and whose containers get the driver's libraries.
    pub(crate) fn with_driver() -> Self {
        let node = Self::new();
        node.mount_driver_container();
        node.load("580.1");
        node.write(MARKER, "GDS_ENABLED: false\n");
        node.inject("usr/lib64/libnvidia-ml.so.1", "usr/lib64/libcuda.so.1");
        node
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub(crate) fn place(&self, path: &str) -> PathBuf {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        self.path(path)
    }

    pub(crate) fn write(&self, path: &str, text: &str) {
        fs::write(self.place(path), text).unwrap();
    }

    pub(crate) fn backdate(&self, path: &str, seconds: u64) {
        let time = SystemTime::now() - Duration::from_secs(seconds);
        fs::File::open(self.path(path)).unwrap().set_modified(time).unwrap();
    }

    pub(crate) fn link(&self, path: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.place(path)).unwrap();
    }

    pub(crate) fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub(crate) fn has(&self, path: &str) -> bool {
        self.path(path).symlink_metadata().is_ok()
    }

    pub(crate) fn remove(&self, path: &str) {
        fs::remove_file(self.path(path)).unwrap();
    }

    pub(crate) fn compile(&self, source: &str, path: &str, flags: &[&str]) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/validator").join(source);
        let built = self.path("built");
        assert!(Command::new("cc").arg(source).args(flags).arg("-o").arg(&built).status().unwrap().success());
        fs::rename(built, self.place(path)).unwrap();
    }

    pub(crate) fn add_program(&self, path: &str) {
        self.compile("program.c", path, &["-static"]);
    }

    pub(crate) fn inject(&self, nvml: &str, cuda: &str) {
        self.compile("nvml.c", nvml, &["-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1"]);
        self.compile("cuda.c", cuda, &["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]);
    }

    pub(crate) fn mount_driver_container(&self) {
        for file in ["dev/nvidia0", "usr/local/bin/startup-probe.sh", "usr/lib64/libnvidia-ml.so.1"] {
            self.write(&format!("run/nvidia/driver/{file}"), "content");
        }
        for (name, ..) in CONTROL_NODES {
            self.write(&format!("run/nvidia/driver/dev/{name}"), "");
        }
        self.add_program("run/nvidia/driver/usr/bin/nvidia-smi");
    }

    pub(crate) fn load(&self, version: &str) {
        self.write("loading/version", version);
        fs::rename(self.path("loading"), self.place("sys/module/nvidia")).unwrap();
    }

    /// The directory is kept, because sysfs would not give its inode to the next one either.
    pub(crate) fn unload(&self) {
        fs::rename(self.path("sys/module/nvidia"), TempDir::new_in(self.0.path()).unwrap().keep()).unwrap();
    }

    pub(crate) fn add_pci_device(&self, address: &str, class: &str, driver: Option<&str>) {
        self.write(&format!("sys/bus/pci/devices/{address}/vendor"), "0x10de\n");
        self.write(&format!("sys/bus/pci/devices/{address}/class"), class);
        if let Some(driver) = driver {
            self.link(&format!("sys/bus/pci/devices/{address}/driver"), &format!("../../drivers/{driver}"));
        }
    }

    /// Starts the program with a line such as `NAME=value --flag`.
    pub(crate) fn start(&self, line: &str) -> Container {
        self.start_with(&[], line)
    }

    /// The same, with more flags for `unshare`.
    pub(crate) fn start_with(&self, flags: &[&str], line: &str) -> Container {
        let words: Vec<_> = line.split_whitespace().collect();
        let variables: Vec<_> =
            words.iter().map_while(|word| word.split_once('=').filter(|_| !word.starts_with('-'))).collect();
        let mut unshare = Command::new("unshare");
        unshare
            .args((!geteuid().is_root()).then_some("--map-root-user"))
            .args(flags)
            .args(["--mount", "--root"])
            .arg(self.0.path())
            .args(["/launcher/ld.so", "--library-path", "/launcher", "/launcher/nvidia-validator"])
            .args(&words[variables.len()..])
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .envs(variables);
        Container::spawn(&mut unshare)
    }

    #[track_caller]
    pub(crate) fn passes(&self, line: &str) -> String {
        self.start(line).ends_with(0)
    }

    #[track_caller]
    pub(crate) fn fails(&self, line: &str, cause: &str) {
        let log = self.start(line).ends_with(1);
        assert!(log.contains(cause), "{cause:?} is not in {log}");
    }

    pub(crate) fn validate(&self) {
        for component in ["driver", "toolkit", "cuda"] {
            self.passes(&format!("COMPONENT={component}"));
        }
    }

    pub(crate) fn termination_message(&self) -> String {
        self.read("dev/termination-log")
    }
}

pub(crate) struct Container {
    child: Child,
    lines: Receiver<String>,
    log: String,
}

impl Container {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let (output, input) = std::io::pipe().unwrap();
        let child =
            command.stdin(Stdio::null()).stdout(input.try_clone().unwrap()).stderr(input).spawn().unwrap();
        // The command's copies would keep the pipe open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, lines, log: String::new() }
    }

    /// Waits for the next line with this text in it.
    #[track_caller]
    pub(crate) fn says(&mut self, text: &str) -> String {
        let deadline = Instant::now() + PATIENCE;
        while let Ok(line) = self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            self.log += &format!("{line}\n");
            if line.contains(text) {
                return line;
            }
        }
        panic!("{text:?} did not come in:\n{}", self.log);
    }

    /// Waits for the end, and returns all that was printed.
    #[track_caller]
    pub(crate) fn ends_with(mut self, code: i32) -> String {
        while let Ok(line) = self.lines.recv_timeout(PATIENCE) {
            self.log += &format!("{line}\n");
        }
        // Its output has closed, unless it hangs. Either way this changes no exit status.
        self.child.kill().unwrap();
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{}", self.log);
        std::mem::take(&mut self.log)
    }

    pub(crate) fn terminated(self) -> Self {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        self
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
