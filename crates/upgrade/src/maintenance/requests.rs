//! The node annotations that ask for a reboot or a repair.

use gpu_driver_api::Remedy;
use gpu_driver_api::keys::{REBOOT, REPAIR};
use gpu_driver_model::{Node, syntax};

use crate::asked::quoted;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reboot {
    NotAskedFor,
    Due,
    /// It names a boot that has ended since.
    Met,
}

pub(crate) fn reboot(node: &Node) -> Result<Reboot, String> {
    let Some(value) = asked(node, REBOOT) else { return Ok(Reboot::NotAskedFor) };
    // journalctl prints a boot ID without its dashes.
    let digits = |id: &str| id.replace('-', "").to_lowercase();
    let boot = digits(value);
    if syntax::switch(value) == Some(true) || (!boot.is_empty() && boot == digits(&node.boot_id)) {
        Ok(Reboot::Due)
    } else if boot.len() == 32 && boot.chars().all(|c| c.is_ascii_hexdigit()) {
        Ok(Reboot::Met)
    } else {
        Err(format!(
            "annotation {REBOOT}: {} is not understood; write true, or the node's boot ID",
            quoted(value)
        ))
    }
}

/// The least step that is asked for.
pub(crate) fn repair(node: &Node) -> Result<Option<Remedy>, String> {
    let Some(value) = asked(node, REPAIR) else { return Ok(None) };
    let named =
        Remedy::ALL.iter().copied().find(|it| it.as_str().eq_ignore_ascii_case(&value.replace('-', "")));
    let step = named.or((syntax::switch(value) == Some(true)).then_some(Remedy::RestartPlugin));
    step.map(Some).ok_or_else(|| {
        format!(
            "annotation {REPAIR}: {} is not understood; write true, RestartPlugin, Reset or Reboot",
            quoted(value)
        )
    })
}

fn asked<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    let value = node.annotations.get(key)?.trim();
    (!value.is_empty() && syntax::switch(value) != Some(false)).then_some(value)
}
