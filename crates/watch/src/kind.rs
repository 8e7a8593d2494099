use kube::api::ApiResource;
use kube::core::GroupVersionKind;

/// The collection with this plural name, as far as its URL goes. The core group is empty.
pub fn api_resource(group: &str, version: &str, plural: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, plural), plural)
}
