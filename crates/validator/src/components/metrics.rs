//! The node-status exporter. Files and sysfs are read at each scrape, so that no value is old.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::SystemTime;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use futures::StreamExt;
use gpu_driver_host::{Host, LinuxHost};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tracing::{info, warn};

use super::watch::check_devices;
use crate::ready::{Step, Validations};
use crate::{Connect, Error, Settings, cluster};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const UNKNOWN: i64 = -1;

struct Exporter {
    settings: Settings,
    started: i64,
    capacity: AtomicI64,
    driver_last_seen: AtomicI64,
    devices_last_seen: AtomicI64,
}

pub(super) async fn serve(settings: &Settings, connect: Connect<'_>) -> Result<(), Error> {
    let port = settings.metrics_port.ok_or(Error::Unset("METRICS_PORT"))?;
    let mut nodes = cluster::follow_node(settings, connect)?;
    let exporter = Arc::new(Exporter {
        settings: settings.clone(),
        started: now(),
        capacity: UNKNOWN.into(),
        driver_last_seen: 0.into(),
        devices_last_seen: 0.into(),
    });
    let follow = async {
        while let Some(node) = nodes.next().await {
            let capacity = node.inspect_err(|error| warn!("{error}")).map_or(UNKNOWN, |node| node.capacity());
            exporter.capacity.store(capacity, Relaxed);
        }
    };

    let failed = |cause| Error::Serve { port, cause };
    let everywhere = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let addresses = settings.metrics_address.as_ref().map_or(&everywhere[..], std::slice::from_ref);
    let addresses: Vec<std::net::SocketAddr> =
        addresses.iter().map(|address| (*address, port).into()).collect();
    let listener = TcpListener::bind(addresses.as_slice()).await.map_err(failed)?;
    info!("serving metrics on {}", listener.local_addr().map_err(failed)?);
    let scraped = Arc::clone(&exporter);
    let page = async move || ([(CONTENT_TYPE, OPEN_METRICS)], scraped.render());
    tokio::select! {
        result = axum::serve(listener, Router::new().route("/metrics", get(page))) => result.map_err(failed),
        () = follow => Err(Error::Cluster("the watch of the node ended".into())),
    }
}

impl Exporter {
    fn render(&self) -> String {
        let node = self.settings.node_name.clone().unwrap_or_default();
        let mut registry =
            Registry::with_prefix_and_labels("gpu_operator", [("node".into(), node.into())].into_iter());
        let mut add =
            |name: &str, help: &str, value: i64| registry.register(name, help, ConstGauge::new(value));
        let last_seen = |time: &AtomicI64, is_there: bool| {
            time.fetch_max(if is_there { now() } else { 0 }, Relaxed);
            time.load(Relaxed)
        };

        add("node_metrics_ready_ts_seconds", "When this exporter started", self.started);
        let validations = Validations(&self.settings.output_dir);
        let has_devices = check_devices(validations, &self.settings.driver_install_dir_ctr_path).is_ok();
        let holds = |step| has_devices && validations.check(step).is_ok();
        for step in Step::ALL {
            let help = format!("Whether {}-ready holds for the loaded driver", step.name());
            add(&format!("node_{}_ready", step.name()), &help, holds(step).into());
        }

        let works = holds(Step::Driver);
        add(
            "node_driver_validation",
            "Whether the validated driver and its device nodes are there",
            works.into(),
        );
        add(
            "node_driver_validation_last_success_ts_seconds",
            "When they last were",
            last_seen(&self.driver_last_seen, works),
        );

        let capacity = self.capacity.load(Relaxed);
        add(
            "node_device_plugin_devices_total",
            "GPUs and MIG devices in the node's capacity, or -1",
            capacity,
        );
        let seen = last_seen(&self.devices_last_seen, capacity > 0);
        add("node_device_plugin_validation_last_success_ts_seconds", "When the node last had any", seen);

        let on_bus = LinuxHost::new()
            .pci_devices()
            .map(|all| all.iter().filter(|device| !device.is_mellanox()).count());
        add(
            "nvidia_pci_devices_total",
            "NVIDIA's PCI functions, or -1",
            on_bus.map_or(UNKNOWN, |count| count as i64),
        );

        let mut text = String::new();
        _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}

fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs().cast_signed())
}
