//! Dates with a time of day, as databases and spreadsheets write them.
//!
//! An error continues a sentence about the text.

use jiff::{Timestamp, civil::Date, tz::Offset};

use crate::{HOUR, MINUTE, Millis, SECOND};

/// Which comes first in a date such as 01/02/2026.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

const NOT_A_TIME: &str = "is not a time; write seconds, or a date such as 2026-03-02 09:14:07";
const MONTHS: &str =
    "january february march april may june july august september october november december";
const FILLERS: &str = "monday tuesday wednesday thursday friday saturday sunday st nd rd at";
/// Names that mean one offset everywhere, which CST, IST and BST do not.
const ZONES: [(&str, Millis); 15] = [
    ("z", 0),
    ("utc", 0),
    ("gmt", 0),
    ("cet", 1),
    ("cest", 2),
    ("eet", 2),
    ("eest", 3),
    ("jst", 9),
    ("kst", 9),
    ("est", -5),
    ("edt", -4),
    ("mst", -7),
    ("mdt", -6),
    ("pst", -8),
    ("pdt", -7),
];

/// Unix time. Without a zone, the time is taken to be in UTC.
pub fn date_time(text: &str, order: Option<DateOrder>) -> Result<Millis, String> {
    if let Ok(time) = text.parse::<Timestamp>() {
        return Ok(time.as_millisecond());
    }
    let Some(colon) = text.find(':') else {
        date(text, order)?;
        return Err("has no time of day".into());
    };
    let day = text[..colon].trim_end_matches(|c: char| c.is_ascii_digit());
    Ok(date(day, order)? + time_of_day(&text[day.len()..])?)
}

/// The Unix time at which the day starts in UTC.
pub fn date(text: &str, order: Option<DateOrder>) -> Result<Millis, String> {
    let mut named_month = None;
    let words = text.split(|c: char| !c.is_alphabetic());
    for word in words.filter(|word| !word.is_empty()).map(str::to_lowercase) {
        let is_meant = |name: &str| name.starts_with(&word);
        match MONTHS.split(' ').position(is_meant) {
            Some(index) if word.len() >= 3 => named_month = Some(index as i16 + 1),
            _ if FILLERS.split(' ').any(is_meant) => {}
            _ => return Err(NOT_A_TIME.into()),
        }
    }
    let numbers: Result<Vec<i16>, _> = digit_runs(text).map(str::parse).collect();
    let (year, month, day) = match (named_month, &numbers.map_err(|_| NOT_A_TIME)?[..]) {
        (Some(month), &[year @ (100..), day] | &[day, year]) => (year, month, day),
        (None, &[year @ (100..), month, day]) => (year, month, day),
        (None, &[a, b, year]) => match order.or_else(|| order_shown(text)) {
            Some(DateOrder::DayFirst) => (year, b, a),
            Some(DateOrder::MonthFirst) => (year, a, b),
            None if a == b => (year, a, b),
            None => {
                let cure = "give --date-order dmy or --date-order mdy";
                return Err(format!("could have the day or the month first; {cure}"));
            }
        },
        _ => return Err(NOT_A_TIME.into()),
    };
    let year = if year < 100 { year + 2000 } else { year };
    let small = |number: i16| i8::try_from(number).unwrap_or(0);
    let start = Date::new(year, small(month), small(day))
        .and_then(|date| Offset::UTC.to_timestamp(date.at(0, 0, 0, 0)));
    let start =
        start.map_err(|_| format!("is no date: {year} has no day {day} in month {month}"))?;
    Ok(start.as_millisecond())
}

fn digit_runs(text: &str) -> impl Iterator<Item = &str> {
    (text.split(|c: char| !c.is_ascii_digit())).filter(|run| !run.is_empty())
}

/// The order that this cell proves its file to have. Dates with dots have the day first.
pub fn order_shown(text: &str) -> Option<DateOrder> {
    let text = text.trim_start_matches(|c: char| !c.is_ascii_digit());
    let separator = text.chars().find(|c| !c.is_ascii_digit())?;
    if !"/-.".contains(separator) {
        return None;
    }
    let mut parts = text.splitn(3, separator).map(str::trim);
    let mut part = || parts.next()?.parse::<u8>().ok();
    let (a, b) = (part()?, part()?);
    parts.next()?;
    match (a, b) {
        (13..=31, ..=12) => Some(DateOrder::DayFirst),
        (..=12, 13..=31) => Some(DateOrder::MonthFirst),
        _ => (separator == '.').then_some(DateOrder::DayFirst),
    }
}

/// Reads `h:mm` or `h:mm:ss.fff`, with any number of hours.
pub fn clock(text: &str) -> Option<Millis> {
    let mut parts = text.splitn(3, ':');
    let hours: u32 = parts.next()?.parse().ok()?;
    let minutes: u8 = parts.next()?.parse().ok()?;
    let seconds: f64 = parts.next().unwrap_or("0").replace(',', ".").parse().ok()?;
    (minutes < 60 && (0.0..61.0).contains(&seconds)).then(|| {
        let seconds = (seconds * SECOND as f64 + 1e-6) as Millis;
        Millis::from(hours) * HOUR + Millis::from(minutes) * MINUTE + seconds
    })
}

/// The time since midnight in UTC, of a clock that may be followed by AM or PM and a zone.
pub fn time_of_day(text: &str) -> Result<Millis, String> {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit() || ":.,".contains(c));
    let time = clock(&text[..text.len() - rest.len()]).filter(|time| *time <= 24 * HOUR);
    let mut time = time.ok_or("has no valid time of day")?;
    let rest = rest.trim().to_lowercase().replace('.', "");
    let mut zone = &*rest;
    for (half, start) in [("am", 0), ("pm", 12 * HOUR)] {
        if let Some(after) = rest.strip_prefix(half) {
            (time, zone) = (time % (12 * HOUR) + start, after.trim());
        }
    }
    let offset = offset(zone).ok_or("has an unknown time zone; write an offset such as +01:00")?;
    Ok(time - offset)
}

/// An offset in figures counts for more than a name beside it, as in `GMT+0100 (CET)`.
fn offset(zone: &str) -> Option<Millis> {
    let Some(sign) = zone.find(['+', '-']) else {
        let named = ZONES.iter().find(|(name, _)| *name == zone);
        return (named.map(|(_, hours)| hours * HOUR)).or(zone.is_empty().then_some(0));
    };
    let figures = zone[sign + 1..].split([' ', '[']).next()?.replace(':', "");
    let number = Millis::from(figures.parse::<u16>().ok()?);
    let size = match figures.len() {
        ..=2 => number * HOUR,
        _ => number / 100 * HOUR + number % 100 * MINUTE,
    };
    (size <= 18 * HOUR).then_some(if zone[sign..].starts_with('-') {
        -size
    } else {
        size
    })
}
