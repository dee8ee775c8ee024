//! Durations as Go writes them, for flags and headers.

use std::time::Duration;

use jiff::fmt::friendly::SpanParser;

/// The longest duration that is accepted, so that adding one to a clock cannot overflow.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    match SpanParser::new().parse_unsigned_duration(text) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) => Err("a duration may be a year at most".into()),
        Err(_) => Err("expected a duration with a unit, such as 500ms, 10s or 1m30s".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_go_writes() {
        for (text, micros) in [
            ("0", 0),
            ("0s", 0),
            ("500ms", 500_000),
            ("1.5s", 1_500_000),
            ("1m30s", 90_000_000),
            ("1h0m0s", 3_600_000_000),
            ("1m0.5s", 60_500_000),
            ("250µs", 250),
            ("250us", 250),
        ] {
            assert_eq!(
                parse_duration(text),
                Ok(Duration::from_micros(micros)),
                "{text}"
            );
        }
        for bad in ["", "10", "-1s", "soon", "1é", "99999999h"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }
}
