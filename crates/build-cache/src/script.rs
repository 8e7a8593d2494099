//! Whether an entry point is one that the hook knows how to wrap.

use std::collections::BTreeMap;

/// What every known entry point does, in this order. The hook replaces or wraps each.
const REQUIRED: [&str; 6] = [
    "_unload_driver",
    "_update_package_cache",
    "_install_prerequisites",
    "_install_driver",
    "_load_driver",
    "_mount_rootfs",
];
/// What else may come between unloading and loading. Any other step might need the headers that a hit leaves out.
const OPTIONAL: [&str; 13] = [
    "_cleanup_package_cache",
    "_create_driver_package",
    "_create_module_params_conf",
    "_enable_fips_if_required",
    "_install_userspace_components",
    "_kernel_requires_package",
    "_link_ofa_kernel",
    "_move_kernel_module_sources",
    "_resolve_kernel_type",
    "_resolve_kernel_version",
    "_unload_driver",
    "_unmount_rootfs",
    "_update_ca_certificates",
];
/// The functions that only call the steps.
const SEQUENCES: [&str; 3] = ["_prepare_exclusive", "_build", "_load"];
/// How `_install_driver` builds the modules: alone, or together with user space.
const INSTALLERS: [&str; 2] = ["nvidia-installer --kernel-module-only", ".run --silent"];

/// Says why not, given what `declare -f` prints.
pub(crate) fn recognise(declarations: &str) -> Result<(), String> {
    let functions = functions(declarations);
    let mut steps = Vec::new();
    for call in calls(&functions, "init") {
        if SEQUENCES.contains(&call) { steps.extend(calls(&functions, call)) } else { steps.push(call) }
    }
    let mut rest = steps.iter();
    if let Some(missing) = REQUIRED.iter().find(|step| !rest.any(|it| it == *step)) {
        return Err(format!("it does not call {missing} where that is expected"));
    }
    let from_unload = steps.iter().skip_while(|step| **step != "_unload_driver");
    let mut before_load = from_unload.take_while(|step| **step != "_load_driver");
    if let Some(new) = before_load.find(|step| !REQUIRED.contains(step) && !OPTIONAL.contains(step)) {
        return Err(format!("it has the unknown step {new}"));
    }
    let mut install = functions.get("_install_driver").into_iter().flatten();
    if !install.any(|line| INSTALLERS.iter().any(|call| line.contains(call))) {
        return Err("it does not build the modules with NVIDIA's installer".into());
    }
    Ok(())
}

/// The lines of each. Bash prints `NAME () ` on a line by itself, and leaves comments out.
fn functions(declarations: &str) -> BTreeMap<&str, Vec<&str>> {
    let (mut all, mut name) = (BTreeMap::<_, Vec<_>>::new(), "");
    for line in declarations.lines() {
        match line.trim_end().strip_suffix(" ()").filter(|it| !it.contains(' ')) {
            Some(next) => name = next,
            None => all.entry(name).or_default().push(line),
        }
    }
    all
}

/// Steps begin with `_`, unlike the subcommands, whose names are also ordinary words.
fn calls<'a>(functions: &BTreeMap<&'a str, Vec<&'a str>>, caller: &str) -> Vec<&'a str> {
    let lines = functions.get(caller).into_iter().flatten();
    let words = lines.flat_map(|line| line.split(|it: char| !it.is_alphanumeric() && it != '_'));
    words.filter(|word| word.starts_with('_') && functions.contains_key(word)).collect()
}
