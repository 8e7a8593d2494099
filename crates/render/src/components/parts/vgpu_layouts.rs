//! The vGPU device manager's default layouts: one for each vGPU type, and `default`, which goes by the GPU.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// Models of GPU, and their vGPU types. `4C/Q:6` stands for the types `4C` and `4Q`, of which a GPU has room for 6.
#[rustfmt::skip]
const TYPES: &[(&str, &str)] = &[
    ("6000D", "84C/Q:1 1-42C/Q/CGFX/QGFX:2 2-84C/Q/CGFX/QGFX:1"),
    ("A2 A16 T4 V100L V100X V100", "1Q:16 2Q:8 4C/Q:4 8C/Q:2 16C/Q:1"),
    ("A10 L2 L4 RTX6000P RTXA5000 RTXA5500", "1Q:24 2Q:12 3Q:8 4C/Q:6 6C/Q:4 8C/Q:3 12C/Q:2 24C/Q:1"),
    ("A30", "4C:6 6C:4 8C:3 12C:2 24C:1 1-6C:4 1-6CME:1 2-12C:2 2-12CME:1 4-24C:1"),
    ("A40 L20 L40S L40 RTX5880-Ada RTX6000-Ada RTXA6000", "1Q:32 2Q:24 3Q:16 4C/Q:12 6C/Q:8 8C/Q:6 12C/Q:4 16C/Q:3 24C/Q:2 48C/Q:1"),
    ("A100D A100DX A800D A800DX", "4C:20 8C:10 10C:8 16C:5 20C:4 40C:2 80C:1 1-10C:7 1-10CME:1 1-20C:4 2-20C:3 3-40C:2 4-40C:1 7-80C:1"),
    ("A100X A100 A800", "4C:10 5C:8 8C:5 10C:4 20C:2 40C:1 1-5C:7 1-5CME:1 1-10C:4 2-10C:3 3-20C:2 4-20C:1 7-40C:1"),
    ("B200X", "180C:1 1-23C:7 1-23CME:1 1-45C:4 2-45C:3 3-90C:2 4-90C:1 7-180C:1"),
    ("DC", "3Q:32 4Q:24 6Q:16 8C/Q:12 12C/Q:8 16C/Q:6 24C/Q:4 32C/Q:3 48C/Q:2 96C/Q:1 1-2Q/QGFX:48 1-3Q/QGFX:32 1-4Q/QGFX:24 1-6Q/QGFX:16 1-8C/Q/CGFX/QGFX:12 1-12C/Q/CGFX/QGFX:8 1-16C/Q:2 1-24C/Q/CGFX/QGFX:4 2-8C/Q:4 2-12C/Q/CGFX/QGFX:8 2-16C/Q/CGFX/QGFX:6 2-24C/Q/CGFX/QGFX:4 2-32C/Q:1 2-48C/Q/CGFX/QGFX:2 4-24C/Q/CGFX/QGFX:4 4-32C/Q/CGFX/QGFX:3 4-48C/Q/CGFX/QGFX:2 4-96C/Q/CGFX/QGFX:1"),
    ("GB200", "189C:1 1-24C:7 1-24CME:1 1-47C:4 2-47C:3 3-95C:2 4-95C:1 7-189C:1"),
    ("GH200L", "144C:1 1-18C:7 1-18CME:1 1-36C:4 2-36C:3 3-72C:2 4-72C:1 7-144C:1"),
    ("GH200", "96C:1 1-12C:7 1-12CME:1 1-24C:4 2-24C:3 3-48C:2 4-48C:1 7-96C:1"),
    ("H20X H200X H200", "4C:32 7C:20 8C:16 14C:10 17C:8 28C:5 35C:4 70C:2 141C:1 1-18C:7 1-18CME:1 1-35C:4 2-35C:3 3-71C:2 4-71C:1 7-141C:1"),
    ("H20", "4C:24 6C:16 8C:12 12C:8 16C:6 24C:4 32C:3 48C:2 96C:1 1-12C:7 1-12CME:1 1-24C:4 2-24C:3 3-48C:2 4-48C:1 7-96C:1"),
    ("H100L H100XL H800L", "4C:23 6C:15 11C:8 15C:6 23C:4 47C:2 94C:1 1-12C:7 1-12CME:1 1-24C:4 2-24C:3 3-47C:2 4-47C:1 7-94C:1"),
    ("H100XM H100 H800XM H800", "4C:20 5C:16 8C:10 10C:8 16C:5 20C:4 40C:2 80C:1 1-10C:7 1-10CME:1 1-20C:4 2-20C:3 3-40C:2 4-40C:1 7-80C:1"),
    ("H100XS", "4C:16 8C:8 16C:4 32C:2 64C:1 1-8C:7 1-8CME:1 1-16C:4 2-16C:3 3-32C:2 4-32C:1 7-64C:1"),
    ("RTX5000-Ada V100D V100DX V100S", "1Q:32 2Q:16 4C/Q:8 8C/Q:4 16C/Q:2 32C/Q:1"),
    ("RTX8000P", "1Q:32 2Q:24 3Q:16 4Q:12 4C:8 6C/Q:8 8C/Q:6 12C/Q:4 16C/Q:3 24C/Q:2 48C/Q:1"),
    ("B300X", "269C:1 1-34C:7 1-34CME:1 1-67C:4 2-67C:3 3-135C:2 4-135C:1 7-269C:1"),
];

/// The type for each PCI device ID under `default`. Where two models share an ID, the manager finds out which it has.
#[rustfmt::skip]
const DEFAULTS: &[(u16, &str)] = &[
    (0x1DB1, "V100X-8Q"), (0x1DB3, "V100L-8Q"), (0x1DB4, "V100-8Q"), (0x1DB5, "V100DX-16Q"),
    (0x1DB6, "V100D-16Q"), (0x1DF6, "V100S-16Q"), (0x1E78, "RTX8000P-24Q"), (0x1E78, "RTX6000P-12Q"),
    (0x1EB8, "T4-8Q"), (0x20B0, "A100X-20C"), (0x20B2, "A100DX-40C"), (0x20B5, "A100D-40C"),
    (0x20B8, "A100D-40C"), (0x20B7, "A30-12C"), (0x20B9, "A30-12C"), (0x20F1, "A100-20C"),
    (0x20F3, "A800DX-40C"), (0x20F5, "A800D-40C"), (0x20FD, "A800D-40C"), (0x20F6, "A800-20C"),
    (0x2230, "RTXA6000-24Q"), (0x2231, "RTXA5000-12Q"), (0x2233, "RTXA5500-12Q"), (0x2235, "A40-24Q"),
    (0x2236, "A10-12Q"), (0x2321, "H100L-47C"), (0x2322, "H800-40C"), (0x2324, "H800XM-40C"),
    (0x2329, "H20-48C"), (0x232C, "H20X-70C"), (0x2330, "H100XM-40C"), (0x2336, "H100XM-40C"),
    (0x2331, "H100-40C"), (0x2335, "H200X-70C"), (0x2337, "H100XS-32C"), (0x2339, "H100XL-47C"),
    (0x233A, "H800L-47C"), (0x233B, "H200-70C"), (0x2342, "GH200-96C"), (0x2348, "GH200L-144C"),
    (0x25B6, "A16-8Q"), (0x25B6, "A2-8Q"), (0x26B1, "RTX6000-Ada-24Q"), (0x26B2, "RTX5000-Ada-16Q"),
    (0x26B3, "RTX5880-Ada-24Q"), (0x26B5, "L40-24Q"), (0x26B9, "L40S-24Q"), (0x26BA, "L20-24Q"),
    (0x27B6, "L2-12Q"), (0x27B8, "L4-12Q"), (0x2901, "B200X-180C"), (0x2941, "GB200-189C"),
    (0x2BB5, "DC-48Q"), (0x2BB9, "6000D-84Q"), (0x2C3A, "DC-16Q"), (0x3182, "B300X-269C"),
];

/// This GPU has the types of a model with three times its memory.
const SMALL_DC: u16 = 0x2C3A;

fn counts() -> BTreeMap<String, u32> {
    let mut all = BTreeMap::new();
    for (models, types) in TYPES {
        for (names, count) in types.split(' ').filter_map(|word| word.split_once(':')) {
            let (size, series) = names.split_at(names.find(char::is_alphabetic).unwrap_or(0));
            for model in models.split(' ') {
                all.extend(
                    series
                        .split('/')
                        .map(|series| (format!("{model}-{size}{series}"), count.parse().unwrap_or(1))),
                );
            }
        }
    }
    all
}

/// The text of `config.yaml`, as JSON.
pub(crate) fn file() -> String {
    let counts = counts();
    let of_type = |name: &str| json!({"devices": "all", "vgpu-devices": {name: counts.get(name)}});
    let default = DEFAULTS.iter().map(|(id, name)| {
        let mut layout = of_type(name);
        layout["device-filter"] = json!(format!("0x{id:04X}10DE"));
        if *id == SMALL_DC {
            layout["vgpu-devices"][name] = json!(2);
        }
        layout
    });
    let mut layouts: BTreeMap<_, _> =
        counts.keys().map(|name| (name.as_str(), json!([of_type(name)]))).collect();
    layouts.insert("default", default.collect::<Value>());
    json!({"version": "v1", "vgpu-configs": layouts}).to_string()
}
