//! Which servers a request asks for.

use std::borrow::Cow;

use allocgate_api::{
    ATTEMPT_LABEL, MATCH_LABEL,
    pb::{self, game_server_selector::GameServerState, label_match_expressions::Operator},
};

use super::{GameServer, State};

/// The request's selectors in the order they are tried; never empty.
pub fn selectors(request: &pb::AllocationRequest) -> Cow<'_, [pb::GameServerSelector]> {
    if !request.game_server_selectors.is_empty() {
        return Cow::Borrowed(&request.game_server_selectors);
    }
    let mut selectors = request.preferred_game_server_selectors.clone();
    let required = request.required_game_server_selector.clone();
    selectors.push(required.unwrap_or_default());
    Cow::Owned(selectors)
}

/// The stamp, if the request only looks for the Allocated server that carries one.
pub fn looked_up_stamp(request: &pb::AllocationRequest) -> Option<String> {
    match &*selectors(request) {
        [first, ..] if wanted_state(first) == State::Allocated => {
            match first.match_labels.get(MATCH_LABEL) {
                // A join selects as a find does, and stamps the server anew.
                Some(_) if request.metadata.is_some() => None,
                by_handle => by_handle.or(first.match_labels.get(ATTEMPT_LABEL)).cloned(),
            }
        }
        _ => None,
    }
}

pub fn wanted_state(selector: &pb::GameServerSelector) -> State {
    match selector.game_server_state() {
        GameServerState::Ready => State::Ready,
        GameServerState::Allocated => State::Allocated,
    }
}

pub fn matches(selector: &pb::GameServerSelector, server: &GameServer) -> bool {
    let has_label = |(key, value): (&String, &String)| server.labels.get(key) == Some(value);
    let holds = |expression: &pb::LabelMatchExpressions| {
        let value = server.labels.get(&expression.key);
        let listed = value.is_some_and(|value| expression.values.contains(value));
        match expression.operator() {
            Operator::In => listed,
            Operator::NotIn => !listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    };
    let counter_fits = |(name, wanted): (&String, &pb::CounterSelector)| {
        server.counters.get(name).is_some_and(|counter| {
            within(counter.count, wanted.min_count, wanted.max_count)
                && within(
                    counter.available(),
                    wanted.min_available,
                    wanted.max_available,
                )
        })
    };
    let list_fits = |(name, wanted): (&String, &pb::ListSelector)| {
        server.lists.get(name).is_some_and(|list| {
            within(list.available(), wanted.min_available, wanted.max_available)
                && (wanted.contains_value.is_empty()
                    || list.values.contains(&wanted.contains_value))
        })
    };
    // Without a maximum, Agones ignores the minimum too.
    let has_player_slots = |wanted: pb::PlayerSelector| {
        let (min, max) = (wanted.min_available as i64, wanted.max_available as i64);
        max == 0 || (server.player_slots).is_none_or(|slots| within(slots, min, max))
    };
    server.state == wanted_state(selector)
        && selector.players.is_none_or(has_player_slots)
        && selector.match_labels.iter().all(has_label)
        && selector.match_expressions.iter().all(holds)
        && selector.counters.iter().all(counter_fits)
        && selector.lists.iter().all(list_fits)
}

/// A maximum of zero is no maximum.
fn within(value: i64, min: i64, max: i64) -> bool {
    value >= min && (max == 0 || value <= max)
}
