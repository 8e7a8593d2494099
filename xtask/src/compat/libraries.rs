//! Runs cargo-semver-checks on the published libraries.
//!
//! The tool reads one crate at a time. To it, an item that has moved to another crate and is re-exported
//! is missing, and a re-export that has been dropped never existed. So re-exports are followed here, and
//! an item that has moved is compared on its own with the definition in its new crate.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::checkout::{Checkout, output_of, scratch_folder};
use super::rustdoc::{self, Libraries, Library};
use crate::json::text;

const TOOL: &str = "cargo-semver-checks";
const TOOL_VERSION: &str = "0.51.0";

/// One run of the tool.
struct Comparison {
    subject: String,
    released: Library,
    current: Library,
}

pub(super) fn check(release: &Checkout, current: &Checkout) -> Result<()> {
    let comparisons = comparisons(&rustdoc::describe(release)?, &rustdoc::describe(current)?)?;
    let tool = find_or_install_tool()?;
    let mut broken = Vec::new();
    for comparison in &comparisons {
        println!("\n{}", comparison.subject);
        if !passes(&tool, comparison)? {
            broken.push(comparison.subject.as_str());
        }
    }
    ensure!(broken.is_empty(), "{TOOL} did not pass {}", broken.join(", "));
    Ok(())
}

/// A library that is new since the release has nothing to be compared with.
fn comparisons(released: &Libraries, current: &Libraries) -> Result<Vec<Comparison>> {
    let mut comparisons = Vec::new();
    for (library, before) in released {
        let after = current.get(library).with_context(|| format!("{library} is no longer published"))?;
        let exports_after = after.exports();
        let mut unmoved = before.clone();
        for (path, export) in before.exports() {
            let subject = format!("{library}::{path}");
            let was_foreign = before.foreign_path(export.item);
            let Some(export_after) = exports_after.get(&path) else {
                // The tool reports the library's own items, and sees through globs.
                ensure!(was_foreign.is_none(), "{subject} is no longer re-exported");
                continue;
            };
            if was_foreign == after.foreign_path(export_after.item) {
                continue;
            }
            let isolate = |libraries, exporter, item| {
                let (home, item) = definition(libraries, exporter, item)
                    .with_context(|| format!("{subject} has moved to or from a crate that is not ours"))?;
                let name = path.rsplit("::").next().unwrap_or(&path);
                anyhow::Ok(home.exporting_only(library, name, item))
            };
            comparisons.push(Comparison {
                released: isolate(released, before, export.item)?,
                current: isolate(current, after, export_after.item)?,
                subject,
            });
            unmoved.remove(&export);
        }
        comparisons.push(Comparison { subject: library.clone(), released: unmoved, current: after.clone() });
    }
    Ok(comparisons)
}

/// The library that defines an item which `exporter` exports, and the item's id there.
fn definition<'a>(libraries: &'a Libraries, exporter: &'a Library, item: u64) -> Option<(&'a Library, u64)> {
    let Some(path) = exporter.foreign_path(item) else { return Some((exporter, item)) };
    let home = libraries.get(text(&path[0]))?;
    Some((home, home.defined_at(path)?))
}

fn passes(tool: &Path, comparison: &Comparison) -> Result<bool> {
    let folder = tempfile::tempdir()?;
    let mut command = Command::new(tool);
    // Left to read the versions, the tool would allow any break between 0.1 and 0.2.
    command.args(["semver-checks", "--release-type=minor"]);
    for (side, library) in [("baseline", &comparison.released), ("current", &comparison.current)] {
        let file = folder.path().join(format!("{side}.json"));
        fs::write(&file, library.0.to_string())?;
        command.arg(format!("--{side}-rustdoc")).arg(file);
    }
    Ok(command.status().with_context(|| format!("running {TOOL}"))?.success())
}

fn find_or_install_tool() -> Result<PathBuf> {
    if Command::new(TOOL).arg("--version").output().is_ok() {
        return Ok(TOOL.into());
    }
    // Cargo does nothing if this version is there already.
    let prefix = scratch_folder().join("tool");
    let install = ["install", "--locked", "--debug", TOOL, "--version", TOOL_VERSION, "--root"];
    output_of(crate::cargo::command().args(install).arg(&prefix))?;
    Ok(prefix.join("bin").join(TOOL))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A library whose root module holds `entries`. The id 1 is `Update`, which the crate `home` defines.
    fn library(name: &str, home: &str, entries: Value) -> (String, Library) {
        let import = json!({"use": {"name": "Update", "id": 1, "is_glob": false}});
        let mut index = json!({
            "0": {"name": name, "visibility": "public", "inner": {"module": {"items": entries}}},
            "2": {"visibility": "public", "inner": import},
        });
        if name == home {
            index["1"] = json!({"name": "Update", "visibility": "public", "docs": home});
        }
        let paths = json!({"1": {"crate_id": u8::from(name != home), "path": [home, "Update"]}});
        (name.into(), Library(json!({"root": 0, "index": index, "paths": paths})))
    }

    fn defining(name: &str) -> (String, Library) {
        library(name, name, json!([1]))
    }

    fn re_exporting(name: &str, home: &str) -> (String, Library) {
        library(name, home, json!([2]))
    }

    #[test]
    fn a_moved_item_is_compared_with_its_new_definition() {
        let current = [re_exporting("decide", "model"), defining("model")];
        let comparisons = comparisons(&[defining("decide")].into(), &current.into()).unwrap();
        let [moved, rest] = comparisons.as_slice() else { panic!("{} comparisons", comparisons.len()) };
        assert_eq!((moved.subject.as_str(), rest.subject.as_str()), ("decide::Update", "decide"));
        for (side, home) in [(&moved.released, "decide"), (&moved.current, "model")] {
            assert_eq!(side.0["index"]["0"]["name"], "decide");
            assert_eq!(side.0["index"][side.exports()["Update"].item.to_string()]["docs"], home);
        }
        assert!(rest.released.exports().is_empty());
    }

    #[test]
    fn an_item_that_moved_without_a_re_export_is_left_for_the_tool_to_miss() {
        let current = [library("decide", "model", json!([])), defining("model")];
        let comparisons = comparisons(&[defining("decide")].into(), &current.into()).unwrap();
        assert_eq!(comparisons.len(), 1);
        assert!(comparisons[0].released.exports().contains_key("Update"));
    }

    #[test]
    fn what_the_tool_cannot_see_fails_here() {
        for (released, current, message) in [
            (defining("decide"), defining("model"), "decide is no longer published"),
            (re_exporting("decide", "model"), library("decide", "model", json!([])), "no longer re-exported"),
            (defining("decide"), re_exporting("decide", "kube"), "a crate that is not ours"),
        ] {
            let error = comparisons(&[released].into(), &[current].into()).err().unwrap();
            assert!(error.to_string().contains(message), "{error}");
        }
    }
}
