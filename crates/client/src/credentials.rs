//! What goes into the `Authorization` header.

use std::path::PathBuf;
use std::sync::Arc;

use http::HeaderValue;
use kube::Config;
use kube::client::ConfigExt;
use kube::client::middleware::AuthLayer;
use kube::config::AuthInfo;
use secrecy::ExposeSecret;
use tokio::sync::Mutex;

use crate::Error;
use crate::oidc::Oidc;

pub(crate) struct Credentials {
    /// A token, a password or a credential plugin, which kube handles.
    pub(crate) layer: Option<AuthLayer>,
    pub(crate) oidc: Option<Arc<Mutex<Oidc>>>,
}

impl Credentials {
    /// Leaves a credential plugin in `config` only if it gives a certificate, so that one which asks a
    /// person for a token runs once. `files` are where a renewed token is saved.
    pub(crate) fn take_from(config: &mut Config, files: Vec<PathBuf>) -> Result<Self, Error> {
        if let Some(provider) = config.auth_info.auth_provider.take_if(|provider| provider.name == "oidc") {
            let oidc = Oidc::new(provider.config, files);
            return Ok(Self { layer: None, oidc: Some(Arc::new(Mutex::new(oidc))) });
        }
        trim_token(&mut config.auth_info)?;
        let source = match config.auth_info.exec.as_ref().and_then(|exec| exec.command.as_ref()) {
            Some(command) => format!("credential plugin {command}"),
            None => "credentials".into(),
        };
        let layer = config.auth_layer().map_err(Error::in_field(&source))?;
        if layer.is_some() {
            config.auth_info.exec = None;
        }
        Ok(Self { layer, oidc: None })
    }
}

/// kubectl prefers the file, and drops the line end that `echo` leaves in it. kube does neither.
fn trim_token(user: &mut AuthInfo) -> Result<(), Error> {
    let in_file = user.token_file.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
    if let Some(text) = in_file {
        // Without a token of its own, kube reads the file again every minute.
        user.token = (text.trim() != text).then(|| text.into());
    }
    let token = user.token.take().map(|token| token.expose_secret().trim().to_owned());
    if let Some(token) = token.filter(|token| !token.is_empty()) {
        HeaderValue::from_str(&token).map_err(|_| Error::setting("token", "it must be one line of text"))?;
        user.token = Some(token.into());
    }
    Ok(())
}
