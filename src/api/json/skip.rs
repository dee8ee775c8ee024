//! Passes over the value of an unknown key. Unlike serde's `IgnoredAny`, it keeps to the depth limit.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::{JsonError, MAX_DEPTH, keys::Key, path::Path, read::Reader};

pub struct Skipped<'a, 'de> {
    pub reader: &'a mut Reader<'de>,
    pub path: &'a Path<'a>,
    pub depth: usize,
}

impl<'de> Skipped<'_, 'de> {
    fn inner<E: de::Error>(&mut self) -> Result<Skipped<'_, 'de>, E> {
        if self.depth >= MAX_DEPTH {
            let path = self.path.to_string();
            return Err(self.reader.refuse(JsonError::TooDeep { path }));
        }
        Ok(Skipped {
            reader: self.reader,
            path: self.path,
            depth: self.depth + 1,
        })
    }
}

impl<'de> DeserializeSeed<'de> for Skipped<'_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Skipped<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(self.inner()?)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<(), A::Error> {
        while object.next_entry_seed(Key, self.inner()?)?.is_some() {}
        Ok(())
    }
}
