//! The kernel's module table, and what it says about unloading the driver.

use std::fmt;

/// The modules that make up the driver, each before those that it usually depends on.
const DRIVER_MODULES: [&str; 8] = [
    "nvidia_drm",
    "nvidia_modeset",
    "nvidia_uvm",
    "nvidia_peermem",
    "nvidia_fs",
    "nvidia_vgpu_vfio",
    "gdrdrv",
    "nvidia",
];

/// A loaded kernel module.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Module {
    /// Its name, with underscores.
    pub name: String,
    /// One for each dependent module, plus those of open files. Negative while it is being unloaded.
    pub references: i64,
    /// The modules that use its symbols.
    pub dependents: Vec<String>,
    /// False while it is being loaded or unloaded.
    pub live: bool,
}

/// A reason why a module of the driver cannot be unloaded now.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Use {
    /// The module has this many references that no dependent module explains.
    Users(String, i64),
    /// The first module is needed by the second, which is no part of the driver.
    Dependent(String, String),
    /// The module is being loaded or unloaded.
    Changing(String),
}

impl fmt::Display for Use {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Users(module, 1) => write!(f, "{module} has 1 user"),
            Self::Users(module, count) => write!(f, "{module} has {count} users"),
            Self::Dependent(module, dependent) => write!(f, "{module} is needed by module {dependent}"),
            Self::Changing(module) => write!(f, "{module} is being loaded or unloaded"),
        }
    }
}

/// The loaded kernel modules at one moment.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Modules(pub(crate) Vec<Module>);

impl Modules {
    /// Reads the format of `/proc/modules`, skipping lines that are not in it.
    pub fn parse(text: &str) -> Self {
        Self(text.lines().filter_map(parse_line).collect())
    }

    /// The module of this name, if it is loaded.
    pub fn get(&self, name: &str) -> Option<&Module> {
        self.0.iter().find(|module| module.name == name)
    }

    /// Whether the NVIDIA driver is loaded.
    pub fn has_driver(&self) -> bool {
        self.get("nvidia").is_some()
    }

    /// The driver's loaded modules, each before every module that it depends on.
    pub fn unload_order(&self) -> Vec<&str> {
        let mut left: Vec<_> = self.driver().collect();
        let mut order = Vec::new();
        while !left.is_empty() {
            let is_needed =
                |module: &Module| left.iter().any(|other| module.dependents.contains(&other.name));
            let next = left.iter().position(|module| !is_needed(module)).unwrap_or(0);
            order.push(left.remove(next).name.as_str());
        }
        order
    }

    /// Everything that would stop an unload part of the way. Empty when the whole driver can go.
    pub fn in_use(&self) -> Vec<Use> {
        let mut uses = Vec::new();
        for module in self.driver() {
            let name = || module.name.clone();
            let users = module.references.saturating_sub_unsigned(module.dependents.len() as u64);
            if !module.live {
                uses.push(Use::Changing(name()));
            } else if users > 0 {
                uses.push(Use::Users(name(), users));
            }
            let foreign = module.dependents.iter().filter(|other| !DRIVER_MODULES.contains(&other.as_str()));
            uses.extend(foreign.map(|other| Use::Dependent(name(), other.clone())));
        }
        uses
    }

    fn driver(&self) -> impl Iterator<Item = &Module> {
        DRIVER_MODULES.iter().filter_map(|name| self.get(name))
    }
}

fn parse_line(line: &str) -> Option<Module> {
    let mut fields = line.split_whitespace();
    let name = fields.next()?.to_owned();
    // A kernel that cannot unload modules prints a dash for the count.
    let references = fields.nth(1)?.parse().unwrap_or(0);
    let dependents = fields.next()?.split(',').filter(|name| !matches!(*name, "" | "-" | "[permanent]"));
    let dependents = dependents.map(str::to_owned).collect();
    Some(Module { name, references, dependents, live: fields.next()? == "Live" })
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: &str = "\
nvidia_uvm 1 0 - Live 0x0 (OE)
nvidia_drm 1 0 - Live 0x0 (OE)
nvidia_modeset 1 1 nvidia_drm, Live 0x0 (OE)
nvidia 1 2 nvidia_uvm,nvidia_modeset, Live 0x0 (POE)
nvidia_wmi_ec_backlight 1 3 - Live 0x0
drm 1 5 nvidia_drm,[permanent], Live 0x0
";

    fn uses(text: &str) -> Vec<String> {
        Modules::parse(text).in_use().iter().map(ToString::to_string).collect()
    }

    #[test]
    fn an_idle_driver_unloads_from_drm_down_and_other_modules_stay() {
        let modules = Modules::parse(IDLE);
        assert_eq!(modules.unload_order(), ["nvidia_drm", "nvidia_modeset", "nvidia_uvm", "nvidia"]);
        assert_eq!(modules.in_use(), []);
    }

    #[test]
    fn the_kernels_dependencies_win_over_the_usual_order() {
        let text = "nvidia_uvm 1 1 gdrdrv, Live 0\ngdrdrv 1 0 - Live 0\nnvidia 1 2 gdrdrv,nvidia_uvm, Live 0";
        assert_eq!(Modules::parse(text).unload_order(), ["gdrdrv", "nvidia_uvm", "nvidia"]);
    }

    #[test]
    fn open_files_foreign_modules_and_unloads_in_progress_are_uses() {
        assert_eq!(uses(&IDLE.replace("nvidia 1 2", "nvidia 1 4")), ["nvidia has 2 users"]);
        assert_eq!(uses("nvidia 1 1 nv_peer_mem, Live 0"), ["nvidia is needed by module nv_peer_mem"]);
        assert_eq!(uses("nvidia 1 -1 - Unloading 0"), ["nvidia is being loaded or unloaded"]);
    }

    #[test]
    fn damaged_lines_are_skipped() {
        assert_eq!(Modules::parse("\nnvidia\nnvidia 1 2\n"), Modules::default());
    }
}
