//! Whole numbers in any JSON spelling (`2`, `2.0`, `20e-1`), read without rounding.

/// The value of a JSON number, if it is whole and has at most 20 digits.
pub fn parse(text: &str) -> Option<i128> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, "0"));
    let exponent: i32 = exponent.parse().ok()?;
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit());
    if !is_digits(whole) || !is_digits(fraction) || (whole.len() > 1 && whole.starts_with('0')) {
        return None;
    }

    const LIMIT: i128 = 10_i128.pow(20);
    let mut digits_before_point = whole.len() as i64 + i64::from(exponent);
    let mut value = 0;
    for digit in whole.bytes().chain(fraction.bytes()) {
        if digits_before_point > 0 {
            value = value * 10 + i128::from(digit - b'0');
            digits_before_point -= 1;
        } else if digit != b'0' {
            return None;
        }
        if value >= LIMIT {
            return None;
        }
    }
    if value != 0 && digits_before_point > 0 {
        let scale = 10_i128.checked_pow(u32::try_from(digits_before_point).ok()?)?;
        value = value.checked_mul(scale).filter(|scaled| *scaled < LIMIT)?;
    }
    Some(sign * value)
}

/// The text of the number that is the value of `key`, a slice of `body`.
///
/// serde hands over `9007199254740993.0` as an `f64`, already rounded.
pub fn text_after<'a>(body: &'a str, key: &str) -> Option<&'a str> {
    let key_start = key.as_ptr().addr().checked_sub(body.as_ptr().addr())?;
    let rest = body.get(key_start + key.len()..)?;
    rest.trim_start_matches(['"', ':', ' ', '\t', '\r', '\n'])
        .split(|c| !matches!(c, '0'..='9' | '-' | '+' | '.' | 'e' | 'E'))
        .next()
}
