//! Whom to trust, and which certificate to show.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Config;
use kube::client::ConfigExt;
use kube::config::AuthInfo;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use secrecy::ExposeSecret;

use crate::Error;

/// The contents of a field that is given as base64 in `<field>-data`, or as a file.
pub(crate) fn read_pem(
    field: &str,
    data: Option<&str>,
    file: Option<&str>,
) -> Result<Option<Vec<u8>>, Error> {
    if let Some(data) = data.filter(|data| !data.is_empty()) {
        let unwrapped: String = data.split_whitespace().collect();
        return BASE64_STANDARD
            .decode(unwrapped)
            .map(Some)
            .map_err(Error::in_field(&format!("{field}-data")));
    }
    let read = |path| std::fs::read(path).map_err(|error| Error::setting(field, format!("{path}: {error}")));
    file.filter(|path| !path.is_empty()).map(read).transpose()
}

/// Certificates to trust, as [`Config::root_cert`] holds them.
pub(crate) fn roots(field: &str, pem: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
    Ok(certificates(field, pem)?.iter().map(|certificate| certificate.to_vec()).collect())
}

fn certificates(field: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all: Vec<_> =
        CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(Error::in_field(field))?;
    if all.is_empty() {
        return Err(Error::setting(field, "it holds no PEM certificate"));
    }
    Ok(all)
}

pub(crate) fn for_cluster(config: &Config) -> Result<ClientConfig, Error> {
    let mut config = config.clone();
    // Nothing is verified then, and the system may have no certificates to load.
    if config.accept_invalid_certs {
        config.root_cert.get_or_insert_default();
    }
    let user = std::mem::take(&mut config.auth_info);
    config.auth_info.exec.clone_from(&user.exec);
    let mut tls = config.rustls_client_config().map_err(Error::in_field("TLS"))?;
    if let Some(identity) = identity(&user, &tls)? {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    Ok(tls)
}

/// The certificate is sent unparsed: rustls cannot read the version 1 that `openssl x509 -req` long made.
fn identity(user: &AuthInfo, tls: &ClientConfig) -> Result<Option<CertifiedKey>, Error> {
    let (data, file) = (user.client_certificate_data.as_deref(), user.client_certificate.as_deref());
    let Some(chain) = read_pem("client-certificate", data, file)? else { return Ok(None) };
    let data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    let key = read_pem("client-key", data, user.client_key.as_deref())?
        .ok_or_else(|| Error::setting("client-key", "it must be set along with client-certificate"))?;
    let key = PrivateKeyDer::from_pem_slice(&key).map_err(Error::in_field("client-key"))?;
    let key =
        tls.crypto_provider().key_provider.load_private_key(key).map_err(Error::in_field("client-key"))?;
    Ok(Some(CertifiedKey::new(certificates("client-certificate", &chain)?, key)))
}
