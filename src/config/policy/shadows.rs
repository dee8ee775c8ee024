//! Finds an earlier entry that a shut-out caller could still match.
//!
//! Two matches exclude each other only where they differ on something that a caller has one of: a
//! common name, a fingerprint, the source of its token, that token's subject. A caller can have
//! many DNS names, URIs, CAs and values of a claim, and both a certificate and a token.

use std::hash::BuildHasher;

use foldhash::{HashMap, quality::RandomState};

use super::clients::{ClientRule, Matcher};

const TRAITS: usize = 4;

/// What a match demands of each single-valued trait, hashed.
type Demands = [Option<u64>; TRAITS];

/// An index, so that thousands of shut-out entries are not each compared with thousands more.
#[derive(Default)]
pub struct Shadows {
    hasher: RandomState,
    /// For each mask of traits and each set of demands on those traits, the first entry that makes
    /// them.
    first: HashMap<(usize, Demands), usize>,
    indexed: usize,
}

impl Shadows {
    /// The first of `earlier` that has rights and may match a caller of `rule`. From one call to
    /// the next, `earlier` may only grow.
    pub fn over<'r>(
        &mut self,
        rule: &ClientRule,
        earlier: &'r [ClientRule],
    ) -> Option<&'r ClientRule> {
        let masks = || 0..1 << TRAITS;
        let unindexed = earlier.iter().enumerate().skip(self.indexed);
        for (place, entry) in unindexed.filter(|(_, entry)| !entry.is_shut_out()) {
            for matcher in &entry.matchers {
                let demands = self.demands(matcher);
                for mask in masks() {
                    let key = (mask, only(mask, demands));
                    self.first.entry(key).or_insert(place);
                }
            }
        }
        self.indexed = earlier.len();

        // An earlier match overlaps if, on each trait that `rule` names, it demands the same or
        // nothing.
        let places = rule.matchers.iter().flat_map(|matcher| {
            let demands = self.demands(matcher);
            let named = (0..TRAITS).map(|bit| usize::from(demands[bit].is_some()) << bit);
            let (named, first) = (named.sum(), &self.first);
            masks().filter_map(move |mask| first.get(&(named, only(mask, demands))))
        });
        places.min().map(|place| &earlier[*place])
    }

    fn demands(&self, matcher: &Matcher) -> Demands {
        let (hasher, source) = (&self.hasher, (&matcher.issuer, &matcher.token_sha256));
        [
            (matcher.common_name.as_ref()).map(|name| hasher.hash_one(name)),
            matcher.sha256.map(|digest| hasher.hash_one(digest)),
            matcher.needs_token().then(|| hasher.hash_one(source)),
            matcher.subject().map(|subject| hasher.hash_one(subject)),
        ]
    }
}

fn only(mask: usize, demands: Demands) -> Demands {
    std::array::from_fn(|bit| demands[bit].filter(|_| mask >> bit & 1 == 1))
}
