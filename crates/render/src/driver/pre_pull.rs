//! Pods that only pull a DaemonSet's images onto a node.

use gpu_driver_api::keys;
use gpu_driver_model::pod_spec;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{
    Capabilities, Container, EnvVar, Pod, PodSpec, SecurityContext, Toleration,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::fingerprint;
use crate::lists::without_repeats;
use crate::pod::NO_DEVICES;

/// The pods that pull the images of one DaemonSet.
#[derive(Clone, Copy, Debug)]
pub struct PrePull<'a>(pub &'a DaemonSet);

impl PrePull<'_> {
    fn images(&self) -> Vec<(Option<String>, Option<String>)> {
        let containers = pod_spec(self.0)
            .into_iter()
            .flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
        without_repeats(containers.map(|it| (it.image.clone(), it.image_pull_policy.clone())))
    }

    /// The value of their [`keys::PRE_PULL`] label. It changes with the images and the pull secrets.
    pub fn id(&self) -> String {
        fingerprint(&(self.images(), pod_spec(self.0).map(|spec| &spec.image_pull_secrets)))
    }

    /// The pod for one node. It has no privileges, and it does not matter whether its command exists.
    pub fn pod(&self, node: &str) -> Pod {
        let driver = pod_spec(self.0);
        let container = |(index, (image, image_pull_policy))| Container {
            name: format!("pull-{index}"),
            image,
            image_pull_policy,
            command: Some(vec!["true".into()]),
            env: Some(vec![EnvVar {
                name: NO_DEVICES.0.into(),
                value: Some(NO_DEVICES.1.into()),
                value_from: None,
            }]),
            security_context: Some(SecurityContext {
                allow_privilege_escalation: Some(false),
                capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
                ..SecurityContext::default()
            }),
            ..Container::default()
        };
        let owners = self.0.metadata.owner_references.iter().flatten();
        Pod {
            metadata: ObjectMeta {
                name: Some(format!("nvidia-driver-pre-pull-{}", fingerprint(&(node, self.id())))),
                namespace: self.0.metadata.namespace.clone(),
                labels: Some([(keys::PRE_PULL.into(), self.id())].into()),
                owner_references: Some(
                    owners
                        .map(|owner| OwnerReference { block_owner_deletion: None, ..owner.clone() })
                        .collect(),
                ),
                ..ObjectMeta::default()
            },
            spec: Some(PodSpec {
                node_name: Some(node.into()),
                containers: self.images().into_iter().enumerate().map(container).collect(),
                restart_policy: Some("Never".into()),
                service_account_name: driver.and_then(|spec| spec.service_account_name.clone()),
                automount_service_account_token: Some(false),
                image_pull_secrets: driver.and_then(|spec| spec.image_pull_secrets.clone()),
                tolerations: Some(vec![Toleration {
                    operator: Some("Exists".into()),
                    ..Toleration::default()
                }]),
                termination_grace_period_seconds: Some(0),
                ..PodSpec::default()
            }),
            status: None,
        }
    }
}
