use std::sync::Arc;

use futures::FutureExt;
use kube::Client;

use crate::engine::Engine;
use crate::health::Health;
use crate::lease::Candidate;
use crate::metrics::Metrics;
use crate::{Election, Error, Site, server};

/// How to run the operator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Its namespace and default images.
    pub site: Site,
    /// Where to serve `/metrics`, as `host:port` or `:port`.
    pub metrics_address: Option<String>,
    /// Where to serve `/healthz` and `/readyz`.
    pub probe_address: Option<String>,
    /// Without it, this must be the only operator in the cluster.
    pub election: Option<Election>,
    /// Only serves the ports, as a replica does that never leads. It sends no request.
    pub stands_by: bool,
}

impl Settings {
    /// No ports and no election.
    pub fn new(site: Site) -> Self {
        Self { site, metrics_address: None, probe_address: None, election: None, stands_by: false }
    }
}

/// Runs the operator until `shutdown`. A leader that loses its lease drops all it knows and stands again.
pub async fn run(
    client: Client,
    settings: Settings,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let (health, metrics) = (Arc::new(Health::default()), Arc::new(Metrics::new()));
    let _servers = server::serve(
        settings.metrics_address.as_deref(),
        settings.probe_address.as_deref(),
        &health,
        &metrics,
    )
    .await?;
    if settings.stands_by {
        health.standby();
        shutdown.await;
        return Ok(());
    }
    let engine = || Engine::new(&client, &settings.site, &health, &metrics);
    let Some(election) = &settings.election else {
        engine().run(|| true, shutdown).await;
        return Ok(());
    };

    let candidate = Candidate::new(&client, election);
    let shutdown = shutdown.shared();
    loop {
        tokio::select! {
            biased;
            () = shutdown.clone() => return Ok(()),
            () = candidate.acquire(&health) => tracing::info!(identity = election.identity, "leading"),
        }
        // The watches start only now: a cache filled earlier might lack the last leader's writes.
        health.starting();
        tokio::select! {
            biased;
            () = candidate.hold() => tracing::error!("lost the lease, and stopped writing"),
            () = engine().run(|| candidate.is_leader(), shutdown.clone()) => {
                candidate.release().await;
                return Ok(());
            }
        }
        health.starting();
    }
}
