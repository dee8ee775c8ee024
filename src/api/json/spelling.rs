//! What a caller meant by a key or an enum name that is not spelt as in the schema.
//!
//! Agones ignores such a word, so a call with `match_labels` gets a server of any fleet.

use smallvec::SmallVec;

/// A longer word is far from every name, and is not looked at.
const LONGEST_WORD: usize = 64;
/// A name of this length may be missed by two edits. For a shorter one, two edits reach other
/// words, as from `counters` to `country`.
const LONG_NAME: usize = 10;
/// JSON has no comments, so people switch a key off with one of these in front.
const COMMENT_MARKS: [char; 3] = ['_', '#', '/'];

/// The GameServerAllocation resource, which most of Agones's examples show, has other names for
/// these fields, and the same contents.
const RESOURCE_NAMES: [(&str, &str); 3] = [
    ("gameServerSelectors", "selectors"),
    ("requiredGameServerSelector", "required"),
    ("preferredGameServerSelectors", "preferred"),
];

/// Keys that say which server is wanted, and where they belong instead of the top of the body.
const MISPLACED: [(&str, &str); 5] = [
    ("spec", "put its fields at the top of the body"),
    ("matchlabels", "it belongs in gameServerSelectors"),
    ("matchexpressions", "it belongs in gameServerSelectors"),
    ("gameserverstate", "it belongs in gameServerSelectors"),
    ("policyselector", "it belongs in multiClusterSetting"),
];

/// A word in lower case, without separators.
type Folded = SmallVec<[u8; 32]>;

fn fold(word: &str) -> Folded {
    let letters = word
        .chars()
        .filter(|c| !matches!(c, '_' | '-' | '.') && !c.is_whitespace());
    // No name has a character outside ASCII, so each counts as one wrong letter.
    let byte = |c: char| if c.is_ascii() { c as u8 } else { b'?' };
    letters.map(|c| byte(c).to_ascii_lowercase()).collect()
}

/// The names of one message's fields, or of one enum's values.
pub struct Names(Vec<(Folded, usize)>);

/// With the position of the name.
pub enum Meaning {
    Same(usize),
    NearMiss(usize),
    Unknown,
}

impl Names {
    pub fn new<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let mut all = Vec::new();
        for (index, name) in names.enumerate() {
            let others = RESOURCE_NAMES.iter().filter(|(field, _)| *field == name);
            all.push((fold(name), index));
            all.extend(others.map(|(_, other)| (fold(other), index)));
        }
        Self(all)
    }

    pub fn meaning(&self, word: &str) -> Meaning {
        if word.len() > LONGEST_WORD || word.starts_with(COMMENT_MARKS) {
            return Meaning::Unknown;
        }
        let mut word = fold(word);
        if let Some((_, index)) = self.0.iter().find(|(name, _)| *name == word) {
            return Meaning::Same(*index);
        }
        // `priority` is three edits from its plural.
        if word.ends_with(b"ity") {
            word.pop();
            word.extend(*b"ies");
        }
        let within = |edits, shortest| {
            let mut names = self.0.iter();
            names.find(|(name, _)| name.len() >= shortest && is_within(edits, name, &word))
        };
        let nearest = within(1, 0).or_else(|| within(2, LONG_NAME));
        nearest.map_or(Meaning::Unknown, |(_, index)| Meaning::NearMiss(*index))
    }
}

/// The advice for an unknown key at the top of the body, if it cannot be left out safely.
pub fn misplaced(key: &str) -> Option<&'static str> {
    if key.len() > LONGEST_WORD || key.starts_with(COMMENT_MARKS) {
        return None;
    }
    let key = fold(key);
    let found = MISPLACED.iter().find(|(name, _)| *name.as_bytes() == *key);
    found.map(|(_, advice)| *advice)
}

/// Whether so many letters added, dropped, changed or swapped make one word of the other.
///
/// A body can hold 100,000 keys. Unlike a full edit distance, this allocates nothing and gives up
/// after a few letters.
fn is_within(edits: usize, a: &[u8], b: &[u8]) -> bool {
    if a.len().abs_diff(b.len()) > edits {
        return false;
    }
    let same = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let (a, b) = (&a[same..], &b[same..]);
    if a.is_empty() || b.is_empty() {
        return true;
    }
    let rest = |from_a, from_b| is_within(edits - 1, &a[from_a..], &b[from_b..]);
    let is_swap = a.get(1) == b.first() && b.get(1) == a.first();
    edits > 0 && (rest(1, 1) || rest(1, 0) || rest(0, 1) || (is_swap && rest(2, 2)))
}

#[cfg(test)]
mod tests {
    use super::is_within;

    #[test]
    fn the_bounded_search_agrees_with_the_full_edit_distance() {
        let mut random = fastrand::Rng::with_seed(15);
        let mut word = || -> String {
            let length = random.usize(..7);
            (0..length).map(|_| random.char('a'..='c')).collect()
        };
        for _ in 0..20_000 {
            let (a, b) = (word(), word());
            for edits in 0..=2 {
                assert_eq!(
                    is_within(edits, a.as_bytes(), b.as_bytes()),
                    strsim::osa_distance(&a, &b) <= edits,
                    "{a} {b} {edits}"
                );
            }
        }
    }
}
