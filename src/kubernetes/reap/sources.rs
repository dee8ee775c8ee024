//! The counters and lists in which games keep their players, and what they say of one server.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    str::FromStr,
};

use allocgate_api::{CounterNote, ListNote, PlayerHash, Reserved};

use super::rule::Players;
use crate::game_server::{Counter, List, Tallies};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Counter(String),
    List(String),
}

/// `--players`. With no source, every server counts as empty.
#[derive(Debug, Clone, Default)]
pub struct Sources(pub BTreeSet<Source>);

impl Tallies {
    pub fn sources(&self) -> impl Iterator<Item = Source> {
        let counters = self.counters.iter().flat_map(HashMap::keys).cloned();
        let lists = self.lists.iter().flat_map(HashMap::keys).cloned();
        counters.map(Source::Counter).chain(lists.map(Source::List))
    }

    fn counter(&self, name: &str) -> Option<&Counter> {
        self.counters.as_ref()?.get(name)
    }

    fn list(&self, name: &str) -> Option<&List> {
        self.lists.as_ref()?.get(name)
    }
}

/// The capacity at which Agones cut an allocation's action: the one that the action `set`, or else
/// the `initial` one. `None` if the game has changed it, since the game may then have made a counter
/// or list full by sending players away.
fn cut_at(now: Option<i64>, set: Option<i64>, initial: Option<i64>) -> Option<i64> {
    now.filter(|_| now == set.or(initial))
}

impl Counter {
    pub fn count(&self) -> i64 {
        self.count.unwrap_or(0)
    }

    /// Whether the count is what Agones made of `initial` and the allocation's action.
    fn is_as_reserved(&self, initial: &Self, note: &CounterNote) -> bool {
        let whole = initial.count().saturating_add(note.added);
        let limit = cut_at(self.capacity, note.capacity, initial.capacity);
        self.count() == whole.min(limit.unwrap_or(i64::MAX))
    }
}

impl List {
    fn values(&self) -> &[String] {
        self.values.as_deref().unwrap_or_default()
    }

    /// Whether the values are what Agones made of `initial` and the allocation's action. It appends
    /// the new values, cuts the list at its capacity, and only then deletes.
    fn is_as_reserved(&self, initial: &Self, note: &ListNote) -> bool {
        let listed: HashSet<_> = self
            .values()
            .iter()
            .map(|value| PlayerHash::of(value))
            .collect();
        let deleted: HashSet<_> = note.deleted.iter().collect();
        // An initial value that has gone is no player: the game may have removed it as it started.
        let mut expected: HashSet<_> = (initial.values().iter().map(|value| PlayerHash::of(value)))
            .filter(|value| listed.contains(value) || deleted.contains(value))
            .collect();
        let limit = cut_at(self.capacity, note.capacity, initial.capacity);
        for value in &note.added {
            if limit.is_none_or(|limit| (expected.len() as i64) < limit) {
                expected.insert(value.clone());
            }
        }
        expected.retain(|value| !deleted.contains(value));
        expected == listed
    }
}

impl Source {
    /// Returns how many players are in this counter or list, and whether they are as the allocation
    /// left them. `who` is told who they are.
    fn read(
        &self,
        status: &Tallies,
        spec: &Tallies,
        reserved: &Reserved,
        who: &mut impl Hasher,
    ) -> Option<(u64, bool)> {
        Some(match self {
            Self::Counter(name) => {
                let counter = status.counter(name)?;
                let (empty, untouched) = Default::default();
                let initial = spec.counter(name).unwrap_or(&empty);
                let note = reserved.counters.get(name).unwrap_or(&untouched);
                counter.count().hash(who);
                (
                    counter.count().unsigned_abs(),
                    counter.is_as_reserved(initial, note),
                )
            }
            Self::List(name) => {
                let list = status.list(name)?;
                let (empty, untouched) = Default::default();
                let initial = spec.list(name).unwrap_or(&empty);
                let note = reserved.lists.get(name).unwrap_or(&untouched);
                let values = BTreeSet::from_iter(list.values());
                values.hash(who);
                (values.len() as u64, list.is_as_reserved(initial, note))
            }
        })
    }
}

impl Sources {
    /// `None` if the server has none of the sources. `reserved` is what its allocation put there.
    pub fn read(&self, status: &Tallies, spec: &Tallies, reserved: &Reserved) -> Option<Players> {
        let mut players = Players {
            are_as_reserved: true,
            ..Players::default()
        };
        let (mut has_any, mut hasher) = (self.0.is_empty(), DefaultHasher::new());
        for source in &self.0 {
            let Some((size, is_as_reserved)) = source.read(status, spec, reserved, &mut hasher)
            else {
                continue;
            };
            has_any = true;
            players.total = players.total.saturating_add(size);
            players.are_as_reserved &= is_as_reserved;
        }
        players.fingerprint = hasher.finish();
        has_any.then_some(players)
    }
}

impl FromStr for Sources {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected counter:NAME or list:NAME, separated by commas, or ignore";
        if text.trim().eq_ignore_ascii_case("ignore") {
            return Ok(Self::default());
        }
        let source = |text: &str| {
            let (kind, name) = text.split_once(':').ok_or(EXPECTED)?;
            match (kind.trim().to_ascii_lowercase().as_str(), name.trim()) {
                ("counter", name) if !name.is_empty() => Ok(Source::Counter(name.into())),
                ("list", name) if !name.is_empty() => Ok(Source::List(name.into())),
                _ => Err(EXPECTED),
            }
        };
        let items = text.split(',').filter(|item| !item.trim().is_empty());
        let sources: BTreeSet<_> = items.map(source).collect::<Result<_, _>>()?;
        match sources.is_empty() {
            true => Err(EXPECTED),
            false => Ok(Self(sources)),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Counter(name) => write!(f, "counter:{name}"),
            Self::List(name) => write!(f, "list:{name}"),
        }
    }
}
