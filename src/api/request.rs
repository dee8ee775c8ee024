//! A caller's request, kept as bytes: we read and change only the fields we own.

use std::{
    borrow::Cow,
    hash::BuildHasher,
    ops::Range,
    sync::{LazyLock, OnceLock},
    time::SystemTime,
};

use bytes::Bytes;
use prost::Message;

use self::room::Room;
use super::{
    ATTEMPT_LABEL, DEFAULT_NAMESPACE, Failure, Handle, ORPHANED, RESERVED_ANNOTATION, Reserved,
    Seats, Stamp, grpc, pb, schema, stamp,
    wire::{self, Malformed},
};

pub mod labels;
pub mod lookup;
pub mod parts;
mod room;

const NAMESPACE: u32 = 1;
const MULTI_CLUSTER: u32 = 2;
const REQUIRED_SELECTOR: u32 = 3;
const PREFERRED_SELECTORS: u32 = 4;
const META_PATCH: u32 = 6;
const METADATA: u32 = 7;
const SELECTORS: u32 = 8;
const COUNTERS: u32 = 10;
const LISTS: u32 = 11;

const MULTI_CLUSTER_ENABLED: u32 = 1;
const POLICY_SELECTOR: u32 = 2;
const MATCH_LABELS: u32 = 1;
const SELECTOR_STATE: u32 = 2;
const ADD_VALUES: u32 = 1;
const ALLOCATED: u64 = pb::game_server_selector::GameServerState::Allocated as u64;

/// An `AllocationRequest` that is known to decode.
#[derive(Debug, Clone)]
pub struct Request {
    message: Bytes,
    /// Where the namespace is in `message`.
    namespace: Range<usize>,
    multi_cluster: bool,
    backfill: bool,
    has_actions: bool,
    /// A join is guarded for the server as it was seen, by [`Self::guarded`].
    is_join: bool,
    has_selector_list: bool,
    /// The field in which our labels go. It is `metadata` if the request has one, even an empty
    /// one, because Agones then ignores `metaPatch`.
    patch_field: u32,
    selectors_hash: OnceLock<u64>,
}

/// How one attempt's request differs from the caller's.
#[derive(Debug, Clone)]
pub struct Forward<'a> {
    pub namespace: &'a str,
    pub stamp: Option<Stamp>,
    /// A new match is marked with this time.
    pub now: SystemTime,
    /// For a drained cluster: keep only the selectors for running matches.
    pub allocated_only: bool,
    /// Keep only the selectors for a match that lists the request's player already. See
    /// [`Request::may_be_returning_player`].
    pub returning_only: bool,
    /// Keep only the selectors at these positions.
    pub selectors: Option<Range<usize>>,
}

impl Request {
    pub fn parse(message: Bytes) -> Result<Self, Malformed> {
        schema::REQUEST.check(&message)?;
        let (mut namespace, mut read) = (0..0, 0);
        let (mut multi_cluster, mut backfill, mut has_actions) = (false, false, false);
        let (mut has_selector_list, mut has_metadata, mut has_meta_patch) = (false, false, false);
        for field in wire::valid_fields(&message) {
            read += field.raw.len();
            match field.number {
                NAMESPACE => namespace = read - field.bytes().len()..read,
                MULTI_CLUSTER => {
                    let enabled = wire::number(field.bytes(), MULTI_CLUSTER_ENABLED);
                    multi_cluster = enabled.map_or(multi_cluster, |value| value != 0);
                }
                SELECTORS => {
                    has_selector_list = true;
                    backfill |= is_allocated(field.bytes());
                }
                METADATA => has_metadata = true,
                META_PATCH => has_meta_patch = true,
                COUNTERS | LISTS => has_actions = true,
                _ => {}
            }
        }
        let only_meta_patch = has_meta_patch && !has_metadata;
        let mut request = Self {
            message,
            multi_cluster,
            namespace,
            backfill,
            has_actions,
            is_join: false,
            has_selector_list,
            patch_field: if only_meta_patch {
                META_PATCH
            } else {
                METADATA
            },
            selectors_hash: OnceLock::new(),
        };
        if !has_selector_list {
            let backfill = request.selectors().any(|selector| is_allocated(&selector));
            request.backfill = backfill;
        }
        Ok(request)
    }

    /// A request with the same metadata and actions, which selects only this handle's server.
    pub fn joining(&self, handle: &Handle) -> Self {
        const REPLACED: [u32; 5] = [
            NAMESPACE,
            MULTI_CLUSTER,
            REQUIRED_SELECTOR,
            PREFERRED_SELECTORS,
            SELECTORS,
        ];
        let mut message = Vec::new();
        wire::put_bytes(&mut message, NAMESPACE, handle.namespace().as_bytes());
        put_selector(&mut message, |labels| {
            stamp::put_match_label(labels, &handle.stamp().digits())
        });
        wire::valid_fields(&self.message)
            .filter(|field| !REPLACED.contains(&field.number))
            .for_each(|field| message.extend_from_slice(field.raw));
        Self::join(message)
    }

    /// A join that applies only if its server also meets `guard`, which was made for the server as
    /// it was `seen`.
    pub fn guarded(
        &self,
        guard: &pb::GameServerSelector,
        seen: Option<&pb::AllocationResponse>,
    ) -> Self {
        let mut message = Vec::new();
        for field in wire::valid_fields(&self.message) {
            match field.number {
                SELECTORS => wire::put_message(&mut message, SELECTORS, |selector| {
                    selector.extend_from_slice(field.bytes());
                    selector.extend(guard.encode_to_vec());
                }),
                LISTS => wire::put_message(&mut message, LISTS, |entry| {
                    put_newcomers_first(entry, field.bytes(), seen);
                }),
                _ => message.extend_from_slice(field.raw),
            }
        }
        Self::join(message)
    }

    fn join(message: Vec<u8>) -> Self {
        let request = Self::parse(message.into()).expect("every field was checked or is ours");
        Self {
            is_join: true,
            ..request
        }
    }

    /// Refuses an action that no server would get, and a backfill whose selectors would grow too
    /// much by being narrowed to its party.
    pub fn check_actions(&self) -> Result<(), Failure> {
        if self.has_actions {
            Seats::check(&self.decoded()).map_err(Failure::BadRequest)?;
        }
        let Some(room) = self.room() else {
            return Ok(());
        };
        if let Some(what) = room.first_withheld()
            && self.selectors_that_share().all(|shares| shares)
        {
            return Err(Failure::BadRequest(format!(
                "{what}: this capacity could drop players from a running match, and the request \
                 has no READY selector; leave the capacity out, or set it in a join"
            )));
        }
        let most = room.max_selectors();
        if self.selectors_that_share().filter(|shares| *shares).count() > most {
            return Err(Failure::BadRequest(format!(
                "with these counter and list actions, a request may have {most} ALLOCATED selectors at most"
            )));
        }
        Ok(())
    }

    /// Whether it sets a capacity that only a Ready server gets. Its `ALLOCATED` and `READY`
    /// selectors then cannot share an attempt.
    pub fn withholds_capacity(&self) -> bool {
        (self.room()).is_some_and(|room| room.first_withheld().is_some())
    }

    /// Whether it adds one player, and would take a full match that lists that player already.
    pub fn may_be_returning_player(&self) -> bool {
        self.room().is_some_and(|room| {
            let mut shared = self.selectors().filter(|selector| is_allocated(selector));
            shared.any(|selector| room.for_returning_player(&selector).is_some())
        })
    }

    /// The room that a backfill must find in a running match.
    fn room(&self) -> Option<Room> {
        let takes_room = self.backfill && self.has_actions && !self.is_join;
        takes_room.then(|| Room::taken_by(self.decoded()))?
    }

    /// Decodes the request, without the fields that our schema does not know.
    pub fn decoded(&self) -> pb::AllocationRequest {
        Message::decode(&self.message[..]).unwrap_or_default()
    }

    pub fn size(&self) -> usize {
        self.message.len()
    }

    /// Whether it changes a counter or a list.
    pub fn has_actions(&self) -> bool {
        self.has_actions
    }

    pub fn namespace(&self) -> &str {
        match str::from_utf8(&self.message[self.namespace.clone()]) {
            Ok("") | Err(_) => DEFAULT_NAMESPACE,
            Ok(namespace) => namespace,
        }
    }

    pub fn multi_cluster(&self) -> bool {
        self.multi_cluster
    }

    /// Whether a selector asks for an Allocated server, which may be running a match.
    pub fn is_backfill(&self) -> bool {
        self.backfill
    }

    /// The encoded policy selector, in pieces. Agones ignores it while multi-cluster is off.
    pub fn policy_selector_bytes(&self) -> impl Iterator<Item = &[u8]> {
        let message = if self.multi_cluster {
            &self.message[..]
        } else {
            &[]
        };
        wire::payloads(message, MULTI_CLUSTER)
            .flat_map(|setting| wire::payloads(setting, POLICY_SELECTOR))
    }

    /// The policy selector's labels, sorted by key.
    pub fn policy_selector(&self) -> Vec<(&str, &str)> {
        let labels: std::collections::BTreeMap<_, _> = self
            .policy_selector_bytes()
            .flat_map(|selector| wire::payloads(selector, MATCH_LABELS))
            .map(|entry| (wire::text(entry, 1), wire::text(entry, 2)))
            .collect();
        labels.into_iter().collect()
    }

    /// The selectors in the order Agones tries them.
    fn selectors(&self) -> impl Iterator<Item = Cow<'_, [u8]>> {
        let (list, required) = if self.has_selector_list {
            (SELECTORS, None)
        } else {
            // Occurrences of a singular message merge, which is what joining their bytes does.
            let pieces = wire::payloads(&self.message, REQUIRED_SELECTOR);
            let required = pieces.flatten().copied().collect();
            (PREFERRED_SELECTORS, Some(Cow::Owned(required)))
        };
        wire::payloads(&self.message, list)
            .map(Cow::Borrowed)
            .chain(required)
    }

    /// For each selector, whether it asks for an Allocated server.
    pub fn selectors_that_share(&self) -> impl Iterator<Item = bool> {
        self.selectors().map(|selector| is_allocated(&selector))
    }

    /// Whether an attempt with only these selectors, or else with all, may land on a running match.
    pub fn may_share(&self, selectors: Option<&Range<usize>>) -> bool {
        self.backfill
            && selectors.is_none_or(|only| {
                let mut kept = self.selectors_that_share().take(only.end).skip(only.start);
                kept.any(|shares| shares)
            })
    }

    pub fn decoded_selectors(&self) -> impl Iterator<Item = pb::GameServerSelector> {
        self.selectors()
            .map(|selector| pb::GameServerSelector::decode(&*selector).unwrap_or_default())
    }

    /// A hash that is equal for requests that look for the same servers. It is stable only within
    /// this process. A backfill's room is part of it, because a cluster that has no match for a
    /// party may have one for a single player. The selectors' order is not, because it changes
    /// nothing about whether a cluster has a server.
    pub fn selectors_hash(&self) -> u64 {
        static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);
        *self.selectors_hash.get_or_init(|| {
            let hashes = self.each_selector().map(|it| it.hash(&*HASHER));
            let canonical = hashes.fold(0, u64::wrapping_add);
            let room = self.room();
            let seats = (room.as_ref()).map(|room| room.for_newcomers(self.decoded_selectors()));
            HASHER.hash_one((canonical, seats))
        })
    }

    /// Bytes that are equal for requests that mean the same, whatever their map order, protocol or
    /// spelling. Stored idempotency records hold a hash of them, so they must not change.
    pub fn canonical(&self) -> Vec<u8> {
        let mut request = self.decoded();
        request.namespace = self.namespace().to_owned();
        request.game_server_selectors = self.decoded_selectors().collect();
        request.required_game_server_selector = None;
        request.preferred_game_server_selectors.clear();
        let deprecated_patch = request.meta_patch.take();
        let metadata = request.metadata.take().or(deprecated_patch);
        let metadata = request.metadata.insert(metadata.unwrap_or_default());
        metadata.labels.remove(ATTEMPT_LABEL);
        let setting = request.multi_cluster_setting.get_or_insert_default();
        setting.policy_selector.get_or_insert_default();

        let mut unknown = Vec::new();
        let _ = schema::REQUEST.walk(&self.message, &mut |field| unknown.push(field));
        unknown.sort_unstable();
        let mut canonical = request.encode_to_vec();
        canonical.extend(unknown.concat());
        canonical
    }

    /// The gRPC frame to send to a cluster.
    pub fn forward(&self, to: Forward<'_>) -> Bytes {
        const STAMP_ROOM: usize = 192;
        let size = self.message.len() + to.namespace.len() + STAMP_ROOM;
        let rewrites_selectors = self.backfill || to.allocated_only || to.selectors.is_some();
        let shares = self.may_share(to.selectors.as_ref());
        let room = shares.then(|| self.room()).flatten();
        grpc::frame_with(size, |out| {
            wire::put_bytes(out, NAMESPACE, to.namespace.as_bytes());
            let mut stamp = to.stamp;
            for field in wire::valid_fields(&self.message) {
                match field.number {
                    // Only the gateway may add parts, because they carry their own stamps.
                    NAMESPACE | parts::FURTHER_PARTS => {}
                    MULTI_CLUSTER => wire::put_message(out, MULTI_CLUSTER, |out| {
                        wire::valid_fields(field.bytes())
                            .filter(|inner| inner.number != MULTI_CLUSTER_ENABLED)
                            .for_each(|inner| out.extend_from_slice(inner.raw));
                    }),
                    META_PATCH | METADATA => wire::put_message(out, field.number, |out| {
                        stamp::copy_without_own_entries(out, field.bytes());
                        if let Some(stamp) = stamp.take_if(|_| field.number == self.patch_field) {
                            self.put_stamp(out, stamp, shares, &to);
                        }
                    }),
                    REQUIRED_SELECTOR | PREFERRED_SELECTORS | SELECTORS if rewrites_selectors => {}
                    COUNTERS if let Some(room) = &room => wire::put_message(out, COUNTERS, |out| {
                        room.put_counter_action(out, field.bytes());
                    }),
                    LISTS if let Some(room) = &room => wire::put_message(out, LISTS, |out| {
                        room.put_list_action(out, field.bytes());
                    }),
                    _ => out.extend_from_slice(field.raw),
                }
            }
            if let Some(stamp) = stamp {
                wire::put_message(out, METADATA, |out| self.put_stamp(out, stamp, shares, &to));
            }
            if rewrites_selectors {
                self.put_selectors(out, &to, room.as_ref());
            }
        })
    }

    fn put_selectors(&self, out: &mut Vec<u8>, to: &Forward<'_>, room: Option<&Room>) {
        let selectors = (self.selectors().enumerate())
            .filter(|(at, _)| to.selectors.as_ref().is_none_or(|only| only.contains(at)))
            .filter(|(_, selector)| !to.allocated_only || is_allocated(selector));
        for (_, selector) in selectors {
            match room.filter(|_| is_allocated(&selector)) {
                None if to.returning_only => {}
                None => put_without_orphans(out, &selector),
                Some(room) if to.returning_only => {
                    let listed = room.for_returning_player(&selector);
                    (listed.into_iter()).for_each(|listed| put_without_orphans(out, &listed));
                }
                Some(room) => {
                    (room.narrow(&selector)).for_each(|narrow| put_without_orphans(out, &narrow));
                }
            }
        }
    }

    fn put_stamp(&self, out: &mut Vec<u8>, stamp: Stamp, shares: bool, to: &Forward<'_>) {
        stamp::put_label(out, &stamp.digits());
        if shares {
            return stamp::put_share_label(out, stamp);
        }
        stamp::put_match_label(out, &stamp.digits());
        stamp::put_began(out, to.now);
        if self.has_actions
            && let Some(reserved) = Reserved::annotation_for(&self.decoded(), stamp)
        {
            stamp::put_annotation(out, RESERVED_ANNOTATION, reserved.as_bytes());
        }
    }
}

/// Appends a caller's selector. An orphan is Allocated too, but has no match to bring players to.
fn put_without_orphans(out: &mut Vec<u8>, selector: &[u8]) {
    static NOT_ORPHANED: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let expression = pb::LabelMatchExpressions {
            key: ATTEMPT_LABEL.into(),
            operator: pb::label_match_expressions::Operator::NotIn.into(),
            values: vec![ORPHANED.into()],
        };
        let selector = pb::GameServerSelector {
            match_expressions: vec![expression],
            ..Default::default()
        };
        selector.encode_to_vec()
    });
    wire::put_message(out, SELECTORS, |out| {
        out.extend_from_slice(selector);
        if is_allocated(selector) {
            out.extend_from_slice(&NOT_ORPHANED);
        }
    });
}

/// Copies one entry of `lists`, and moves the players that were `seen` on the server to the end. Agones
/// adds values in order, so one of those who has just left cannot take a seat that is kept for a newcomer.
fn put_newcomers_first(out: &mut Vec<u8>, entry: &[u8], seen: Option<&pb::AllocationResponse>) {
    let name = wire::text(entry, 1);
    let list = seen.and_then(|server| server.lists.get(name));
    let listed = list.iter().flat_map(|list| &list.values);
    let listed: foldhash::HashSet<_> = listed.map(String::as_bytes).collect();
    wire::put_bytes(out, 1, name.as_bytes());
    wire::put_message(out, 2, |action| {
        let mut fields = Vec::from_iter(wire::payloads(entry, 2).flat_map(wire::valid_fields));
        fields.sort_by_key(|field| field.number == ADD_VALUES && listed.contains(field.bytes()));
        (fields.iter()).for_each(|field| action.extend_from_slice(field.raw));
    });
}

/// Enums are 32 bits wide: decoders drop the rest of a longer varint, and so must we.
fn is_allocated(selector: &[u8]) -> bool {
    wire::number(selector, SELECTOR_STATE).is_some_and(|state| state & 0xffff_ffff == ALLOCATED)
}

/// Appends a selector for the Allocated server with these labels.
fn put_selector(out: &mut Vec<u8>, put_labels: impl FnOnce(&mut Vec<u8>)) {
    wire::put_message(out, SELECTORS, |selector| {
        put_labels(selector);
        wire::put_varint(selector, SELECTOR_STATE, ALLOCATED);
    });
}

#[cfg(test)]
mod tests;
