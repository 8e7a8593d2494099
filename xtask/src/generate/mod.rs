//! The files that are generated from the API types and the chart's values, and are committed.

mod api_reference;
mod chart_defaults;
mod troubleshooting;

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const NOTICE: &str = "Generated from crates/api by `cargo xtask generate`. Do not edit.";

pub(crate) fn run(check: bool) -> Result<()> {
    let root = gpu_driver_lab::workspace_root();
    let mut stale = Vec::new();
    for (name, content) in files()? {
        let path = root.join(&name);
        if fs::read_to_string(&path).is_ok_and(|present| present == content) {
            continue;
        }
        if check {
            stale.push(name);
        } else {
            fs::create_dir_all(path.parent().unwrap_or(&root))?;
            fs::write(&path, content).with_context(|| format!("writing {name}"))?;
            println!("wrote {name}");
        }
    }
    ensure!(stale.is_empty(), "out of date: {}; run `cargo xtask generate`", stale.join(", "));
    Ok(())
}

fn files() -> Result<Vec<(String, String)>> {
    let mut files = Vec::new();
    let ours = gpu_driver_api::crds();
    for crd in ours.iter().chain(&gpu_driver_api::compute_domain_crds()) {
        let definition = serde_json::to_value(crd)?;
        let yaml = serde_saphyr::to_string(&definition)?;
        ensure!(
            serde_saphyr::from_str::<Value>(&yaml)? == definition,
            "YAML changed {}",
            crd.spec.names.kind
        );
        let name = format!("charts/gpu-driver-operator/crds/{}.yaml", crd.spec.names.plural);
        files.push((name, format!("# {NOTICE}\n{yaml}")));
    }
    let definitions = ours.iter().map(serde_json::to_value).collect::<Result<Vec<_>, _>>()?;
    files.push(("docs/api.md".into(), format!("<!-- {NOTICE} -->\n{}", api_reference::page(&definitions))));
    files.push((
        "docs/troubleshooting.md".into(),
        format!("<!-- {} -->\n{}", troubleshooting::NOTICE, troubleshooting::page()),
    ));
    let defaults = chart_defaults::file()?;
    files.extend(chart_defaults::PLACES.map(|place| (place.into(), defaults.clone())));
    Ok(files)
}
