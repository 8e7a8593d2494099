//! The image's bill of materials, in CycloneDX. A scanner cannot make one: the image has no package database.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use gpu_driver_lab::OPERATOR;
use serde_json::{Value, json};

use super::{VERSION, output};
use crate::image::{self, BINARIES};
use crate::json::{items, text};

pub(super) fn of_image(binaries: &[PathBuf]) -> Result<Value> {
    let arguments = ["metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple"];
    let metadata = serde_json::from_str(&output(crate::cargo::command().args(arguments))?)?;
    let mut components = crates(&metadata, &BINARIES);

    let mut libraries = BTreeSet::new();
    for binary in binaries {
        libraries.extend(image::shared_libraries(binary)?);
    }
    let by_name = libraries.iter().map(|file| system_package(file)).map(|it| (it["name"].to_string(), it));
    components.extend(by_name.collect::<BTreeMap<_, _>>().into_values());
    components.push(standard_library()?);
    Ok(json!({
        "bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1,
        "metadata": {"component": {"type": "container", "name": OPERATOR, "version": VERSION}},
        "components": components,
    }))
}

/// The packages of these programs and all that they depend on, but not only to build or to test.
fn crates(metadata: &Value, programs: &[&str]) -> Vec<Value> {
    let packages = || items(&metadata["packages"]);
    let is_program = |target: &Value| target["kind"][0] == "bin" && programs.contains(&text(&target["name"]));
    let roots = packages().filter(|package| items(&package["targets"]).any(is_program));
    let mut pending: Vec<_> = roots.map(|package| text(&package["id"])).collect();
    let mut reached = BTreeSet::new();
    while let Some(id) = pending.pop() {
        if reached.insert(id) {
            let node = items(&metadata["resolve"]["nodes"]).filter(|node| node["id"] == id);
            let is_linked = |it: &&Value| items(&it["dep_kinds"]).any(|kind| kind["kind"].is_null());
            pending.extend(
                node.flat_map(|node| items(&node["deps"])).filter(is_linked).map(|it| text(&it["pkg"])),
            );
        }
    }
    packages().filter(|package| reached.contains(text(&package["id"]))).map(describe_crate).collect()
}

fn describe_crate(package: &Value) -> Value {
    let (name, version) = (text(&package["name"]), text(&package["version"]));
    // Old crates write `MIT/Apache-2.0`, which is no SPDX expression.
    let licence = package["license"].as_str().map(|it| json!({"expression": it.replace('/', " OR ")}));
    json!({
        "type": "library", "name": name, "version": version,
        "purl": format!("pkg:cargo/{name}@{}", version.replace('+', "%2B")),
        "licenses": Vec::from_iter(licence),
    })
}

fn standard_library() -> Result<Value> {
    let version = output(Command::new("rustc").arg("--version"))?;
    let version = version.split(' ').nth(1).context("rustc has printed no version")?;
    Ok(json!({"type": "library", "name": "rust-std", "version": version}))
}

/// The Debian package that a C library was copied from. On other systems, only the file is named.
fn system_package(library: &Path) -> Value {
    debian_package(library).unwrap_or_else(|| json!({"type": "file", "name": library}))
}

fn debian_package(library: &Path) -> Option<Value> {
    let query = |arguments: &[&str]| {
        let output = Command::new("dpkg-query").args(arguments).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    };
    // dpkg may know the file under /lib or under /usr/lib.
    let path = library.to_str()?;
    let owner = query(&["--search", &format!("*{}", path.strip_prefix("/usr").unwrap_or(path))])?;
    let (package, _) = owner.lines().find(|line| !line.starts_with("diversion "))?.split_once(": ")?;
    let fields = query(&["--show", "--showformat=${Package} ${Version} ${source:Package}", package])?;
    let [name, version, source] = <[&str; 3]>::try_from(Vec::from_iter(fields.split(' '))).ok()?;
    let system = std::fs::read_to_string("/etc/os-release").ok()?;
    let field = |key: &str| system.lines().find_map(|line| Some(line.strip_prefix(key)?.trim_matches('"')));
    let (vendor, release) = (field("ID=")?, field("VERSION_ID=")?);
    let escaped = version.replace('+', "%2B");
    let purl = format!("pkg:deb/{vendor}/{name}@{escaped}?distro={vendor}-{release}&upstream={source}");
    Some(json!({"type": "library", "name": name, "version": version, "purl": purl}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_lists_what_is_linked_and_not_what_only_tests_need() {
        let package = |name: &str, kind: &str| json!({"id": name, "name": name, "version": "1.0.0", "targets": [{"name": name, "kind": [kind]}]});
        let needs = |id: &str, other: &str, kind: Value| json!({"id": id, "deps": [{"pkg": other, "dep_kinds": [{"kind": kind}]}]});
        let metadata = json!({
            "packages": [package("tool", "bin"), package("a", "lib"), package("b", "lib"), package("lab", "lib")],
            "resolve": {"nodes": [needs("tool", "a", Value::Null), needs("a", "b", Value::Null), needs("b", "lab", "dev".into())]},
        });
        let listed = crates(&metadata, &["tool"]);
        let urls: Vec<_> = listed.iter().map(|it| text(&it["purl"])).collect();
        assert_eq!(urls, ["pkg:cargo/tool@1.0.0", "pkg:cargo/a@1.0.0", "pkg:cargo/b@1.0.0"]);
    }
}
