//! Sorts a cluster's wait queues into groups that look alike.
//!
//! A *flood* is a great many queues whose selectors differ only in an id or a name. The rest of the
//! selector is the same in all of them, so each shares about as many words with the other queues. An
//! ordinary queue lacks some of the flood's words. It shares fewer, and so falls into another group.

use std::{hash::BuildHasher, sync::Arc, time::Duration};

use allocgate_api::Request;
use foldhash::{HashMap, quality::FixedState};
use indexmap::IndexSet;
use tokio::time::Instant;

const MAX_WORDS: usize = 64;
/// The mean number of shared words is rounded to a quarter of a word. That is fine enough to notice
/// a word which only a part of a flood has.
const STEPS_IN_A_WORD: usize = 4;
/// A word is common if this many other queues have it.
const COMMON_AMONG: usize = 16;
/// How many values of `likeness`, and of `common_words`, a [`Group::coarse`] can have.
const COARSE_LIKENESSES: usize = 31;
const COARSE_MIXES: u64 = 16;
/// A flood's queues form at shorter intervals than this.
const QUIET_SPELL: Duration = Duration::from_secs(1);

/// The hashes of the distinct words in a request's selectors.
#[derive(Clone)]
pub struct Words(Arc<[u64]>);

/// What was known when the first of a queue's calls began to wait.
pub struct Traits {
    words: Words,
    came_after_quiet_spell: bool,
    was_served_before: bool,
}

/// The last three fields set apart a real queue whose selectors look just like a flood's.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Group {
    /// How many words the queue shares with the average other queue, in quarters.
    likeness: usize,
    /// A hash of its common words. Where there are several floods, one can have an ordinary queue's
    /// likeness by chance.
    common_words: u64,
    came_after_quiet_spell: bool,
    was_served_before: bool,
    has_several_calls: bool,
}

/// Counts the queues that calls are waiting in, and how many of them have each word.
#[derive(Default)]
pub struct WordCounts {
    queues: usize,
    queues_with_word: HashMap<u64, usize>,
    last_formed_at: Option<Instant>,
}

impl Words {
    pub fn of(request: &Request) -> Self {
        let text = format!("{:?}", Vec::from_iter(request.decoded_selectors()));
        let words = || (text.split(|it: char| !it.is_alphanumeric())).filter(|it| !it.is_empty());
        let hasher = FixedState::default();
        // No two ids are the same word, but they have one form. So three descriptions of the form
        // count as words too: how many words there are, how long each is, and which have digits.
        let add = |hash, number| hasher.hash_one((hash, number));
        let has_digits = |word: &str| usize::from(word.contains(char::is_numeric));
        let mut hashes = IndexSet::from([
            hasher.hash_one(words().count()),
            words().map(str::len).fold(0, add),
            words().map(has_digits).fold(0, add),
        ]);
        for word in words() {
            if hashes.insert(hasher.hash_one(word)) && hashes.len() == MAX_WORDS {
                break;
            }
        }
        Self(hashes.into_iter().collect())
    }
}

impl Group {
    /// A wider group that includes this one. There are only so many of those, whatever the selectors.
    pub fn coarse(self) -> Self {
        Self {
            likeness: self.likeness % COARSE_LIKENESSES,
            common_words: self.common_words % COARSE_MIXES,
            ..self
        }
    }
}

impl WordCounts {
    pub fn add(&mut self, words: &Words, was_served_before: bool, now: Instant) -> Traits {
        self.queues += 1;
        for word in &*words.0 {
            *self.queues_with_word.entry(*word).or_default() += 1;
        }
        let formed_at = self.last_formed_at.replace(now);
        Traits {
            words: words.clone(),
            came_after_quiet_spell: formed_at.is_none_or(|at| now >= at + QUIET_SPELL),
            was_served_before,
        }
    }

    pub fn remove(&mut self, traits: &Traits) {
        self.queues -= 1;
        for word in &*traits.words.0 {
            match self.queues_with_word.get_mut(word) {
                Some(queues @ 2..) => *queues -= 1,
                _ => drop(self.queues_with_word.remove(word)),
            }
        }
    }

    pub fn group(&self, traits: &Traits, calls: usize) -> Group {
        let (mut shared, mut common) = (0, 0);
        for word in &*traits.words.0 {
            let others = self.queues_with_word[word] - 1;
            shared += others;
            common ^= if others >= COMMON_AMONG { *word } else { 0 };
        }
        let others = (self.queues - 1).max(1);
        Group {
            likeness: (shared * STEPS_IN_A_WORD + others / 2) / others,
            common_words: common,
            came_after_quiet_spell: traits.came_after_quiet_spell,
            was_served_before: traits.was_served_before,
            has_several_calls: calls > 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn words(selector: Value) -> Words {
        let body = json!({"gameServerSelectors": [selector]}).to_string();
        let read = allocgate_api::json::read_request(body.as_bytes()).unwrap();
        Words::of(&Request::parse(read.message.into()).unwrap())
    }

    fn text(length: usize, letter: fn() -> char) -> String {
        String::from_iter((0..length).map(|_| letter()))
    }

    fn name() -> String {
        text(fastrand::usize(4..12), fastrand::lowercase)
    }

    fn fleet(name: String) -> Value {
        json!({"matchLabels": {"agones.dev/fleet": name}})
    }

    const FLOODS: [fn() -> Value; 10] = [
        || fleet(fastrand::u32(..).to_string()),
        || fleet(text(5, || fastrand::digit(16))),
        || fleet(text(26, fastrand::alphanumeric)),
        || fleet(format!("match-{}", name())),
        || json!({"matchLabels": {"player": name()}}),
        || json!({"matchLabels": {format!("player-{}", name()): "true"}}),
        || json!({"matchLabels": {"agones.dev/fleet": "arena", "owner": name()}}),
        || json!({"matchLabels": {"agones.dev/fleet": fastrand::choice(["arena", "lobby", "duel"]), "owner": name()}}),
        || json!({"matchLabels": {"agones.dev/fleet": "arena"}, "lists": {"players": {"containsValue": name()}}}),
        || json!({"matchExpressions": [{"key": "match", "operator": "In", "values": [name()]}]}),
    ];

    #[test]
    fn ordinary_queues_stand_apart_from_any_mix_of_floods() {
        fastrand::seed(1);
        let now = Instant::now();
        let floods = FLOODS.map(|flood| Vec::from_iter((0..1500).map(|_| words(flood()))));
        for round in 0..200 {
            let (mut counts, forms) = (WordCounts::default(), fastrand::usize(1..=3));
            let mut flood = Vec::new();
            for form in fastrand::choose_multiple(&floods, forms) {
                let queues = &form[..fastrand::usize(100..=1500 / forms)];
                flood.extend(queues.iter().map(|words| counts.add(words, false, now)));
            }
            // Many ordinary queues that look alike are no part of a flood either.
            let fleets = ["arena".into()]
                .into_iter()
                .chain((0..round % 2 * 30).map(|_| name()));
            let ordinary =
                Vec::from_iter(fleets.map(|it| counts.add(&words(fleet(it)), false, now)));
            let groups = Vec::from_iter(flood.iter().map(|traits| counts.group(traits, 1)));
            let is_in_a_crowd = ordinary.iter().any(|traits| {
                let group = counts.group(traits, 1);
                groups.iter().filter(|it| **it == group).count() > 30
            });
            assert!(!is_in_a_crowd, "{round}");
            // Each group has a turn in every round of the usual polls, so there must be few.
            let groups = IndexSet::<_>::from_iter(groups).len();
            assert!(groups <= 50, "{round}: {groups}");
            (flood.iter().chain(&ordinary)).for_each(|traits| counts.remove(traits));
            assert!(counts.queues == 0 && counts.queues_with_word.is_empty());
        }
    }
}
