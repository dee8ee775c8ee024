//! The requests that Agones calls invalid. Each error names a field and its fault.

use allocgate_api::pb::{self, label_match_expressions::Operator};

const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

pub fn check_request(request: &pb::AllocationRequest) -> Result<(), String> {
    // The deprecated selectors are checked even where `gameServerSelectors` hides them.
    for (field, selectors) in [
        ("required", request.required_game_server_selector.as_slice()),
        ("preferred", &request.preferred_game_server_selectors),
        ("selectors", &request.game_server_selectors),
    ] {
        for (index, selector) in selectors.iter().enumerate() {
            check_selector(selector).map_err(|fault| format!("spec.{field}[{index}]: {fault}"))?;
        }
    }
    if request.priorities.iter().any(|each| each.key.is_empty()) {
        return Err("spec.priorities: key must not be empty".into());
    }
    for (name, action) in &request.counters {
        check_counter_action(action).map_err(|fault| format!("spec.counters[{name}]: {fault}"))?;
    }
    for (name, action) in &request.lists {
        if action.capacity.unwrap_or(0) < 0 {
            return Err(format!("spec.lists[{name}]: capacity must not be negative"));
        }
    }
    metadata_patch(request)
        .map_or(Ok(()), check_patch)
        .map_err(|fault| format!("spec.metadata: {fault}"))
}

/// `metadata`, even when empty, hides the deprecated `metaPatch`.
pub fn metadata_patch(request: &pb::AllocationRequest) -> Option<&pb::MetaPatch> {
    request.metadata.as_ref().or(request.meta_patch.as_ref())
}

fn check_patch(patch: &pb::MetaPatch) -> Result<(), String> {
    for (key, value) in &patch.labels {
        check_label(key, value)?;
    }
    let mut size = 0;
    for (key, value) in &patch.annotations {
        check_key(&key.to_ascii_lowercase())?;
        size += key.len() + value.len();
    }
    if size > MAX_ANNOTATION_BYTES {
        return Err(format!(
            "annotations may have at most {MAX_ANNOTATION_BYTES} bytes"
        ));
    }
    Ok(())
}

fn check_selector(selector: &pb::GameServerSelector) -> Result<(), String> {
    for (key, value) in &selector.match_labels {
        check_label(key, value)?;
    }
    for expression in &selector.match_expressions {
        check_key(&expression.key)?;
        for value in &expression.values {
            check_label(&expression.key, value)?;
        }
        let takes_values = matches!(expression.operator(), Operator::In | Operator::NotIn);
        if takes_values == expression.values.is_empty() {
            return Err("In and NotIn need values; Exists and DoesNotExist take none".into());
        }
    }
    for counter in selector.counters.values() {
        check_range("Count", counter.min_count, counter.max_count)?;
        check_range("Available", counter.min_available, counter.max_available)?;
    }
    for list in selector.lists.values() {
        check_range("Available", list.min_available, list.max_available)?;
    }
    Ok(())
}

fn check_range(what: &str, min: i64, max: i64) -> Result<(), String> {
    if min < 0 || max < 0 {
        Err(format!("min{what} and max{what} must not be negative"))
    } else if max != 0 && max < min {
        Err(format!("max{what} must be zero or at least min{what}"))
    } else {
        Ok(())
    }
}

fn check_counter_action(action: &pb::CounterAction) -> Result<(), &'static str> {
    if action.amount.unwrap_or(0) < 0 || action.capacity.unwrap_or(0) < 0 {
        return Err("amount and capacity must not be negative");
    }
    if action.action.is_some() != action.amount.is_some() {
        return Err("action and amount must be given together");
    }
    Ok(())
}

/// Kubernetes's syntax for a label.
pub fn check_label(key: &str, value: &str) -> Result<(), String> {
    check_key(key)?;
    if value.is_empty() || is_name(value) {
        return Ok(());
    }
    Err(format!(
        "Invalid value: {value:?}: it must be {NAME_SYNTAX}"
    ))
}

/// Kubernetes's syntax for the key of a label or annotation.
pub fn check_key(key: &str) -> Result<(), String> {
    let valid = match key.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_name(name),
        None => is_name(key),
    };
    if valid {
        return Ok(());
    }
    Err(format!(
        "Invalid value: {key:?}: a key is an optional DNS name and '/', then {NAME_SYNTAX}"
    ))
}

const NAME_SYNTAX: &str =
    "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

fn is_name(text: &str) -> bool {
    text.len() <= 63 && is_word(text, |c| c.is_ascii_alphanumeric(), "-_.")
}

fn is_subdomain(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 253 && text.split('.').all(|part| is_word(part, edge, "-"))
}

fn is_word(text: &str, edge: fn(char) -> bool, inner: &str) -> bool {
    text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || inner.contains(c))
}
