//! The layouts that the MIG manager falls back on. It exits without them where NVML names no profile, as driver
//! 535 does while MIG is off.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// GPUs that have the same profiles.
struct Model {
    pci_devices: &'static [u16],
    /// Each with how many fit on one GPU, the smallest first.
    profiles: &'static [(&'static str, u8)],
    balanced: &'static [(&'static str, u8)],
}

/// Later GPUs need a driver that names their profiles.
const MODELS: &[Model] = &[
    // A30
    Model {
        pci_devices: &[0x20B7],
        profiles: &[("1g.6gb", 4), ("2g.12gb", 2), ("2g.12gb+me", 1), ("4g.24gb", 1)],
        balanced: &[("1g.6gb", 2), ("2g.12gb", 1)],
    },
    // A100 and A800 with 40 GB
    Model {
        pci_devices: &[0x20B0, 0x20B1, 0x20F1, 0x20F6],
        profiles: &[
            ("1g.5gb", 7),
            ("1g.10gb", 4),
            ("2g.10gb", 3),
            ("3g.20gb", 2),
            ("4g.20gb", 1),
            ("7g.40gb", 1),
        ],
        balanced: &[("1g.5gb", 2), ("2g.10gb", 1), ("3g.20gb", 1)],
    },
    // A100, A800, H100 and H800 with 80 GB
    Model {
        pci_devices: &[0x20B2, 0x20B5, 0x20F3, 0x20F5, 0x2322, 0x2324, 0x2330, 0x2331],
        profiles: &[
            ("1g.10gb", 7),
            ("1g.20gb", 4),
            ("2g.20gb", 3),
            ("3g.40gb", 2),
            ("4g.40gb", 1),
            ("7g.80gb", 1),
        ],
        balanced: &[("1g.10gb", 2), ("2g.20gb", 1), ("3g.40gb", 1)],
    },
    // H100 NVL and H800 NVL
    Model {
        pci_devices: &[0x2321, 0x233A],
        profiles: &[
            ("1g.12gb", 7),
            ("1g.24gb", 4),
            ("2g.24gb", 3),
            ("3g.47gb", 2),
            ("4g.47gb", 1),
            ("7g.94gb", 1),
        ],
        balanced: &[("1g.12gb", 2), ("2g.24gb", 1), ("3g.47gb", 1)],
    },
    // H100, GH200, H20 and PG506 with 96 GB
    Model {
        pci_devices: &[0x20B6, 0x2329, 0x233D, 0x2342],
        profiles: &[
            ("1g.12gb", 7),
            ("1g.24gb", 4),
            ("2g.24gb", 3),
            ("3g.48gb", 2),
            ("4g.48gb", 1),
            ("7g.96gb", 1),
        ],
        balanced: &[("1g.12gb", 2), ("2g.24gb", 1), ("3g.48gb", 1)],
    },
    // H200
    Model {
        pci_devices: &[0x2335, 0x233B],
        profiles: &[
            ("1g.18gb", 7),
            ("1g.35gb", 4),
            ("2g.35gb", 3),
            ("3g.71gb", 2),
            ("4g.71gb", 1),
            ("7g.141gb", 1),
        ],
        balanced: &[("1g.18gb", 2), ("2g.35gb", 1), ("3g.71gb", 1)],
    },
    // GH200 with 144 GB
    Model {
        pci_devices: &[0x2348],
        profiles: &[
            ("1g.18gb", 7),
            ("1g.36gb", 4),
            ("2g.36gb", 3),
            ("3g.72gb", 2),
            ("4g.72gb", 1),
            ("7g.144gb", 1),
        ],
        balanced: &[("1g.18gb", 2), ("2g.36gb", 1), ("3g.72gb", 1)],
    },
];

/// The manager's file, with the names that it gives the layouts which it derives itself.
pub(super) fn file() -> String {
    let mut layouts: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    for model in MODELS {
        let filter: Vec<_> = model.pci_devices.iter().map(|id| format!("0x{id:04X}10DE")).collect();
        let mut add = |name: &str, devices: &[(&str, u8)]| {
            let devices: BTreeMap<_, _> = devices.iter().copied().collect();
            let rule = json!({"device-filter": filter, "devices": "all", "mig-enabled": true, "mig-devices": devices});
            layouts.entry(format!("all-{}", name.replace('+', "."))).or_default().push(rule);
        };
        let with_media = model.profiles.first().map(|(smallest, _)| format!("{smallest}+me"));
        for (profile, count) in model.profiles.iter().copied().chain(with_media.as_deref().map(|it| (it, 1)))
        {
            add(profile, &[(profile, count)]);
        }
        add("balanced", model.balanced);
    }
    layouts.insert("all-disabled".into(), vec![json!({"devices": "all", "mig-enabled": false})]);
    layouts.insert(
        "all-enabled".into(),
        vec![json!({"devices": "all", "mig-enabled": true, "mig-devices": {}})],
    );
    let lines: String =
        layouts.into_iter().map(|(name, rules)| format!("  {name}: {}\n", json!(rules))).collect();
    format!("version: v1\nmig-configs:\n{lines}")
}
