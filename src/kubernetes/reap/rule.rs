//! Which GameServers to delete, from how each has looked over time. No I/O.
//!
//! - Players whom the allocation listed are reservations. Only a later change shows that somebody came.
//! - An empty counter or list shows that nobody came only if the game is known to fill it, and
//!   the server has been watched since it was allocated.

use std::time::{Duration, Instant};

use allocgate_api::ORPHANED;

/// A server is noted as unjoined after this long. Most matches have players by then, and so are
/// never written to.
const NOTE_AFTER: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy)]
pub struct Rule {
    pub grace: Duration,
    pub unjoined_after: Option<Duration>,
}

/// One version of a GameServer, as far as the rule cares.
#[derive(Debug, Clone, Default)]
pub struct Sighting {
    pub phase: Phase,
    /// The attempt label: a stamp, `orphaned`, or empty.
    pub label: String,
    /// The API server's records show that the match of that label has ended.
    pub has_outlived_match: bool,
    /// Changes whenever anyone allocates it.
    pub last_allocated: Option<String>,
    /// Kubernetes adds one for each change of its state, counters or lists.
    pub generation: i64,
    /// A reaper has carried out [`Verdict::NoteUnjoined`] at this generation.
    pub is_noted_unjoined: bool,
    /// `None`: it has none of the counters and lists of `--players`.
    pub players: Option<Players>,
}

/// What a server's counters and lists hold together.
#[derive(Debug, Clone, Copy, Default)]
pub struct Players {
    pub total: u64,
    /// Changes when anyone comes or goes.
    pub fingerprint: u64,
    /// Whether the players are exactly those that the allocation listed, by the gateway's
    /// annotation.
    pub are_as_reserved: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    /// Back in its fleet, for anyone to allocate.
    Free,
    Allocated,
    /// Starting, failing or being deleted.
    #[default]
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// It is in use, or is not due yet.
    Leave,
    /// Write on the server that nobody has come so far, for a reaper that has not watched it.
    NoteUnjoined,
    Delete(Reason),
    /// It would be deleted for this reason, but may have a match.
    Spare(Reason, Objection),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reason {
    Orphaned,
    Unjoined,
}

/// Why a server that is due is spared.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Objection {
    HasPlayers,
    NoSource,
    /// Its label is from an earlier match.
    Reused,
    /// No server of its game has been seen to gain a player.
    NeverFilled,
    /// It has only its reservations, but a game need not touch a list that names its players.
    Reserved,
    /// Players may have come and gone while no reaper was watching.
    Unwatched,
}

/// Who has been on a server since it was allocated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Visitors {
    Nobody,
    ReservationsOnly,
    Players,
    Unknown,
}

/// What is remembered of one GameServer.
#[derive(Debug, Clone)]
pub struct History {
    latest: Sighting,
    unchanged_since: Instant,
    visitors: Visitors,
    /// Whether the label is left from a match that has ended, and no gateway has stamped the server
    /// since. Whoever has the server now allocated it without a gateway.
    label_is_stale: bool,
    /// The latest version shows that this server's game itself adds the players who arrive.
    pub shows_game_counts: bool,
}

impl Sighting {
    fn total(&self) -> u64 {
        self.players.map_or(0, |players| players.total)
    }

    fn has_same_players(&self, other: &Self) -> bool {
        let fingerprint = |seen: &Self| seen.players.map(|players| players.fingerprint);
        fingerprint(self) == fingerprint(other)
    }

    /// Who has been on the server, judged by this version alone.
    fn visitors(&self) -> Visitors {
        match self.players.filter(|players| players.total > 0) {
            Some(players) if players.are_as_reserved => Visitors::ReservationsOnly,
            Some(_) => Visitors::Players,
            None if self.is_noted_unjoined || self.generation == 1 => Visitors::Nobody,
            None => Visitors::Unknown,
        }
    }
}

impl History {
    pub fn after(before: Option<&Self>, latest: Sighting, now: Instant) -> Self {
        let unchanged = before.filter(|Self { latest: seen, .. }| {
            (seen.phase, &seen.label, &seen.last_allocated)
                == (latest.phase, &latest.label, &latest.last_allocated)
                && seen.has_same_players(&latest)
        });
        let is_not_restamped =
            |before: &Self| [ORPHANED, &before.latest.label].contains(&&*latest.label);
        let still_stale =
            before.is_some_and(|before| before.label_is_stale && is_not_restamped(before));
        // The version just before this one, unless the watch has missed some.
        let previous = before.filter(|before| latest.generation <= before.latest.generation + 1);
        let game_added_players = previous.is_some_and(|Self { latest: seen, .. }| {
            seen.last_allocated == latest.last_allocated
                && seen.phase == Phase::Allocated
                && latest.total() > seen.total()
        });
        let had_players = before
            .is_some_and(|before| before.visitors == Visitors::Players && is_not_restamped(before));
        let visitors = match previous {
            _ if latest.phase != Phase::Allocated => Visitors::Nobody,
            Some(previous) => previous.visitors_with(&latest),
            None if had_players => Visitors::Players,
            None => latest.visitors(),
        };
        Self {
            unchanged_since: unchanged.map_or(now, |before| before.unchanged_since),
            visitors,
            label_is_stale: still_stale
                || latest.has_outlived_match
                || latest.phase == Phase::Free && !latest.label.is_empty(),
            shows_game_counts: game_added_players || latest.is_noted_unjoined,
            latest,
        }
    }

    pub fn generation(&self) -> i64 {
        self.latest.generation
    }

    /// Who has been on the server as of `next`, which is Allocated and directly follows the latest
    /// version.
    fn visitors_with(&self, next: &Sighting) -> Visitors {
        let seen = &self.latest;
        match (seen.phase, self.visitors) {
            (Phase::Allocated, _) if !seen.has_same_players(next) => Visitors::Players,
            (Phase::Allocated, Visitors::Unknown) => next.visitors(),
            (Phase::Allocated, visitors) => visitors,
            _ if next.total() == 0 => Visitors::Nobody,
            // The server has just been allocated. Either that allocation listed these players, or
            // an earlier match left them behind.
            _ => Visitors::ReservationsOnly,
        }
    }
}

impl Rule {
    /// `game_counts` says whether any server of the same game has had
    /// [`History::shows_game_counts`]. Time before `watched_since` does not count, because the
    /// server may have been allocated again unseen.
    pub fn verdict(
        &self,
        history: &History,
        game_counts: bool,
        watched_since: Instant,
        now: Instant,
    ) -> Verdict {
        let History {
            latest, visitors, ..
        } = history;
        let quiet = now.saturating_duration_since(history.unchanged_since.max(watched_since));
        if latest.phase != Phase::Allocated || latest.label.is_empty() {
            return Verdict::Leave;
        }
        if latest.label == ORPHANED {
            let spare = |objection| Verdict::Spare(Reason::Orphaned, objection);
            return match latest.players {
                _ if history.label_is_stale => spare(Objection::Reused),
                None => spare(Objection::NoSource),
                Some(players) if players.total > 0 && *visitors != Visitors::ReservationsOnly => {
                    spare(Objection::HasPlayers)
                }
                Some(_) if quiet < self.grace => Verdict::Leave,
                Some(_) => Verdict::Delete(Reason::Orphaned),
            };
        }
        let Some(wait) = self.unjoined_after.filter(|_| !history.label_is_stale) else {
            return Verdict::Leave;
        };
        let objection = match visitors {
            Visitors::Players => return Verdict::Leave,
            // In a game that does not count its players, every live match looks like this, so it is
            // not reported.
            Visitors::ReservationsOnly if !game_counts => return Verdict::Leave,
            Visitors::ReservationsOnly => Some(Objection::Reserved),
            _ if latest.players.is_none() => Some(Objection::NoSource),
            _ if !game_counts => Some(Objection::NeverFilled),
            Visitors::Unknown => Some(Objection::Unwatched),
            Visitors::Nobody => None,
        };
        match objection {
            Some(objection) if quiet >= wait => Verdict::Spare(Reason::Unjoined, objection),
            None if quiet >= wait => Verdict::Delete(Reason::Unjoined),
            None if quiet >= NOTE_AFTER.min(wait / 4) && !latest.is_noted_unjoined => {
                Verdict::NoteUnjoined
            }
            _ => Verdict::Leave,
        }
    }
}

#[cfg(test)]
mod tests;
