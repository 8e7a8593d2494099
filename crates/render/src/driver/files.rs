//! The volumes that depend on the spec or the OS, and the ConfigMaps and Secrets behind them.

use gpu_driver_api::FieldError;

use super::recipe::Install;
use crate::pod::Mount;
use crate::{Content, Error, Recipe, Site, fingerprint};

pub(crate) const PROBE_CONFIG_MAP: &str = "nvidia-driver-startup-probe";
pub(crate) const PROBE_SCRIPT_KEY: &str = "startup-probe.sh";
pub(crate) const TRUSTED_CA: &str = "gpu-operator-trusted-ca";
pub(crate) const SUBSCRIPTION_PREFIX: &str = "subscription-config-";
pub(crate) const LIB_MODULES: &str = "lib-modules";
const RHEL_CERTIFICATES: &str = "/etc/pki/ca-trust/extracted/pem";
const LICENCE: (&str, &str) = ("gridd.conf", "/drivers");
const NLS_TOKEN: (&str, &str) = ("client_configuration_token.tok", "/drivers/ClientConfigToken");
const TOPOLOGY: (&str, &str) = ("nvidia-topologyd.conf", "/etc/nvidia");

fn licence_files(install: &Install) -> Vec<(&'static str, &'static str)> {
    [LICENCE].into_iter().chain(install.nls.then_some(NLS_TOKEN)).collect()
}

/// A ConfigMap or Secret that the pod reads.
pub(crate) struct Source<'a> {
    /// The field of the spec that names it.
    field: &'static str,
    pub(crate) is_secret: bool,
    pub(crate) name: &'a str,
    required_keys: Vec<&'static str>,
}

pub(crate) fn sources(install: &Install) -> impl Iterator<Item = Source<'_>> {
    let licence = || licence_files(install).iter().map(|(key, _)| *key).collect();
    let topology = if install.kind.is_policy() { "virtualTopology" } else { "virtualTopologyConfig" };
    let map = |field, name, required_keys| Source { field, is_secret: false, name, required_keys };
    let secret = |field, name, required_keys| Source { field, is_secret: true, name, required_keys };
    let all = [
        map("repoConfig", install.repo_config.as_str(), Vec::new()),
        map("certConfig", &install.cert_config, Vec::new()),
        map("kernelModuleConfig", &install.module_config, Vec::new()),
        map(topology, &install.topology_config, vec![TOPOLOGY.0]),
        map("licensingConfig", &install.licence_config, licence()),
        secret("licensingConfig.secretName", install.licence_secret.as_str(), licence()),
        secret("secretEnv", &install.secret_env, Vec::new()),
    ];
    all.into_iter().filter(|source| !source.name.is_empty())
}

/// The fingerprints of every ConfigMap and Secret that the pod reads. Fails if one, or a key, is missing.
pub(crate) fn contents<'a>(install: &Install, site: &'a Site) -> Result<Vec<&'a str>, Error> {
    let mut fingerprints = Vec::new();
    for Source { field, is_secret, name, required_keys } in sources(install) {
        let (kind, all) =
            if is_secret { ("Secret", &site.secrets) } else { ("ConfigMap", &site.config_maps) };
        let missing = |problem: String| {
            Error::Missing(FieldError::new(format!("{}.{field}", install.kind.path()), problem))
        };
        let content: &Content = all.get(name).ok_or_else(|| {
            missing(format!("{kind} {name:?} does not exist; create it in namespace {}", site.namespace))
        })?;
        if let Some(key) = required_keys.iter().find(|key| !content.keys.iter().any(|has| has == *key)) {
            return Err(missing(format!("{kind} {name:?} has no key {key}; add it")));
        }
        fingerprints.push(content.fingerprint.as_str());
    }
    Ok(fingerprints)
}

impl Recipe {
    /// The names of the ConfigMaps that its pods read.
    pub fn config_maps(&self) -> impl Iterator<Item = &str> {
        sources(&self.install).filter(|source| !source.is_secret).map(|source| source.name)
    }

    /// The names of the Secrets that its pods read.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        sources(&self.install).filter(|source| source.is_secret).map(|source| source.name)
    }

    /// The fingerprint of its `kernelModuleConfig`'s contents, if it has one.
    pub fn parameters<'a>(&self, site: &'a Site) -> Option<&'a str> {
        site.config_maps.get(&self.install.module_config).map(|content| content.fingerprint.as_str())
    }

    /// A fingerprint of it and of its module parameters. New contents of other files make no other driver.
    pub fn identity(&self, site: &Site) -> String {
        fingerprint(&(self, self.parameters(site)))
    }

    /// A fingerprint of what it installs, as far as the spec says.
    pub fn install_identity(&self) -> String {
        fingerprint(&self.install)
    }

    /// A fingerprint of it and of the ConfigMaps and Secrets that it reads. Fails if one is missing.
    pub fn revision(&self, site: &Site) -> Result<String, Error> {
        Ok(fingerprint(&(self, contents(&self.install, site)?)))
    }
}

/// `ubuntu` of `ubuntu24.04`.
fn family(os_tag: &str) -> &str {
    os_tag.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
}

/// The `ID`s in `/etc/os-release` of the systems that use apt, dnf or yum, and zypper.
const DEBIAN_FAMILY: &[&str] = &["debian", "ubuntu", "pop", "linuxmint", "raspbian", "gardenlinux", "deepin"];
const RED_HAT_FAMILY: &[&str] = &[
    "rhel",
    "rhcos",
    "centos",
    "scos",
    "fedora",
    "rocky",
    "almalinux",
    "ol",
    "amzn",
    "azurelinux",
    "mariner",
    "alinux",
    "anolis",
    "openeuler",
    "euleros",
    "hce",
    "tencentos",
    "opencloudos",
    "cloudlinux",
];
const SUSE_FAMILY: &[&str] = &["sles", "sled", "sle", "sl-micro", "suse", "opensuse"];

/// Where an image for `os_tag` looks for package repositories and for certificates.
fn directories(os_tag: &str) -> Option<[&'static str; 2]> {
    let os_tag = os_tag.to_lowercase();
    // A version or a variant may follow the ID, as in `opensuse-leap15.6` and `ubuntu22.04-fips`.
    let is_system =
        |id: &&str| os_tag.strip_prefix(id).is_some_and(|rest| !rest.starts_with(char::is_alphabetic));
    let families = [
        (DEBIAN_FAMILY, ["/etc/apt/sources.list.d", "/usr/local/share/ca-certificates"]),
        (RED_HAT_FAMILY, ["/etc/yum.repos.d", RHEL_CERTIFICATES]),
        (SUSE_FAMILY, ["/etc/zypp/repos.d", "/etc/pki/trust/anchors"]),
        (&["photon"], ["/etc/yum.repos.d", "/etc/ssl/certs"]),
    ];
    families.into_iter().find(|(ids, _)| ids.iter().any(is_system)).map(|(_, directories)| directories)
}

/// The files that the spec asks for, in an image for `os_tag`.
pub(crate) fn of_spec(install: &Install, os_tag: &str, site: &Site) -> Result<Vec<Mount>, Error> {
    let mut all = Vec::new();
    let directories = directories(os_tag);
    for (field, volume, name, directory) in [
        ("repoConfig", "repo-config", &install.repo_config, directories.map(|[repos, _]| repos)),
        (
            "certConfig",
            "cert-config",
            &install.cert_config,
            directories.map(|[_, certificates]| certificates),
        ),
        ("kernelModuleConfig", "kernel-module-config", &install.module_config, Some("/drivers")),
    ] {
        let Some(content) = site.config_maps.get(name) else { continue };
        let directory = directory.ok_or_else(|| {
                let problem = format!("it is not known where an image for {os_tag:?} keeps these files; set osTag to a supported OS, or remove this");
                FieldError::new(format!("{}.{field}", install.kind.path()), problem)
            })?;
        let files: Vec<_> = content.keys.iter().map(|key| (key.as_str(), directory)).collect();
        all.extend(one_by_one(Mount::config_map, volume, name, &files));
    }
    all.extend(one_by_one(
        Mount::secret,
        "licensing-config",
        &install.licence_secret,
        &licence_files(install),
    ));
    all.extend(one_by_one(
        Mount::config_map,
        "licensing-config",
        &install.licence_config,
        &licence_files(install),
    ));
    all.extend(one_by_one(Mount::config_map, "topology-config", &install.topology_config, &[TOPOLOGY]));
    Ok(all)
}

/// What an image for `os_tag` needs from the host.
pub(crate) fn of_host(install: &Install, os_tag: &str, site: &Site) -> Vec<Mount> {
    let entitled_otherwise = site.openshift.is_some() || site.cri_o || !install.repo_config.is_empty();
    let subscription: &[_] = match family(os_tag) {
        "sles" | "sl-micro" if install.precompiled => {
            return vec![
                Mount::host(LIB_MODULES, "/lib/modules").required().at("/run/host/lib/modules").read_only(),
            ];
        }
        "sles" | "sl-micro" => &[
            ("/etc/SUSEConnect", "FileOrCreate", "/etc/SUSEConnect"),
            ("/etc/zypp/credentials.d", "Directory", "/etc/zypp/credentials.d"),
        ],
        "rhel" if !install.precompiled && !entitled_otherwise => &[
            ("/etc/pki/entitlement", "Directory", "/run/secrets/etc-pki-entitlement"),
            ("/etc/yum.repos.d/redhat.repo", "File", "/run/secrets/redhat.repo"),
            ("/etc/rhsm", "Directory", "/run/secrets/rhsm"),
        ],
        _ => &[],
    };
    let mount = |(index, &(source, kind, path))| {
        Mount::host(&format!("{SUBSCRIPTION_PREFIX}{index}"), source).of_type(kind).at(path).read_only()
    };
    subscription.iter().enumerate().map(mount).collect()
}

/// The certificates that OpenShift's proxy needs.
pub(crate) fn trusted_ca() -> Mount {
    Mount::config_map(TRUSTED_CA, TRUSTED_CA, RHEL_CERTIFICATES)
        .only(&[("ca-bundle.crt", "tls-ca-bundle.pem")])
        .read_only()
}

/// Mounts each key of a ConfigMap or Secret by itself, so that the directory's other files stay.
fn one_by_one(
    new: fn(&str, &str, &str) -> Mount,
    volume: &str,
    source: &str,
    files: &[(&str, &str)],
) -> Vec<Mount> {
    let keys: Vec<_> = files.iter().map(|&(key, _)| (key, key)).collect();
    let mount = |(key, directory): &(&str, &str)| {
        new(volume, source, &format!("{directory}/{key}")).only(&keys).sub_path(key).read_only()
    };
    files.iter().filter(|_| !source.is_empty()).map(mount).collect()
}
