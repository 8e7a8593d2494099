//! The time from a ready driver to an allocatable GPU, on the node test's guest.

use anyhow::Result;

use super::report::Report;
use crate::image::Profile;
use crate::node_test;

/// Seconds.
const OWN_SHARE: f64 = 3.0;

pub(super) async fn measure(report: &mut Report) -> Result<()> {
    let profile = if cfg!(debug_assertions) { Profile::Dev } else { Profile::Release };
    for (occasion, startup) in ["install", "upgrade"].into_iter().zip(node_test::measure(profile).await?) {
        report.note(&format!("{occasion}: ready driver to allocatable GPU"), startup.seconds(), "s");
        report.figure(&format!("{occasion}: our share of that"), startup.own_seconds(), "s", Some(OWN_SHARE));
    }
    Ok(())
}
