//! Protobuf to JSON from borrowed bytes, as Go's protojson writes it with empty fields kept.
//!
//! Protobuf's rules for repeats hold: the last scalar wins, messages merge,
//! and the last entry for a map key wins. A field that the schema does not
//! know, or that has another wire type, is left out.

use serde::Serialize;
use smallvec::SmallVec;

use super::{
    JsonError,
    schema::{Field, Kind, MAP_KEY, MAP_VALUE, RESPONSE, Shape, WRAPPED},
};
use crate::wire::{self, Value};

pub fn write_response(message: &[u8]) -> Result<Vec<u8>, JsonError> {
    let mut out = Vec::with_capacity(message.len() * 3 / 2 + 256);
    write_message(&mut out, &RESPONSE, &Decoded::merge([message])?)?;
    Ok(out)
}

/// One level of a message: its fields in wire order.
struct Decoded<'a>(SmallVec<[(u32, Value<'a>); 12]>);

impl<'a> Decoded<'a> {
    fn merge(parts: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, JsonError> {
        let mut fields = SmallVec::new();
        for part in parts {
            for field in wire::fields(part) {
                let field = field.map_err(|_| JsonError::MalformedResponse)?;
                fields.push((field.number, field.value));
            }
        }
        Ok(Self(fields))
    }

    fn parts(&self, number: u32) -> impl DoubleEndedIterator<Item = &'a [u8]> {
        self.0.iter().filter_map(move |field| match *field {
            (found, Value::Bytes(bytes)) if found == number => Some(bytes),
            _ => None,
        })
    }

    fn has(&self, number: u32) -> bool {
        self.parts(number).next().is_some()
    }

    fn bytes(&self, number: u32) -> &'a [u8] {
        self.parts(number).next_back().unwrap_or_default()
    }

    fn varint(&self, number: u32) -> u64 {
        let last = self.0.iter().rev().find_map(|field| match *field {
            (found, Value::Varint(value)) if found == number => Some(value),
            _ => None,
        });
        last.unwrap_or(0)
    }
}

fn write_message(out: &mut Vec<u8>, fields: &[Field], message: &Decoded) -> Result<(), JsonError> {
    out.push(b'{');
    for field in fields {
        if field.shape == Shape::Optional && !message.has(field.number) {
            continue;
        }
        out.push(b'"');
        out.extend_from_slice(field.name.as_bytes());
        out.extend_from_slice(b"\":");
        match (field.shape, &field.kind) {
            (Shape::List, _) => write_list(out, field, message)?,
            (Shape::Map, _) => write_map(out, field, message)?,
            (_, Kind::Message(..) | Kind::Wrapper(_)) if !message.has(field.number) => {
                out.extend_from_slice(b"null");
            }
            (_, kind) => write_value(out, kind, field.number, message)?,
        }
        out.push(b',');
    }
    close(out, b'}');
    Ok(())
}

fn write_list(out: &mut Vec<u8>, field: &Field, message: &Decoded) -> Result<(), JsonError> {
    out.push(b'[');
    for item in message.parts(field.number) {
        match &field.kind {
            Kind::Message(fields, _) => write_message(out, fields, &Decoded::merge([item])?)?,
            _ => write_string(out, item)?,
        }
        out.push(b',');
    }
    close(out, b']');
    Ok(())
}

fn write_map(out: &mut Vec<u8>, field: &Field, message: &Decoded) -> Result<(), JsonError> {
    let mut entries = SmallVec::<[(&[u8], &[u8]); 8]>::new();
    for entry in message.parts(field.number).rev() {
        entries.push((Decoded::merge([entry])?.bytes(MAP_KEY), entry));
    }
    // Go sorts the keys too. The sort is stable, so each key's last entry is the one kept.
    entries.sort_by_key(|(key, _)| *key);
    entries.dedup_by_key(|(key, _)| *key);

    out.push(b'{');
    for (key, entry) in entries {
        write_string(out, key)?;
        out.push(b':');
        write_value(out, &field.kind, MAP_VALUE, &Decoded::merge([entry])?)?;
        out.push(b',');
    }
    close(out, b'}');
    Ok(())
}

fn write_value(
    out: &mut Vec<u8>,
    kind: &Kind,
    number: u32,
    message: &Decoded,
) -> Result<(), JsonError> {
    let nested = || Decoded::merge(message.parts(number));
    let varint = || message.varint(number);
    match kind {
        Kind::String => write_string(out, message.bytes(number))?,
        Kind::Message(fields, _) => write_message(out, fields, &nested()?)?,
        Kind::Wrapper(inner) => write_value(out, inner, WRAPPED, &nested()?)?,
        Kind::Bool => write_json(out, varint() != 0),
        Kind::Int32 => write_json(out, varint() as i32),
        Kind::Int64 => write_quoted(out, varint() as i64),
        Kind::Uint64 => write_quoted(out, varint()),
        Kind::Enum { values, .. } => {
            let number = varint() as i32;
            match values.iter().find(|(_, known)| *known == number) {
                Some((name, _)) => write_json(out, name),
                None => write_json(out, number),
            }
        }
    }
    Ok(())
}

fn write_string(out: &mut Vec<u8>, bytes: &[u8]) -> Result<(), JsonError> {
    write_json(
        out,
        str::from_utf8(bytes).map_err(|_| JsonError::MalformedResponse)?,
    );
    Ok(())
}

/// 64-bit numbers are strings, because JavaScript would round them.
fn write_quoted(out: &mut Vec<u8>, number: impl Serialize) {
    out.push(b'"');
    write_json(out, number);
    out.push(b'"');
}

fn write_json(out: &mut Vec<u8>, scalar: impl Serialize) {
    serde_json::to_writer(out, &scalar).expect("writing a scalar to memory cannot fail");
}

/// Ends an object or a list, in place of its last comma.
fn close(out: &mut Vec<u8>, bracket: u8) {
    out.pop_if(|last| *last == b',');
    out.push(bracket);
}
