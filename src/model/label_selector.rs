//! Kubernetes's text form of a label selector, such as `mode=duel,map in (dunes,docks),!test`.

use allocgate_api::{
    clip,
    pb::{LabelMatchExpressions, label_match_expressions::Operator},
};

use super::{check_key, check_label};

const FORMS: &str = "KEY=VALUE, KEY!=VALUE, KEY in (A,B), KEY notin (A,B), KEY or !KEY";

/// The conditions that must all hold. An empty selector has none.
pub fn parse_label_selector(text: &str) -> Result<Vec<LabelMatchExpressions>, String> {
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let mut is_in_brackets = false;
    let requirements = text.split(|c| {
        is_in_brackets = c == '(' || is_in_brackets && c != ')';
        c == ',' && !is_in_brackets
    });
    requirements.map(|text| requirement(text.trim())).collect()
}

fn requirement(text: &str) -> Result<LabelMatchExpressions, String> {
    let (key, operator, values) =
        split(text).ok_or_else(|| format!("{:?} is none of {FORMS}", clip(text, 100)))?;
    let values = Vec::from_iter(values.iter().map(|value| value.trim().to_owned()));
    check_key(key)?;
    (values.iter()).try_for_each(|value| check_label(key, value))?;
    Ok(LabelMatchExpressions {
        key: key.into(),
        operator: operator.into(),
        values,
    })
}

fn split(text: &str) -> Option<(&str, Operator, Vec<&str>)> {
    if let Some(key) = text.strip_prefix('!') {
        return Some((key.trim(), Operator::DoesNotExist, Vec::new()));
    }
    let ends_key = |c: char| c.is_whitespace() || "!=<>(".contains(c);
    let (key, rest) = text.split_at(text.find(ends_key).unwrap_or(text.len()));
    let rest = rest.trim_start();
    let value_after = |sign| rest.strip_prefix(sign).map(|value| vec![value]);
    let set_after = |word| {
        let set = rest.strip_prefix(word)?.trim_start();
        Some(
            set.strip_prefix('(')?
                .strip_suffix(')')?
                .split(',')
                .collect(),
        )
    };
    let excluded = value_after("!=").or_else(|| set_after("notin"));
    let included = (value_after("==").or_else(|| value_after("="))).or_else(|| set_after("in"));
    match (included, excluded) {
        (Some(values), _) => Some((key, Operator::In, values)),
        (_, Some(values)) => Some((key, Operator::NotIn, values)),
        _ => (rest.is_empty() && !key.is_empty()).then_some((key, Operator::Exists, Vec::new())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read_with_or_without_spaces() {
        let text = "a=1, b == 2,c!=, d in (x, y) ,e notin(z),in, ! example.com/g";
        let read = parse_label_selector(text).unwrap();
        let shown = read
            .iter()
            .map(|it| format!("{} {:?} {:?}", it.key, it.operator(), it.values));
        let expected = [
            r#"a In ["1"]"#,
            r#"b In ["2"]"#,
            r#"c NotIn [""]"#,
            r#"d In ["x", "y"]"#,
            r#"e NotIn ["z"]"#,
            "in Exists []",
            "example.com/g DoesNotExist []",
        ];
        assert_eq!(Vec::from_iter(shown), expected);
        assert_eq!(parse_label_selector(" "), Ok(Vec::new()));
    }

    #[test]
    fn a_slip_is_refused() {
        for text in [
            "a=1,", "a b", "a in (x", "a in x", "a>1", "=1", "!a=1", "a=b c", "a:b",
        ] {
            assert!(parse_label_selector(text).is_err(), "{text}");
        }
    }
}
