//! The memory that callers can make the gateway hold: requests that are still arriving, large
//! requests in flight, answers that are not yet read, and the upkeep of their connections.
//!
//! A small request that has arrived holds none of it, since `--max-in-flight` bounds those.
//!
//! Each kind of use may fill the room only up to its own limit. So large requests cannot shut out
//! small ones, and one greedy connection cannot shut out other connections or their calls.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A request is small up to this size: a body of 16 KiB, with its headers and its stream.
pub const SMALL: usize = 24 << 10;
/// While a connection's calls hold no more than this together, they may use the whole room.
const FIRST_BYTES: usize = 32 << 10;

pub const FOR_LARGE: usize = 192 << 20;
const FOR_SMALL: usize = 224 << 20;
pub const FOR_CONNECTIONS: usize = 240 << 20;
const WHOLE: usize = 256 << 20;

#[derive(Default)]
pub struct Room {
    used: AtomicUsize,
    /// The part of `used` that connections hold.
    upkeep: AtomicUsize,
}

impl Room {
    pub fn used_by_calls(&self) -> usize {
        let used = self.used.load(Relaxed);
        used.saturating_sub(self.used_by_connections())
    }

    pub fn used_by_connections(&self) -> usize {
        self.upkeep.load(Relaxed)
    }

    /// Replaces `old` of the bytes in use by `new`, unless that grows them past the limit.
    fn replace(&self, old: usize, new: usize, limit: usize) -> bool {
        let fitting = |used| Some(used - old + new).filter(|used| new <= old || *used <= limit);
        old == new || self.used.fetch_update(Relaxed, Relaxed, fitting).is_ok()
    }

    /// As [`Self::replace`], for bytes that a connection holds.
    pub fn replace_upkeep(&self, old: usize, new: usize, limit: usize) -> bool {
        let fits = self.replace(old, new, limit);
        if fits && old != new {
            self.upkeep.fetch_add(new.wrapping_sub(old), Relaxed);
        }
        fits
    }
}

/// What the calls of one connection hold together. They all run on one thread.
#[derive(Default)]
pub struct Share(AtomicUsize);

/// Bytes that a call holds, until it is dropped.
pub struct Reservation<'a> {
    share: &'a Share,
    room: &'a Room,
    bytes: usize,
}

impl<'a> Reservation<'a> {
    pub fn new(share: &'a Share, room: &'a Room) -> Self {
        Self {
            share,
            room,
            bytes: 0,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// `false` if there is no room, and then nothing has changed. Shrinking always works.
    pub fn resize(&mut self, bytes: usize) -> bool {
        let share = self.share.0.load(Relaxed).saturating_sub(self.bytes) + bytes;
        let limit = match (share, bytes) {
            (..=FIRST_BYTES, _) => WHOLE,
            (_, ..=SMALL) => FOR_SMALL,
            _ => FOR_LARGE,
        };
        let fits = self.room.replace(self.bytes, bytes, limit);
        if fits {
            self.bytes = bytes;
            self.share.0.store(share, Relaxed);
        }
        fits
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill<'a>(share: &'a Share, room: &'a Room, each: usize) -> Vec<Reservation<'a>> {
        let take = || {
            let mut reservation = Reservation::new(share, room);
            reservation.resize(each).then_some(reservation)
        };
        std::iter::from_fn(take).collect()
    }

    #[test]
    fn each_kind_of_use_leaves_room_for_the_next() {
        let (room, greedy, other) = <(Room, Share, Share)>::default();
        let large = fill(&greedy, &room, 1 << 20);
        let small = fill(&greedy, &room, SMALL);
        assert_eq!((large.len(), small.len()), (192, (32 << 20) / SMALL));
        while room.replace_upkeep(0, 1 << 10, FOR_CONNECTIONS) {}
        assert_eq!(room.used_by_connections() >> 20, 16);
        assert_eq!(fill(&other, &room, SMALL).len(), 1);
    }

    #[test]
    fn any_series_of_reservations_is_counted_exactly_and_stays_within_the_limit() {
        let mut random = fastrand::Rng::with_seed(16);
        let (room, share) = <(Room, Share)>::default();
        let mut reservations: Vec<_> = (0..200).map(|_| Reservation::new(&share, &room)).collect();
        let mut refused = 0;
        for _ in 0..20_000 {
            let reservation = &mut reservations[random.usize(..200)];
            let most = 1 << random.u32(8..26);
            let (before, wanted) = (reservation.bytes(), random.usize(..most));
            let fits = reservation.resize(wanted);
            assert_eq!(reservation.bytes(), if fits { wanted } else { before });
            assert!(fits || wanted > before);
            refused += usize::from(!fits);
            let held: usize = reservations.iter().map(Reservation::bytes).sum();
            assert!(held <= WHOLE);
            assert_eq!((room.used_by_calls(), share.0.load(Relaxed)), (held, held));
        }
        drop(reservations);
        assert_eq!((room.used_by_calls(), refused > 0), (0, true));
    }
}
