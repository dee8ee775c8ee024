//! The counters and lists in which games keep their players, and what they say of one server.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    str::FromStr,
};

use allocgate_api::{Party, Reserved};
use serde::Deserialize;

use super::rule::Players;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Counter(String),
    List(String),
}

/// `--players`. With no source, every server counts as empty.
#[derive(Debug, Clone, Default)]
pub struct Sources(pub BTreeSet<Source>);

/// The counters and lists of a GameServer's spec, or of its status.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Tallies {
    counters: Option<HashMap<String, Counter>>,
    lists: Option<HashMap<String, List>>,
}

#[derive(Debug, Clone, Deserialize)]
struct Counter {
    count: Option<i64>,
}

#[derive(Debug, Clone, Deserialize)]
struct List {
    values: Option<Vec<String>>,
}

impl Tallies {
    pub fn sources(&self) -> impl Iterator<Item = Source> {
        let counters = self.counters.iter().flat_map(HashMap::keys).cloned();
        let lists = self.lists.iter().flat_map(HashMap::keys).cloned();
        counters.map(Source::Counter).chain(lists.map(Source::List))
    }

    fn count(&self, name: &str) -> Option<i64> {
        Some(self.counters.as_ref()?.get(name)?.count.unwrap_or(0))
    }

    fn values(&self, name: &str) -> Option<&[String]> {
        let list = self.lists.as_ref()?.get(name)?;
        Some(list.values.as_deref().unwrap_or_default())
    }
}

impl Source {
    /// Returns everyone in this counter or list, and those of them that the server did not start
    /// with.
    fn read(&self, status: &Tallies, spec: &Tallies) -> Option<(Party, Party)> {
        Some(match self {
            Self::Counter(name) => {
                let count = status.count(name)?;
                let added = count.saturating_sub(spec.count(name).unwrap_or(0));
                (Party::counted(count), Party::counted(added))
            }
            Self::List(name) => {
                let values = status.values(name)?;
                let initial = BTreeSet::from_iter(spec.values(name).unwrap_or_default());
                let added = values.iter().filter(|value| !initial.contains(value));
                (Party::listed(values), Party::listed(added))
            }
        })
    }

    fn reserved_in(&self, reserved: &Reserved) -> Party {
        let party = match self {
            Self::Counter(name) => reserved.counters.get(name),
            Self::List(name) => reserved.lists.get(name),
        };
        party.cloned().unwrap_or_default()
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
            let Some((all, added)) = source.read(status, spec) else {
                continue;
            };
            has_any = true;
            players.total = players.total.saturating_add(all.size.unsigned_abs());
            all.hash(&mut hasher);
            players.are_as_reserved &= added == source.reserved_in(reserved);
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
