//! Numbers with a decimal point or comma, and perhaps with their thousands set apart.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecimalMark {
    Point,
    Comma,
}

/// These only ever set thousands apart.
const SPACERS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\'', '’', '_'];

fn is_numeric(text: &str) -> bool {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    let digits = match digits.split_once(['e', 'E']) {
        Some((digits, exponent)) if exponent.parse::<i16>().is_ok() => digits,
        _ => digits,
    };
    let is_part = |c: char| c.is_ascii_digit() || c == '.' || c == ',' || SPACERS.contains(&c);
    digits.chars().all(is_part) && digits.contains(|c: char| c.is_ascii_digit())
}

/// The text's value, if it is a well-formed number with this decimal mark.
fn value(text: &str, mark: DecimalMark) -> Option<f64> {
    let (decimal, thousands) = match mark {
        DecimalMark::Point => ('.', ','),
        DecimalMark::Comma => (',', '.'),
    };
    let (integer, fraction) = text.split_once(decimal).unwrap_or((text, ""));
    let is_spacer = |c: char| c == thousands || SPACERS.contains(&c);
    if !integer.contains(is_spacer) {
        return match mark {
            DecimalMark::Point => text.parse().ok(),
            DecimalMark::Comma => text.replace(',', ".").parse().ok(),
        };
    }
    let mut groups = integer.trim_start_matches(['-', '+']).split(is_spacer);
    let first = groups.next()?;
    let is_grouped = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && groups.all(|group| group.len() == 3);
    let plain = format!("{}.{fraction}", integer.replace(is_spacer, ""));
    plain.parse().ok().filter(|_| is_grouped)
}

/// The mark that this cell proves its file to have: "1,5" proves a comma, and "1,500" nothing.
pub fn mark_shown(text: &str) -> Option<DecimalMark> {
    if !text.contains(['.', ',']) || !is_numeric(text) {
        return None;
    }
    match (
        value(text, DecimalMark::Point),
        value(text, DecimalMark::Comma),
    ) {
        (Some(_), None) => Some(DecimalMark::Point),
        (None, Some(_)) => Some(DecimalMark::Comma),
        _ => None,
    }
}

/// Returns `None` if the text is not made like a number. An error continues a sentence about it.
pub fn number(text: &str, mark: Option<DecimalMark>) -> Option<Result<f64, String>> {
    if !is_numeric(text) {
        return None;
    }
    let read = |mark| value(text, mark).filter(|value| value.is_finite());
    let value = match mark {
        Some(mark) => read(mark),
        None => match (read(DecimalMark::Point), read(DecimalMark::Comma)) {
            (Some(a), Some(b)) if a != b => {
                let cure = "give --decimal-mark point or --decimal-mark comma";
                return Some(Err(format!("could be {a} or {b}; {cure}")));
            }
            (a, b) => a.or(b),
        },
    };
    Some(value.ok_or_else(|| match mark {
        Some(DecimalMark::Point) => "is not a number with a decimal point".into(),
        Some(DecimalMark::Comma) => "is not a number with a decimal comma".into(),
        None => "is not a number".into(),
    }))
}
