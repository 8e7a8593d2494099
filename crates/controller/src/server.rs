//! `/metrics`, `/healthz` and `/readyz`.

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::Error;
use crate::health::Health;
use crate::metrics::Metrics;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves until the returned tasks are dropped.
pub(crate) async fn serve(
    metrics_address: Option<&str>,
    probe_address: Option<&str>,
    health: &Arc<Health>,
    metrics: &Arc<Metrics>,
) -> Result<JoinSet<()>, Error> {
    let (for_metrics, for_probe, metrics) = (health.clone(), health.clone(), metrics.clone());
    let scrape =
        async move || ([(header::CONTENT_TYPE, OPEN_METRICS)], metrics.render(for_metrics.is_leading()));
    let ready =
        async move || for_probe.readiness().map_err(|problem| (StatusCode::SERVICE_UNAVAILABLE, problem));
    // Answered on the thread that decides, so a stuck loop fails it. An API outage does not: no restart would help.
    let probes = Router::new().route("/healthz", get(async || "ok")).route("/readyz", get(ready));

    let mut tasks = JoinSet::new();
    for (address, routes) in
        [(metrics_address, Router::new().route("/metrics", get(scrape))), (probe_address, probes)]
    {
        let Some(address) = address else { continue };
        let listener =
            listen(address).await.map_err(|source| Error::Listen { address: address.into(), source })?;
        tasks.spawn(async move { _ = axum::serve(listener, routes).await });
    }
    Ok(tasks)
}

/// `:port` means every address, of IPv6 too where the node has it.
async fn listen(address: &str) -> std::io::Result<TcpListener> {
    if !address.starts_with(':') {
        return TcpListener::bind(address).await;
    }
    match TcpListener::bind(format!("[::]{address}")).await {
        Err(_) => TcpListener::bind(format!("0.0.0.0{address}")).await,
        listener => listener,
    }
}
