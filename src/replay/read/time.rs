//! A cell as a point in time or as a duration. An error continues a sentence about the cell.

use jiff::SignedDuration;

use super::{
    DecimalMark, Format,
    date::{clock, date, date_time, time_of_day},
    number::number,
};
use crate::{DAY, HOUR, MINUTE, Millis, SECOND};

/// Unix times from 1973 to 2200. An earlier time is on a clock of the file's own.
const DATES: std::ops::Range<Millis> = 100_000_000 * SECOND..7_258_118_400 * SECOND;
const MAX_DURATION: Millis = 365 * DAY;
const NOT_A_DURATION: &str = "is not a duration; write seconds, 40m or 0:40:12";

pub fn is_date(at: Millis) -> bool {
    at >= DATES.start
}

/// `unit` is that of plain numbers, if the column's name gives one.
pub fn instant(text: &str, unit: Option<Millis>, format: &Format) -> Result<Millis, String> {
    let Some(value) = number(text, format.decimal_mark) else {
        return match is_time_of_day(text) {
            true => clock(text).map_or_else(|| time_of_day(text), Ok),
            false => date_time(text, format.date_order).or_else(|cause| {
                let offset =
                    spelled_duration(text).filter(|offset| !is_date(offset.saturating_abs()));
                offset.ok_or(cause)
            }),
        };
    };
    let value = value?;
    let at = match (unit, value) {
        (Some(unit), _) => value * unit as f64,
        // Unix time in nanoseconds, microseconds or milliseconds.
        (None, 1e17..) => value / 1e6,
        (None, 1e14..) => value / 1e3,
        (None, 1e11..) => value,
        (None, _) => value * SECOND as f64,
    };
    if at.abs() >= DATES.end as f64 {
        return Err("is too large for a time".into());
    }
    let at = at.round() as Millis;
    // A spreadsheet shows 1447311616 as 1.44731E+09, and saves what it shows.
    if is_date(at) && text.find(['e', 'E']).is_some_and(|digits| digits <= 7) {
        return Err("has lost its last digits; export the column as whole numbers".into());
    }
    Ok(at)
}

/// Whether the text starts with a clock, and so has no date.
pub fn is_time_of_day(text: &str) -> bool {
    (text.trim_start_matches(|c: char| c.is_ascii_digit())).starts_with(':')
}

pub fn duration(text: &str, unit: Option<Millis>, format: &Format) -> Result<Millis, String> {
    let duration = match number(text, format.decimal_mark) {
        Some(value) => (value? * unit.unwrap_or(SECOND) as f64).round() as Millis,
        None if text.matches(':').count() == 1 => match (clock(text), unit) {
            (Some(time), Some(HOUR)) => time,
            (Some(time), Some(MINUTE | SECOND)) => time / 60,
            (Some(_), _) => {
                let cure = "write h:mm:ss, or end the column's name with (min) or (h)";
                return Err(format!(
                    "could be minutes and seconds, or hours and minutes; {cure}"
                ));
            }
            (None, _) => return Err(NOT_A_DURATION.into()),
        },
        None => spelled_duration(text).ok_or(NOT_A_DURATION)?,
    };
    match duration {
        ..0 => Err("is negative".into()),
        0..=MAX_DURATION => Ok(duration),
        _ => Err("is over a year; if it is a time, name its column with --end-column".into()),
    }
}

/// Such as `40m`, `PT40M`, `0:40:12` or `1 day, 0:40:12`.
fn spelled_duration(text: &str) -> Option<Millis> {
    let text = text.to_lowercase();
    if let Some((days, rest)) = text.split_once('d')
        && let Ok(days) = days.trim().parse::<u16>()
    {
        let rest = rest.trim_start_matches(['a', 'y', 's', ',', ' ']);
        let rest = if rest.is_empty() {
            0
        } else {
            without_days(rest)?
        };
        return Some((Millis::from(days) * DAY).saturating_add(rest));
    }
    without_days(&text)
}

fn without_days(text: &str) -> Option<Millis> {
    clock(text).or_else(|| {
        text.parse::<SignedDuration>()
            .ok()?
            .as_millis()
            .try_into()
            .ok()
    })
}

/// The value of `--from` or `--to`, for a file whose first call is at `first`.
pub fn bound(text: &str, first: Millis, format: &Format) -> Result<Millis, String> {
    let format = Format {
        decimal_mark: Some(DecimalMark::Point),
        ..format.clone()
    };
    let text = text.trim();
    match spelled_duration(text) {
        Some(_) if is_date(first) && is_time_of_day(text) => Err("needs a date".into()),
        Some(offset) if is_date(first) => Ok(first.saturating_add(offset)),
        Some(offset) => Ok(offset),
        None if text.contains(':') => instant(text, None, &format),
        None => date(text, format.date_order)
            .or_else(|cause| instant(text, None, &format).map_err(|_| cause)),
    }
}
