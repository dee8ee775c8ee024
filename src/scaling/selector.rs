//! A call's conditions on a server's labels, and whether a fleet's servers meet them.

use std::fmt;

use allocgate_api::pb::{self, label_match_expressions::Operator};
use serde::{Deserialize, Serialize};

use super::review::Report;

/// A selector's conditions on labels. Those on lists and counters are its [`Needs`](super::needs::Needs).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selector(Vec<Condition>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Condition {
    key: String,
    /// The values that the label may have. `None` allows any.
    values: Option<Vec<String>>,
    negated: bool,
}

impl From<pb::GameServerSelector> for Selector {
    fn from(selector: pb::GameServerSelector) -> Self {
        let labels = selector.match_labels.into_iter();
        let labels = labels.map(|(key, value)| Condition {
            key,
            values: Some(vec![value]),
            negated: false,
        });
        let expressions = selector.match_expressions.into_iter().map(|expression| {
            let operator = expression.operator();
            Condition {
                key: expression.key,
                values: matches!(operator, Operator::In | Operator::NotIn)
                    .then_some(expression.values),
                negated: matches!(operator, Operator::NotIn | Operator::DoesNotExist),
            }
        });
        Self(labels.chain(expressions).collect())
    }
}

impl Selector {
    /// A label that `labels=` does not give may be met by the Fleet's own.
    pub fn matches(&self, fleet: &Report) -> bool {
        self.0.iter().all(|condition| condition.is_met_by(fleet))
    }

    /// The labels that would make the fleet match, as `labels=` spells them. `None` if a label
    /// that it is known to have rules it out.
    pub fn lacking_in(&self, fleet: &Report) -> Option<Vec<String>> {
        let unmet = self.0.iter().filter(|it| !it.is_met_by(fleet));
        unmet
            .map(|Condition { key, values, .. }| {
                let value = values
                    .iter()
                    .flatten()
                    .next()
                    .map_or("VALUE", String::as_str);
                fleet.label(key).is_none().then(|| format!("{key}:{value}"))
            })
            .collect()
    }
}

impl Condition {
    fn is_met_by(&self, fleet: &Report) -> bool {
        // A label of the Fleet alone never rules it out, since its servers may lack that label.
        let label = match self.negated {
            true => fleet.limits.labels.get(&self.key),
            false => fleet.label(&self.key),
        };
        let is_allowed = |value| self.values.as_ref().is_none_or(|it| it.contains(value));
        label.is_some_and(is_allowed) != self.negated
    }
}

/// In the syntax of `kubectl --selector`.
impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let conditions = self.0.iter().map(|condition| {
            let key = &condition.key;
            match (condition.values.as_deref(), condition.negated) {
                (None, false) => key.clone(),
                (None, true) => format!("!{key}"),
                (Some([value]), false) => format!("{key}={value}"),
                (Some(values), false) => format!("{key} in ({})", values.join(",")),
                (Some(values), true) => format!("{key} notin ({})", values.join(",")),
            }
        });
        out.write_str(&Vec::from_iter(conditions).join(","))
    }
}
