//! What a call's headers ask for.

use std::{fmt, time::Duration};

use allocgate_api::{Failure, Handle, StatusTable, clip, grpc, headers, parse_duration};
use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::time::Instant;

use super::{Gateway, Settings};
use crate::{idempotency::check_key, routing::Placement};

/// Gateways may be chained, but replicas cannot tell each other from a loop.
const MAX_HOPS: usize = 3;
pub const MAX_TEXT_BYTES: usize = 128;
const MAX_MARGIN: Duration = Duration::from_millis(100);

pub struct Options<'h> {
    /// The caller's deadline, less the time that our answer needs to get back.
    pub deadline: Instant,
    pub key: Option<&'h HeaderValue>,
    pub wait: Option<WaitFor>,
    pub wait_cut: Option<WaitCut>,
    pub placement: Option<Box<Placement>>,
    pub placement_headers: PlacementHeaders<'h>,
    /// `allocgate-via` for our attempts, if the call came through another gateway.
    pub via: Option<HeaderValue>,
    pub traced: bool,
}

/// The values of [`headers::PLACEMENT`], in that order, as they were sent.
#[derive(Clone, Copy, Default, PartialEq, Hash)]
pub struct PlacementHeaders<'h>([Option<&'h HeaderValue>; headers::PLACEMENT.len()]);

#[derive(Clone, Copy)]
pub struct WaitFor {
    pub until: Instant,
    /// It outlasts `--total-remote-allocation-timeout`.
    pub is_long: bool,
}

/// Why a call waits less than it asked to. It is said at the end of an error message.
#[derive(Clone, Copy)]
pub enum WaitCut {
    ByMaxWait(Duration),
    ByTimeout(Duration),
    TooManyWaiting,
}

impl fmt::Display for WaitCut {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ByMaxWait(wait) => write!(out, "--max-wait cut the wait to {wait:?}"),
            Self::ByTimeout(wait) => write!(out, "grpc-timeout cut the wait to {wait:?}"),
            Self::TooManyWaiting => {
                out.write_str("too many calls are waiting, so this one did not")
            }
        }
    }
}

impl<'h> Options<'h> {
    /// Unless the call `can_wait`, `allocgate-wait` is only checked for its spelling.
    pub fn parse(
        fields: impl IntoIterator<Item = (&'h HeaderName, &'h HeaderValue)>,
        arrived: Instant,
        gateway: &Gateway,
        can_wait: bool,
    ) -> Result<Self, Failure> {
        let (mut key, mut timeout, mut wait, mut via, mut traced) = (None, None, None, None, false);
        let mut placing = PlacementHeaders::default();
        for (name, value) in fields {
            let slot = match name.as_str() {
                text if text == grpc::TIMEOUT.as_str() => &mut timeout,
                text if text == headers::IDEMPOTENCY_KEY.as_str() => &mut key,
                text if text == headers::WAIT.as_str() => &mut wait,
                text if text == headers::VIA.as_str() => &mut via,
                text => match placing.slot(text) {
                    Some(slot) => slot,
                    None => {
                        check_header_name(name)?;
                        traced |= text == headers::TRACEPARENT.as_str();
                        continue;
                    }
                },
            };
            if slot.replace(value).is_some_and(|earlier| earlier != value) {
                return Err(bad(name, "given more than once"));
            }
        }

        let Settings {
            total_timeout,
            max_wait,
            ..
        } = gateway.settings;
        let asked = parse_wait(wait)?;
        let asked = if can_wait { asked } else { Duration::ZERO };
        let mut limit = total_timeout.max(asked.min(max_wait));
        if let Some(value) = timeout {
            let timeout = parse_timeout(value)?;
            limit = limit.min(timeout - MAX_MARGIN.min(timeout / 20));
        }
        let wait = asked.min(max_wait).min(limit);
        let cut = match wait == max_wait {
            true => WaitCut::ByMaxWait(wait),
            false => WaitCut::ByTimeout(wait),
        };
        let has_placement = placing != PlacementHeaders::default();
        let placement = has_placement.then(|| placing.parse()).transpose()?;
        Ok(Self {
            deadline: arrived + limit,
            key,
            wait: (!wait.is_zero()).then(|| WaitFor {
                until: arrived + wait,
                is_long: wait > total_timeout,
            }),
            wait_cut: (wait < asked).then_some(cut),
            placement: placement.map(|placement| Box::new(placement.waiting(wait))),
            placement_headers: placing,
            via: via
                .map(|via| next_via(via, gateway.upstreams.via()))
                .transpose()?
                .flatten(),
            traced,
        })
    }

    /// Makes it a call that never asked to wait, with the latency cap and the deadline of one.
    pub fn deny_wait(&mut self, latest_deadline: Instant) {
        self.wait = None;
        self.wait_cut = Some(WaitCut::TooManyWaiting);
        self.deadline = self.deadline.min(latest_deadline);
        self.placement =
            (self.placement.take()).map(|placement| Box::new(placement.waiting(Duration::ZERO)));
    }

    /// Shutdown does not sit out a wait that is longer than an ordinary call may take.
    pub fn is_cut_off_by_shutdown(&self, gateway: &Gateway) -> bool {
        self.wait.is_some_and(|wait| wait.is_long) && gateway.is_shutting_down()
    }
}

/// Refuses a header that looks like ours and is not. Ignoring it would serve the call as if its
/// caller had no such wish.
pub fn check_header_name(name: &HeaderName) -> Result<(), Failure> {
    // An underscore is a usual slip in gRPC metadata, whose keys are often written as identifiers.
    let rest = name.as_str().strip_prefix("allocgate");
    if !rest.is_some_and(|rest| rest.starts_with(['-', '_'])) || name == headers::VIA {
        return Ok(());
    }
    let others = [
        &headers::WAIT,
        &headers::ALLOCATION,
        &headers::IDEMPOTENCY_KEY,
    ];
    let known = || headers::PLACEMENT.into_iter().chain(others);
    if known().any(|known| known == name) {
        return Ok(());
    }
    let name = clip(name.as_str(), MAX_TEXT_BYTES);
    let distance = |known: &&HeaderName| strsim::damerau_levenshtein(known.as_str(), &name);
    let nearest = known().min_by_key(distance).expect("not empty");
    Err(Failure::BadRequest(format!(
        "{name}: there is no such request header; did you mean {nearest}?"
    )))
}

/// Checks one header as [`Options::parse`] and the keys will. The error begins with its name.
pub fn check_header_value(name: &HeaderName, value: &HeaderValue) -> Result<(), String> {
    let mut placing = PlacementHeaders::default();
    if let Some(slot) = placing.slot(name.as_str()) {
        *slot = Some(value);
    }
    let checked = match name {
        _ if placing != PlacementHeaders::default() => placing.parse().map(drop),
        _ if name == headers::WAIT => parse_wait(Some(value)).map(drop),
        _ if name == grpc::TIMEOUT => parse_timeout(value).map(drop),
        _ if name == headers::IDEMPOTENCY_KEY => check_key(value.as_bytes()).map_err(Into::into),
        _ => Ok(()),
    };
    checked.map_err(|failure| StatusTable::default().status(failure).message)
}

fn parse_wait(value: Option<&HeaderValue>) -> Result<Duration, Failure> {
    let asked = text(&headers::WAIT, value)?.map_or(Ok(Duration::ZERO), parse_duration);
    asked.map_err(|cause| bad(&headers::WAIT, &cause))
}

fn parse_timeout(value: &HeaderValue) -> Result<Duration, Failure> {
    let expected = "expected up to 8 digits and a unit (H, M, S, m, u or n), such as 3S";
    grpc::parse_timeout(value.as_bytes()).ok_or_else(|| bad(&grpc::TIMEOUT, expected))
}

impl<'h> PlacementHeaders<'h> {
    /// `None` if this is no placement header.
    fn slot(&mut self, name: &str) -> Option<&mut Option<&'h HeaderValue>> {
        let at = headers::PLACEMENT
            .iter()
            .position(|it| it.as_str() == name)?;
        Some(&mut self.0[at])
    }

    fn parse(self) -> Result<Placement, Failure> {
        let mut given = Vec::new();
        for (name, value) in headers::PLACEMENT.into_iter().zip(self.0) {
            given.extend(text(name, value)?.map(|text| (name, text)));
        }
        Placement::parse(given).map_err(Failure::BadRequest)
    }
}

/// `own` is this process's name in `allocgate-via`.
fn next_via(via: &HeaderValue, own: &HeaderValue) -> Result<Option<HeaderValue>, Failure> {
    let hops = || via.as_bytes().split(|&byte| byte == b',');
    if hops().count() >= MAX_HOPS || hops().any(|hop| hop == own.as_bytes()) {
        return Err(Failure::Loop);
    }
    Ok(HeaderValue::from_bytes(&[via.as_bytes(), own.as_bytes()].join(&b',')).ok())
}

/// The handle that the request names in its headers.
pub fn handle(fields: &HeaderMap) -> Result<Option<Handle>, Failure> {
    let Some(first) = headers::find(fields, &headers::ALLOCATION) else {
        return Ok(None);
    };
    if fields
        .get_all(&headers::ALLOCATION)
        .iter()
        .any(|other| other != first)
    {
        return Err(bad(&headers::ALLOCATION, "given more than once"));
    }
    Ok(Some(Handle::parse(first.as_bytes())?))
}

/// For logs and records.
pub fn request_id_text(id: &HeaderValue) -> String {
    clip(&String::from_utf8_lossy(id.as_bytes()), MAX_TEXT_BYTES)
}

/// The caller's request id, or a new one.
pub fn request_id<'h>(
    fields: impl IntoIterator<Item = (&'h HeaderName, &'h HeaderValue)>,
) -> HeaderValue {
    let given = headers::find(fields, &headers::REQUEST_ID).filter(|id| !id.is_empty());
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
