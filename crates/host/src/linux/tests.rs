//! [`LinuxHost`] on a made-up directory tree. The system calls are exercised by `cargo xtask node-test`.

use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;

struct Tree {
    host: LinuxHost,
    _directory: TempDir,
}

impl Tree {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        Self { host: LinuxHost { root: directory.path().to_owned() }, _directory: directory }
    }

    fn place(&self, path: &str) -> PathBuf {
        let path = self.host.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, path: &str, text: &str) {
        fs::write(self.place(path), text).unwrap();
    }

    fn link(&self, path: &str, target: impl AsRef<Path>) {
        symlink(target, self.place(path)).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.host.path(path)).unwrap()
    }

    fn device(&self, address: &str, vendor: &str, class: &str) {
        for (name, text) in [("vendor", vendor), ("class", class), ("driver_override", "(null)")] {
            self.write(&format!("{PCI_DEVICES}/{address}/{name}"), &format!("{text}\n"));
        }
    }
}

#[tokio::test]
async fn a_freshly_booted_node_has_nothing_to_remove() {
    let Tree { host, _directory } = Tree::new();
    assert_eq!(host.host_driver().await, HostDriver::Absent);
    assert!(!host.modules().unwrap().has_driver());
    assert!(!host.has_run_driver_container() && !host.mofed_container_ready());
    assert_eq!(host.loaded_digest().unwrap(), None);
    assert_eq!(host.pci_devices().unwrap(), []);
    host.remove_ready_markers().unwrap();
    host.remove_pid_file().unwrap();
    host.unmount_driver_root().unwrap();
}

#[test]
fn markers_and_the_pid_file_go_and_the_digest_stays() {
    let tree = Tree::new();
    let removed = [READY_MARKERS.as_slice(), &[PID_FILE]].concat();
    removed.iter().for_each(|path| tree.write(path, ""));
    tree.write(STATE_FILE, " 123\n");

    tree.host.remove_ready_markers().unwrap();
    tree.host.remove_pid_file().unwrap();

    assert!(removed.iter().all(|path| !tree.host.path(path).exists()));
    assert_eq!(tree.host.loaded_digest().unwrap().as_deref(), Some("123"));
    assert!(tree.host.has_run_driver_container());
}

#[test]
fn holders_are_found_by_descriptor_and_by_mapping() {
    let tree = Tree::new();
    let uid = "0a1b2c3d-1111-2222-3333-444455556666";
    tree.link("proc/10/fd/3", "/dev/nvidia-made-up");
    tree.write("proc/10/comm", "train\n");
    tree.write("proc/10/cgroup", &format!("0::/kubepods/pod{uid}/abc\n"));
    tree.write("proc/9/maps", "7f-80 rw-s 0 00:05 1   /dev/nvidiactl\n");
    tree.write("proc/9/comm", "mapper\n");
    tree.link("sys/class/drm/card77/device/driver", "../nvidia");
    tree.link("proc/11/fd/3", "/dev/dri/card77");
    tree.write("proc/11/comm", "Xorg\n");
    tree.write("home/dev/nvidia.log", "");
    tree.link("proc/12/fd/3", tree.host.path("home/dev/nvidia.log"));
    tree.link("proc/12/fd/4", "/dev/dri/card78");

    let expected = [
        Holder::new(9, "mapper", "/dev/nvidiactl"),
        Holder::new(10, "train", "/dev/nvidia-made-up").in_pod(uid),
        Holder::new(11, "Xorg", "/dev/dri/card77"),
    ];
    assert_eq!(tree.host.holders(), expected);
}

#[tokio::test]
async fn a_gpu_is_described_and_unbound_through_sysfs() {
    let tree = Tree::new();
    let gpu = format!("{PCI_DEVICES}/0000:01:00.0");
    tree.device("0000:01:00.0", "0x10de", "0x030000");
    tree.device("0000:01:00.1", "0x10de", "0x040300");
    tree.device("0000:02:00.0", "0x8086", "0x030000");
    tree.write(&format!("{gpu}/driver_override"), "vfio-pci\n");
    tree.write(&format!("{gpu}/consumer:pci:0000:01:00.1"), "");
    tree.write("sys/bus/pci/drivers/vfio-pci/unbind", "");
    tree.link(&format!("{gpu}/driver"), "../../drivers/vfio-pci");

    let devices = tree.host.pci_devices().unwrap();
    let bound = PciDevice::gpu("0000:01:00.0").bound_to("vfio-pci");
    assert_eq!(devices.len(), 2);
    assert_eq!(devices[0], PciDevice { class: 0x03_0000, companion: Some("0000:01:00.1".into()), ..bound });
    assert_eq!((&devices[1].driver, &devices[1].driver_override), (&None, &None));

    tree.host.unbind("0000:01:00.0").await.unwrap();
    assert!(tree.read(&format!("{gpu}/driver_override")).starts_with('\n'));
    assert_eq!(tree.read("sys/bus/pci/drivers/vfio-pci/unbind"), "0000:01:00.0");
    tree.host.unbind("0000:01:00.1").await.expect("a device without a driver");
    let error = tree.host.unbind("0000:09:00.0").await.unwrap_err().to_string();
    assert!(error.contains("0000:09:00.0/driver_override"), "{error}");
}

#[test]
fn each_missing_mount_is_reported_with_its_fix() {
    let tree = Tree::new();
    assert!(tree.host.check_mounts().iter().all(|check| check.problem.is_some()));

    let root = tree.host.root.display();
    let table =
        format!("1 0 0:1 / {root}/run/nvidia rw shared:1 - x x rw\n2 0 0:2 / {root}/sys rw - x x rw\n");
    tree.write("proc/self/mountinfo", &table);
    tree.write("host/etc/os-release", "");
    tree.write("proc/2/comm", "kthreadd\n");
    assert!(tree.host.check_mounts().iter().all(|check| check.problem.is_none()));
}

#[test]
fn each_kind_of_driver_container_leaves_a_sign() {
    let leaves_a_sign = |path, text: &str| {
        let tree = Tree::new();
        tree.write(path, &text.replace("ROOT", tree.host.root.to_str().unwrap()));
        tree.host.has_run_driver_container()
    };
    assert!(leaves_a_sign(STATE_FILE, "") && leaves_a_sign(PID_FILE, "812\n"));
    assert!(leaves_a_sign("proc/self/mountinfo", "1 0 0:1 / ROOT/run/nvidia/driver rw - overlay x rw\n"));
    assert!(leaves_a_sign(FIRMWARE_PATH, "/run/nvidia/driver/lib/firmware\n"));
    assert!(!leaves_a_sign(FIRMWARE_PATH, "/nix/store/firmware\n") && !leaves_a_sign(FIRMWARE_PATH, "\n"));
    assert!(!leaves_a_sign(VALIDATED, "IS_HOST_DRIVER=true\n"));
}
