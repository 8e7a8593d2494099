//! `--observe`: logging what the operator would do, beside one that acts.

use gpu_driver_controller::Site;
use gpu_driver_plugin::{Format, Report, TakeoverWatch};
use kube::Client;

/// Logs the forecast, and again whenever it changes. It never ends.
pub(crate) async fn report(client: &Client, site: Site) {
    let mut watch = TakeoverWatch::new(client, site);
    loop {
        match watch.next().await.and_then(|takeover| takeover.print(Format::Text)) {
            Ok(text) => {
                text.lines().filter(|line| !line.is_empty()).for_each(|line| tracing::info!("{line}"))
            }
            Err(error) => tracing::warn!("{error}"),
        }
    }
}
