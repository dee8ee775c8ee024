//! Keys of JSON objects, borrowed from the body unless they hold an escape.

use std::{borrow::Cow, collections::HashSet, fmt};

use serde::de::{DeserializeSeed, Deserializer, Visitor};
use smallvec::SmallVec;

pub struct Key;

impl<'de> DeserializeSeed<'de> for Key {
    type Value = Cow<'de, str>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_str(self)
    }
}

impl<'de> Visitor<'de> for Key {
    type Value = Cow<'de, str>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_borrowed_str<E>(self, key: &'de str) -> Result<Self::Value, E> {
        Ok(Cow::Borrowed(key))
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        Ok(Cow::Owned(key.to_owned()))
    }
}

const FEW: usize = 8;

/// The keys of one map: no allocation for the usual few, linear time for many.
#[derive(Default)]
pub struct KeySet<'de> {
    first: SmallVec<[Cow<'de, str>; FEW]>,
    rest: Option<HashSet<Cow<'de, str>>>,
}

impl<'de> KeySet<'de> {
    /// False if the key was already there.
    pub fn insert(&mut self, key: Cow<'de, str>) -> bool {
        if self.first.contains(&key) {
            false
        } else if self.first.len() < FEW {
            self.first.push(key);
            true
        } else {
            self.rest.get_or_insert_default().insert(key)
        }
    }
}
