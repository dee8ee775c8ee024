//! The calls that are waiting for one server's next write.
//!
//! A *batch* is the calls that share a write. Each is checked against the server as the ones before
//! it leave it, and is answered with the server as it leaves it itself. So the callers see what they
//! would have seen with a write each.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use allocgate_api::{Failure, MATCH_LABEL, OWN_PREFIX, RECEIPTS_ANNOTATION, is_stamp_label, pb};
use allocgate_model::{GameServer, IgnoredAction, Labels, State, metadata_patch, selector};
use jiff::Timestamp;
use tokio::{
    sync::{oneshot, watch},
    time::Instant,
};

use super::{
    Entry, View,
    choose::Position,
    patience::{Pace, Patience},
};
use crate::{
    Stored,
    allocate::Call,
    lookup::answer,
    receipts::{MAX_RECEIPTS, Receipt, Receipts},
    request::Part,
};

/// A batch must leave room among the receipts, by which its own write is recognised.
const MAX_BATCH: usize = MAX_RECEIPTS / 4;

pub struct Queue {
    /// The stored server with the batch that is being written, and then `claims`, applied to it.
    pub expected: GameServer,
    /// Set when `expected` includes a call that has not happened and will not.
    is_expected_wrong: bool,
    /// The stored version that `expected` builds on.
    built_on: u64,
    claims: VecDeque<Claim>,
    /// How many of the next claims get a write each, to find the one that spoilt their batch.
    to_write_alone: usize,
    pace: Pace,
    /// Changes whenever a write ends.
    pub settled: watch::Sender<()>,
}

/// A call's place in a queue.
pub struct Claim {
    call: Arc<Call>,
    /// The selector that chose this server.
    position: Position,
    /// Numbers the queue's writes, so that claims which can share a write have the same number.
    write_number: u32,
    patience: Patience,
    tell: oneshot::Sender<Verdict>,
}

pub enum Verdict {
    Allocated(pb::AllocationResponse),
    /// The server no longer matches or has become too busy, and nothing was written.
    Taken,
    /// The API server would not write this server.
    Refused(Failure),
    Failed(Failure),
}

pub struct Batch {
    pub before: Arc<Stored>,
    pub after: GameServer,
    /// Each with its answer.
    claims: Vec<(Claim, pb::AllocationResponse)>,
    /// How many of its calls allocate, and how many have in this match before.
    pub allocations: usize,
    pub earlier_allocations: usize,
    /// For each reason of a warning event, the first message.
    pub warnings: BTreeMap<&'static str, String>,
}

/// How a batch's write ended.
pub enum Written {
    Done,
    /// Another write got in first, and the view has its result.
    Conflict,
    Invalid(String),
    Forbidden(String),
    Failed(Failure),
}

impl View {
    /// Takes the next batch out of the server's queue. If there is none, the queue is closed.
    pub(crate) fn next_batch(&self, server: &str) -> Option<Batch> {
        let next = |entry: &mut Entry| {
            let queue = entry.queue.as_mut()?;
            let is_current = self.check_current(&entry.stored.server.namespace);
            let batch = queue.next_batch(&entry.stored, is_current);
            entry.queue.take_if(|_| batch.is_none());
            batch
        };
        self.servers.lock().edit(server, next)?
    }

    /// Ends a call that is in the server's queue. One whose batch is being written is not in it.
    pub(crate) fn withdraw(&self, server: &str, call: &Arc<Call>) {
        let withdraw = |entry: &mut Entry| {
            let queue = entry.queue.as_mut()?;
            let at = (queue.claims.iter()).position(|claim| Arc::ptr_eq(&claim.call, call))?;
            queue.is_expected_wrong = true;
            queue.claims.remove(at)
        };
        if let Some(claim) = self.servers.lock().edit(server, withdraw).flatten() {
            claim.end(Verdict::Failed(Failure::Contention));
        }
    }

    /// Whether one of the batch's calls has begun a match which the view has since seen end.
    pub(crate) fn saw_a_match_end(&self, batch: &Batch) -> bool {
        let servers = self.servers.lock();
        (batch.claims.iter()).any(|(claim, _)| servers.stamps.saw_end(claim.part().receipt))
    }

    /// Answers the batch's calls, or puts them back. Returns whether the queue has more to write.
    pub(crate) fn settle(&self, server: &str, batch: Batch, written: Written) -> bool {
        let settle = |entry: &mut Entry| {
            entry.queue.as_mut()?.settle(&entry.stored, batch, written);
            entry.queue.take_if(|queue| queue.claims.is_empty());
            entry.queue.as_ref().map(drop)
        };
        self.servers.lock().edit(server, settle).flatten().is_some()
    }
}

impl Queue {
    pub fn new(stored: &Stored) -> Box<Self> {
        Box::new(Self {
            expected: stored.server.clone(),
            is_expected_wrong: false,
            built_on: stored.version,
            claims: VecDeque::new(),
            to_write_alone: 0,
            pace: Pace::from_now(),
            settled: watch::Sender::new(()),
        })
    }

    pub fn push(&mut self, mut claim: Claim) {
        let GameServer {
            labels,
            annotations,
            ..
        } = &self.expected;
        let last_write = self.claims.back().map_or(0, |last| last.write_number);
        claim.write_number = last_write + u32::from(claim.overwrites(labels, annotations));
        claim.apply(&mut self.expected);
        self.claims.push_back(claim);
    }

    /// How long its last call would wait behind others that it cannot share a write with.
    pub fn expected_wait(&self) -> Duration {
        let ends = self.claims.front().zip(self.claims.back());
        let writes = ends.map_or(0, |(first, last)| {
            last.write_number.saturating_sub(first.write_number)
        });
        self.pace.time_for(writes)
    }

    fn next_batch(
        &mut self,
        stored: &Arc<Stored>,
        is_current: Result<(), Failure>,
    ) -> Option<Batch> {
        while let wait = self.expected_wait()
            && let Some(claim) = self
                .claims
                .pop_back_if(|last| last.patience.leaves_at(wait))
        {
            claim.end(Verdict::Taken);
            self.is_expected_wrong = true;
        }
        let mut receipts = Receipts::on(&stored.server);
        let mut batch = Batch::new(stored, receipts.all().len());
        let most = if self.to_write_alone > 0 {
            1
        } else {
            MAX_BATCH
        };
        while batch.claims.len() < most
            && let Some(claim) = self.claims.pop_front_if(|claim| batch.can_include(claim))
        {
            self.to_write_alone = self.to_write_alone.saturating_sub(1);
            let verdict = match &is_current {
                _ if receipts.contains(claim.part().receipt) => {
                    Verdict::Allocated(answer(&stored.server))
                }
                Err(stale) => Verdict::Failed(stale.clone()),
                _ if !claim.is_wanted() => Verdict::Failed(Failure::Contention),
                _ if !claim.fits(&batch.after) => Verdict::Taken,
                Ok(()) => {
                    batch.add(claim, &mut receipts);
                    continue;
                }
            };
            claim.end(verdict);
            self.is_expected_wrong = true;
        }
        receipts.put_on(&mut batch.after);
        if self.is_expected_wrong || self.built_on != stored.version {
            self.rebuild(&batch.after, stored.version);
        }
        (!batch.claims.is_empty()).then_some(batch)
    }

    /// Works out `expected` again. The calls that no longer fit leave now, to choose another server.
    fn rebuild(&mut self, base: &GameServer, version: u64) {
        (self.expected, self.built_on, self.is_expected_wrong) = (base.clone(), version, false);
        for claim in std::mem::take(&mut self.claims) {
            match claim.fits(&self.expected) {
                true => self.push(claim),
                false => claim.end(Verdict::Taken),
            }
        }
    }

    fn settle(&mut self, stored: &Stored, batch: Batch, written: Written) {
        self.settled.send_replace(());
        if matches!(written, Written::Done) {
            self.pace.count_write();
        }
        let is_as_expected = matches!(written, Written::Done) && stored.server == batch.after;
        match is_as_expected {
            true => self.built_on = stored.version,
            false => self.is_expected_wrong = true,
        }
        let count = batch.claims.len();
        let refusal = |why: &str| format!("the API server refused the allocation: {why}");
        if matches!(written, Written::Invalid(_)) && count > 1 {
            self.to_write_alone = count;
        }
        for (claim, answer) in batch.claims.into_iter().rev() {
            match &written {
                Written::Done => claim.end(Verdict::Allocated(answer)),
                Written::Conflict => self.claims.push_front(claim),
                Written::Invalid(_) if count > 1 => self.claims.push_front(claim),
                Written::Invalid(why) => {
                    claim.end(Verdict::Refused(Failure::BadRequest(refusal(why))))
                }
                Written::Forbidden(why) => {
                    claim.end(Verdict::Refused(Failure::Forbidden(refusal(why))))
                }
                Written::Failed(failure) => claim.end(Verdict::Failed(failure.clone())),
            }
        }
    }
}

impl Batch {
    fn new(stored: &Arc<Stored>, earlier_allocations: usize) -> Self {
        let mut after = stored.server.clone();
        // The receipts are put back at the end, so that no answer has to copy them.
        after.annotations.remove(RECEIPTS_ANNOTATION);
        Self {
            before: stored.clone(),
            after,
            claims: Vec::new(),
            allocations: 0,
            earlier_allocations,
            warnings: BTreeMap::new(),
        }
    }

    /// A game learns of each session from the metadata that its call sets. So a call must not
    /// share a write with one whose metadata it would overwrite before the game has seen it.
    fn can_include(&self, claim: &Claim) -> bool {
        let mut earlier = self.claims.iter().filter_map(|(other, _)| other.patch());
        !earlier.any(|patch| claim.overwrites(&patch.labels, &patch.annotations))
    }

    fn add(&mut self, claim: Claim, receipts: &mut Receipts) {
        let match_before = self.after.label(MATCH_LABEL).map(str::to_owned);
        let was_ready = self.after.state == State::Ready;
        for IgnoredAction { reason, message } in claim.apply(&mut self.after) {
            self.warnings.entry(reason).or_insert(message);
        }
        if was_ready || self.after.label(MATCH_LABEL) != match_before.as_deref() {
            *receipts = Receipts::default();
        }
        receipts.add(claim.part().receipt, SystemTime::now());
        self.allocations += usize::from(!claim.part().only_labels);
        self.claims.push((claim, answer(&self.after)));
    }

    pub fn last_receipt(&self) -> Option<Receipt> {
        self.claims.last().map(|(claim, _)| claim.part().receipt)
    }

    /// Whether all its callers have hung up.
    pub fn is_abandoned(&self) -> bool {
        self.claims.iter().all(|(claim, _)| claim.tell.is_closed())
    }
}

impl Claim {
    pub fn new(
        call: Arc<Call>,
        position: Position,
        patience: Patience,
    ) -> (Self, oneshot::Receiver<Verdict>) {
        let (tell, verdict) = oneshot::channel();
        (
            Self {
                call,
                position,
                write_number: 0,
                patience,
                tell,
            },
            verdict,
        )
    }

    fn part(&self) -> &Part {
        &self.call.allocation.parts[self.position.0]
    }

    fn patch(&self) -> Option<&pb::MetaPatch> {
        metadata_patch(&self.part().request)
    }

    /// Whether it gives one of the caller's labels or annotations another value.
    fn overwrites(&self, labels: &Labels, annotations: &Labels) -> bool {
        let differs = |earlier: &Labels, later: &Labels| {
            let mut later = later.iter().filter(|(key, _)| !key.starts_with(OWN_PREFIX));
            later.any(|(key, value)| earlier.get(key).is_some_and(|other| other != value))
        };
        self.patch().is_some_and(|patch| {
            differs(labels, &patch.labels) || differs(annotations, &patch.annotations)
        })
    }

    fn is_wanted(&self) -> bool {
        !self.tell.is_closed() && Instant::now() < self.call.expires
    }

    fn fits(&self, server: &GameServer) -> bool {
        selector::matches(
            &self.part().request.game_server_selectors[self.position.1],
            server,
        )
    }

    fn apply(&self, server: &mut GameServer) -> Vec<IgnoredAction> {
        // A caller that is no gateway would not overwrite the last match's stamps.
        if server.state == State::Ready {
            server.labels.retain(|key, _| !is_stamp_label(key));
        }
        match self.patch().filter(|_| self.part().only_labels) {
            Some(patch) => {
                server.patch(&patch.labels, &patch.annotations);
                Vec::new()
            }
            None => server.allocate(&self.part().request, Timestamp::now()),
        }
    }

    fn end(self, verdict: Verdict) {
        let _ = self.tell.send(verdict);
    }
}
