//! JSON to protobuf in one pass, by the rules of Go's protojson with unknowns discarded.
//!
//! Every `visit_*` is written out, because serde's defaults quote the value in their error.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::{
    JsonError, JsonRequest, MAX_IGNORED, integer,
    keys::{Key, KeySet},
    path::Path,
    schema::{Field, Kind, MAP_KEY, MAP_VALUE, REQUEST, Shape, WRAPPED},
    skip::Skipped,
    spelling::{self, Meaning, Names},
};
use crate::wire;

/// Another spelling of a name means that name, and a near miss is refused.
pub fn read_request(body: &[u8]) -> Result<JsonRequest, JsonError> {
    read(body, true)
}

/// Ignores every name that is not spelt exactly as in the schema.
pub fn read_request_as_agones(body: &[u8]) -> Result<JsonRequest, JsonError> {
    read(body, false)
}

fn read(body: &[u8], minds_slips: bool) -> Result<JsonRequest, JsonError> {
    let body = str::from_utf8(body).map_err(|error| JsonError::Encoding(error.valid_up_to()))?;
    let body = body.strip_prefix('\u{feff}').unwrap_or(body);
    if body.trim_ascii_start().is_empty() {
        return Ok(JsonRequest::default());
    }
    let mut reader = Reader {
        body,
        minds_slips,
        ignored: Vec::new(),
        refusal: None,
    };
    let mut message = Vec::with_capacity(body.len().min(4096));
    let mut json = serde_json::Deserializer::from_str(body);
    let root = Value {
        reader: &mut reader,
        out: &mut message,
        path: &Path::Body,
        depth: 0,
        slot: Slot::Body,
        number: 0,
        kind: &REQUEST,
    };
    if let Err(error) = root.deserialize(&mut json) {
        return Err(reader
            .refusal
            .unwrap_or_else(|| JsonError::Syntax(error.to_string())));
    }
    // Agones reads the first value and never looks at the rest.
    if json.end().is_err() {
        reader.ignore("text after the closing brace");
    }
    Ok(JsonRequest {
        message,
        ignored: reader.ignored,
    })
}

pub struct Reader<'de> {
    body: &'de str,
    minds_slips: bool,
    ignored: Vec<String>,
    /// Our own error, which serde's error type cannot carry.
    refusal: Option<JsonError>,
}

impl Reader<'_> {
    pub fn refuse<E: de::Error>(&mut self, refusal: JsonError) -> E {
        self.refusal = Some(refusal);
        E::custom("refused")
    }

    /// The position of the field that a key stands for. None: the key is to be ignored.
    fn find_field<E: de::Error>(
        &mut self,
        fields: &'static [Field],
        names: &Names,
        parent: &Path,
        key: &str,
    ) -> Result<Option<usize>, E> {
        let exact = fields.iter().position(|field| field.name == key);
        if exact.is_some() || !self.minds_slips {
            return Ok(exact);
        }
        let path = || Path::Field(parent, key).to_string();
        let refusal = match (names.meaning(key), parent) {
            (Meaning::Same(index), _) => return Ok(Some(index)),
            (Meaning::NearMiss(index), _) => Some(JsonError::MisspeltField {
                path: path(),
                nearest: &fields[index].name,
            }),
            (Meaning::Unknown, Path::Body) => {
                spelling::misplaced(key).map(|advice| JsonError::MisplacedField {
                    path: path(),
                    advice,
                })
            }
            (Meaning::Unknown, _) => None,
        };
        refusal.map_or(Ok(None), |refusal| Err(self.refuse(refusal)))
    }

    fn ignore(&mut self, what: impl fmt::Display) {
        if self.ignored.len() < MAX_IGNORED {
            self.ignored.push(what.to_string());
        }
    }
}

/// What holds a value, which decides whether it may be null and what it must look like.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Slot {
    Body,
    Field(Shape),
    /// An item of a list or a value of a map.
    Element,
}

/// One JSON value that the schema knows.
struct Value<'a, 'de> {
    reader: &'a mut Reader<'de>,
    out: &'a mut Vec<u8>,
    path: &'a Path<'a>,
    depth: usize,
    slot: Slot,
    number: u32,
    kind: &'static Kind,
}

impl<'de> Value<'_, 'de> {
    /// The kind of a lone value, seen through a wrapper; none for a list or a map.
    fn lone_kind(&self) -> Option<&'static Kind> {
        match (self.slot, self.kind) {
            (Slot::Field(Shape::List | Shape::Map), _) => None,
            (_, Kind::Wrapper(inner)) => Some(inner),
            (_, kind) => Some(kind),
        }
    }

    fn wrong_type<E: de::Error>(self) -> Result<(), E> {
        let expected = match self.lone_kind() {
            None if self.slot == Slot::Field(Shape::List) => "a list",
            None | Some(Kind::Message(..) | Kind::Wrapper(_)) => "an object",
            Some(Kind::String) => "a string",
            Some(Kind::Bool) => "true or false, without quotes",
            Some(Kind::Int32) => "a whole number of at most 32 bits",
            Some(Kind::Int64) => "a whole number of at most 64 bits",
            Some(Kind::Uint64) => "a whole number from 0, of at most 64 bits",
            Some(Kind::Enum { .. }) => "the name or number of an enum value",
        };
        let path = self.path.to_string();
        Err(self.reader.refuse(JsonError::WrongType { path, expected }))
    }

    /// Writes a scalar. As in protobuf, a field's default value is left out.
    fn put<E>(self, is_default: bool, write: impl FnOnce(&mut Vec<u8>, u32)) -> Result<(), E> {
        if let Kind::Wrapper(_) = self.kind {
            wire::put_message(self.out, self.number, |out| {
                if !is_default {
                    write(out, WRAPPED);
                }
            });
        } else if !is_default || self.slot != Slot::Field(Shape::Single) {
            write(self.out, self.number);
        }
        Ok(())
    }

    fn put_varint<E>(self, value: u64) -> Result<(), E> {
        self.put(value == 0, |out, number| {
            wire::put_varint(out, number, value)
        })
    }

    fn put_integer<E: de::Error>(self, value: Option<i128>) -> Result<(), E> {
        let fits = |value: &i128| match self.lone_kind() {
            Some(Kind::Int32 | Kind::Enum { .. }) => i32::try_from(*value).is_ok(),
            Some(Kind::Int64) => i64::try_from(*value).is_ok(),
            Some(Kind::Uint64) => u64::try_from(*value).is_ok(),
            _ => false,
        };
        match value.filter(fits) {
            // Truncation gives the two's complement that the wire uses.
            Some(value) => self.put_varint(value as u64),
            None => self.wrong_type(),
        }
    }

    fn put_enum<E: de::Error>(
        self,
        values: &[(String, i32)],
        names: &Names,
        selects: bool,
        text: &str,
    ) -> Result<(), E> {
        let mut found = values.iter().position(|(name, _)| name == text);
        // An empty name is how a struct with a string for the enum says that it is unset.
        if found.is_none() && self.reader.minds_slips && !text.is_empty() {
            found = match names.meaning(text) {
                Meaning::Same(index) => Some(index),
                // Outside a selector, the default in its place only changes the order of servers.
                Meaning::Unknown if !selects => None,
                Meaning::Unknown | Meaning::NearMiss(_) => {
                    let names: Vec<_> = values.iter().map(|(name, _)| name.as_str()).collect();
                    let (path, names) = (self.path.to_string(), names.join(", "));
                    return Err(self.reader.refuse(JsonError::UnknownName { path, names }));
                }
            };
        }
        let Some(index) = found else {
            self.reader.ignore(self.path);
            return Ok(());
        };
        self.put_varint(values[index].1 as u64)
    }

    fn read_fields<A: MapAccess<'de>>(
        self,
        fields: &'static [Field],
        names: &Names,
        mut object: A,
    ) -> Result<(), A::Error> {
        let (reader, out, depth) = (self.reader, self.out, self.depth + 1);
        let mut seen = 0_u64;
        while let Some(key) = object.next_key_seed(Key)? {
            let path = &Path::Field(self.path, &key);
            let Some(index) = reader.find_field(fields, names, self.path, &key)? else {
                reader.ignore(path);
                object.next_value_seed(Skipped {
                    reader,
                    path,
                    depth,
                })?;
                continue;
            };
            if seen & (1 << index) != 0 {
                let path = path.to_string();
                return Err(reader.refuse(JsonError::DuplicateField { path }));
            }
            seen |= 1 << index;
            let field = &fields[index];
            object.next_value_seed(Value {
                reader,
                out,
                path,
                depth,
                slot: Slot::Field(field.shape),
                number: field.number,
                kind: &field.kind,
            })?;
        }
        Ok(())
    }

    fn read_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let mut keys = KeySet::default();
        while let Some(key) = object.next_key_seed(Key)? {
            wire::put_message(self.out, self.number, |out| {
                wire::put_bytes(out, MAP_KEY, key.as_bytes());
                if !keys.insert(key) {
                    let path = self.path.to_string();
                    return Err(self.reader.refuse(JsonError::DuplicateKey { path }));
                }
                object.next_value_seed(Value {
                    reader: self.reader,
                    out,
                    path: &Path::Entry(self.path),
                    depth: self.depth + 1,
                    slot: Slot::Element,
                    number: MAP_VALUE,
                    kind: self.kind,
                })
            })?;
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Value<'_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Value<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        match self.slot {
            Slot::Field(_) => Ok(()),
            Slot::Body | Slot::Element => self.wrong_type(),
        }
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        match self.lone_kind() {
            Some(Kind::Bool) => self.put_varint(value.into()),
            _ => self.wrong_type(),
        }
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.put_integer(Some(value.into()))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.put_integer(Some(value.into()))
    }

    fn visit_f64<E: de::Error>(self, _rounded: f64) -> Result<(), E> {
        let text = match self.path {
            Path::Field(_, key) => integer::text_after(self.reader.body, key),
            _ => None,
        };
        self.put_integer(text.and_then(integer::parse))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        match self.lone_kind() {
            Some(Kind::String) => self.put(text.is_empty(), |out, number| {
                wire::put_bytes(out, number, text.as_bytes());
            }),
            Some(Kind::Enum {
                values,
                names,
                selects,
            }) => self.put_enum(values, names, *selects, text),
            _ => self.put_integer(integer::parse(text)),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        if self.slot != Slot::Field(Shape::List) {
            return self.wrong_type();
        }
        for index in 0.. {
            let item = Value {
                reader: self.reader,
                out: self.out,
                path: &Path::Item(self.path, index),
                depth: self.depth + 1,
                slot: Slot::Element,
                number: self.number,
                kind: self.kind,
            };
            if list.next_element_seed(item)?.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<(), A::Error> {
        match self.lone_kind() {
            Some(Kind::Message(fields, names)) if self.slot == Slot::Body => {
                self.read_fields(fields, names, object)
            }
            Some(Kind::Message(fields, names)) => wire::put_message(self.out, self.number, |out| {
                Value { out, ..self }.read_fields(fields, names, object)
            }),
            None if self.slot == Slot::Field(Shape::Map) => self.read_map(object),
            _ => self.wrong_type(),
        }
    }
}
