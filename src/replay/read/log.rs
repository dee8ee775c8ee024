//! The gateway's access log, which may be mixed with other lines and have a prefix on each.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    io::{BufRead, Read},
};

use allocgate_config::policy::quote;
use jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};

use super::Format;
use crate::{
    DAY, Millis, Progress,
    calls::{Call, Calls},
    millis,
    report::words::{counted, length, whole},
    seconds,
};

const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow)]
    timestamp: Cow<'a, str>,
    seconds: f64,
    #[serde(borrow)]
    ending: Cow<'a, str>,
    #[serde(default)]
    replayed: bool,
    #[serde(default, borrow)]
    namespace: Cow<'a, str>,
    cluster: Option<String>,
    server: Option<String>,
    #[serde(default, borrow)]
    attempts: Vec<Attempt<'a>>,
}

#[derive(Deserialize)]
struct Attempt<'a> {
    #[serde(borrow)]
    cluster: Cow<'a, str>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LeftOut {
    NotACall,
    CutShort,
    Replay,
    Join,
    Invalid,
    Unserved,
}

/// Whether some line ends in a JSON object such as the gateway logs.
pub fn is_log(head: &[u8]) -> bool {
    let lines = String::from_utf8_lossy(head);
    lines.lines().filter_map(object).any(|text| {
        let value = serde_json::from_str::<serde_json::Value>(text).unwrap_or_default();
        value.get("timestamp").is_some() && value.get("message").is_some()
    })
}

fn object(line: &str) -> Option<&str> {
    Some(&line[line.find('{')?..])
}

fn is_call(object: &str) -> bool {
    object.contains(r#""message":"call""#) || object.contains(r#""message": "call""#)
}

pub fn read(
    mut log: impl BufRead,
    format: &Format,
    progress: &mut Progress,
) -> Result<Calls, String> {
    let mut reader = Reader {
        format,
        split_by: match format.region_column.as_deref().map(str::to_lowercase) {
            Some(field) if ["cluster", "namespace", "none"].contains(&&*field) => field,
            Some(_) => return Err("for a log, --region-column is cluster or namespace".into()),
            None => String::new(),
        },
        calls: Calls::default(),
        servers: Vec::new(),
        hasher: RandomState::new(),
        left_out: BTreeMap::new(),
        first_cut: None,
    };
    let mut bytes = Vec::new();
    for number in 1.. {
        bytes.clear();
        let read = (&mut log)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut bytes);
        match read.map_err(|error| error.to_string())? as u64 {
            0 => break,
            MAX_LINE_BYTES => return Err(format!("line {number} is longer than 16 MiB")),
            _ => progress.reading(number),
        }
        // Checking for UTF-8 is much quicker than converting, and nearly always enough.
        let text =
            str::from_utf8(&bytes).map_or_else(|_| String::from_utf8_lossy(&bytes), Cow::from);
        if !text.trim().is_empty() {
            let left_out = reader.add(&text, number);
            if let Some(why) = left_out.map_err(|cause| format!("line {number}: {cause}"))? {
                *reader.left_out.entry(why).or_default() += 1;
            }
        }
    }
    Ok(reader.finish())
}

struct Reader<'a> {
    format: &'a Format,
    split_by: String,
    calls: Calls,
    /// For each call, the hash of the server that it got.
    servers: Vec<Option<u64>>,
    hasher: RandomState,
    left_out: BTreeMap<LeftOut, usize>,
    first_cut: Option<u64>,
}

impl Reader<'_> {
    /// Adds the line's call, or returns why not.
    fn add(&mut self, text: &str, number: u64) -> Result<Option<LeftOut>, String> {
        let Some(object) = object(text).filter(|object| is_call(object)) else {
            return Ok(Some(LeftOut::NotACall));
        };
        let line: Line<'_> = match serde_json::from_str(object) {
            Ok(line) => line,
            // A crash, a rotation or a copy of a live log can cut a line, and the next may run on from it.
            Err(_) if serde_json::from_str::<IgnoredAny>(object).is_err() => {
                self.first_cut.get_or_insert(number);
                return Ok(Some(LeftOut::CutShort));
            }
            Err(error) => {
                let error = error.to_string();
                let cause = error.rsplit_once(" at line ").map_or(&*error, |it| it.0);
                return Err(format!("the call cannot be read: {cause}"));
            }
        };
        match &*line.ending {
            _ if line.replayed => return Ok(Some(LeftOut::Replay)),
            "allocated" | "failed_over" => {}
            "no_server" | "failed" if self.format.count_unserved => {}
            "no_server" | "failed" => return Ok(Some(LeftOut::Unserved)),
            "refused" => return Ok(Some(LeftOut::Invalid)),
            other => return Err(format!("the ending {} is unknown", quote(other))),
        }
        let answered: Timestamp = (line.timestamp.parse())
            .map_err(|_| format!("the timestamp {} is not RFC 3339", quote(&line.timestamp)))?;
        if !(0.0..seconds(DAY)).contains(&line.seconds) {
            return Err(format!("a call cannot take {} seconds", line.seconds));
        }
        let first_choice = line.attempts.first().map(|attempt| &*attempt.cluster);
        let region = self.calls.region(match &*self.split_by {
            "cluster" => first_choice.or(line.cluster.as_deref()).unwrap_or_default(),
            "namespace" => &line.namespace,
            _ => "",
        })?;
        self.calls.push(Call {
            at: (answered.as_microsecond() - (line.seconds * 1e6).round() as i64) / 1000,
            duration: millis(self.format.duration),
            line: number,
            region,
        })?;
        let server = (line.server).map(|name| self.hasher.hash_one((line.cluster, name)));
        self.servers.push(server);
        Ok(None)
    }

    /// A join or a backfill is logged like any call, but names a server that an earlier call got.
    /// After the match's duration, the server is taken to have been made Ready again.
    fn drop_joins(&mut self) {
        let all = std::mem::take(&mut self.calls.all);
        let mut calls = Vec::from_iter(all.into_iter().zip(&self.servers));
        calls.sort_by_key(|(call, _)| call.at);
        let mut match_ends = HashMap::<u64, Millis>::new();
        for (call, server) in calls {
            if let Some(server) = server {
                let end = match_ends.entry(*server).or_insert(call.at);
                if call.at < *end {
                    *self.left_out.entry(LeftOut::Join).or_default() += 1;
                    continue;
                }
                *end = call.at + call.duration;
            }
            self.calls.all.push(call);
        }
    }

    fn finish(mut self) -> Calls {
        let unserved = self.servers.iter().filter(|it| it.is_none()).count();
        if !self.format.calls_are_players {
            self.drop_joins();
        }
        let notes = &mut self.calls.notes;
        notes.push(format!(
            "A log has no durations, so each is the {} of --duration.",
            length(millis(self.format.duration))
        ));
        for (why, count) in self.left_out {
            let why = match why {
                LeftOut::NotACall => "not written by --access-log",
                LeftOut::CutShort => &format!(
                    "cut short or garbled, first at line {}",
                    self.first_cut.unwrap_or_default()
                ),
                LeftOut::Replay => "replays of an idempotency key",
                LeftOut::Join => "joins or backfills of a server that an earlier call got",
                LeftOut::Invalid => "invalid or not allowed",
                LeftOut::Unserved => {
                    "got no server, and may be retries of a match that got one later; \
                     --count-unserved takes each for a match"
                }
            };
            notes.push(format!("Left out {}: {why}.", counted(count, "line")));
        }
        if self.format.count_unserved {
            notes.push(format!(
                "Calls that got no server count as a match each, though some may be retries: {}.",
                whole(unserved)
            ));
        }
        self.calls
    }
}
