//! The libraries' public items, in rustdoc's JSON format.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::checkout::{Checkout, output_of};
use crate::json::{items, members, text};

/// Each published library's description, by its name.
pub(super) type Libraries = BTreeMap<String, Library>;

pub(super) fn describe(checkout: &Checkout) -> Result<Libraries> {
    let folder = checkout.output.join("doc");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let mut cargo = checkout.cargo();
    cargo.env("RUSTDOC", gpu_driver_lab::workspace_root().join("xtask/src/compat/rustdoc-json.sh"));
    // With the whole workspace, the programs choose the Kubernetes version that the libraries leave open.
    cargo.args(["doc", "--locked", "--workspace", "--lib", "--no-deps", "--document-private-items"]);
    output_of(&mut cargo)?;

    let mut libraries = Libraries::new();
    for name in checkout.libraries()? {
        let file = folder.join(format!("{name}.json"));
        let content = fs::read(&file).with_context(|| format!("reading {}", file.display()))?;
        libraries.insert(name, Library(serde_json::from_slice(&content)?));
    }
    Ok(libraries)
}

#[derive(Clone)]
pub(super) struct Library(pub(super) Value);

/// A name in a public module.
pub(super) struct Export {
    /// The id of that module.
    module: u64,
    /// The id of its entry: the item itself, or a `pub use`.
    entry: u64,
    /// The id of the item.
    pub(super) item: u64,
}

impl Library {
    /// The public names, by their path below the crate. Those that come from a glob are left out.
    pub(super) fn exports(&self) -> BTreeMap<String, Export> {
        let mut exports = BTreeMap::new();
        self.add_exports(&mut exports, "", self.root());
        exports
    }

    fn add_exports(&self, exports: &mut BTreeMap<String, Export>, prefix: &str, module: u64) {
        for entry in items(&self.item(module)["inner"]["module"]["items"]).filter_map(Value::as_u64) {
            let described = self.item(entry);
            let import = &described["inner"]["use"];
            if described["visibility"] != "public" || import["is_glob"] == true {
                continue;
            }
            let name = import["name"].as_str().unwrap_or(text(&described["name"]));
            let item = import["id"].as_u64().unwrap_or(entry);
            self.add_exports(exports, &format!("{prefix}{name}::"), item);
            exports.insert(format!("{prefix}{name}"), Export { module, entry, item });
        }
    }

    /// Where an item of another crate is defined: that crate's name, then the path in it.
    pub(super) fn foreign_path(&self, item: u64) -> Option<&Value> {
        let summary = self.0["paths"].get(item.to_string())?;
        (summary["crate_id"] != 0).then_some(&summary["path"])
    }

    /// The id of the item that this library defines at `path`.
    pub(super) fn defined_at(&self, path: &Value) -> Option<u64> {
        let (id, _) = members(&self.0["paths"]).find(|(_, summary)| summary["path"] == *path)?;
        id.parse().ok()
    }

    /// Takes a name out of its module.
    pub(super) fn remove(&mut self, export: &Export) {
        if let Some(entries) = self.entries_mut(export.module).as_array_mut() {
            entries.retain(|entry| *entry != export.entry);
        }
    }

    /// A copy that is called `library`, and whose only public name is `name`, for `item`.
    pub(super) fn exporting_only(&self, library: &str, name: &str, item: u64) -> Self {
        let (root, unused_id) = (self.root(), u32::MAX);
        let mut import = self.item(root).clone();
        import["id"] = unused_id.into();
        import["name"] = Value::Null;
        import["inner"] = json!({"use": {"source": name, "name": name, "id": item, "is_glob": false}});

        let mut copy = self.clone();
        copy.0["index"][unused_id.to_string()] = import;
        copy.0["index"][root.to_string()]["name"] = library.into();
        *copy.entries_mut(root) = json!([unused_id]);
        copy
    }

    fn root(&self) -> u64 {
        self.0["root"].as_u64().unwrap_or_default()
    }

    fn item(&self, id: u64) -> &Value {
        &self.0["index"][id.to_string()]
    }

    fn entries_mut(&mut self, module: u64) -> &mut Value {
        &mut self.0["index"][module.to_string()]["inner"]["module"]["items"]
    }
}
