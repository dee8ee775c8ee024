//! The request headers that a queue can give a call, and where their values come from.

use std::fmt;

use allocgate_api::{Failure, Request, grpc, headers};
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::{Queue, Rule};
use crate::gateway::check_header_value;

/// None of these says who the caller is or names a server, so a queue gives no call more rights.
pub static SETTABLE: [&HeaderName; 9] = [
    &headers::WAIT,
    &headers::REGIONS,
    &headers::LATENCY,
    &headers::MAX_LATENCY,
    &headers::CLUSTERS,
    &headers::PREFER,
    &headers::IDEMPOTENCY_KEY,
    &headers::REQUEST_ID,
    &grpc::TIMEOUT,
];

/// These hold secrets, and a value that a queue takes can end up in a log or at a cluster.
pub const SECRET: [&str; 4] = [
    "authorization",
    "proxy-authorization",
    "cookie",
    "allocgate-allocation",
];

pub type AddedHeaders = SmallVec<[(&'static HeaderName, HeaderValue); 2]>;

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
    ) -> Result<AddedHeaders, Failure> {
        let mut added = AddedHeaders::new();
        for &(name, ref source) in &self.rule.headers {
            if headers::find(sent, name).is_some() {
                continue;
            }
            let mut take = |text: &[u8]| -> Result<(), Failure> {
                let value = checked(name, text).map_err(|cause| {
                    Failure::BadRequest(format!("{cause} (taken from {source})"))
                })?;
                added.push((name, value));
                Ok(())
            };
            match source {
                Source::Header(from) => {
                    (sent.get_all(from).iter()).try_for_each(|value| take(value.as_bytes()))?
                }
                Source::Label(key) => request.label(key).map_or(Ok(()), take)?,
                Source::Annotation(key) => request.annotation(key).map_or(Ok(()), take)?,
                Source::Constant(value) => added.push((name, value.clone())),
            }
        }
        Ok(added)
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
