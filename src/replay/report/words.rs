//! Numbers and times, as people read them.

use jiff::Timestamp;

use crate::{DAY, HOUR, MINUTE, Millis, read::is_date, seconds};

/// Such as "18,292".
pub fn whole(number: impl ToString) -> String {
    let mut text = number.to_string();
    for index in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(index, ',');
    }
    text
}

/// Such as "1 call" or "2 calls".
pub fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{} {noun}{ending}", whole(count))
}

/// About three significant digits.
pub fn amount(number: f64) -> String {
    let decimals = match number {
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => return whole(number.round()),
    };
    ((number * decimals).round() / decimals).to_string()
}

/// Rounded down, so that 100% means every call.
pub fn percent(share: f64) -> String {
    format!("{:.2}%", (share * 10_000.0 + 1e-9).floor() / 100.0)
}

pub fn length(time: Millis) -> String {
    let units = [
        (365 * DAY, "years"),
        (DAY, "days"),
        (HOUR, "h"),
        (MINUTE, "min"),
    ];
    match units.into_iter().find(|(unit, _)| time >= 2 * unit) {
        Some((unit, name)) => format!("{} {name}", amount(time as f64 / unit as f64)),
        None => format!("{} s", amount(seconds(time))),
    }
}

/// A date in UTC or, on a file's own clock, seconds.
pub fn moment(at: Millis) -> String {
    match Timestamp::from_millisecond(at) {
        Ok(time) if is_date(at) => time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string(),
        _ => format!("{} s", seconds(at)),
    }
}
