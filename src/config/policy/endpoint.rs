//! An allocator's address, as `allocationEndpoints` and `--local-allocator` spell it.
//!
//! Equal addresses compare equal: names are lower case and IP addresses are in canonical form.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

const DEFAULT_PORT: u16 = 443;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Endpoint {
    /// A DNS name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EndpointError {
    #[error("it is a URL; write only host or host:port, with no scheme or path")]
    Url,
    #[error("it holds more than one address; give each its own list item")]
    Several,
    #[error("the port must be a number from 1 to 65535")]
    Port,
    #[error("an IPv6 address is written as 2001:db8::1 or [2001:db8::1]:443")]
    Ipv6,
    #[error("the host must be a DNS name or an IP address, as in eu-1.example.com:443")]
    Host,
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        let text = text.trim();
        if text.contains('/') {
            return Err(EndpointError::Url);
        }
        if text.contains([',', ';']) {
            return Err(EndpointError::Several);
        }
        let (host, port) = split(text)?;
        let port = match port {
            None => DEFAULT_PORT,
            Some(port) => port
                .parse()
                .ok()
                .filter(|port| *port != 0)
                .ok_or(EndpointError::Port)?,
        };
        Ok(Endpoint { host, port })
    }
}

fn split(text: &str) -> Result<(String, Option<&str>), EndpointError> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok((address.to_string(), None));
    }
    if let Some(bracketed) = text.strip_prefix('[') {
        let (address, rest) = bracketed.split_once(']').ok_or(EndpointError::Ipv6)?;
        let address: Ipv6Addr = address.parse().map_err(|_| EndpointError::Ipv6)?;
        let port = match rest {
            "" => None,
            _ => Some(rest.strip_prefix(':').ok_or(EndpointError::Ipv6)?),
        };
        return Ok((address.to_string(), port));
    }
    let (host, port) = match text.split_once(':') {
        Some((_, port)) if port.contains(':') => return Err(EndpointError::Ipv6),
        Some((host, port)) => (host, Some(port)),
        None => (text, None),
    };
    if host.parse::<Ipv4Addr>().is_err() && !is_dns_name(host) {
        return Err(EndpointError::Host);
    }
    Ok((host.to_ascii_lowercase(), port))
}

/// A last label of digits alone is a mistyped IPv4 address, which a resolver might read in surprising ways.
pub(super) fn is_dns_name(name: &str) -> bool {
    let name = name.strip_suffix('.').unwrap_or(name);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_')
    };
    let last = name.rsplit('.').next().unwrap_or_default();
    name.len() <= 253
        && name.split('.').all(is_label)
        && !last.bytes().all(|byte| byte.is_ascii_digit())
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn good_endpoints_get_one_spelling() {
        for (text, expected) in [
            ("eu-1.example.com", "eu-1.example.com:443"),
            (" EU-1.Example.com:8443 ", "eu-1.example.com:8443"),
            (
                "allocator.agones-system.svc.",
                "allocator.agones-system.svc.:443",
            ),
            ("192.0.2.1", "192.0.2.1:443"),
            ("192.0.2.1:1", "192.0.2.1:1"),
            ("2001:DB8:0::1", "[2001:db8::1]:443"),
            ("[::1]", "[::1]:443"),
            ("[::1]:65535", "[::1]:65535"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn bad_endpoints_name_their_cause() {
        use EndpointError::*;
        for (text, expected) in [
            ("", Host),
            (":443", Host),
            ("a b", Host),
            ("user@host", Host),
            ("192.0.2.256", Host),
            ("192.0.2", Host),
            ("https://eu-1.example.com", Url),
            ("a.example.com,b.example.com", Several),
            ("host:", Port),
            ("host:0", Port),
            ("host:65536", Port),
            ("[::1", Ipv6),
            ("[::1]443", Ipv6),
            ("2001:db8:::1", Ipv6),
        ] {
            assert_eq!(text.parse::<Endpoint>(), Err(expected), "{text:?}");
        }
    }
}
