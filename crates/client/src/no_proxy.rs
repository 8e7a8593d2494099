//! `NO_PROXY`, as Go reads it.

use std::net::IpAddr;

use ipnet::IpNet;

/// Whether `host` is reached directly. Loopback always is. An entry that makes no sense matches nothing.
pub(crate) fn is_exempt(no_proxy: &str, host: &str, port: u16) -> bool {
    let host = without_brackets(host).to_ascii_lowercase();
    let address = ip_address(&host);
    if host == "localhost" || address.is_some_and(|address| address.is_loopback()) {
        return true;
    }
    no_proxy.to_ascii_lowercase().split(',').map(str::trim).any(|entry| {
        if entry == "*" {
            return true;
        }
        if let Ok(network) = entry.parse::<IpNet>() {
            return address.is_some_and(|address| network.contains(&address));
        }
        let (name, only_port) = split_port(entry);
        let host_matches = match address {
            Some(address) => ip_address(without_brackets(name)) == Some(address),
            None => is_in_domain(&host, name),
        };
        host_matches && only_port.is_none_or(|only| only == port.to_string())
    })
}

/// `example.com` covers itself and its subdomains; `.example.com` and `*.example.com` only the subdomains.
fn is_in_domain(host: &str, domain: &str) -> bool {
    match domain.strip_prefix("*.").or(domain.strip_prefix('.')) {
        Some(parent) => host.ends_with(&format!(".{parent}")),
        None => !domain.is_empty() && (host == domain || host.ends_with(&format!(".{domain}"))),
    }
}

fn split_port(entry: &str) -> (&str, Option<&str>) {
    match entry.rsplit_once(':') {
        // The colons of an IPv6 address without brackets set no port apart.
        Some((name, port)) if name.ends_with(']') || !name.contains(':') => {
            (name, Some(port).filter(|port| !port.is_empty()))
        }
        _ => (entry, None),
    }
}

fn ip_address(text: &str) -> Option<IpAddr> {
    text.parse().ok().map(|address: IpAddr| address.to_canonical())
}

fn without_brackets(host: &str) -> &str {
    host.trim_start_matches('[').trim_end_matches(']')
}

#[cfg(test)]
mod tests {
    use super::is_exempt;

    #[test]
    fn entries_match_as_in_go() {
        for (no_proxy, host, exempt) in [
            ("", "api.example.com", false),
            ("", "localhost", true),
            ("", "127.0.0.2", true),
            ("", "[::1]", true),
            ("other, *", "192.0.2.1", true),
            (",, bad/entry,:,example.com,", "API.example.com", true),
            (",", "example.com.", false),
            ("Example.com", "example.com", true),
            ("example.com", "badexample.com", false),
            (".example.com", "example.com", false),
            (".example.com", "api.example.com", true),
            ("*.example.com", "api.example.com", true),
            ("*example.com", "api.example.com", false),
            ("example.com:6443", "api.example.com", true),
            ("example.com:443", "api.example.com", false),
            ("192.0.2.7/24", "192.0.2.1", true),
            ("192.0.2.0/24", "198.51.100.1", false),
            ("192.0.2.0/24", "example.com", false),
            ("192.0.2.1:6443", "192.0.2.1", true),
            ("192.0.2.1:443", "192.0.2.1", false),
            (".2.1", "192.0.2.1", false),
            ("2001:db8::/32", "[2001:db8::1]", true),
            ("2001:db8:0::1", "[2001:db8::1]", true),
            ("[2001:db8::1]:6443", "[2001:db8::1]", true),
            ("[2001:db8::1]:443", "[2001:db8::1]", false),
        ] {
            assert_eq!(is_exempt(no_proxy, host, 6443), exempt, "{host} under {no_proxy:?}");
        }
    }
}
