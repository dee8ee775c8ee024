//! The labels that let us find the server of one attempt again.

use std::{
    cell::RefCell,
    fmt,
    num::ParseIntError,
    str::FromStr,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{
    ATTEMPT_LABEL, BEGAN_ANNOTATION, MATCH_LABEL, ORPHANED, ORPHANED_STAMP_ANNOTATION,
    RECEIPTS_ANNOTATION, RESERVED_ANNOTATION, SHARE_LABEL, UNJOINED_ANNOTATION, wire,
};

/// Fields 1 and 2 of both `MetaPatch` and the answer's `GameServerMetadata`.
pub(super) const LABELS: u32 = 1;
pub(super) const ANNOTATIONS: u32 = 2;
const ENTRY_KEY: u32 = 1;
const ENTRY_VALUE: u32 = 2;
const OWN_ANNOTATIONS: [&str; 4] = [
    RECEIPTS_ANNOTATION,
    RESERVED_ANNOTATION,
    ORPHANED_STAMP_ANNOTATION,
    UNJOINED_ANNOTATION,
];

/// A value that is unique to one attempt, across replicas and restarts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Stamp([u8; 16]);

/// Who has a server, by its labels.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Tenancy {
    /// Only the call that began its match.
    Sole,
    #[default]
    Shared,
    Orphaned,
}

/// Sixteen bytes that cannot be guessed. They are drawn in bulk: each draw costs a microsecond.
pub(super) fn secret() -> [u8; 16] {
    thread_local! {
        static DRAWN: RefCell<Vec<[u8; 16]>> = const { RefCell::new(Vec::new()) };
    }
    DRAWN.with_borrow_mut(|drawn| {
        if drawn.is_empty() {
            drawn.resize(256, [0; 16]);
            aws_lc_rs::rand::fill(drawn.as_flattened_mut())
                .expect("the system has a random source");
        }
        drawn.pop().expect("just filled")
    })
}

impl Stamp {
    #[expect(clippy::new_without_default, reason = "each stamp is random")]
    pub fn new() -> Self {
        secret().into()
    }

    /// A stamp for a request that may share a server. Its last digit is that of `label`, and names
    /// the `allocgate.dev/share-N` label that it takes.
    pub fn for_sharing(label: u8) -> Self {
        let mut stamp = Self::new();
        stamp.0[15] = stamp.0[15] << 4 | label & 0xf;
        stamp
    }

    /// The label's value: 32 hexadecimal digits.
    pub fn digits(self) -> [u8; 32] {
        let mut digits = [0; 32];
        hex::encode_to_slice(self.0, &mut digits).expect("two digits a byte");
        digits
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(str::from_utf8(&self.digits()).expect("hexadecimal digits"))
    }
}

impl FromStr for Stamp {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(|number| Self(number.to_be_bytes()))
    }
}

impl From<[u8; 16]> for Stamp {
    fn from(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }
}

impl From<Stamp> for String {
    fn from(stamp: Stamp) -> Self {
        stamp.to_string()
    }
}

impl TryFrom<String> for Stamp {
    type Error = ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// Appends the attempt label to the labels of the message being written.
pub(super) fn put_label(out: &mut Vec<u8>, value: &[u8]) {
    put_entry(out, LABELS, ATTEMPT_LABEL.as_bytes(), value);
}

pub(super) fn put_match_label(out: &mut Vec<u8>, value: &[u8]) {
    put_entry(out, LABELS, MATCH_LABEL.as_bytes(), value);
}

pub(super) fn put_share_label(out: &mut Vec<u8>, stamp: Stamp) {
    let digits = stamp.digits();
    put_entry(
        out,
        LABELS,
        &[SHARE_LABEL.as_bytes(), &digits[31..]].concat(),
        &digits,
    );
}

pub(super) fn put_began(out: &mut Vec<u8>, now: SystemTime) {
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(milliseconds(now));
    put_annotation(out, BEGAN_ANNOTATION, digits.as_bytes());
}

/// Reads the value of [`BEGAN_ANNOTATION`].
pub fn began_at(annotation: &[u8]) -> Option<SystemTime> {
    time_of(str::from_utf8(annotation).ok()?.parse().ok()?)
}

/// Whether a share label from this time was left by an earlier match than the one that `began`.
///
/// Agones's allocator cannot remove a label, so share labels outlast their match. An attempt that
/// was held up can also land on a match that began after it. To overlook that one costs a second
/// seat, whereas to believe an old label sends a player to a match that has no seat for them.
pub fn is_from_earlier_match(sent_at: Option<SystemTime>, began: Option<SystemTime>) -> bool {
    sent_at.is_some_and(|sent_at| began.is_some_and(|began| sent_at < began))
}

pub(super) fn milliseconds(time: SystemTime) -> u64 {
    let since_1970 = time.duration_since(SystemTime::UNIX_EPOCH);
    since_1970.unwrap_or_default().as_millis() as u64
}

pub(super) fn time_of(milliseconds: u64) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(milliseconds))
}

pub(super) fn put_annotation(out: &mut Vec<u8>, key: &str, value: &[u8]) {
    put_entry(out, ANNOTATIONS, key.as_bytes(), value);
}

pub(super) fn put_entry(out: &mut Vec<u8>, map: u32, key: &[u8], value: &[u8]) {
    wire::put_message(out, map, |entry| {
        wire::put_bytes(entry, ENTRY_KEY, key);
        wire::put_bytes(entry, ENTRY_VALUE, value);
    });
}

/// The values of the attempt label and the match label, and the time at which the match began.
#[derive(Clone, Copy, Default)]
pub(super) struct OwnLabels<'m> {
    pub attempt: Option<&'m [u8]>,
    pub began_by: Option<&'m [u8]>,
    pub began: Option<&'m [u8]>,
}

impl OwnLabels<'_> {
    pub fn tenancy(&self) -> Tenancy {
        match self.attempt {
            Some(label) if label == ORPHANED.as_bytes() => Tenancy::Orphaned,
            Some(_) if self.attempt == self.began_by => Tenancy::Sole,
            _ => Tenancy::Shared,
        }
    }
}

/// Copies a metadata message, leaving out what the gateway put there.
pub(super) fn copy_without_own_entries<'m>(out: &mut Vec<u8>, metadata: &'m [u8]) -> OwnLabels<'m> {
    let (mut kept_from, mut read) = (0, 0);
    let mut own = OwnLabels::default();
    for field in wire::valid_fields(metadata) {
        let part = |number| wire::payloads(field.bytes(), number).last();
        let start = read;
        read += field.raw.len();
        match (field.number, part(ENTRY_KEY).unwrap_or_default()) {
            (LABELS, key) if key == ATTEMPT_LABEL.as_bytes() => own.attempt = part(ENTRY_VALUE),
            (LABELS, key) if key == MATCH_LABEL.as_bytes() => own.began_by = part(ENTRY_VALUE),
            (LABELS, key) if key.starts_with(SHARE_LABEL.as_bytes()) => {}
            (ANNOTATIONS, key) if key == BEGAN_ANNOTATION.as_bytes() => {
                own.began = part(ENTRY_VALUE)
            }
            (ANNOTATIONS, key) if OWN_ANNOTATIONS.map(str::as_bytes).contains(&key) => {}
            _ => continue,
        }
        out.extend_from_slice(&metadata[kept_from..start]);
        kept_from = read;
    }
    out.extend_from_slice(&metadata[kept_from..]);
    own
}
