//! The layouts that the MIG manager falls back on.

use serde_json::{Value, json};

use super::fixture::Case;

fn file() -> String {
    let objects = Case::policy().objects();
    objects["ConfigMap default-mig-parted-config"]["data"]["config.yaml"].as_str().unwrap().into()
}

#[test]
fn a_layout_gives_each_model_as_many_devices_as_fit() {
    let file: Value = serde_saphyr::from_str(&file()).unwrap();
    let devices = |layout: &str, pci_id: &str| {
        let mut rules = file["mig-configs"][layout].as_array().unwrap().iter();
        rules
            .find(|it| it["device-filter"].as_array().unwrap().contains(&json!(pci_id)))
            .map(|it| &it["mig-devices"])
    };
    let (a100_40, h100) = ("0x20B010DE", "0x233010DE");
    assert_eq!(devices("all-1g.10gb", a100_40), Some(&json!({"1g.10gb": 4})));
    assert_eq!(devices("all-1g.10gb", h100), Some(&json!({"1g.10gb": 7})));
    assert_eq!(devices("all-1g.10gb.me", h100), Some(&json!({"1g.10gb+me": 1})));
    assert_eq!(devices("all-1g.5gb", h100), None);
    assert_eq!(file["mig-configs"]["all-disabled"], json!([{"devices": "all", "mig-enabled": false}]));
}

mod real_programs {
    use std::process::Command;

    #[test]
    #[ignore = "needs GPU_DRIVER_MIG_PARTED"]
    fn nvidias_tool_takes_every_layout() {
        let program = std::env::var_os("GPU_DRIVER_MIG_PARTED").expect("GPU_DRIVER_MIG_PARTED is not set");
        let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("mig-layouts.yaml");
        std::fs::write(&path, super::file()).unwrap();
        let takes = |layout: &str| {
            let arguments = ["assert", "--valid-config", "--selected-config", layout, "--config-file"];
            Command::new(&program).args(arguments).arg(&path).output().unwrap().status.success()
        };
        let file: serde_json::Value = serde_saphyr::from_str(&super::file()).unwrap();
        for layout in file["mig-configs"].as_object().unwrap().keys() {
            assert!(takes(layout), "{layout}");
        }
        assert!(!takes("all-9g.9gb"));
    }
}
