//! Which proxy, if any, leads to an issuer: `HTTPS_PROXY`, less what `NO_PROXY` lists.

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

const HTTPS_PORT: u16 = 443;

pub fn for_address(address: &Uri) -> Result<Option<Intercept>, String> {
    let variable = |name: &str| {
        let spellings = [name.to_owned(), name.to_lowercase()];
        let mut values = spellings.iter().flat_map(std::env::var);
        values.find(|value| !value.is_empty()).unwrap_or_default()
    };
    choose(&variable("HTTPS_PROXY"), &variable("NO_PROXY"), address)
}

pub fn port(address: &Uri) -> u16 {
    address.port_u16().unwrap_or(HTTPS_PORT)
}

fn choose(proxy: &str, no_proxy: &str, address: &Uri) -> Result<Option<Intercept>, String> {
    // Go's programs share these variables, and also take `*.domain`, `host:port`, and `*` for an
    // IP address. hyper's matcher takes none of the three.
    let own_port = format!(":{}", port(address));
    let entries = no_proxy.split(',').map(str::trim);
    if proxy.trim().is_empty() || entries.clone().any(|entry| entry == "*") {
        return Ok(None);
    }
    let hosts = entries.map(|entry| {
        let entry = entry.strip_prefix("*.").unwrap_or(entry);
        entry.strip_suffix(&own_port).unwrap_or(entry)
    });
    let through = |no_proxy: String| {
        let matcher = Matcher::builder().https(proxy.trim()).no(no_proxy);
        matcher.build().intercept(address)
    };
    let is_http = |proxy: &Intercept| matches!(proxy.uri().scheme_str(), Some("http" | "https"));
    match (through(Vec::from_iter(hosts).join(",")), through("".into())) {
        (Some(proxy), _) if is_http(&proxy) => Ok(Some(proxy)),
        (None, Some(_)) => Ok(None),
        // The value is not repeated, since it may hold a password.
        _ => Err("HTTPS_PROXY must be an http:// or https:// URL".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_go_and_curl_read_it() {
        for (no_proxy, host, is_direct) in [
            ("", "id.example.com", false),
            ("other.com, example.com", "id.example.com", true),
            ("ample.com", "id.example.com", false),
            (".example.com", "id.example.com", true),
            ("*.example.com", "ID.example.com", true),
            ("id.example.com:443", "id.example.com", true),
            ("id.example.com:8443", "id.example.com", false),
            ("10.0.0.0/8", "10.1.2.3:6443", true),
            ("10.1.2.3:6443", "10.1.2.3:6443", true),
            ("*", "10.1.2.3", true),
            ("::1", "[::1]:6443", true),
        ] {
            let address = format!("https://{host}/keys").parse().unwrap();
            let proxy = choose("proxy:3128", no_proxy, &address).unwrap();
            assert_eq!(proxy.is_none(), is_direct, "{no_proxy} and {host}");
        }
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_an_error_and_not_a_direct_fetch() {
        let address = Uri::from_static("https://id.example.com");
        for proxy in ["socks5://proxy:1080", "ftp://proxy", "http://a b"] {
            assert!(choose(proxy, "", &address).is_err(), "{proxy}");
        }
    }
}
