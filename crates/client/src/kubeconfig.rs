//! Finding and merging kubeconfig files, and choosing a context, by kubectl's rules.

use std::path::{Path, PathBuf};

use http::Uri;
use kube::Config;
use kube::config::{AuthInfo, Cluster, ExecAuthCluster, Kubeconfig};

use crate::proxy::Proxy;
use crate::{Error, tls};

/// The cluster to talk to, and how.
pub(crate) struct Target {
    pub(crate) config: Config,
    pub(crate) proxy: Option<Proxy>,
    /// The kubeconfig files that were read.
    pub(crate) files: Vec<PathBuf>,
}

pub(crate) fn load(named: Option<&Path>, context: Option<&str>) -> Result<Target, Error> {
    let candidates = named.map_or_else(usual_files, |file| vec![file.into()]);
    let files: Vec<_> = candidates.iter().filter(|path| named.is_some() || path.exists()).cloned().collect();
    let kubeconfig = merge(&files)?;
    let context = context.filter(|name| !name.is_empty());
    if let Some(name) = context.or(kubeconfig.current_context.as_deref()) {
        return target(&kubeconfig, name, files);
    }

    let names: Vec<_> = candidates.iter().map(|path| path.display().to_string()).collect();
    let lack = match (names.is_empty(), files.is_empty()) {
        (true, _) => "no kubeconfig is given".to_owned(),
        (false, true) => format!("there is no file {}", names.join(" or ")),
        (false, false) => format!("no current-context is set in {}", names.join(" or ")),
    };
    if named.is_some() {
        return Err(Error::NoCluster(lack));
    }
    let config = Config::incluster().map_err(|error| {
        Error::NoCluster(format!("{lack}, and this is not a pod with a ServiceAccount ({error})"))
    })?;
    // A pod's proxy variables are meant for the internet, and no proxy outside can reach a Service.
    Ok(Target { config, proxy: None, files })
}

fn usual_files() -> Vec<PathBuf> {
    match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect(),
        None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    }
}

/// The first file to set something wins.
fn merge(files: &[PathBuf]) -> Result<Kubeconfig, Error> {
    let mut merged = Kubeconfig::default();
    for path in files {
        let unreadable = |error: kube::config::KubeconfigError| {
            // The lines after the first quote the file, and with it perhaps a key.
            let problem = error.to_string().lines().next().unwrap_or_default().to_owned();
            Error::File { path: path.clone(), problem }
        };
        let mut file = Kubeconfig::read_from(path).map_err(unreadable)?;
        // kubectl writes these empty when they are unset.
        for field in [&mut file.current_context, &mut file.kind, &mut file.api_version] {
            field.take_if(|text| text.is_empty());
        }
        merged = merged.merge(file).map_err(unreadable)?;
    }
    Ok(merged)
}

/// kube's own loader fails on a `NO_PROXY` that Go takes, such as one that ends in a comma.
fn target(kubeconfig: &Kubeconfig, name: &str, files: Vec<PathBuf>) -> Result<Target, Error> {
    let context = kubeconfig.contexts.iter().find(|context| context.name == name);
    let context = context.and_then(|named| named.context.as_ref()).ok_or_else(|| {
        Error::NoCluster(format!("there is no context {name:?}; `kubectl config get-contexts` lists them"))
    })?;
    let cluster = kubeconfig.clusters.iter().find(|cluster| cluster.name == context.cluster);
    let mut cluster = cluster.and_then(|named| named.cluster.clone()).ok_or_else(|| {
        Error::NoCluster(format!(
            "context {name:?} names cluster {:?}, which is not defined",
            context.cluster
        ))
    })?;
    let user = kubeconfig.auth_infos.iter().find(|user| Some(&user.name) == context.user.as_ref());
    let mut user = user.and_then(|named| named.auth_info.clone()).unwrap_or_default();
    forget_empty_fields(&mut cluster, &mut user);

    let mut config = Config::new(server_url(&cluster, &user)?);
    let authority = tls::read_pem(
        "certificate-authority",
        cluster.certificate_authority_data.as_deref(),
        cluster.certificate_authority.as_deref(),
    )?;
    config.root_cert = authority.map(|pem| tls::roots("certificate-authority", &pem)).transpose()?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or(false);
    config.tls_server_name.clone_from(&cluster.tls_server_name);
    if let Some(namespace) = context.namespace.clone().filter(|namespace| !namespace.is_empty()) {
        config.default_namespace = namespace;
    }
    if let Some(exec) = user.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster =
            Some(ExecAuthCluster::try_from(&cluster).map_err(Error::in_field("provideClusterInfo"))?);
    }
    config.auth_info = user;

    let proxy = match &cluster.proxy_url {
        Some(url) => Some(Proxy::parse("proxy-url", url)?),
        None => Proxy::from_environment(&config.cluster_url)?,
    };
    Ok(Target { config, proxy, files })
}

/// To kubectl, an empty field is an absent one.
fn forget_empty_fields(cluster: &mut Cluster, user: &mut AuthInfo) {
    let texts = [
        &mut cluster.certificate_authority_data,
        &mut cluster.proxy_url,
        &mut cluster.tls_server_name,
        &mut user.client_certificate_data,
        &mut user.impersonate,
        &mut user.impersonate_uid,
        &mut user.username,
    ];
    for text in texts {
        text.take_if(|text| text.is_empty());
    }
    let paths = [
        &mut cluster.certificate_authority,
        &mut user.client_certificate,
        &mut user.client_key,
        &mut user.token_file,
    ];
    for path in paths {
        // kube has already put the kubeconfig's folder before it.
        path.take_if(|path| path.is_empty() || path.ends_with(std::path::MAIN_SEPARATOR));
    }
}

/// A bare `host:port` is reached with TLS if anything about TLS is set.
fn server_url(cluster: &Cluster, user: &AuthInfo) -> Result<Uri, Error> {
    let server = cluster.server.as_deref().unwrap_or_default();
    let certificates = [
        &cluster.certificate_authority,
        &cluster.certificate_authority_data,
        &user.client_certificate,
        &user.client_certificate_data,
    ];
    let uses_tls =
        certificates.iter().any(|field| field.is_some()) || cluster.insecure_skip_tls_verify == Some(true);
    let scheme = match (server.contains("://"), uses_tls) {
        (true, _) => "",
        (false, true) => "https://",
        (false, false) => "http://",
    };
    format!("{scheme}{server}")
        .parse()
        .map_err(|_| Error::setting("server", format!("{server:?} is not a URL such as https://host:6443")))
}
