//! What is recorded of a toolkit, and whether its configuration outlasts it.

use std::time::SystemTime;

use gpu_driver_api::keys::deploy;
use k8s_openapi::api::core::v1::Container;
use serde::{Deserialize, Serialize};

use crate::rules::tie::Instance;
use crate::rules::toolkit_options::{Family, Mode, Options};

/// One run of the toolkit's container, as it is stored on the node.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Launch {
    pub(crate) at: SystemTime,
    pub(crate) pid: u32,
    pub(crate) driver: Instance,
    /// Present while the runtime is set up. It is a list because validators of the first release read one.
    pub(crate) set_up: Option<Vec<String>>,
    /// Why it is not.
    pub(crate) cause: Option<String>,
}

impl Launch {
    /// The toolkit's CDI spec names the driver's files by version.
    pub(crate) fn is_for_other_version(&self, now: &Instance) -> bool {
        now.version.is_some() && now.version != self.driver.version
    }
}

/// Whether undoing would take the handler from pods that start before the next toolkit does. Of CRI-O's config
/// the toolkit undoes only the choice of the default handler.
pub(crate) fn is_worth_keeping(mode: &Mode) -> bool {
    matches!(mode, Mode::Config(places) if places.family != Family::CriO)
}

/// Whether a node with this deploy label gets a toolkit, now or after its driver's upgrade.
pub(crate) fn wants_toolkit(label: Option<&str>) -> bool {
    label.is_some_and(|value| ["true", deploy::PAUSED].contains(&value))
}

/// Whether a toolkit in this container would look after the same files.
pub(crate) fn takes_over(container: &Container, mode: &Mode) -> bool {
    let variable = |name: &str| container.env.iter().flatten().find(|it| it.name == name)?.value.clone();
    Options::read(container.args.as_deref().unwrap_or_default(), variable)
        .is_ok_and(|next| next.mode == *mode)
}
