//! Restores: of all of etcd from a snapshot, and of one resource by a backup tool.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Lab;

/// The kinds that a driver resource may own.
const DEPENDENT_KINDS: [&str; 10] = [
    "DaemonSet",
    "Pod",
    "ConfigMap",
    "Secret",
    "Service",
    "ServiceAccount",
    "Role",
    "RoleBinding",
    "ClusterRole",
    "ClusterRoleBinding",
];

/// etcd's data at one moment, from [`Lab::snapshot_etcd`].
pub struct Snapshot(TempDir);

/// What the objects of a restored resource say about their owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnerReferences {
    /// Nothing.
    Stripped,
    /// They name the old UID. Garbage collection would delete them at once, so the controllers are
    /// left stopped until [`Lab::start_controllers`].
    Stale,
}

impl Lab {
    /// Takes a snapshot of everything that the cluster stores.
    pub fn snapshot_etcd(&self) -> Result<Snapshot> {
        let (plane, folder) = (&self.cluster.plane, tempfile::tempdir_in(self.folder())?);
        plane.etcd.copy_data_to(&plane.sandbox, folder.path())?;
        Ok(Snapshot(folder))
    }

    /// Takes the cluster back to `snapshot`, resource versions included, and returns once it serves again.
    ///
    /// The control plane restarts and the kubelets list their pods anew. Operators go on running and are told
    /// nothing. The nodes' kernels stay as they are. A [`Monitor`](crate::Monitor) does not survive this.
    pub async fn restore_etcd(&self, snapshot: &Snapshot) -> Result<()> {
        let plane = &self.cluster.plane;
        self.kubelet.pause();
        plane.stop_controllers().await;
        plane.stop_api_server().await?;
        plane.etcd.start_from(&plane.sandbox, snapshot.0.path()).await?;
        plane.start_api_server().await?;
        self.kubelet.list_again();
        plane.start_controllers()
    }

    /// Replaces a cluster-scoped resource with its copy from a backup, and returns that: it has a new UID and
    /// no status, and keeps its spec, labels, annotations and finalizers. What it owned keeps running.
    ///
    /// Kill or freeze the operator first. A real restore does not show it the deletion in between.
    pub async fn restore_from_backup(
        &self,
        kind: &str,
        name: &str,
        owners: OwnerReferences,
    ) -> Result<Value> {
        let original = self.get(kind, name).await?;
        match owners {
            OwnerReferences::Stripped => self.strip_references_to(&original["metadata"]["uid"]).await?,
            OwnerReferences::Stale => self.stop_controllers().await,
        }
        self.delete(kind, name).await?;
        self.eventually(&format!("{kind} {name} is gone"), || async {
            if self.find(kind, name).await?.is_some() {
                self.patch(kind, name, json!({"metadata": {"finalizers": null}})).await?;
            }
            ensure!(self.find(kind, name).await?.is_none(), "it is still there");
            Ok(())
        })
        .await?;

        let metadata = &original["metadata"];
        self.create(json!({
            "apiVersion": original["apiVersion"], "kind": kind, "spec": original["spec"],
            "metadata": {
                "name": name, "labels": metadata["labels"], "annotations": metadata["annotations"],
                "finalizers": metadata["finalizers"],
            },
        }))
        .await
    }

    async fn strip_references_to(&self, uid: &Value) -> Result<()> {
        for kind in DEPENDENT_KINDS {
            for object in self.list(kind, "").await? {
                let metadata = &object["metadata"];
                let references = metadata["ownerReferences"].as_array().into_iter().flatten();
                let (stripped, kept): (Vec<_>, Vec<_>) = references.partition(|owner| owner["uid"] == *uid);
                if !stripped.is_empty() {
                    let text = |field: &str| metadata[field].as_str().unwrap_or_default();
                    let name = format!("{}/{}", text("namespace"), text("name"));
                    self.patch(kind, &name, json!({"metadata": {"ownerReferences": kept}})).await?;
                }
            }
        }
        Ok(())
    }
}
