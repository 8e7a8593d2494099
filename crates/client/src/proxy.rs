//! Which proxy a server is reached through.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Uri};
use percent_encoding::percent_decode_str;

use crate::{Error, no_proxy};

#[derive(Clone)]
pub(crate) struct Proxy {
    /// With a port and without the login, so it may be shown.
    pub(crate) address: Uri,
    /// A user and a password.
    pub(crate) login: Option<(String, String)>,
}

impl Proxy {
    pub(crate) fn from_environment(server: &Uri) -> Result<Option<Self>, Error> {
        Self::from_variables(server, |name| std::env::var(name).ok())
    }

    fn from_variables(
        server: &Uri,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, Error> {
        let in_either_case = |name: &str| {
            let set = |name: &str| variable(name).filter(|value| !value.is_empty());
            set(name).or_else(|| set(&name.to_ascii_lowercase()))
        };
        let is_plain = server.scheme_str() == Some("http");
        let (name, usual_port) = if is_plain { ("HTTP_PROXY", 80) } else { ("HTTPS_PROXY", 443) };
        let exemptions = in_either_case("NO_PROXY").unwrap_or_default();
        let port = server.port_u16().unwrap_or(usual_port);
        if no_proxy::is_exempt(&exemptions, server.host().unwrap_or_default(), port) {
            return Ok(None);
        }
        in_either_case(name).map(|url| Self::parse(name, &url)).transpose()
    }

    /// `setting` is for errors, which never quote the URL: it may hold a password.
    pub(crate) fn parse(setting: &str, url: &str) -> Result<Self, Error> {
        let invalid = || {
            Error::setting(
                setting,
                "write it as http://, https:// or socks5://, then [user:password@]host[:port]",
            )
        };
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let scheme = scheme.to_ascii_lowercase();
        let usual_port = match scheme.as_str() {
            "http" => 80,
            "https" => 443,
            "socks5" | "socks5h" => 1080,
            _ => return Err(invalid()),
        };
        let (login, place) = match rest.rsplit_once('@') {
            Some((login, place)) => (Some(login.split_once(':').unwrap_or((login, ""))), place),
            None => (None, rest),
        };
        let given: Uri = format!("{scheme}://{place}").parse().map_err(|_| invalid())?;
        let host = given.host().filter(|host| !host.is_empty()).ok_or_else(invalid)?;
        let port = given.port_u16().unwrap_or(usual_port);
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Ok(Self {
            address: format!("{scheme}://{host}:{port}").parse().map_err(|_| invalid())?,
            login: login.map(|(user, password)| (decoded(user), decoded(password))),
        })
    }

    pub(crate) fn is_socks(&self) -> bool {
        matches!(self.address.scheme_str(), Some("socks5" | "socks5h"))
    }

    /// The value of `Proxy-Authorization`.
    pub(crate) fn authorization(&self) -> Option<HeaderValue> {
        self.login.as_ref().and_then(|(user, password)| basic_authorization(user, password))
    }
}

pub(crate) fn basic_authorization(user: &str, password: &str) -> Option<HeaderValue> {
    let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
    let mut header = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
    header.set_sensitive(true);
    Some(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &'static str, variables: &[(&str, &str)]) -> Option<String> {
        let variable = |name: &str| Some(variables.iter().find(|(key, _)| *key == name)?.1.to_owned());
        let proxy = Proxy::from_variables(&Uri::from_static(server), variable).unwrap();
        proxy.map(|proxy| proxy.address.to_string())
    }

    #[test]
    fn the_variable_goes_by_the_servers_scheme_and_upper_case_wins() {
        let all = [
            ("HTTPS_PROXY", "a:1"),
            ("https_proxy", "b:2"),
            ("HTTP_PROXY", ""),
            ("http_proxy", "socks5h://c"),
        ];
        assert_eq!(chosen("https://api.example", &all).unwrap(), "http://a:1/");
        assert_eq!(chosen("https://api.example", &all[1..]).unwrap(), "http://b:2/");
        assert_eq!(chosen("https://api.example", &all[2..]), None);
        assert_eq!(chosen("http://api.example", &all).unwrap(), "socks5h://c:1080/");
        assert_eq!(chosen("https://api.example", &[("HTTPS_PROXY", "?"), ("no_proxy", "example:443")]), None);
    }

    #[test]
    fn a_login_is_decoded_and_never_shown() {
        let proxy = Proxy::parse("proxy-url", "HTTPS://me%5Cyou:p@ss:%2F@[2001:db8::1]/").unwrap();
        assert_eq!(proxy.address, "https://[2001:db8::1]:443/");
        assert_eq!(proxy.login, Some(("me\\you".into(), "p@ss:/".into())));
        let error = Proxy::parse("proxy-url", "socks4://me:hunter2@host").err().unwrap().to_string();
        assert!(error.starts_with("proxy-url: write it as") && !error.contains("hunter2"), "{error}");
    }
}
