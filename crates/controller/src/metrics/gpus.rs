//! The metrics that count GPUs: by node, by driver, and over time.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use gpu_driver_decide::{GpuReport, Overview, ResourceId};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub(super) type Labels = Vec<(&'static str, String)>;

/// For each driver, the GPUs that upgrades keep out of service, summed over time.
#[derive(Default)]
pub(super) struct LostGpuTime(BTreeMap<ResourceId, Loss>);

struct Loss {
    /// GPU seconds up to `since`.
    earlier: f64,
    /// How many have been out of service from then on.
    gpus: u64,
    since: Instant,
}

impl Loss {
    fn seconds(&self, now: Instant) -> f64 {
        self.earlier + self.gpus as f64 * now.saturating_duration_since(self.since).as_secs_f64()
    }
}

impl LostGpuTime {
    /// Takes the GPUs that are out of service from `now` on. A driver that is not among them is forgotten.
    pub(super) fn update<'a>(&mut self, counts: impl Iterator<Item = (&'a ResourceId, u64)>, now: Instant) {
        let before = std::mem::take(&mut self.0);
        for (driver, gpus) in counts {
            let earlier = before.get(driver).map_or(0.0, |loss| loss.seconds(now));
            self.0.entry(driver.clone()).or_insert(Loss { earlier, gpus: 0, since: now }).gpus += gpus;
        }
    }
}

pub(super) fn add(registry: &mut Registry, overview: Overview, lost_time: &LostGpuTime) {
    let gpus = Family::<Labels, Gauge>::default();
    for (driver, report) in &overview.drivers {
        for (state, count) in
            [("in-service", report.gpus_in_service), ("out-of-service", report.gpus_out_of_service)]
        {
            let labels = vec![("driver", driver.to_string()), ("state", state.into())];
            gpus.get_or_create(&labels).inc_by(count as i64);
        }
    }
    registry.register("gpu_driver_gpus", "GPUs in service, and out of it for an upgrade", gpus);

    let lost = Family::<Labels, Counter<f64, AtomicU64>>::default();
    for (driver, loss) in &lost_time.0 {
        lost.get_or_create(&vec![("driver", driver.to_string())]).inc_by(loss.seconds(Instant::now()));
    }
    registry.register("gpu_driver_gpu_out_of_service_seconds", "GPU time lost to upgrades", lost);
    registry.register_collector(Box::new(ByNode(overview.gpus)));
}

/// Written straight into the text, since a family would first hold thousands of label sets.
#[derive(Debug)]
struct ByNode(Arc<GpuReport>);

impl Collector for ByNode {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let help = "GPUs that the node offers; absent while its upgrade is under way.";
        let mut family = encoder.encode_descriptor("gpu_driver_node_gpus", help, None, MetricType::Gauge)?;
        for (node, driver, offered) in self.0.by_node() {
            let driver = driver.map(ToString::to_string).unwrap_or_default();
            let labels = [("node", node), ("driver", driver.as_str())];
            family.encode_family(&labels)?.encode_gauge(&i64::from(offered))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use gpu_driver_decide::ResourceKind;

    use super::*;

    #[test]
    fn lost_time_grows_with_the_gpus_that_are_out_also_between_decisions() {
        let driver = ResourceId { kind: ResourceKind::ClusterPolicy, name: "policy".into() };
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut lost = LostGpuTime::default();
        let seconds_at = |lost: &LostGpuTime, seconds| lost.0[&driver].seconds(at(seconds)).round() as u64;

        lost.update([(&driver, 8), (&driver, 2)].into_iter(), at(0));
        assert_eq!(seconds_at(&lost, 30), 300);
        lost.update([(&driver, 0)].into_iter(), at(60));
        assert_eq!(seconds_at(&lost, 600), 600);
        lost.update([].into_iter(), at(700));
        assert!(lost.0.is_empty());
    }
}
