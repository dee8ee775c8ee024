//! Protobuf field by field, so that fields we do not know pass through untouched.

use prost::encoding::{decode_varint, encode_varint};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("not a valid protobuf message")]
pub struct Malformed;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Value<'a> {
    Varint(u64),
    Bytes(&'a [u8]),
    /// A 32- or 64-bit number. The schema has none, so it is only ever copied.
    Fixed,
}

#[derive(Debug, Clone, Copy)]
pub struct Field<'a> {
    pub number: u32,
    pub value: Value<'a>,
    /// The whole field as it was encoded, key included.
    pub raw: &'a [u8],
}

impl<'a> Field<'a> {
    /// The payload of a string or message field; empty for any other.
    pub fn bytes(&self) -> &'a [u8] {
        match self.value {
            Value::Bytes(payload) => payload,
            _ => &[],
        }
    }
}

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;
const MAX_FIELD_NUMBER: u64 = (1 << 29) - 1;

/// The fields of a message in wire order. Ends after the first error.
#[inline]
pub fn fields(mut message: &[u8]) -> impl Iterator<Item = Result<Field<'_>, Malformed>> {
    std::iter::from_fn(move || {
        let field = (!message.is_empty()).then(|| take_field(&mut message))?;
        if field.is_err() {
            message = &[];
        }
        Some(field)
    })
}

/// The fields of a message that has already been validated.
#[inline]
pub fn valid_fields(message: &[u8]) -> impl Iterator<Item = Field<'_>> {
    ValidFields(message)
}

struct ValidFields<'a>(&'a [u8]);

impl<'a> Iterator for ValidFields<'a> {
    type Item = Field<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Field<'a>> {
        if self.0.is_empty() {
            return None;
        }
        take_field(&mut self.0).ok()
    }
}

/// Takes the first field off a message. A call reads about a hundred, nearly all of them a
/// short string or message, so that case is inlined.
#[inline(always)]
pub fn take_field<'a>(message: &mut &'a [u8]) -> Result<Field<'a>, Malformed> {
    if let [key @ 8..0x80, length @ ..0x80, ..] = **message
        && u64::from(key & 7) == LENGTH_DELIMITED
    {
        let raw = message
            .split_off(..2 + usize::from(length))
            .ok_or(Malformed)?;
        let (number, value) = (u32::from(key >> 3), Value::Bytes(&raw[2..]));
        return Ok(Field { number, value, raw });
    }
    let field = first_field(message)?;
    *message = &message[field.raw.len()..];
    Ok(field)
}

/// The payload of every occurrence of a string or message field.
#[inline]
pub fn payloads(message: &[u8], number: u32) -> impl Iterator<Item = &[u8]> {
    valid_fields(message)
        .filter(move |field| field.number == number)
        .map(|field| field.bytes())
}

/// A singular string field: the last occurrence wins.
pub fn text(message: &[u8], number: u32) -> &str {
    let payload = payloads(message, number).last().unwrap_or_default();
    str::from_utf8(payload).unwrap_or_default()
}

/// A singular number field: the last occurrence wins.
pub fn number(message: &[u8], number: u32) -> Option<u64> {
    valid_fields(message).fold(None, |found, field| match field.value {
        Value::Varint(value) if field.number == number => Some(value),
        _ => found,
    })
}

#[inline(never)]
fn first_field(message: &[u8]) -> Result<Field<'_>, Malformed> {
    let mut rest = message;
    let key = varint(&mut rest)?;
    let number = key >> 3;
    if !(1..=MAX_FIELD_NUMBER).contains(&number) {
        return Err(Malformed);
    }
    let value = match key & 7 {
        LENGTH_DELIMITED => {
            let length = usize::try_from(varint(&mut rest)?).map_err(|_| Malformed)?;
            Value::Bytes(rest.split_off(..length).ok_or(Malformed)?)
        }
        VARINT => Value::Varint(varint(&mut rest)?),
        FIXED_64 => rest.split_off(..8).map(|_| Value::Fixed).ok_or(Malformed)?,
        FIXED_32 => rest.split_off(..4).map(|_| Value::Fixed).ok_or(Malformed)?,
        _ => return Err(Malformed),
    };
    Ok(Field {
        number: number as u32,
        value,
        raw: &message[..message.len() - rest.len()],
    })
}

#[inline]
fn varint(rest: &mut &[u8]) -> Result<u64, Malformed> {
    match rest.split_first() {
        Some((&byte, tail)) if byte < 0x80 => {
            *rest = tail;
            Ok(byte.into())
        }
        _ => decode_varint(rest).map_err(|_| Malformed),
    }
}

#[inline(always)]
fn push_varint(out: &mut Vec<u8>, value: u64) {
    match u8::try_from(value) {
        Ok(byte @ ..0x80) => out.push(byte),
        _ => encode_varint(value, out),
    }
}

pub fn put_varint(out: &mut Vec<u8>, number: u32, value: u64) {
    push_varint(out, u64::from(number) << 3 | VARINT);
    push_varint(out, value);
}

#[inline]
pub fn put_bytes(out: &mut Vec<u8>, number: u32, payload: &[u8]) {
    push_varint(out, u64::from(number) << 3 | LENGTH_DELIMITED);
    push_varint(out, payload.len() as u64);
    out.extend_from_slice(payload);
}

/// Appends a message field whose payload `fill` writes in place.
pub fn put_message<T>(out: &mut Vec<u8>, number: u32, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    push_varint(out, u64::from(number) << 3 | LENGTH_DELIMITED);
    let length_at = out.len();
    out.push(0);
    let result = fill(out);
    let length = out.len() - length_at - 1;
    if length < 0x80 {
        out[length_at] = length as u8;
    } else {
        let mut encoded = [0; 10];
        encode_varint(length as u64, &mut encoded.as_mut_slice());
        let used = prost::length_delimiter_len(length);
        out.resize(out.len() + used - 1, 0);
        out.copy_within(length_at + 1..=length_at + length, length_at + used);
        out[length_at..][..used].copy_from_slice(&encoded[..used]);
    }
    result
}
