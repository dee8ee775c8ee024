//! What the name of a CSV's column says about it.

use crate::{DAY, HOUR, MINUTE, Millis, SECOND};

// The usual names of each column, the likeliest first, as `Name::stem` leaves them.
pub const STARTS: &str = "start started starts begin began arrival arrived requested request \
    allocated allocation created creation timestamp datetime time ts t unix epoch when date";
pub const DURATIONS: &str = "duration length dur elapsed lasted runtime playtime";
pub const ENDS: &str = "end ended ends finish finished stop stopped completed closed";
pub const REGIONS: &str = "region regionname regionid location datacenter datacentre zone cluster";
/// Words that add nothing to a name, as in `match_start_time_utc`.
const FILLERS: &str = "match game session server call time timestamp date datetime ts at on in of \
    utc gmt local unix epoch iso";
/// Words that name a number of matches, and the words that may stand beside them.
const COUNTS: &str = "count cnt total sum value rate matches calls games sessions requests \
    allocations";
const BESIDE_COUNTS: &str = "n num number new started allocation request per minute hour";
/// Words that name a number which one match can have.
const DETAILS: &str = "id matchid no number player players playercount size seats";
const UNITS: [(&str, Millis); 5] = [
    ("ms msec millis milliseconds", 1),
    ("s ss sec secs seconds", SECOND),
    ("m min mins minutes", MINUTE),
    ("h hh hr hrs hours", HOUR),
    ("days", DAY),
];

pub struct Name {
    /// In lower case, and without a remark in brackets.
    words: Vec<String>,
    pub unit: Option<Millis>,
}

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

fn unit_of(word: &str) -> Option<Millis> {
    (UNITS.iter().find(|(names, _)| is_in(names, word))).map(|(_, unit)| *unit)
}

/// Splits at punctuation, and before a capital as in `startTime`.
pub fn words(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut was_lower = false;
    for c in text.chars().take(200) {
        if was_lower && c.is_uppercase() {
            spaced.push(' ');
        }
        spaced.extend(c.to_lowercase());
        was_lower = c.is_lowercase();
    }
    let words = spaced.split(|c: char| !c.is_alphanumeric());
    Vec::from_iter(words.filter(|word| !word.is_empty()).map(String::from))
}

impl Name {
    pub fn new(text: &str) -> Self {
        Self {
            words: words(text.split(['(', '[']).next().unwrap_or_default()),
            unit: words(text).iter().rev().find_map(|word| unit_of(word)),
        }
    }

    /// Its place among these usual names, if it is one of them.
    pub fn rank(&self, names: &str) -> Option<usize> {
        let stem = self.stem();
        names.split(' ').position(|usual| usual == stem)
    }

    /// Whether it can name the day on which a match starts.
    pub fn is_day(&self) -> bool {
        is_in("date day startdate matchdate", &self.words.concat())
    }

    /// Such as `matches` or `match_count`, but not `player_count` or `match_id`.
    pub fn is_count(&self) -> bool {
        let fits = |word: &String| {
            unit_of(word).is_some()
                || [COUNTS, BESIDE_COUNTS, FILLERS]
                    .iter()
                    .any(|list| is_in(list, word))
        };
        self.has_any(COUNTS) && self.words.iter().all(fits)
    }

    /// A column with no name is taken for the rows' numbers.
    pub fn is_detail(&self) -> bool {
        self.words.is_empty() || self.has_any(DETAILS)
    }

    fn has_any(&self, list: &str) -> bool {
        self.words.iter().any(|word| is_in(list, word))
    }

    pub fn ends_in_date(&self) -> bool {
        self.words.last().is_some_and(|word| word.ends_with("date"))
    }

    /// The name without its unit and its fillers.
    fn stem(&self) -> String {
        let words = self.words.iter().filter(|word| unit_of(word).is_none());
        let stem = String::from_iter(words.clone().filter(|it| !is_in(FILLERS, it)).cloned());
        if stem.is_empty() {
            // Fillers alone, such as "Time", name a start. A unit alone names a duration.
            return match words.rev().find(|word| is_in(STARTS, word)) {
                Some(filler) => filler.clone(),
                None if self.words.len() == 1 && self.unit.is_some() => "playtime".into(),
                None => stem,
            };
        }
        // Some databases run the words together, as in STARTTIME.
        match stem.strip_suffix("time").or(stem.strip_suffix("at")) {
            Some(rest) if is_in(STARTS, rest) || is_in(ENDS, rest) => rest.to_owned(),
            _ => stem,
        }
    }
}
