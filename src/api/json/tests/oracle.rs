//! Random messages, checked against prost-reflect's proto3 JSON.

use fastrand::Rng;
use prost::Message;
use prost_reflect::{DynamicMessage, Kind, MapKey, MessageDescriptor, SerializeOptions, Value};

use super::request;
use crate::{
    json::{read_request, schema::descriptor, write_response},
    pb::{AllocationRequest, AllocationResponse},
};

const CASES: u64 = 300;

fn text(rng: &mut Rng) -> String {
    const PIECES: [&str; 10] = ["a", "b", "\"", "\\", "\n", "\0", "é", "🎮", ",", "<"];
    // Short texts collide as map keys; long ones need a longer length prefix.
    let length = rng.choice([0, 1, 1, 1, 4, 150]).unwrap();
    (0..length).map(|_| rng.choice(PIECES).unwrap()).collect()
}

fn value(rng: &mut Rng, kind: &Kind) -> Value {
    let bits = rng.u64(..).checked_shr(rng.u32(0..80)).unwrap_or(0);
    match kind {
        Kind::String => Value::String(text(rng)),
        Kind::Bool => Value::Bool(rng.bool()),
        Kind::Int32 => Value::I32(bits as i32),
        Kind::Int64 => Value::I64(if rng.bool() { bits } else { !bits } as i64),
        Kind::Uint64 => Value::U64(bits),
        Kind::Enum(_) => Value::EnumNumber(rng.i32(-1..5)),
        Kind::Message(descriptor) => Value::Message(message(rng, descriptor)),
        other => panic!("no generator for {other:?}"),
    }
}

fn message(rng: &mut Rng, descriptor: &MessageDescriptor) -> DynamicMessage {
    let mut message = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields() {
        if rng.u8(0..3) == 0 {
            continue;
        }
        let count = 0..rng.usize(0..3);
        let content = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let kind = entry.map_entry_value_field().kind();
                Value::Map(
                    count
                        .map(|_| (MapKey::String(text(rng)), value(rng, &kind)))
                        .collect(),
                )
            }
            kind if field.is_list() => Value::List(count.map(|_| value(rng, &kind)).collect()),
            kind => value(rng, &kind),
        };
        message.set_field(&field, content);
    }
    message
}

fn to_json(message: &DynamicMessage, options: &SerializeOptions) -> serde_json::Value {
    message
        .serialize_with_options(serde_json::value::Serializer, options)
        .unwrap()
}

/// Go writes an unset wrapper as null where the oracle leaves it out.
fn drop_nulls(json: &mut serde_json::Value) {
    if let Some(object) = json.as_object_mut() {
        object.retain(|_, value| !value.is_null());
        object.values_mut().for_each(drop_nulls);
    }
}

#[test]
fn any_request_is_read_back_from_its_json() {
    let schema = descriptor("AllocationRequest");
    for seed in 0..CASES {
        let rng = &mut Rng::with_seed(seed);
        let original = message(rng, &schema);
        let options = SerializeOptions::new()
            .skip_default_fields(rng.bool())
            .stringify_64_bit_integers(rng.bool())
            .use_enum_numbers(rng.bool());
        let json = to_json(&original, &options);
        let body = if rng.bool() {
            format!("{json:#}")
        } else {
            format!("{json}")
        };
        assert_eq!(
            request(&body),
            original.transcode_to().unwrap(),
            "seed {seed}"
        );
        assert!(
            read_request(body.as_bytes()).unwrap().ignored.is_empty(),
            "seed {seed}"
        );
    }
}

#[test]
fn any_answer_is_written_as_the_oracle_writes_it_also_when_merged() {
    let schema = descriptor("AllocationResponse");
    let options = SerializeOptions::new().skip_default_fields(false);
    for seed in 0..CASES {
        let rng = &mut Rng::with_seed(seed);
        let parts = 0..rng.usize(1..4);
        let bytes: Vec<u8> = parts
            .flat_map(|_| message(rng, &schema).encode_to_vec())
            .collect();
        let mut ours = serde_json::from_slice(&write_response(&bytes).unwrap()).unwrap();
        let mut theirs = to_json(
            &DynamicMessage::decode(schema.clone(), &*bytes).unwrap(),
            &options,
        );
        drop_nulls(&mut ours);
        drop_nulls(&mut theirs);
        assert_eq!(ours, theirs, "seed {seed}");
    }
}

#[test]
fn damaged_input_gives_an_error_or_valid_output() {
    let (requests, responses) = (
        descriptor("AllocationRequest"),
        descriptor("AllocationResponse"),
    );
    for seed in 0..CASES {
        let rng = &mut Rng::with_seed(seed);
        let mut body = serde_json::to_vec(&message(rng, &requests)).unwrap();
        let at = rng.usize(..body.len());
        body[at] = rng.choice(*b"{}[]\":,-.0e9n ").unwrap();
        if let Ok(read) = read_request(&body) {
            assert!(
                AllocationRequest::decode(&*read.message).is_ok(),
                "seed {seed}"
            );
        }

        let mut answer = message(rng, &responses).encode_to_vec();
        answer.insert(rng.usize(..=answer.len()), rng.u8(..));
        match write_response(&answer) {
            Ok(json) => assert!(
                serde_json::from_slice::<serde_json::Value>(&json).is_ok(),
                "seed {seed}"
            ),
            Err(_) => assert!(AllocationResponse::decode(&*answer).is_err(), "seed {seed}"),
        }
    }
}
