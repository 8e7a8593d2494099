//! Which edits go on with the stored rollout, though they need new pods. Its abort, its failures, its canaries and
//! its promotion are about the driver, and a rotated Secret must not undo them.

use gpu_driver_api::{Rollout, RolloutPhase};
use gpu_driver_render::{Recipe, Site};

use super::asked::Asked;

/// The fingerprints that [`Rollout::driver`] and [`Rollout::install`] store.
#[derive(Clone, Debug, Default)]
pub(crate) struct Identity {
    pub(crate) driver: String,
    pub(crate) install: String,
    /// That of the module parameters.
    pub(crate) parameters: Option<String>,
}

impl Identity {
    pub(super) fn of(recipe: &Recipe, site: &Site) -> Self {
        Self {
            driver: recipe.identity(site),
            install: recipe.install_identity(),
            parameters: recipe.parameters(site).map(Into::into),
        }
    }

    /// Whether `recipe`, which has this identity, is still what `stored` rolls out. Where `last_ready` has the same
    /// settings, it is new contents that are rolled out, and others are another rollout.
    pub(super) fn continues(
        &self,
        stored: &Rollout,
        recipe: &Recipe,
        last_ready: Option<&Recipe>,
        asked: &Asked,
    ) -> bool {
        let parameters_before = stored.last_ready.as_ref().and_then(|it| it.parameters.as_ref());
        let has_new_parameters = parameters_before.is_some_and(|it| Some(it) != self.parameters.as_ref());
        let is_new_driver = last_ready != Some(recipe) || has_new_parameters || stored.reverts == Some(true);
        let is_same = is_new_driver && stored.driver.as_ref() == Some(&self.driver);
        // Any other edit may be meant to mend a failure, but says nothing against a person's abort.
        let stays_aborted = asked.aborts(stored)
            && stored.install.as_ref() == Some(&self.install)
            && (last_ready.is_none_or(|it| it.install_identity() != self.install)
                || stored.driver.as_ref() == Some(&self.driver));
        stored.phase != Some(RolloutPhase::Complete) && (is_same || stays_aborted)
    }
}
