//! The `oidc` auth-provider: an ID token that is renewed with a refresh token. kube's own keeps the new tokens
//! to itself, needs a client secret, and knows no `idp-certificate-authority`.

mod saving;

use std::collections::HashMap;
use std::path::PathBuf;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::{HeaderValue, Request, StatusCode, header};
use http_body_util::BodyExt;
use jiff::Timestamp;
use kube::Config;
use kube::client::Body;
use serde_json::Value;
use tower::ServiceExt;

use crate::proxy::{Proxy, basic_authorization};
use crate::{Error, tls, transport};

const ID_TOKEN: &str = "id-token";
const REFRESH_TOKEN: &str = "refresh-token";
const AUTHORITY: &str = "idp-certificate-authority";
/// A token this close to its end might expire on its way.
const MARGIN_SECONDS: f64 = 10.0;

pub(crate) struct Oidc {
    /// The auth-provider's `config`.
    settings: HashMap<String, String>,
    kubeconfigs: Vec<PathBuf>,
}

impl Oidc {
    pub(crate) fn new(settings: HashMap<String, String>, kubeconfigs: Vec<PathBuf>) -> Self {
        Self { settings, kubeconfigs }
    }

    /// The value of `Authorization`, after renewing the token if that is due and possible.
    pub(crate) async fn authorization(&mut self) -> Result<HeaderValue, Error> {
        let now = Timestamp::now().as_second() as f64;
        let is_valid = expiry(self.setting(ID_TOKEN)).is_some_and(|expiry| now + MARGIN_SECONDS < expiry);
        if !is_valid && !self.setting(REFRESH_TOKEN).is_empty() {
            self.renew().await?;
        }
        let bearer = format!("Bearer {}", self.setting(ID_TOKEN));
        let mut header = HeaderValue::try_from(bearer).map_err(Error::in_field(ID_TOKEN))?;
        header.set_sensitive(true);
        Ok(header)
    }

    fn setting(&self, key: &str) -> &str {
        self.settings.get(key).map_or("", String::as_str)
    }

    async fn renew(&mut self) -> Result<(), Error> {
        let issuer = self.setting("idp-issuer-url").trim_end_matches('/');
        let discovery =
            Request::get(format!("{issuer}/.well-known/openid-configuration")).body(Body::empty());
        let (status, provider) = self.ask(discovery).await?;
        let endpoint = provider["token_endpoint"].as_str().ok_or_else(|| {
            Error::Renewal(format!("{issuer} answered {status}, and names no token endpoint"))
        })?;

        // A provider takes the client's secret either in a header or in the form, and does not say which.
        let (mut status, mut tokens) = self.ask(self.token_request(endpoint, false)).await?;
        if !status.is_success() {
            (status, tokens) = self.ask(self.token_request(endpoint, true)).await?;
        }
        if !tokens["id_token"].is_string() {
            let cause = tokens["error"].as_str().unwrap_or("no ID token");
            return Err(Error::Renewal(format!("{endpoint} answered {status}: {cause}")));
        }

        let mut changes = Vec::new();
        for (key, field) in [(ID_TOKEN, "id_token"), (REFRESH_TOKEN, "refresh_token")] {
            if let Some(new) = tokens[field].as_str().filter(|token| !token.is_empty()) {
                let old = self.settings.insert(key.into(), new.into()).unwrap_or_default();
                changes.push(saving::Change { key, old, new });
            }
        }
        saving::save(&self.kubeconfigs, &changes);
        Ok(())
    }

    fn token_request(&self, endpoint: &str, secret_in_form: bool) -> http::Result<Request<Body>> {
        let (id, secret) = (self.setting("client-id"), self.setting("client-secret"));
        let mut request =
            Request::post(endpoint).header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("grant_type", "refresh_token")
            .append_pair("refresh_token", self.setting(REFRESH_TOKEN));
        let encoded = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        if secret_in_form {
            let client = [("client_id", id), ("client_secret", secret)];
            form.extend_pairs(client.iter().filter(|(_, value)| !value.is_empty()));
        } else if let Some(authorization) = basic_authorization(&encoded(id), &encoded(secret)) {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        request.body(form.finish().into_bytes().into())
    }

    /// The provider's answer, which is null if it is not JSON.
    async fn ask(&self, request: http::Result<Request<Body>>) -> Result<(StatusCode, Value), Error> {
        let request = request.map_err(Error::in_field("idp-issuer-url"))?;
        let url = request.uri().clone();
        let failed = |error: &dyn std::error::Error| Error::Renewal(format!("{url}: {error}"));

        let mut provider = Config::new(url.clone());
        let data = self.setting("idp-certificate-authority-data");
        let authority = tls::read_pem(AUTHORITY, Some(data), Some(self.setting(AUTHORITY)))?;
        provider.root_cert = authority.map(|pem| tls::roots(AUTHORITY, &pem)).transpose()?;
        let transport = transport::open(&provider, Proxy::from_environment(&url)?)?;

        let (head, body) = transport.oneshot(request).await.map_err(|error| failed(&error))?.into_parts();
        let body = body.collect().await.map_err(|error| failed(&error))?.to_bytes();
        Ok((head.status, serde_json::from_slice(&body).unwrap_or_default()))
    }
}

/// When a token expires, in Unix time. Checking its signature is the API server's job.
fn expiry(token: &str) -> Option<f64> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('=')).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()
}
