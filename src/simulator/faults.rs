//! What can go wrong with a call, and which calls it happens to.

use std::{collections::VecDeque, time::Duration};

use allocgate_api::CONTENTION_MESSAGE;
use bytes::Bytes;

#[derive(Clone, Debug)]
pub enum Fault {
    /// Never allocates and never answers. Health stays as it is.
    Hang,
    /// A slow update: waits, then allocates and answers, even if the caller has left.
    Late(Duration),
    /// Like `Late`, but waits for `release`.
    Hold,
    /// Joins a batch only on `release`, so it is dropped if the caller has left by then.
    HoldInQueue,
    /// Allocates two servers and answers with the second, as when Agones repeats an
    /// update that timed out but went through.
    AllocateTwice,
    /// Allocates at once and answers on `release`.
    HoldAnswer,
    /// Allocates and loses the answer.
    Lose(Loss),
    /// Fails the call at once and allocates this much later, so a lookup can overtake it.
    LoseThenAllocate(Loss, Duration),
    /// Fails the call as `Lose` does, but allocates nothing.
    Drop(Loss),
    /// Resets the stream with REFUSED_STREAM; allocates nothing.
    RefuseStream,
    /// This raw `grpc-status` and message; allocates nothing.
    Status(u32, String),
    /// This HTTP status and no `grpc-status`, as from a proxy; allocates nothing.
    Http(u16),
    /// Answers OK with these bytes as the message; allocates nothing.
    Answer(Bytes),
}

impl Fault {
    pub fn status(code: u32, message: &str) -> Self {
        Self::Status(code, message.into())
    }

    /// Agones's usual error under contention. `Lose(Loss::UpdateConflict)` is the same error after
    /// a write that went through.
    pub fn update_conflict() -> Self {
        Self::Drop(Loss::UpdateConflict)
    }

    /// Agones's rarer error under contention, with the code Aborted.
    pub fn contention() -> Self {
        Self::status(tonic::Code::Aborted as u32, CONTENTION_MESSAGE)
    }
}

/// What the caller gets in place of its answer.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    /// The stream is reset with INTERNAL_ERROR.
    Reset,
    /// The connection is cut, with every call on it.
    Disconnect,
    Unavailable,
    /// Unknown, `could not update the selected GameServer`.
    UpdateConflict,
    /// No answer ever comes.
    Silence,
    /// OK, with a message that is not protobuf.
    Malformed,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Health {
    #[default]
    Serving,
    NotServing,
    /// Health checks are Unimplemented, as on an old allocator or one behind a mesh.
    Unimplemented,
}

#[derive(Default)]
pub struct Faults {
    pub allocations: Schedule,
    pub lookups: Schedule,
    pub health: Health,
    random: Option<(fastrand::Rng, f64, Vec<Fault>)>,
}

#[derive(Default)]
pub struct Schedule {
    next: VecDeque<Fault>,
    pub always: Option<Fault>,
}

impl Schedule {
    pub fn queue(&mut self, calls: usize, fault: Fault) {
        self.next.extend(std::iter::repeat_n(fault, calls));
    }
}

impl Faults {
    pub fn randomize(&mut self, seed: u64, share: f64, faults: Vec<Fault>) {
        self.random = Some((fastrand::Rng::with_seed(seed), share, faults));
    }

    /// The fault for a call that has just arrived: queued, else standing, else random.
    pub fn draw(&mut self, is_lookup: bool) -> Option<Fault> {
        let schedule = if is_lookup {
            &mut self.lookups
        } else {
            &mut self.allocations
        };
        let scheduled = schedule.next.pop_front();
        scheduled.or_else(|| schedule.always.clone()).or_else(|| {
            let (rng, share, faults) = self.random.as_mut()?;
            (rng.f64() < *share).then(|| rng.choice(faults.iter()).cloned())?
        })
    }
}
