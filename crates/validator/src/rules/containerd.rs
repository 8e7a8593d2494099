//! What a drop-in must hold for one node's containerd.
//!
//! The toolkit copies the `version` and the CRI section of its *source* into the drop-in, and adds its handlers.
//! Its own source, `containerd config dump`, has the newest version rather than the config's, and includes the
//! last drop-in. So the source is made here.

use std::path::Path;

use toml::{Table, Value};

const OLD_CRI: &str = "io.containerd.grpc.v1.cri";
const NEW_CRI: &str = "io.containerd.cri.v1.runtime";
const DEFAULT_NAME: &str = "default_runtime_name";
/// MicroK8s writes the revision of its snap into paths, and deletes old revisions.
const SNAP: &str = "/var/snap/microk8s/";

/// What a drop-in does to the settings of earlier files.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Merging {
    /// It replaces a plugin's whole section, as in containerd 1.
    Sections,
    Keys,
}

impl Merging {
    /// From what `containerd --version` prints. A whole section is right for every version.
    pub(crate) fn of(version_line: &str) -> Self {
        let version =
            version_line.strip_prefix("containerd ").and_then(|rest| rest.split_whitespace().nth(1));
        let major = version.and_then(|it| it.trim_start_matches('v').split('.').next()?.parse::<u32>().ok());
        if major >= Some(2) { Self::Keys } else { Self::Sections }
    }
}

/// The patterns that a file imports.
pub(crate) fn imports(file: &Table) -> impl Iterator<Item = &str> {
    file.get("imports").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

/// The directory beside its config from which k3s or RKE2 takes drop-ins, if it is new enough to have one.
pub(crate) fn ranchers_directory(root: &Table) -> Option<&'static str> {
    let is_imported = |name: &&str| imports(root).any(|it| Path::new(it).ends_with(format!("{name}/*.toml")));
    ["config-v3.toml.d", "config.toml.d"].into_iter().find(is_imported)
}

/// Version 1 names plugins without dots, and containerd refuses such names beside a newer drop-in.
pub(crate) fn is_legacy(root: &Table) -> bool {
    let listed =
        ["disabled_plugins", "required_plugins"].into_iter().filter_map(|key| root.get(key)?.as_array());
    let configured = table(root, &["plugins"]).into_iter().flat_map(|it| it.keys().map(String::as_str));
    match version(root) {
        None => listed.flatten().filter_map(Value::as_str).chain(configured).any(|name| !name.contains('.')),
        Some(version) => version < 2,
    }
}

/// A legacy config, ready for the toolkit to add its handlers in place.
pub(crate) fn legacy_source(mut root: Table) -> Table {
    edit(&mut root, &["plugins", "cri"], keep_runc);
    root
}

/// Whether the file has this handler from the toolkit, and not from a package of the host.
pub(crate) fn has_toolkits_handler(file: &Table, name: &str) -> bool {
    let handler = section(file).and_then(|it| table(it, &["containerd", "runtimes", name]));
    handler.is_some_and(|it| binary(it).contains("/toolkit/"))
}

/// The settings that the toolkit starts from.
#[derive(Debug)]
pub(crate) struct Source {
    version: i64,
    merging: Merging,
    section: Table,
}

impl Source {
    /// `files` are those that containerd loads, in its order, less our drop-in.
    pub(crate) fn new(files: &[Table], merging: Merging) -> Self {
        // containerd 2.3 accepts nothing newer than the first file. Earlier ones go by the last.
        let version = files.iter().filter_map(version).fold(2, i64::max);
        let merging = if version > 2 { Merging::Keys } else { merging };
        let mut sections = files.iter().filter_map(section);
        let section = match merging {
            Merging::Keys => low_level_handlers(&sections.fold(Table::new(), merged)),
            Merging::Sections => {
                let mut section = sections.next_back().cloned().unwrap_or_default();
                keep_runc(&mut section);
                section.iter_mut().for_each(|(_, value)| unpin_snap(value));
                section
            }
        };
        Self { version, merging, section }
    }

    fn plugin(&self) -> &'static str {
        if self.version > 2 { NEW_CRI } else { OLD_CRI }
    }

    pub(crate) fn to_table(&self) -> Table {
        let mut file = Table::from_iter([("version".into(), self.version.into())]);
        edit(&mut file, &["plugins", self.plugin()], |section| section.clone_from(&self.section));
        file
    }

    /// The drop-in to publish. It repeats no more than it must, since it would hide later edits of the config.
    pub(crate) fn drop_in(&self, mut draft: Table) -> Result<Table, String> {
        if version(&draft) != Some(self.version) {
            return Err(format!(
                "the toolkit wrote no drop-in of version {}, which containerd's config has; use toolkit v1.18 or later",
                self.version
            ));
        }
        if let (Merging::Keys, Some(known)) = (self.merging, table(&self.section, &["containerd"])) {
            edit(&mut draft, &["plugins", self.plugin(), "containerd"], |it| {
                it.retain(|key, value| key != DEFAULT_NAME || known.get(key) != Some(value));
                edit(it, &["runtimes"], |all| {
                    all.retain(|name, _| table(known, &["runtimes", name]).is_none())
                });
            });
        }
        Ok(draft)
    }
}

/// The handlers whose options, such as the cgroup driver, the toolkit copies to its own.
fn low_level_handlers(section: &Table) -> Table {
    let settings = table(section, &["containerd"]).cloned().unwrap_or_default();
    let default = settings.get(DEFAULT_NAME).and_then(Value::as_str);
    let mut handlers = table(&settings, &["runtimes"]).cloned().unwrap_or_default();
    handlers.retain(|name, handler| {
        let is_nvidias = handler.as_table().is_some_and(|it| binary(it).contains("nvidia-container-runtime"));
        !is_nvidias && (["runc", "crun"].contains(&name) || Some(name) == default)
    });
    let default = default.filter(|name| handlers.contains_key(*name));
    let mut kept = Table::from_iter([("runtimes".into(), handlers.into())]);
    kept.extend(default.map(|name| (DEFAULT_NAME.into(), name.into())));
    Table::from_iter([("containerd".into(), kept.into())])
}

/// containerd 1 forgets its built-in handler as soon as a file names any.
fn keep_runc(section: &mut Table) {
    edit(section, &["containerd", "runtimes"], |handlers| {
        if handlers.is_empty() {
            edit(handlers, &["runc"], |it| {
                it.extend([("runtime_type".into(), "io.containerd.runc.v2".into())])
            });
        }
    });
}

fn unpin_snap(value: &mut Value) {
    match value {
        Value::Table(table) => table.iter_mut().for_each(|(_, value)| unpin_snap(value)),
        Value::String(path) => {
            if let Some((revision, rest)) = path.strip_prefix(SNAP).and_then(|it| it.split_once('/'))
                && revision.trim_start_matches('x').parse::<u32>().is_ok()
            {
                *path = format!("{SNAP}current/{rest}");
            }
        }
        _ => {}
    }
}

fn version(file: &Table) -> Option<i64> {
    file.get("version")?.as_integer()
}

fn section(file: &Table) -> Option<&Table> {
    let new = table(file, &["plugins", NEW_CRI]).filter(|_| version(file).is_none_or(|it| it > 2));
    new.or_else(|| table(file, &["plugins", OLD_CRI]))
}

fn binary(handler: &Table) -> &str {
    table(handler, &["options"]).and_then(|it| it.get("BinaryName")?.as_str()).unwrap_or_default()
}

fn table<'a>(root: &'a Table, path: &[&str]) -> Option<&'a Table> {
    path.iter().try_fold(root, |table, key| table.get(*key)?.as_table())
}

/// Makes the tables on the way, and changes nothing if something else is there.
fn edit(root: &mut Table, path: &[&str], change: impl FnOnce(&mut Table)) {
    let found =
        path.iter().try_fold(root, |it, key| it.entry(*key).or_insert(Table::new().into()).as_table_mut());
    if let Some(table) = found {
        change(table);
    }
}

fn merged(mut base: Table, later: &Table) -> Table {
    for (key, value) in later {
        let value = match (base.remove(key), value) {
            (Some(Value::Table(known)), Value::Table(later)) => merged(known, later).into(),
            _ => value.clone(),
        };
        base.insert(key.clone(), value);
    }
    base
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(text: &str) -> Table {
        text.replace("OLD", &format!("plugins.'{OLD_CRI}'"))
            .replace("NEW", &format!("plugins.'{NEW_CRI}'"))
            .replace("HANDLERS", "containerd.runtimes")
            .parse()
            .unwrap()
    }

    fn source(files: &[&str], merging: Merging) -> Source {
        Source::new(&files.iter().map(|it| file(it)).collect::<Vec<_>>(), merging)
    }

    #[test]
    fn the_drop_in_has_the_version_of_the_config_and_no_other_is_published() {
        for (root, version) in
            [("", 2), ("root = '/data'", 2), ("version = 2", 2), ("version = 3", 3), ("version = 4", 4)]
        {
            let source =
                source(&[root], Merging::of("containerd github.com/containerd/containerd/v2 v2.3.4 abc"));
            assert_eq!(super::version(&source.to_table()), Some(version));
            assert!(source.drop_in(source.to_table()).is_ok());
            assert!(source.drop_in(file(&format!("version = {}", version + 1))).is_err());
        }
    }

    #[test]
    fn containerd_1_gets_the_whole_section_that_is_in_force() {
        for line in ["containerd github.com/containerd/containerd 1.7.24~ds1 1.7", "k3s version v2.0.0", ""] {
            assert_eq!(Merging::of(line), Merging::Sections);
        }
        let files = [
            "version = 2\nOLD.HANDLERS.runc.options.SystemdCgroup = true",
            "OLD.cni.bin_dir = '/var/snap/microk8s/7449/opt/cni/bin'",
            "debug.level = 'info'",
        ];
        let expected = "version = 2\nOLD.cni.bin_dir = '/var/snap/microk8s/current/opt/cni/bin'\n\
                        OLD.HANDLERS.runc.runtime_type = 'io.containerd.runc.v2'";
        let source = source(&files, Merging::Sections);
        assert_eq!(source.drop_in(source.to_table()), Ok(file(expected)));
    }

    #[test]
    fn containerd_2_gets_only_the_handlers_with_the_options_of_all_files() {
        let files = [
            "version = 3\nNEW.cni.conf_dir = '/cni'\nNEW.HANDLERS.own.options.BinaryName = '/own'\nNEW.HANDLERS.kata = {}",
            "version = 2\nOLD.containerd.default_runtime_name = 'own'\nOLD.HANDLERS.own.options.SystemdCgroup = true",
        ];
        let source = source(&files, Merging::Sections);
        let own = "NEW.HANDLERS.own.options = {BinaryName = '/own', SystemdCgroup = true}";
        let default = |name| format!("version = 3\nNEW.containerd.default_runtime_name = '{name}'");
        assert_eq!(source.to_table(), file(&format!("{}\n{own}", default("own"))));

        let nvidia = "NEW.HANDLERS.nvidia.options.SystemdCgroup = true";
        let drop_in = |name| source.drop_in(file(&format!("{}\n{own}\n{nvidia}", default(name))));
        assert_eq!(drop_in("own"), Ok(file(&format!("version = 3\n{nvidia}"))));
        assert_eq!(drop_in("nvidia"), Ok(file(&format!("{}\n{nvidia}", default("nvidia")))));
    }

    #[test]
    fn what_k0s_has_merged_from_our_drop_in_is_not_taken_for_the_hosts() {
        let merged = "version = 2\nOLD.containerd.default_runtime_name = 'gpu'\nOLD.HANDLERS.runc.runtime_type = 'v2'\n\
                      OLD.HANDLERS.gpu.options.BinaryName = '/toolkit/nvidia-container-runtime'";
        let expected = file("version = 2\nOLD.HANDLERS.runc.runtime_type = 'v2'");
        assert_eq!(source(&[merged], Merging::Keys).to_table(), expected);
    }

    #[test]
    fn short_plugin_names_make_a_config_legacy() {
        for text in ["version = 1", "[plugins.cri]", "disabled_plugins = ['restart']"] {
            assert!(is_legacy(&file(text)), "{text}");
        }
        for text in ["", "root = '/data'", "[OLD]", "version = 2", "plugins = 1\nversion = 'x'"] {
            assert!(!is_legacy(&file(text)), "{text}");
        }
    }
}
