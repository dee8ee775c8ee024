//! What a call's headers ask for.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::{
    protocol::{Failure, grpc, headers, parse_duration},
    routing::Placement,
};

/// Gateways may be chained, but replicas cannot tell each other from a loop.
const MAX_HOPS: usize = 3;
const MAX_MARGIN: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Options<'h> {
    /// The caller's own, less the time that our answer needs to get back.
    pub timeout: Option<Duration>,
    pub key: Option<&'h HeaderValue>,
    pub wait: Option<Duration>,
    pub placement: Option<Box<Placement>>,
    /// `allocgate-via` for our attempts, if the call came through another gateway.
    pub via: Option<HeaderValue>,
    pub traced: bool,
}

impl<'h> Options<'h> {
    /// `own_via` is this process's name in `allocgate-via`.
    pub fn parse(fields: &'h HeaderMap, own_via: &HeaderValue) -> Result<Self, Failure> {
        let mut options = Self::default();
        let (mut timeout, mut wait, mut via) = (None, None, None);
        let (mut latency, mut max_latency, mut regions) = (None, None, None);
        for (name, value) in fields {
            let slot = match name.as_str() {
                text if text == grpc::TIMEOUT.as_str() => &mut timeout,
                text if text == headers::IDEMPOTENCY_KEY.as_str() => &mut options.key,
                text if text == headers::WAIT.as_str() => &mut wait,
                text if text == headers::VIA.as_str() => &mut via,
                text if text == headers::LATENCY.as_str() => &mut latency,
                text if text == headers::MAX_LATENCY.as_str() => &mut max_latency,
                text if text == headers::REGIONS.as_str() => &mut regions,
                text => {
                    options.traced |= text == headers::TRACEPARENT.as_str();
                    continue;
                }
            };
            if slot.replace(value).is_some_and(|earlier| earlier != value) {
                return Err(bad(name, "given more than once"));
            }
        }

        if let Some(value) = timeout {
            let expected = "expected up to 8 digits and a unit (H, M, S, m, u or n), such as 3S";
            let timeout = grpc::parse_timeout(value.as_bytes())
                .ok_or_else(|| bad(&grpc::TIMEOUT, expected))?;
            options.timeout = Some(timeout - MAX_MARGIN.min(timeout / 20));
        }
        if let Some(text) = text(&headers::WAIT, wait)? {
            let wait = parse_duration(text).map_err(|cause| bad(&headers::WAIT, &cause))?;
            options.wait = Some(wait).filter(|wait| !wait.is_zero());
        }
        if latency.or(max_latency).or(regions).is_some() {
            let placement = Placement::parse(
                text(&headers::LATENCY, latency)?,
                text(&headers::MAX_LATENCY, max_latency)?,
                text(&headers::REGIONS, regions)?,
            );
            options.placement = Some(Box::new(placement.map_err(Failure::BadRequest)?));
        }
        if let Some(via) = via {
            let hops = || via.as_bytes().split(|&byte| byte == b',');
            if hops().count() >= MAX_HOPS || hops().any(|hop| hop == own_via.as_bytes()) {
                return Err(Failure::Loop);
            }
            options.via =
                HeaderValue::from_bytes(&[via.as_bytes(), own_via.as_bytes()].join(&b',')).ok();
        }
        Ok(options)
    }
}

/// The caller's request id, or a new one.
pub fn request_id(fields: &HeaderMap) -> HeaderValue {
    let given = fields.get(&headers::REQUEST_ID).filter(|id| !id.is_empty());
    let mut id = given.cloned().unwrap_or_else(|| {
        let mut digits = [0; 16];
        hex::encode_to_slice(fastrand::u64(..).to_be_bytes(), &mut digits)
            .expect("two digits a byte");
        HeaderValue::from_bytes(&digits).expect("hexadecimal digits")
    });
    // A value that never repeats would only push others out of HTTP/2's header table.
    id.set_sensitive(true);
    id
}

fn text<'h>(name: &HeaderName, value: Option<&'h HeaderValue>) -> Result<Option<&'h str>, Failure> {
    let text = value
        .map(|value| str::from_utf8(value.as_bytes()).map_err(|_| bad(name, "not UTF-8 text")));
    text.transpose()
}

fn bad(name: &HeaderName, cause: &str) -> Failure {
    Failure::BadRequest(format!("{name}: {cause}"))
}
