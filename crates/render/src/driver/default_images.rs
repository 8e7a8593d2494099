//! The images of a ClusterPolicy that names none. The installation's defaults apply only to what does not run
//! yet, so that a later chart changes no driver unasked.

use gpu_driver_api::{ClusterPolicy, FieldError, Sidecar};
use gpu_driver_model::pod_spec;
use k8s_openapi::api::apps::v1::DaemonSet;

use super::containers::{DRIVER_CONTAINER, GDRCOPY, GDS, VGPU_MANAGER_CONTAINER};
use crate::image::parts;
use crate::{Driver, Fallbacks, Kind, Record, Site, image};

impl Driver {
    /// Checks a ClusterPolicy's driver or, for [`Kind::PolicyVgpuManager`], its vGPU manager. An image that it
    /// does not name is the site's fallback, else the one that it had when it last named none, else the one in its
    /// DaemonSets, else the site's default.
    pub fn of_policy(
        policy: &ClusterPolicy,
        kind: Kind,
        host_root: &str,
        site: &Site,
        daemon_sets: &[&DaemonSet],
    ) -> Result<Self, FieldError> {
        let describe = |images: &Fallbacks| match kind {
            Kind::PolicyVgpuManager => Self::of_policy_vgpu_manager(policy, host_root, images),
            _ => Self::of_policy_driver(policy, host_root, images),
        };
        let os_tag = policy.spec.driver.as_ref().and_then(|driver| driver.os_tag.as_deref());
        let chosen = choose(site, daemon_sets, os_tag);
        let mut driver = describe(&chosen)?;
        for (container, lacks_version, chosen) in containers(policy, kind, &chosen) {
            let kept =
                if lacks_version { Some(chosen.clone()) } else { recorded_image(daemon_sets, container) };
            driver.default_images.extend(kept.map(|image| (container.to_owned(), image)));
        }
        if let Ok(fresh) = describe(&choose(site, &[], None)) {
            driver.note_kept_images(&fresh);
        }
        Ok(driver)
    }

    /// Says where it differs from what a first install would get.
    fn note_kept_images(&mut self, fresh: &Self) {
        for ((path, kept), (_, default)) in self.images().into_iter().zip(fresh.images()) {
            if kept != default {
                self.not_acted_on.push(format!(
                    "{path} names no version, so {kept} stays although the default is now {default}; set {path}.version to change it"
                ));
            }
        }
    }

    fn images(&self) -> [(&'static str, String); 3] {
        let install = &self.recipe.install;
        let [gds, gdrcopy] =
            [&install.gds, &install.gdrcopy].map(|module| module.clone().unwrap_or_default().image);
        [(install.kind.path(), install.image.clone()), ("spec.gds", gds), ("spec.gdrcopy", gdrcopy)]
    }
}

/// The containers that can have a default image: each with whether it runs with no version named, and that image.
fn containers<'a>(
    policy: &ClusterPolicy,
    kind: Kind,
    images: &'a Fallbacks,
) -> Vec<(&'static str, bool, &'a String)> {
    let spec = &policy.spec;
    if kind == Kind::PolicyVgpuManager {
        let manager = spec.vgpu_manager.as_ref().is_none_or(|it| parts!(kind.path(), it).lack_version());
        return vec![(VGPU_MANAGER_CONTAINER, manager, &images.vgpu_manager)];
    }
    let driver = spec.driver.as_ref().is_none_or(|it| parts!(kind.path(), it).lack_version());
    let sidecar = |given: &Option<Sidecar>| {
        let enabled = given.as_ref().filter(|it| it.enabled == Some(true));
        enabled.is_some_and(|it| parts!(kind.path(), it).lack_version())
    };
    vec![
        (DRIVER_CONTAINER, driver, &images.driver),
        (GDS.name, sidecar(&spec.gds), &images.gds),
        (GDRCOPY.name, sidecar(&spec.gdrcopy), &images.gdrcopy),
    ]
}

fn recorded_image(daemon_sets: &[&DaemonSet], container: &str) -> Option<String> {
    daemon_sets.iter().find_map(|set| Record::read(set)?.default_images.remove(container))
}

fn choose(site: &Site, daemon_sets: &[&DaemonSet], os_tag: Option<&str>) -> Fallbacks {
    let (fallbacks, defaults) = (&site.fallbacks, &site.default_images);
    let image = |container: &str, fallback: &str, default: &str| {
        if !fallback.is_empty() {
            return fallback.into();
        }
        let running = daemon_sets.iter().find_map(|set| running_image(set, container, os_tag));
        // What runs may come from a version that has since been taken out of the spec again.
        recorded_image(daemon_sets, container).unwrap_or_else(|| running.unwrap_or(default).to_owned())
    };
    Fallbacks {
        driver: image(DRIVER_CONTAINER, &fallbacks.driver, &defaults.driver),
        gds: image(GDS.name, &fallbacks.gds, &defaults.gds),
        gdrcopy: image(GDRCOPY.name, &fallbacks.gdrcopy, &defaults.gdrcopy),
        vgpu_manager: image(VGPU_MANAGER_CONTAINER, &fallbacks.vgpu_manager, &defaults.vgpu_manager),
        ..Fallbacks::default()
    }
}

/// A container's image, less the kernel and the OS that were appended for its pool.
fn running_image<'a>(set: &'a DaemonSet, container: &str, os_tag: Option<&str>) -> Option<&'a str> {
    let whole = pod_spec(set)?.containers.iter().find(|each| each.name == container)?.image.as_deref()?;
    if image::is_pinned(whole) {
        return Some(whole);
    }
    let pool = Record::of(set).pool;
    let kernel = pool.kernel.as_ref().map(|kernel| format!("-{kernel}")).unwrap_or_default();
    let mut suffixes = os_tag.into_iter().chain([pool.os_tag.as_str()]).map(|os| format!("{kernel}-{os}"));
    suffixes.find_map(|suffix| whole.strip_suffix(&suffix)).or_else(|| {
        // The OS tag that it was made with is not known. A version seldom has a hyphen.
        let tag = whole.rfind(':')?;
        Some(whole[tag..].find('-').map_or(whole, |hyphen| &whole[..tag + hyphen]))
    })
}
