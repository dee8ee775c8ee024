//! The request headers that a queue can give a call, and where their values come from.

use std::fmt;

use allocgate_api::{Failure, Request, grpc, headers};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::{Queue, Rule};
use crate::gateway::check_header_value;

/// None of these says who the caller is or names a server, so a queue gives no call more rights.
pub fn settable() -> impl Iterator<Item = &'static HeaderName> {
    let others = [
        &headers::WAIT,
        &headers::IDEMPOTENCY_KEY,
        &headers::REQUEST_ID,
        &grpc::TIMEOUT,
    ];
    headers::PLACEMENT.into_iter().chain(others)
}

/// These hold secrets, and a value that a queue takes can end up in a log or at a cluster.
pub const SECRET: [&str; 4] = [
    "authorization",
    "proxy-authorization",
    "cookie",
    "allocgate-allocation",
];

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    Constant(HeaderValue),
    Header(HeaderName),
    /// From the request's `metadata`.
    Label(String),
    Annotation(String),
}

impl Rule {
    /// The value that the file itself gives this header.
    pub fn constant(&self, name: &HeaderName) -> Option<&str> {
        self.headers.iter().find_map(|header| match header {
            (own, Source::Constant(value)) if *own == name => str::from_utf8(value.as_bytes()).ok(),
            _ => None,
        })
    }
}

impl Queue {
    /// The queue's headers for the names that the caller did not send. A source that the call lacks
    /// gives no header.
    pub fn headers_for(
        &self,
        sent: &HeaderMap,
        request: &Request,
    ) -> impl Iterator<Item = Result<(&'static HeaderName, HeaderValue), Failure>> {
        let unsent =
            (self.rule.headers.iter()).filter(move |(name, _)| headers::find(sent, name).is_none());
        unsent.filter_map(move |(name, source)| {
            Some(match source.value(name, sent, request)? {
                Ok(value) => Ok((*name, value)),
                Err(cause) => Err(Failure::BadRequest(format!(
                    "{cause} (taken from {source})"
                ))),
            })
        })
    }
}

impl Source {
    fn value(
        &self,
        name: &HeaderName,
        sent: &HeaderMap,
        request: &Request,
    ) -> Option<Result<HeaderValue, String>> {
        let text = match self {
            Self::Constant(value) => return Some(Ok(value.clone())),
            Self::Label(key) => request.label(key)?,
            Self::Annotation(key) => request.annotation(key)?,
            Self::Header(from) => {
                let mut values = sent.get_all(from).iter();
                let first = values.next()?;
                // Of the headers themselves, only a request id may come with two values.
                if values.any(|other| other != first) && name != headers::REQUEST_ID {
                    return Some(Err(format!("{name}: given more than once")));
                }
                first.as_bytes()
            }
        };
        Some(checked(name, text))
    }
}

/// The value, if a caller could have sent it in this header. The error begins with the name.
pub fn checked(name: &HeaderName, text: &[u8]) -> Result<HeaderValue, String> {
    let value = HeaderValue::from_bytes(text.trim_ascii())
        .map_err(|_| format!("{name}: a header cannot hold a line break or a control character"))?;
    check_header_value(name, &value).map(|()| value)
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant(value) => out.write_str(&String::from_utf8_lossy(value.as_bytes())),
            Self::Header(name) => write!(out, "the header {name}"),
            Self::Label(key) => write!(out, "the label {key}"),
            Self::Annotation(key) => write!(out, "the annotation {key}"),
        }
    }
}
