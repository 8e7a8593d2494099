//! The faults of a cluster that others share and run: admission, restores and watches that go silent.

use std::time::Duration;

use anyhow::Result;
use gpu_driver_lab::{Answer, NAMESPACE, OwnerReferences, Requests, Webhook};

use super::faults::{Injected, Remedy};
use super::{BLUE, Chaos, start_operator};
use crate::{DEFAULT, NEW, OLD};

const WATCHED: [&str; 4] = ["nodes", "pods", "daemonsets", "nvidiadrivers"];

impl Chaos<'_> {
    pub(super) async fn upset_surroundings(&mut self) -> Result<Injected> {
        match self.random.u8(..16) {
            0..3 => self.add_policy().await,
            3..8 => self.add_webhook().await,
            8..14 => Ok(self.silence_watch()),
            14 => self.restore_driver().await,
            _ => self.restore_etcd().await,
        }
    }

    /// Some of the requests that a rollout needs. None is one that the run itself makes.
    fn some_requests(&mut self) -> (&'static str, Requests) {
        let operators = |operation, resource| Requests::new(&[operation], &[resource]).by_operator();
        match self.random.u8(..8) {
            0 => ("cordons", operators("UPDATE", "nodes").when("has(object.spec.unschedulable)")),
            1 => ("updates of nodes", operators("UPDATE", "nodes")),
            2 => ("updates of pods", operators("UPDATE", "pods")),
            3 => ("evictions", operators("CREATE", "pods/eviction")),
            4 => ("deletions of pods", operators("DELETE", "pods")),
            5 => ("updates of DaemonSets", operators("UPDATE", "daemonsets")),
            6 => ("status", operators("UPDATE", "nvidiadrivers/status")),
            _ => ("new driver pods", Requests::new(&["CREATE"], &["pods"]).in_namespace(NAMESPACE)),
        }
    }

    async fn add_policy(&mut self) -> Result<Injected> {
        let (subject, requests) = self.some_requests();
        let policy = self.lab.refuse(requests, "not in this cluster").await?;
        self.much_later(Remedy::Lift(policy));
        Ok(("policy refuses", subject.into()))
    }

    async fn add_webhook(&mut self) -> Result<Injected> {
        let (subject, requests) = self.some_requests();
        let (kind, subject, webhook) = match self.random.u8(..3) {
            0 => {
                ("webhook hangs", subject, Webhook::validating(requests, |_| Answer::Hang).timeout_seconds(3))
            }
            1 => {
                let throttle = |_| Answer::Refuse(429, "slow down".into());
                ("webhook answers 429", subject, Webhook::validating(requests, throttle))
            }
            _ => {
                let updates = Requests::new(&["UPDATE"], &["pods"]).by_operator();
                ("webhook rewrites images", "updates of pods", Webhook::mirroring_images(updates))
            }
        };
        let webhook = self.lab.add_webhook(webhook).await?;
        self.much_later(Remedy::Lift(webhook));
        Ok((kind, subject.into()))
    }

    fn silence_watch(&mut self) -> Injected {
        let resource = WATCHED[self.random.usize(..WATCHED.len())];
        self.much_later(Remedy::ResumeWatches(resource));
        if self.random.bool() {
            self.proxy.silence_open_watches(resource);
            ("watch silent", resource.into())
        } else {
            self.proxy.silence_all_watches(resource);
            ("watch silent, also when reopened", resource.into())
        }
    }

    /// No operator sees the resource go, because it would be right to take the driver off its nodes.
    async fn restore_driver(&mut self) -> Result<Injected> {
        let driver = if self.random.bool() { BLUE } else { DEFAULT };
        self.operator.kill().await;
        self.lab.restore_from_backup("NVIDIADriver", driver, OwnerReferences::Stripped).await?;
        self.operator = start_operator(self.lab, &self.proxy).await?;
        Ok(("resource restored from a backup", driver.into()))
    }

    /// What is lost is one change of version and the operator's work on it. No other fault or remedy comes in
    /// between, so all that the run knows of the cluster still holds afterwards.
    async fn restore_etcd(&mut self) -> Result<Injected> {
        let snapshot = self.lab.snapshot_etcd()?;
        let version = if self.random.bool() { OLD } else { NEW };
        self.set_version(DEFAULT, version).await?;
        tokio::time::sleep(Duration::from_millis(self.random.u64(500..1500))).await;
        // The pods that the restore itself takes away or brings back are not the operator's doing.
        self.judge_history().await?;
        self.lab.restore_etcd(&snapshot).await?;
        self.monitor = self.lab.monitor().await?;
        Ok(("etcd restored", format!("to before {DEFAULT} was set to {version}")))
    }
}
