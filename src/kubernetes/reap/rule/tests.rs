use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use super::*;

/// What really happens to a server. The rule sees only sightings of it.
#[derive(Default)]
struct World {
    seen: Sighting,
    list: BTreeSet<u64>,
    /// What the gateway's annotation says. `None` after a backfill.
    annotation: Option<BTreeSet<u64>>,
    noted_at: Option<i64>,
    /// Somebody other than the allocation has changed the list in this match.
    has_been_changed: bool,
    quiet_for: u64,
}

impl World {
    /// Does one thing, or nothing.
    fn step(&mut self, rng: &mut fastrand::Rng, second: u64) {
        let (phase, list) = (self.seen.phase, self.list.clone());
        let marks = (self.seen.label.clone(), self.seen.last_allocated.clone());
        let is_allocated = phase == Phase::Allocated;
        let is_stamped = is_allocated && self.seen.label != ORPHANED;
        match rng.u8(..24) {
            0..8 if !is_allocated => {
                self.list.extend(rng.bool().then_some(second));
                self.annotation = Some(self.list.clone());
                self.stamp(second);
            }
            // A backfill.
            0 if is_stamped => {
                self.list.insert(second);
                self.annotation = None;
                self.stamp(second);
            }
            1 | 2 if is_stamped && self.annotation.is_some() => self.seen.label = ORPHANED.into(),
            3 if is_allocated => drop(self.list.insert(second)),
            4 | 5 if is_allocated => drop(self.list.pop_last()),
            6 => (self.seen.phase, self.list) = (Phase::Free, BTreeSet::new()),
            _ => {}
        }
        self.has_been_changed = match (is_allocated, self.seen.phase) {
            (true, Phase::Allocated) => self.has_been_changed || self.list != list,
            _ => false,
        };
        let status_changed = (phase, &list) != (self.seen.phase, &self.list);
        self.seen.generation += i64::from(status_changed);
        let is_quiet =
            !status_changed && marks == (self.seen.label.clone(), self.seen.last_allocated.clone());
        self.quiet_for = if is_quiet { self.quiet_for + 1 } else { 0 };
    }

    fn stamp(&mut self, second: u64) {
        (self.seen.phase, self.seen.label) = (Phase::Allocated, format!("{second:032x}"));
        self.seen.last_allocated = Some(second.to_string());
    }

    fn sighting(&self) -> Sighting {
        let players = Players {
            total: self.list.len() as u64,
            fingerprint: BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.list),
            are_as_reserved: self.annotation.as_ref() == Some(&self.list),
        };
        Sighting {
            players: Some(players),
            is_noted_unjoined: self.noted_at == Some(self.seen.generation),
            ..self.seen.clone()
        }
    }

    /// Why a reaper that knew everything would delete it.
    fn due(&self, rule: &Rule, seen_for: u64) -> Option<Reason> {
        let quiet = Duration::from_secs(self.quiet_for.min(seen_for));
        if self.seen.phase != Phase::Allocated {
            None
        } else if self.seen.label == ORPHANED {
            let is_unused = self.list.is_empty() || !self.has_been_changed;
            (is_unused && quiet >= rule.grace).then_some(Reason::Orphaned)
        } else {
            let is_unjoined = self.list.is_empty() && !self.has_been_changed;
            (is_unjoined && quiet >= rule.unjoined_after?).then_some(Reason::Unjoined)
        }
    }
}

#[test]
fn a_watched_server_goes_exactly_when_it_is_due_and_no_restart_takes_a_match() {
    let start = Instant::now();
    let at = |second| start + Duration::from_secs(second);
    let mut counts = HashMap::<_, u32>::new();
    for seed in 0..4000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let rule = Rule {
            grace: Duration::from_secs(rng.u64(..6)),
            unjoined_after: rng.bool().then(|| Duration::from_secs(rng.u64(1..9))),
        };
        let has_outages = seed % 2 == 1;
        let mut world = World::default();
        (world.seen.phase, world.seen.generation) = (Phase::Free, 6);
        let mut history = Some(History::after(None, world.sighting(), start));
        let mut watched_since = 0;
        for second in 1..100 {
            world.step(&mut rng, second);
            if has_outages && rng.u8(..12) == 0 {
                watched_since = second + rng.u64(..6);
                history = history.filter(|_| rng.bool());
            }
            if second < watched_since {
                continue;
            }
            let seen = History::after(history.as_ref(), world.sighting(), at(second));
            let verdict = rule.verdict(history.insert(seen), true, at(watched_since), at(second));
            let due = world.due(&rule, second - watched_since);
            let context = format!("seed {seed}, second {second}: {verdict:?}, {due:?}");
            match verdict {
                // Whoever came to this orphan has left again, which an outage can hide.
                Verdict::Delete(Reason::Orphaned) if has_outages && due.is_none() => {
                    let is_as_allocated = world.annotation.as_ref() == Some(&world.list);
                    assert!(is_as_allocated || world.list.is_empty(), "{context}");
                }
                Verdict::Delete(reason) => assert_eq!(due, Some(reason), "{context}"),
                Verdict::Spare(_, objection) if has_outages && objection != Objection::Reserved => {
                }
                _ => assert_eq!(due, None, "{context}"),
            }
            match verdict {
                Verdict::NoteUnjoined => world.noted_at = Some(world.seen.generation),
                Verdict::Delete(reason) => {
                    let has_players = !world.list.is_empty();
                    *counts
                        .entry((reason, has_players, has_outages))
                        .or_default() += 1;
                }
                _ => {}
            }
        }
    }
    assert_eq!(counts.len(), 6, "{counts:?}");
    assert!(counts.values().all(|count| *count > 500), "{counts:?}");
}

#[test]
fn only_players_that_no_allocation_listed_show_that_a_game_counts() {
    let now = Instant::now();
    let version = |generation, allocation: &str, total| Sighting {
        has_outlived_match: false,
        phase: Phase::Allocated,
        label: allocation.into(),
        last_allocated: Some(allocation.into()),
        generation,
        is_noted_unjoined: false,
        players: Some(Players {
            total,
            fingerprint: total,
            ..Players::default()
        }),
    };
    let first = History::after(None, version(7, "a", 2), now);
    let shows = |next| History::after(Some(&first), next, now).shows_game_counts;
    assert!(!first.shows_game_counts);
    assert!(shows(version(8, "a", 3)));
    assert!(!shows(version(8, "a", 1)), "a player left");
    assert!(!shows(version(8, "b", 3)), "a backfill");
}
