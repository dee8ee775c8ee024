use std::{collections::BTreeMap, time::Duration};

use proptest::{collection, option, prelude::*, test_runner::RngSeed};

use super::*;
use crate::Server;

fn labels() -> impl Strategy<Value = BTreeMap<String, String>> {
    let key = prop_oneof![Just(ATTEMPT_LABEL.to_owned()), "[a-c]"];
    collection::btree_map(key, "[a-zé]{0,90}", 0..3)
}

fn selector() -> impl Strategy<Value = pb::GameServerSelector> {
    (labels(), 0..2).prop_map(|(match_labels, game_server_state)| pb::GameServerSelector {
        match_labels,
        game_server_state,
        ..Default::default()
    })
}

fn patch() -> impl Strategy<Value = Option<pb::MetaPatch>> {
    option::of(
        (labels(), labels()).prop_map(|(labels, annotations)| pb::MetaPatch {
            labels,
            annotations,
        }),
    )
}

prop_compose! {
    fn request()(
        namespace in "[a-z]{0,3}",
        setting in option::of((any::<bool>(), option::of(labels()))),
        required in option::of(selector()),
        preferred in collection::vec(selector(), 0..2),
        selectors in collection::vec(selector(), 0..2),
        meta_patch in patch(),
        metadata in patch(),
    ) -> pb::AllocationRequest {
        pb::AllocationRequest {
            namespace,
            multi_cluster_setting: setting.map(|(enabled, labels)| pb::MultiClusterSetting {
                enabled,
                policy_selector: labels.map(|match_labels| pb::LabelSelector { match_labels }),
            }),
            required_game_server_selector: required,
            preferred_game_server_selectors: preferred,
            game_server_selectors: selectors,
            meta_patch,
            metadata,
            ..Default::default()
        }
    }
}

/// Two encoded requests joined, so that fields repeat and must merge.
fn encoded() -> impl Strategy<Value = Vec<u8>> {
    collection::vec(request(), 1..3)
        .prop_map(|parts| parts.iter().flat_map(Message::encode_to_vec).collect())
}

fn effective_selectors(request: &pb::AllocationRequest) -> Vec<pb::GameServerSelector> {
    if !request.game_server_selectors.is_empty() {
        return request.game_server_selectors.clone();
    }
    let mut selectors = request.preferred_game_server_selectors.clone();
    selectors.push(
        request
            .required_game_server_selector
            .clone()
            .unwrap_or_default(),
    );
    selectors
}

fn effective_patch(request: &pb::AllocationRequest) -> pb::MetaPatch {
    request
        .metadata
        .clone()
        .or(request.meta_patch.clone())
        .unwrap_or_default()
}

fn parse(bytes: &[u8]) -> Request {
    Request::parse(Bytes::copy_from_slice(bytes)).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn reads_what_a_decoder_reads(bytes in encoded()) {
        let (ours, decoded) = (parse(&bytes), pb::AllocationRequest::decode(&bytes[..]).unwrap());
        let setting = decoded.multi_cluster_setting.clone().unwrap_or_default();
        let labels = setting.policy_selector.filter(|_| setting.enabled).unwrap_or_default().match_labels;
        prop_assert_eq!(ours.multi_cluster(), setting.enabled);
        prop_assert_eq!(ours.policy_selector(), labels.iter().map(|(k, v)| (&**k, &**v)).collect::<Vec<_>>());
        prop_assert_eq!(ours.is_backfill(), effective_selectors(&decoded).iter().any(|s| s.game_server_state == 1));
        prop_assert_eq!(ours.canonical(), parse(&decoded.encode_to_vec()).canonical());
    }

    #[test]
    fn forwarding_changes_only_what_we_own(bytes in encoded(), stamped: bool, drained: bool, only in proptest::option::of(0..2u8)) {
        let (ours, decoded) = (parse(&bytes), pb::AllocationRequest::decode(&bytes[..]).unwrap());
        let stamp = stamped.then(Stamp::new);
        let mut selectors = effective_selectors(&decoded);
        let selector = only.filter(|&at| usize::from(at) < selectors.len());
        if let Some(at) = selector {
            selectors = vec![selectors.remove(at.into())];
        }
        let allocated_only = drained && selectors.iter().any(|selector| selector.game_server_state == 1);
        let frame = ours.forward(Forward { namespace: "games", stamp, allocated_only, returning_only: false, now: SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000), selectors: selector.map(usize::from).map(|at| at..at + 1) });
        let sent = pb::AllocationRequest::decode(grpc::unframe(frame, false, 0).unwrap()).unwrap();

        let mut patch = effective_patch(&decoded);
        patch.labels.remove(ATTEMPT_LABEL);
        patch.labels.extend(stamp.map(|stamp| (ATTEMPT_LABEL.to_owned(), stamp.to_string())));
        let second_label = |stamp: &str| match selectors.iter().any(|selector| selector.game_server_state == 1) {
            true => format!("allocgate.dev/share-{}", &stamp[31..]),
            false => "allocgate.dev/match".into(),
        };
        patch.labels.extend(stamp.map(String::from).map(|stamp| (second_label(&stamp), stamp)));
        if stamped && patch.labels.contains_key("allocgate.dev/match") {
            patch.annotations.insert("allocgate.dev/began".into(), "1800000000000".into());
        }
        selectors.retain(|selector| !allocated_only || selector.game_server_state == 1);
        for selector in selectors.iter_mut().filter(|selector| selector.game_server_state == 1) {
            let (key, values) = (ATTEMPT_LABEL.into(), vec!["orphaned".into()]);
            selector.match_expressions.push(pb::LabelMatchExpressions { key, operator: 1, values });
        }
        prop_assert_eq!(effective_patch(&sent), patch);
        prop_assert_eq!(effective_selectors(&sent), selectors);
        prop_assert_eq!(&sent.namespace, "games");
        prop_assert!(!sent.multi_cluster_setting.unwrap_or_default().enabled);
    }

    #[test]
    fn whatever_we_accept_decodes(mut bytes in encoded(), damage in collection::vec(any::<(usize, u8)>(), 1..4)) {
        for (at, byte) in damage {
            let length = bytes.len().max(1);
            if let Some(slot) = bytes.get_mut(at % length) {
                *slot = byte;
            }
        }
        if Request::parse(bytes.clone().into()).is_ok() {
            prop_assert!(pb::AllocationRequest::decode(&bytes[..]).is_ok());
        }
        if let Ok(Some(server)) = Server::from_cluster(&bytes, "here:1") {
            prop_assert_eq!(pb::AllocationResponse::decode(server.message()).unwrap().source, "here:1");
        }
    }
}

#[test]
fn unknown_fields_survive_and_tell_requests_apart() {
    let with_unknown = |value| {
        let mut bytes = Vec::new();
        wire::put_message(&mut bytes, SELECTORS, |selector| {
            wire::put_varint(selector, 70, value)
        });
        wire::put_bytes(&mut bytes, 99, b"newer");
        bytes
    };
    let to = Forward {
        selectors: None,
        namespace: "games",
        stamp: Some(Stamp::new()),
        allocated_only: false,
        returning_only: false,
        now: SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000),
    };
    let original = with_unknown(1);
    let frame = parse(&original).forward(to);
    assert!(
        frame
            .windows(original.len())
            .any(|window| window == original)
    );
    assert_ne!(
        parse(&original).canonical(),
        parse(&with_unknown(2)).canonical()
    );
}

#[test]
fn the_canonical_form_is_stable_and_ignores_map_order() {
    let ab = hex::decode("42100a060a01611201310a060a0162120132").unwrap();
    let ba = hex::decode("42100a060a01621201320a060a0161120131").unwrap();
    let expected = "0a0764656661756c74120212003a0042100a060a01611201310a060a0162120132";
    assert_eq!(hex::encode(parse(&ba).canonical()), expected);
    assert_eq!(parse(&ab).selectors_hash(), parse(&ba).selectors_hash());
    assert_ne!(parse(&ab).selectors_hash(), parse(&[]).selectors_hash());
    let [ready, allocated] = [0, 1].map(|state| parse(&selector_in_state(state)).selectors_hash());
    assert_eq!(ready, parse(&[]).selectors_hash());
    assert_ne!(ready, allocated);
}

/// A request that adds `players` to each of `lists`, after these encoded selectors.
fn adding(selectors: &[u8], lists: &[String], players: &[&str]) -> Request {
    let action = pb::ListAction {
        add_values: players.iter().map(|&player| player.into()).collect(),
        ..Default::default()
    };
    let request = pb::AllocationRequest {
        lists: (lists.iter().map(|name| (name.clone(), action.clone()))).collect(),
        ..Default::default()
    };
    parse(&[selectors, &request.encode_to_vec()].concat())
}

fn forwarded(request: &Request) -> Bytes {
    let frame = request.forward(Forward {
        namespace: "games",
        stamp: None,
        allocated_only: false,
        returning_only: false,
        now: SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000),
        selectors: None,
    });
    frame.slice(5..)
}

fn selector_in_state(state: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::put_message(&mut bytes, SELECTORS, |selector| {
        wire::put_varint(selector, SELECTOR_STATE, state)
    });
    bytes
}

#[test]
fn a_raised_condition_keeps_its_unknown_fields() {
    let mut selectors = Vec::new();
    wire::put_message(&mut selectors, SELECTORS, |selector| {
        wire::put_varint(selector, SELECTOR_STATE, ALLOCATED);
        wire::put_message(selector, 5, |entry| {
            wire::put_bytes(entry, 1, b"players");
            wire::put_message(entry, 2, |list| wire::put_varint(list, 70, 7));
            wire::put_message(entry, 2, |list| wire::put_varint(list, 3, 9));
        });
    });
    let sent = forwarded(&adding(&selectors, &["players".into()], &["ana", "bo"]));
    let selector = wire::payloads(&sent, SELECTORS).next().unwrap();
    let entry = wire::payloads(selector, 5).last().unwrap();
    let list = wire::payloads(entry, 2).last().unwrap();
    assert_eq!(
        [2, 3, 70].map(|field| wire::number(list, field)),
        [2, 9, 7].map(Some)
    );
}

#[test]
fn many_selectors_and_many_actions_do_not_multiply() {
    let lists = Vec::from_iter((0..5000).map(|number| format!("list-{number}")));
    let backfill = |count| {
        let selectors = [
            selector_in_state(ALLOCATED).repeat(count),
            selector_in_state(0),
        ];
        adding(&selectors.concat(), &lists, &["ana"])
    };
    assert!(matches!(
        backfill(5000).check_actions(),
        Err(Failure::BadRequest(_))
    ));
    let request = backfill(1);
    assert_eq!(request.check_actions(), Ok(()));
    let sent = forwarded(&request);
    assert!(sent.len() < 4 * request.message.len(), "{}", sent.len());
    let sent = pb::AllocationRequest::decode(sent)
        .unwrap()
        .game_server_selectors;
    let guarded = sent
        .iter()
        .map(|selector| (selector.game_server_state, selector.lists.len()));
    assert_eq!(Vec::from_iter(guarded), [(1, 5000), (1, 5000), (0, 0)]);
}

#[test]
fn backfills_look_for_the_same_servers_if_their_parties_are_of_one_size() {
    let hash = |state, players| {
        adding(&selector_in_state(state), &["players".into()], players).selectors_hash()
    };
    assert_eq!(hash(ALLOCATED, &["ana"]), hash(ALLOCATED, &["bo"]));
    assert_ne!(hash(ALLOCATED, &["ana"]), hash(ALLOCATED, &["ana", "bo"]));
    assert_eq!(hash(0, &["ana"]), hash(0, &["ana", "bo"]));
}

fn backfill(conditions: serde_json::Value, actions: serde_json::Value) -> Request {
    let selector = serde_json::json!({"gameServerState": "ALLOCATED", "lists": conditions});
    let request = serde_json::json!({"gameServerSelectors": [selector], "lists": actions});
    parse(
        &crate::json::read_request(request.to_string().as_bytes())
            .unwrap()
            .message,
    )
}

#[test]
fn a_player_whom_the_selector_names_does_not_look_for_the_same_servers_as_their_friends() {
    let hash = |player: &str| {
        let with_ana = serde_json::json!({"players": {"containsValue": "ana"}});
        backfill(
            with_ana,
            serde_json::json!({"players": {"addValues": [player]}}),
        )
        .selectors_hash()
    };
    assert_eq!(hash("bo"), hash("cy"));
    assert_ne!(hash("bo"), hash("ana"));
}

#[test]
fn only_a_call_that_could_do_without_a_seat_may_be_a_returning_player() {
    use serde_json::json;
    let (ana, party) = (
        json!({"addValues": ["ana"]}),
        json!({"addValues": ["ana", "bo"]}),
    );
    let open = json!({"players": {"minAvailable": 1}});
    for (conditions, actions, may_be) in [
        (json!({}), json!({"players": ana}), true),
        (json!({}), json!({"players": ana, "maps": ana}), true),
        (json!({}), json!({"players": party}), false),
        (json!({}), json!({"players": party, "maps": ana}), false),
        (open.clone(), json!({"players": ana}), false),
        (open, json!({"players": ana, "maps": ana}), false),
    ] {
        let request = backfill(conditions, actions.clone());
        assert_eq!(request.may_be_returning_player(), may_be, "{actions}");
    }
}
