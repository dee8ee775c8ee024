//! Formats numbers, times and lists so that they can be read at a glance.

use std::time::SystemTime;

use allocgate_telemetry::{Ending, label_enum};
use jiff::Timestamp;
use serde::{Serialize, Serializer};

/// A list in a sentence names at most this many items, and counts the rest.
pub const MAX_LISTED: usize = 3;

label_enum! {
    /// How much attention something needs. The most urgent variant is first.
    Tone {
        Bad = "bad",
        Warn = "warn",
        Good = "good",
        Idle = "idle",
    }
}

impl Tone {
    pub fn is_trouble(self) -> bool {
        self <= Self::Warn
    }
}

/// A time that is RFC 3339 in JSON, and "3 min ago" on the page.
#[derive(Debug, Clone, Copy)]
pub struct Moment {
    at: Timestamp,
    /// Negative for the future.
    pub seconds_ago: i64,
}

impl Moment {
    pub fn new(at: SystemTime, now: SystemTime) -> Self {
        // A certificate may end on the last day of 9999, which is past the last timestamp.
        let [at, now] = [at, now].map(|time| Timestamp::try_from(time).unwrap_or(Timestamp::MAX));
        Self {
            at,
            seconds_ago: now.duration_since(at).as_secs(),
        }
    }

    pub fn utc(&self) -> String {
        self.at.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
    }

    pub fn relative(&self) -> String {
        let span = match self.seconds_ago.unsigned_abs() {
            0 => return "just now".into(),
            seconds @ ..120 => format!("{seconds} s"),
            seconds @ ..7200 => format!("{} min", seconds / 60),
            seconds @ ..172_800 => format!("{} h", seconds / 3600),
            seconds => format!("{} days", count(seconds / 86_400)),
        };
        if self.seconds_ago > 0 {
            format!("{span} ago")
        } else {
            format!("in {span}")
        }
    }
}

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:.3}", self.at))
    }
}

pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

pub fn counted(number: usize, one: &str, many: &str) -> String {
    format!(
        "{} {}",
        count(number as u64),
        if number == 1 { one } else { many }
    )
}

/// "a", "a and b", or "a, b, c and 2 more".
pub fn listed(items: &[String]) -> String {
    match items {
        [] | [_] => items.concat(),
        [first @ .., last] if items.len() <= MAX_LISTED => {
            format!("{} and {last}", first.join(", "))
        }
        _ => {
            let (named, rest) = items.split_at(MAX_LISTED);
            format!("{} and {} more", named.join(", "), count(rest.len() as u64))
        }
    }
}

pub fn capitalized(text: &str) -> String {
    let mut letters = text.chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    first.chain(letters).collect()
}

pub fn waiting_calls(calls: u64) -> String {
    counted(calls as usize, "call is waiting", "calls are waiting")
}

/// Agones allows a blank `clusterName`.
pub fn cluster_title(name: &str) -> &str {
    if name.trim().is_empty() {
        "(unnamed)"
    } else {
        name
    }
}

pub fn ending_words(ending: Ending) -> &'static str {
    match ending {
        Ending::Allocated => "allocated",
        Ending::FailedOver => "failed over",
        Ending::NoServer => "no server",
        Ending::Refused => "refused",
        Ending::Failed => "failed",
    }
}

/// Never rounds to 100% or to 0%, because the small remainder is what the reader is looking for.
pub fn percent(part: f64) -> String {
    match part * 100.0 {
        ..=0.0 => "0%".into(),
        ..1.0 => "<1%".into(),
        100.0.. => "100%".into(),
        percent @ 99.0.. => format!("{:.1}%", percent.min(99.9)),
        percent => format!("{percent:.0}%"),
    }
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..0.01 => format!("{:.1} ms", seconds * 1000.0),
        ..1.0 => format!("{:.0} ms", seconds * 1000.0),
        _ => format!("{seconds:.1} s"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn a_percentage_never_hides_the_rest() {
        assert_eq!(
            [0.0, 0.0001, 0.666, 0.99999, 1.0].map(percent),
            ["0%", "<1%", "67%", "99.9%", "100%"]
        );
    }

    #[test]
    fn moments_read_from_now_in_both_directions() {
        let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let moment = |seconds| Moment::new(at(seconds), at(10_000));
        assert_eq!(
            [10_000, 9_995, 9_000, 0, 100_010_000].map(|seconds| moment(seconds).relative()),
            [
                "just now",
                "5 s ago",
                "16 min ago",
                "2 h ago",
                "in 1,157 days"
            ]
        );
        assert_eq!(
            serde_json::to_value(moment(61)).unwrap(),
            "1970-01-01T00:01:01.000Z"
        );
        assert!(moment(253_402_300_799).utc().starts_with("9999-12-"));
    }
}
