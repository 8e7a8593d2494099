//! The images of a resource that names no version. The installation's defaults apply only to what does not run
//! yet, so that a later chart changes no driver unasked.

use gpu_driver_api::{ClusterPolicy, FieldError, NvidiaDriver, Sidecar};
use gpu_driver_model::pod_spec;
use k8s_openapi::api::apps::v1::DaemonSet;

use super::containers::{DRIVER_CONTAINER, GDRCOPY, GDS, VGPU_MANAGER_CONTAINER};
use crate::image::parts;
use crate::{Driver, Fallbacks, Kind, Recipe, Record, Site, image};

/// What a driver has run so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Running<'a> {
    /// Its DaemonSets.
    pub daemon_sets: &'a [&'a DaemonSet],
    /// The driver that it last had everywhere, which outlasts those when its pools are scaled to zero.
    pub last_ready: Option<&'a Recipe>,
}

/// A container that can have a default image: its name, whether it runs with no version named, and that image.
type Defaulted = (&'static str, bool, fn(&Fallbacks) -> &String);

impl Driver {
    /// Checks a ClusterPolicy's driver or, for [`Kind::PolicyVgpuManager`], its vGPU manager. An image that it
    /// does not name is the site's fallback, else the one that it had when it last named none, else the one that
    /// runs, else the site's default.
    pub fn of_policy(
        policy: &ClusterPolicy,
        kind: Kind,
        host_root: &str,
        site: &Site,
        running: Running,
    ) -> Result<Self, FieldError> {
        let spec = &policy.spec;
        let os_tag = spec.driver.as_ref().and_then(|driver| driver.os_tag.as_deref());
        if kind == Kind::PolicyVgpuManager {
            let lacks_version =
                spec.vgpu_manager.as_ref().is_none_or(|it| parts!(kind.path(), it).lack_version());
            let containers: [Defaulted; 1] = [(VGPU_MANAGER_CONTAINER, lacks_version, |it| &it.vgpu_manager)];
            let describe = |images: &_| Self::of_policy_vgpu_manager(policy, host_root, images);
            return Self::with_images(describe, &containers, site, running, os_tag);
        }
        let lacks_version = spec.driver.as_ref().is_none_or(|it| parts!(kind.path(), it).lack_version());
        let containers = containers(lacks_version, &spec.gds, &spec.gdrcopy);
        Self::with_images(
            |images| Self::of_policy_driver(policy, host_root, images),
            &containers,
            site,
            running,
            os_tag,
        )
    }

    /// The same for an NVIDIADriver. The defaults are no vGPU drivers, so those must name a version. So must one
    /// that names no repository: it is more likely unfinished than meant to take every node.
    pub fn of_resource(
        resource: &NvidiaDriver,
        host_root: &str,
        site: &Site,
        running: Running,
    ) -> Result<Self, FieldError> {
        let spec = &resource.spec;
        let has_default =
            Kind::of(resource) == Kind::Gpu && spec.repository.as_ref().is_some_and(|it| !it.is_empty());
        let describe = |images: &Fallbacks| {
            let driver = if has_default { images.driver.clone() } else { String::new() };
            Self::of_nvidia_driver_with(resource, host_root, &Fallbacks { driver, ..images.clone() })
        };
        let containers = containers(parts!("spec", spec).lack_version(), &spec.gds, &spec.gdrcopy);
        Self::with_images(describe, &containers, site, running, spec.os_tag.as_deref())
    }

    fn with_images(
        describe: impl Fn(&Fallbacks) -> Result<Self, FieldError>,
        containers: &[Defaulted],
        site: &Site,
        running: Running,
        os_tag: Option<&str>,
    ) -> Result<Self, FieldError> {
        let chosen = choose(site, running, os_tag);
        let mut driver = describe(&chosen)?;
        for &(container, lacks_version, image) in containers {
            let kept = if lacks_version {
                Some(image(&chosen).clone())
            } else {
                // Taking the version out again is a revert only until it has been rolled out.
                let is_rolled_out = running.last_ready.is_some_and(|it| it.install == driver.recipe.install);
                recorded_image(running.daemon_sets, container).filter(|_| !is_rolled_out)
            };
            driver.default_images.extend(kept.map(|image| (container.to_owned(), image)));
        }
        if containers.iter().any(|(_, lacks_version, _)| *lacks_version)
            && let Ok(fresh) = describe(&choose(site, Running::default(), None))
        {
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

fn containers(lacks_version: bool, gds: &Option<Sidecar>, gdrcopy: &Option<Sidecar>) -> [Defaulted; 3] {
    let sidecar = |given: &Option<Sidecar>| {
        let enabled = given.as_ref().filter(|it| it.enabled == Some(true));
        enabled.is_some_and(|it| parts!("spec", it).lack_version())
    };
    [
        (DRIVER_CONTAINER, lacks_version, |it| &it.driver),
        (GDS.name, sidecar(gds), |it| &it.gds),
        (GDRCOPY.name, sidecar(gdrcopy), |it| &it.gdrcopy),
    ]
}

fn recorded_image(daemon_sets: &[&DaemonSet], container: &str) -> Option<String> {
    daemon_sets.iter().find_map(|set| Record::read(set)?.default_images.remove(container))
}

fn choose(site: &Site, Running { daemon_sets, last_ready }: Running, os_tag: Option<&str>) -> Fallbacks {
    let (fallbacks, defaults) = (&site.fallbacks, &site.default_images);
    let image = |container: &str, fallback: &str, default: &str| {
        if !fallback.is_empty() {
            return fallback.into();
        }
        let running = daemon_sets.iter().find_map(|set| running_image(set, container, os_tag));
        let running = running.or_else(|| {
            let install = &last_ready?.install;
            match container {
                DRIVER_CONTAINER => Some(&*install.image),
                name if name == GDS.name => Some(&*install.gds.as_ref()?.image),
                name if name == GDRCOPY.name => Some(&*install.gdrcopy.as_ref()?.image),
                _ => None,
            }
        });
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
