//! The schema as plain trees, cheap to walk on every call.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, FieldDescriptor, Kind as Declared, MessageDescriptor};

use super::spelling::Names;
use crate::DESCRIPTOR_SET;

pub static REQUEST: LazyLock<Kind> =
    LazyLock::new(|| kind(Declared::Message(descriptor("AllocationRequest"))));
pub static RESPONSE: LazyLock<Vec<Field>> =
    LazyLock::new(|| fields(&descriptor("AllocationResponse")));

/// Field numbers inside a map entry and a wrapper such as `Int64Value`.
pub const MAP_KEY: u32 = 1;
pub const MAP_VALUE: u32 = 2;
pub const WRAPPED: u32 = 1;

pub struct Field {
    pub name: String,
    pub number: u32,
    pub shape: Shape,
    /// For a list or a map, the kind of its values.
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Single,
    /// Declared `optional`: left out of JSON when unset.
    Optional,
    List,
    Map,
}

pub enum Kind {
    String,
    Bool,
    Int32,
    Int64,
    Uint64,
    Enum {
        values: Vec<(String, i32)>,
        names: Names,
        /// It is part of a selector, and so decides which servers match.
        selects: bool,
    },
    Message(Vec<Field>, Names),
    /// A message on the wire, and the bare value in JSON.
    Wrapper(Box<Kind>),
}

pub fn descriptor(name: &str) -> MessageDescriptor {
    DescriptorPool::decode(DESCRIPTOR_SET)
        .expect("the build wrote this descriptor set")
        .get_message_by_name(&format!("allocation.{name}"))
        .expect("the schema has this message")
}

fn fields(message: &MessageDescriptor) -> Vec<Field> {
    assert!(
        message.fields().len() <= 64,
        "the reader keeps a bit a field"
    );
    message.fields().map(|declared| field(&declared)).collect()
}

fn field(declared: &FieldDescriptor) -> Field {
    let (shape, values) = match declared.kind() {
        Declared::Message(entry) if declared.is_map() => {
            (Shape::Map, entry.map_entry_value_field().kind())
        }
        values if declared.is_list() => (Shape::List, values),
        value if declared.containing_oneof().is_some() => (Shape::Optional, value),
        value => (Shape::Single, value),
    };
    let kind = kind(values);
    assert!(
        shape == Shape::Single || matches!(kind, Kind::String | Kind::Message(..)),
        "JSON has no rule for {} yet",
        declared.full_name()
    );
    Field {
        name: declared.json_name().to_owned(),
        number: declared.number(),
        shape,
        kind,
    }
}

fn kind(declared: Declared) -> Kind {
    match declared {
        Declared::String => Kind::String,
        Declared::Bool => Kind::Bool,
        Declared::Int32 => Kind::Int32,
        Declared::Int64 => Kind::Int64,
        Declared::Uint64 => Kind::Uint64,
        Declared::Enum(declared) => {
            let selects = matches!(declared.name(), "GameServerState" | "Operator");
            let values: Vec<_> = declared
                .values()
                .map(|value| (value.name().to_owned(), value.number()))
                .collect();
            let names = Names::new(values.iter().map(|(name, _)| name.as_str()));
            Kind::Enum {
                values,
                names,
                selects,
            }
        }
        Declared::Message(message) => match message.full_name() {
            "google.protobuf.StringValue" => Kind::Wrapper(Box::new(Kind::String)),
            "google.protobuf.Int64Value" => Kind::Wrapper(Box::new(Kind::Int64)),
            _ => {
                let fields = fields(&message);
                let names = Names::new(fields.iter().map(|field| field.name.as_str()));
                Kind::Message(fields, names)
            }
        },
        other => panic!("JSON has no rule for {other:?} yet"),
    }
}
