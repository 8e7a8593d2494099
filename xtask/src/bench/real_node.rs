//! Times on the node test's guest.

use anyhow::{Result, bail};

use super::report::Report;
use crate::compat::LATEST_RELEASE;
use crate::image::Profile;
use crate::node_test::{self, DriverStart, Product};

/// Seconds.
const OWN_SHARE: f64 = 2.0;
const SPEED_UP: f64 = 4.0;
const PROFILE: Profile = if cfg!(debug_assertions) { Profile::Dev } else { Profile::Release };

pub(super) async fn measure(report: &mut Report) -> Result<()> {
    let [install, upgrade] = node_test::measure(PROFILE).await?;
    for (occasion, startup, target) in [("install", install, None), ("upgrade", upgrade, Some(OWN_SHARE))] {
        report.note(&format!("{occasion}: ready driver to allocatable GPU"), startup.seconds(), "s");
        report.figure(&format!("{occasion}: our share of that"), startup.own_seconds(), "s", target);
    }
    Ok(())
}

pub(super) async fn outage(start_seconds: &[u32], report: &mut Report) -> Result<()> {
    let &[stock, cached] = start_seconds else { bail!("outage needs --start-seconds") };
    let start = DriverStart { stock, cached };
    let (current, released) = (Product::current(PROFILE)?, Product::released(LATEST_RELEASE)?);
    let before = node_test::outage(&released, start).await?.as_secs_f64();
    report.note("cordon to back in service, under the latest release", before, "s");
    let now = node_test::outage(&current, start).await?.as_secs_f64();
    report.note("the same today, with the build cache", now, "s");
    report.at_least("the release over today", before / now, "x", SPEED_UP);
    Ok(())
}
