//! Checks that bytes would decode, without decoding them.
//!
//! A cluster answers an undecodable request with Internal, which counts against its health.
//! So one bad caller must be stopped here, before it can open a breaker for everyone.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};

use super::{
    DESCRIPTOR_SET,
    wire::{self, Malformed, Value},
};

pub static REQUEST: LazyLock<Shape> = LazyLock::new(|| Shape::named("AllocationRequest"));
pub static RESPONSE: LazyLock<Shape> = LazyLock::new(|| Shape::named("AllocationResponse"));

/// A message's fields by number. The schema is not recursive, so neither is a check.
pub struct Shape(Vec<Option<FieldShape>>);

enum FieldShape {
    Number,
    Text,
    Message(Shape),
}

impl Shape {
    fn named(name: &str) -> Self {
        let pool = DescriptorPool::decode(DESCRIPTOR_SET).expect("built from our schema");
        let message = pool.get_message_by_name(&format!("allocation.{name}"));
        Self::of(&message.expect("named in our schema"))
    }

    fn of(message: &MessageDescriptor) -> Self {
        let last = message.fields().map(|field| field.number()).max();
        let shape_of = |number| {
            Some(match message.get_field(number)?.kind() {
                Kind::Message(inner) => FieldShape::Message(Self::of(&inner)),
                Kind::String => FieldShape::Text,
                _ => FieldShape::Number,
            })
        };
        Self((0..=last.unwrap_or(0)).map(shape_of).collect())
    }

    pub fn check(&self, message: &[u8]) -> Result<(), Malformed> {
        self.walk(message, &mut |_| {})
    }

    /// As [`check`](Self::check), showing `unknown` each field that the schema lacks.
    pub fn walk<'a>(
        &self,
        message: &'a [u8],
        unknown: &mut impl FnMut(&'a [u8]),
    ) -> Result<(), Malformed> {
        self.walk_within(message, false, unknown)
    }

    /// `walk` for one message. Most small messages are ASCII throughout, and one check then covers
    /// all their strings.
    fn walk_within<'a>(
        &self,
        mut message: &'a [u8],
        all_ascii: bool,
        unknown: &mut impl FnMut(&'a [u8]),
    ) -> Result<(), Malformed> {
        let all_ascii = all_ascii || message.is_ascii();
        while !message.is_empty() {
            let field = wire::take_field(&mut message)?;
            let shape = self.0.get(field.number as usize).and_then(Option::as_ref);
            match (shape, field.value) {
                (None, _) => unknown(field.raw),
                (Some(FieldShape::Number), Value::Varint(_)) => {}
                (Some(FieldShape::Text), Value::Bytes(text))
                    if all_ascii || text.is_ascii() || str::from_utf8(text).is_ok() => {}
                (Some(FieldShape::Message(inner)), Value::Bytes(payload)) => {
                    inner.walk_within(payload, all_ascii, unknown)?;
                }
                _ => return Err(Malformed),
            }
        }
        Ok(())
    }
}
