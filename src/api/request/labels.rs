//! Reads the labels and annotations of a request, and narrows its selectors by further labels.

use std::{borrow::Cow, collections::BTreeMap, hash::BuildHasher, sync::OnceLock};

use prost::Message;

use super::{
    MATCH_LABELS, NAMESPACE, PREFERRED_SELECTORS, REQUIRED_SELECTOR, Request, SELECTORS,
    is_allocated,
};
use crate::{Failure, pb, stamp, wire};

const MATCH_EXPRESSIONS: u32 = 6;
/// The key and the value of a map's entry. An expression's key has the same number.
const KEY: u32 = 1;
const VALUE: u32 = 2;
const MAX_GROWTH: usize = 128 << 10;

/// One of a request's selectors.
pub struct Selector<'r>(Cow<'r, [u8]>);

/// Labels that a selector can be narrowed by, encoded once.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MatchLabels(Vec<u8>);

impl MatchLabels {
    pub fn new(labels: &BTreeMap<String, String>) -> Self {
        let mut encoded = Vec::new();
        for (key, value) in labels {
            stamp::put_entry(&mut encoded, MATCH_LABELS, key.as_bytes(), value.as_bytes());
        }
        Self(encoded)
    }
}

impl Selector<'_> {
    pub fn encoded(&self) -> &[u8] {
        &self.0
    }

    /// The keys and values of its `matchLabels`.
    pub fn labels(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        wire::payloads(&self.0, MATCH_LABELS).map(key_and_value)
    }

    /// Equal for selectors that mean the same. Most have only labels, which need no decoding.
    pub(super) fn hash(&self, hasher: &impl BuildHasher) -> u64 {
        let labels = self.labels().map(|label| hasher.hash_one(label));
        let mut rest = None;
        for field in wire::valid_fields(&self.0).filter(|field| field.number != MATCH_LABELS) {
            let _ = rest
                .get_or_insert_with(pb::GameServerSelector::default)
                .merge(field.raw);
        }
        let rest = rest.map_or_else(Vec::new, |rest| rest.encode_to_vec());
        hasher.hash_one((labels.fold(0, u64::wrapping_add), rest))
    }

    /// The key of each of its labels and expressions. A label also has its value.
    pub fn conditions(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        wire::valid_fields(&self.0).filter_map(|field| match field.number {
            MATCH_LABELS => {
                let (key, value) = key_and_value(field.bytes());
                Some((key, Some(value)))
            }
            MATCH_EXPRESSIONS => Some((key_and_value(field.bytes()).0, None)),
            _ => None,
        })
    }
}

impl Request {
    pub fn each_selector(&self) -> impl Iterator<Item = Selector<'_>> {
        self.selectors().map(Selector)
    }

    /// A label that the request puts on its server.
    pub fn label(&self, key: &str) -> Option<&[u8]> {
        map_value(&self.message, self.patch_field, stamp::LABELS, key)
    }

    /// An annotation that the request puts on its server.
    pub fn annotation(&self, key: &str) -> Option<&[u8]> {
        map_value(&self.message, self.patch_field, stamp::ANNOTATIONS, key)
    }

    /// Replaces each `READY` selector by one copy for each of `choices`, with that choice's labels
    /// added. A selector that `has_chosen` stays as it is. `None` if they all do.
    pub fn narrowed<'l>(
        &self,
        choices: impl Iterator<Item = &'l MatchLabels> + Clone,
        has_chosen: impl Fn(&Selector<'_>) -> bool,
    ) -> Result<Option<Self>, Failure> {
        const USUAL_GROWTH: usize = 192;
        let mut message = Vec::with_capacity(self.size() + USUAL_GROWTH);
        wire::put_bytes(&mut message, NAMESPACE, self.namespace().as_bytes());
        let namespace = message.len() - self.namespace().len()..message.len();
        for field in wire::valid_fields(&self.message) {
            if !matches!(
                field.number,
                NAMESPACE | REQUIRED_SELECTOR | PREFERRED_SELECTORS | SELECTORS
            ) {
                message.extend_from_slice(field.raw);
            }
        }
        let mut is_narrowed = false;
        for selector in self.each_selector() {
            if is_allocated(&selector.0) || has_chosen(&selector) {
                wire::put_bytes(&mut message, SELECTORS, &selector.0);
                continue;
            }
            for MatchLabels(labels) in choices.clone() {
                is_narrowed = true;
                wire::put_message(&mut message, SELECTORS, |out| {
                    out.extend_from_slice(&selector.0);
                    out.extend_from_slice(labels);
                });
                if message.len() > self.size() + MAX_GROWTH {
                    return Err(Failure::BadRequest(format!(
                        "with a copy of each READY selector for each version of its queue, the request grows by over {} KiB; send fewer selectors",
                        MAX_GROWTH >> 10
                    )));
                }
            }
        }
        Ok(is_narrowed.then(|| Self {
            message: message.into(),
            namespace,
            has_selector_list: true,
            selectors_hash: OnceLock::new(),
            ..*self
        }))
    }
}

/// The value for `key` in a map that is the field `map` of the message in `field`. Of two entries
/// with one key, the last counts.
pub(crate) fn map_value<'m>(
    message: &'m [u8],
    field: u32,
    map: u32,
    key: &str,
) -> Option<&'m [u8]> {
    let entries = wire::payloads(message, field).flat_map(|inner| wire::payloads(inner, map));
    let with_key = (entries.map(key_and_value)).filter(|(other, _)| *other == key.as_bytes());
    with_key.last().map(|(_, value)| value)
}

#[inline]
fn key_and_value(entry: &[u8]) -> (&[u8], &[u8]) {
    wire::valid_fields(entry).fold((&[], &[]), |(key, value), field| match field.number {
        KEY => (field.bytes(), value),
        VALUE => (key, field.bytes()),
        _ => (key, value),
    })
}
