//! The three custom resources, read so that one bad object cannot fail a list.

use std::fmt;

use gpu_driver_api::{FieldError, Status, components};
use gpu_driver_model::Named;
use gpu_driver_model::json::bring_dates_into_range;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use serde_path_to_error::Segment;

use super::at_risk::fields_at_risk;
use super::object::remove_field;

/// The condition that says whether the operator manages a resource's components. It is read back.
pub(crate) const MANAGED_CONDITION: &str = "ComponentsManaged";

/// One of the three kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ResourceKind {
    /// NVIDIADriver
    NvidiaDriver,
    /// ClusterPolicy
    ClusterPolicy,
    /// GPUCluster
    GpuCluster,
}

impl ResourceKind {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::NvidiaDriver, Self::ClusterPolicy, Self::GpuCluster];

    /// Its group, version and names.
    pub fn api(self) -> kube::core::ApiResource {
        match self {
            Self::NvidiaDriver => kube::core::ApiResource::erase::<gpu_driver_api::NvidiaDriver>(&()),
            Self::ClusterPolicy => kube::core::ApiResource::erase::<gpu_driver_api::ClusterPolicy>(&()),
            Self::GpuCluster => kube::core::ApiResource::erase::<gpu_driver_api::GpuCluster>(&()),
        }
    }

    /// Builds requests for its objects.
    pub fn requests(self) -> kube::core::Request {
        kube::core::Request::new(<kube::core::DynamicObject as kube::Resource>::url_path(&self.api(), None))
    }

    /// The name of its CRD.
    pub const fn crd_name(self) -> &'static str {
        match self {
            Self::NvidiaDriver => "nvidiadrivers.nvidia.com",
            Self::ClusterPolicy => "clusterpolicies.nvidia.com",
            Self::GpuCluster => "gpuclusters.nvidia.com",
        }
    }
}

/// Names one resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceId {
    /// Its kind.
    pub kind: ResourceKind,
    /// Its name.
    pub name: String,
}

/// An NVIDIADriver is known by its name, the others by kind and name.
impl ResourceId {
    /// As an argument of kubectl. It names the group, since Kyverno has a kind ClusterPolicy too.
    pub fn for_kubectl(&self) -> String {
        format!("{}/{}", self.kind.crd_name(), self.name)
    }
}

impl fmt::Display for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            ResourceKind::NvidiaDriver => f.write_str(&self.name),
            ResourceKind::ClusterPolicy => write!(f, "clusterpolicy/{}", self.name),
            ResourceKind::GpuCluster => write!(f, "gpucluster/{}", self.name),
        }
    }
}

/// A custom resource, with whatever could be read of it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resource<T> {
    /// The object, without its status and without any field that could not be read.
    pub object: T,
    /// Its status, if it has one that can be read.
    pub status: Option<Status>,
    /// The first field that could not be read.
    pub unreadable: Option<FieldError>,
    /// Every field that could not be read.
    pub(crate) all_unreadable: Vec<FieldError>,
    /// The fields that it sets, and NVIDIA's CRD would drop.
    pub(super) fields_at_risk: Vec<String>,
}

impl<T> Resource<T> {
    /// Whether its components are managed, going by its status. A release that deployed drivers only has left
    /// conditions with a generation, which NVIDIA's operator does not set. After a downgrade to such a release,
    /// the components that it `has_deployed` show that they were asked for.
    pub(crate) fn manages_components(&self, has_deployed: bool) -> bool {
        let mut conditions = self
            .status
            .iter()
            .flat_map(|status| &status.conditions)
            .filter(|it| ["Ready", "Error"].contains(&&*it.type_));
        self.says_it_manages()
            .unwrap_or_else(|| has_deployed || conditions.all(|it| it.observed_generation.is_none()))
    }

    /// What the condition says, if its status has that.
    pub(crate) fn says_it_manages(&self) -> Option<bool> {
        let condition = self.status.as_ref()?.conditions.iter().find(|it| it.type_ == MANAGED_CONDITION)?;
        Some(condition.status == "True")
    }

    /// The first unreadable field that bears on drivers. A component's settings do not.
    pub(crate) fn unreadable_for_driver(&self) -> Option<&FieldError> {
        let is_of_component = |section| {
            ["cdi", "mig"].contains(&section) || components::ALL.iter().any(|it| it.spec_key == Some(section))
        };
        self.all_unreadable
            .iter()
            .find(|error| !error.field.split(['.', '[']).nth(1).is_some_and(is_of_component))
    }
}

impl<T: kube::Resource> Resource<T> {
    pub(crate) fn meta(&self) -> &ObjectMeta {
        self.object.meta()
    }

    /// Whether two copies differ only in what no decision rests on: counts and conditions in status.
    pub(crate) fn same_intent(&self, other: &Self) -> bool {
        let (one, two) = (self.meta(), other.meta());
        let rollout = |resource: &Self| resource.status.as_ref().and_then(|status| status.rollout.clone());
        one.generation.is_some()
            && (&one.uid, one.generation, &one.deletion_timestamp, &one.annotations)
                == (&two.uid, two.generation, &two.deletion_timestamp, &two.annotations)
            && (one.deletion_timestamp.is_none() || one.finalizers == two.finalizers)
            && rollout(self) == rollout(other)
            && (&self.fields_at_risk, self.vanished_fields())
                == (&other.fields_at_risk, other.vanished_fields())
            && self.says_it_manages() == other.says_it_manages()
            && [true, false].iter().all(|it| self.manages_components(*it) == other.manages_components(*it))
    }
}

impl<T: kube::Resource> Named for Resource<T> {
    fn key(&self) -> (&str, &str) {
        ("", self.meta().name.as_deref().unwrap_or_default())
    }

    fn resource_version(&self) -> &str {
        self.meta().resource_version.as_deref().unwrap_or_default()
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Resource<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut object = Value::deserialize(deserializer)?;
        bring_dates_into_range(&mut object);
        let Value::Object(mut members) = object else { return Err(D::Error::custom("expected an object")) };
        let status = members.remove("status").and_then(|status| serde_json::from_value(status).ok());
        members.entry("spec").or_insert(json!({}));
        members.get_mut("metadata").and_then(Value::as_object_mut).map(|meta| meta.remove("managedFields"));
        let (mut value, mut all_unreadable) = (Value::Object(members), Vec::new());
        let fields_at_risk = fields_at_risk(&value);
        // Drops one unreadable field at a time, until the rest can be read.
        loop {
            let error = match serde_path_to_error::deserialize(&value) {
                Ok(object) => {
                    return Ok(Self {
                        object,
                        status,
                        unreadable: all_unreadable.first().cloned(),
                        all_unreadable,
                        fields_at_risk,
                    });
                }
                Err(error) => error,
            };
            let problem = format!("{}; correct the value", error.inner());
            all_unreadable.push(FieldError::new(error.path().to_string(), problem));
            let keys = error.path().iter().map_while(|segment| {
                if let Segment::Map { key } = segment { Some(key.as_str()) } else { None }
            });
            if remove_field(&mut value, &keys.collect::<Vec<_>>()).is_none() {
                return Err(D::Error::custom(error));
            }
            value.as_object_mut().map(|members| members.entry("spec").or_insert(json!({})));
        }
    }
}
