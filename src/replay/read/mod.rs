//! Reads calls from the gateway's access log or from a CSV.

mod columns;
mod date;
mod log;
mod names;
mod number;
mod table;
mod time;

use std::{
    io::{BufReader, Read},
    time::Duration,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

pub use self::{
    date::DateOrder,
    number::DecimalMark,
    time::{bound, is_date},
};
use crate::{Progress, calls::Calls};

/// The kind of file is told from this much of its start.
const HEAD_BYTES: u64 = 1 << 20;
/// A CSV is held in memory. A log is not, and has no such limit.
const MAX_CSV_BYTES: u64 = 1 << 30;

/// What the user has said about the file.
#[derive(Clone, Default)]
pub struct Format {
    /// Each column is given by its name, or by its number from 1.
    pub start_column: Option<String>,
    pub duration_column: Option<String>,
    pub end_column: Option<String>,
    pub region_column: Option<String>,
    pub date_order: Option<DateOrder>,
    pub decimal_mark: Option<DecimalMark>,
    /// For a match whose duration the file does not give.
    pub duration: Duration,
    /// Whether a log's calls that got no server count as matches.
    pub count_unserved: bool,
    /// Whether calls are players, so that those who join a server count.
    pub calls_are_players: bool,
}

pub fn read(file: impl Read, format: &Format, progress: &mut Progress) -> Result<Calls, String> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    let mut text = decoder.utf8_passthru(true).strip_bom(true).build(file);
    let mut bytes = Vec::new();
    let head = text.by_ref().take(HEAD_BYTES).read_to_end(&mut bytes);
    head.map_err(|error| error.to_string())?;
    if log::is_log(&bytes) {
        return log::read(BufReader::new(bytes.chain(text)), format, progress);
    }
    if bytes.contains(&0) {
        return Err("it is not text; unpack it, or save it as CSV in UTF-8".into());
    }
    let rest = text.take(MAX_CSV_BYTES).read_to_end(&mut bytes);
    rest.map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_CSV_BYTES {
        return Err("a CSV may have 1 GiB at most; export fewer columns or days".into());
    }
    // With one kind of line ending, the CSV reader counts lines as an editor does.
    let mut previous = 0;
    bytes.retain_mut(|byte| {
        let is_second_half = (std::mem::replace(&mut previous, *byte), *byte) == (b'\r', b'\n');
        if *byte == b'\r' {
            *byte = b'\n';
        }
        !is_second_half
    });
    table::read(&String::from_utf8_lossy(&bytes), format, progress)
}
