//! What the driver pod of one pool is made from, and its fingerprints.

use gpu_driver_api::FieldError;
use gpu_driver_placement::Pool;
use serde_json::json;

use super::files;
use super::recipe::{Install, PodOnly};
use crate::pod::Mount;
use crate::{Error, Proxy, Recipe, Site, fingerprint, image};

/// A recipe, resolved for one pool at one site.
pub(crate) struct Blueprint<'a> {
    pub(crate) install: &'a Install,
    pub(crate) pod: &'a PodOnly,
    pub(crate) site: &'a Site,
    pub(crate) os_tag: &'a str,
    pub(crate) image: String,
    pub(crate) optional: Vec<Mount>,
    pub(crate) toolkit: Option<Toolkit<'a>>,
    /// OpenShift's version and proxy, where the pod is told of them.
    pub(crate) openshift: Option<(&'a str, &'a Proxy)>,
    /// Changes when the modules must be installed anew.
    pub(crate) install_fingerprint: String,
    /// Changes with the contents of the ConfigMaps and Secrets.
    pub(crate) contents_fingerprint: String,
    /// Changes when the pod must be replaced.
    pub(crate) workload_fingerprint: String,
    /// The same, but not with the keys or values of a ConfigMap or Secret. `None` if the pod reads none.
    pub(crate) settings_fingerprint: Option<String>,
}

pub(crate) struct Toolkit<'a> {
    pub(crate) rhcos: &'a str,
    /// `None` if the Driver Toolkit has no image for this build.
    pub(crate) image: Option<&'a str>,
}

impl<'a> Blueprint<'a> {
    pub(crate) fn new(recipe: &'a Recipe, pool: &'a Pool, site: &'a Site) -> Result<Self, Error> {
        let Recipe { install, pod } = recipe;
        let path = install.kind.path();
        let contents_fingerprint = fingerprint(&files::contents(install, site)?);
        let os_tag = if install.os_tag.is_empty() { &pool.os_tag } else { &install.os_tag };
        let image = image::with_suffix(
            &install.image,
            &pool.kernel.iter().chain([os_tag]).cloned().collect::<Vec<_>>().join("-"),
        );
        if !image::is_reference(&image) || (os_tag.is_empty() && !recipe.suits_any_os()) {
            return Err(FieldError::new(
                format!("{path}.osTag"),
                format!("the nodes' OS and kernel make the invalid image {image:?}; set osTag"),
            )
            .into());
        }
        if pod.manager_image.is_empty() && site.manager_image.is_empty() {
            return Err(FieldError::new(
                format!("{path}.manager.image"),
                "is missing; set it, or DRIVER_MANAGER_IMAGE on the operator",
            )
            .into());
        }
        let toolkit =
            site.openshift.as_ref().zip(pool.rhcos.as_deref()).filter(|_| recipe.uses_toolkit(site));
        let toolkit = toolkit.map(|(openshift, rhcos)| Toolkit {
            rhcos,
            image: openshift.toolkit_images.get(rhcos).map(String::as_str),
        });
        let told = toolkit.is_some() || recipe.is_always_told_of_openshift();
        let openshift = site
            .openshift
            .as_ref()
            .filter(|_| told)
            .map(|openshift| (openshift.version.as_str(), &openshift.proxy));

        // Fingerprints come from what was asked for, not from the rendered pod, so that a release
        // which renders differently restarts nothing.
        let mut optional = files::of_spec(install, os_tag, site)?;
        let mut unordered =
            Install { image: image.clone(), os_tag: String::new(), no_toolkit: false, ..install.clone() };
        for env in [
            Some(&mut unordered.env),
            unordered.gds.as_mut().map(|gds| &mut gds.env),
            unordered.gdrcopy.as_mut().map(|gdrcopy| &mut gdrcopy.env),
        ] {
            env.into_iter().for_each(|env| env.sort_by(|one, other| one.name.cmp(&other.name)));
        }
        let mut installed = json!({
            "install": unordered,
            "kernel": pool.kernel,
            "moduleSuffix": (install.gds.is_some() || install.gdrcopy.is_some()).then_some(os_tag),
            "toolkit": toolkit.as_ref().map(|toolkit| (toolkit.rhcos, toolkit.image)),
            "openshift": openshift,
        });
        let reads_contents = files::sources(install).next().is_some();
        let settings_fingerprint = reads_contents.then(|| fingerprint(&(&installed, pod)));
        installed["files"] = optional.iter().map(|mount| mount.place.mount_path.as_str()).collect();
        let install_fingerprint = fingerprint(&installed);
        let workload_fingerprint = fingerprint(&(&install_fingerprint, &contents_fingerprint, pod));
        optional.extend(files::of_host(install, os_tag, site));
        Ok(Self {
            install,
            pod,
            site,
            os_tag,
            image,
            optional,
            toolkit,
            openshift,
            install_fingerprint,
            contents_fingerprint,
            workload_fingerprint,
            settings_fingerprint,
        })
    }
}
