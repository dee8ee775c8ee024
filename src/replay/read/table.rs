//! A CSV with a row for each match.

use allocgate_config::policy::quote;
use csv::StringRecord;

use super::{
    DecimalMark, Format,
    columns::{Column, Columns},
    date::order_shown,
    names::Name,
    number::{mark_shown, number},
    time::{duration, instant, is_date, is_time_of_day},
};
use crate::{
    DAY, Millis, Progress, SECOND,
    calls::{Call, Calls},
    millis,
    report::words::{counted, length},
};

/// What databases and spreadsheets write for a missing value.
const MISSING: [&str; 9] = ["", "null", "\\n", "na", "n/a", "#n/a", "nan", "none", "-"];

/// The rows that are not empty, a rule or a footer, each with its line.
pub struct Rows<'a> {
    text: &'a str,
    reader: csv::Reader<&'a [u8]>,
    record: StringRecord,
}

impl<'a> Rows<'a> {
    pub fn new(text: &'a str, separator: u8) -> Self {
        let mut builder = csv::ReaderBuilder::new();
        builder
            .delimiter(separator)
            .has_headers(false)
            .flexible(true);
        Self {
            text,
            reader: builder.from_reader(text.as_bytes()),
            record: StringRecord::new(),
        }
    }

    pub fn next(&mut self) -> Option<(u64, &StringRecord)> {
        // Valid text in memory, with rows of any width, cannot fail to be read.
        while self.reader.read_record(&mut self.record).ok()? {
            if !is_decoration(&self.record) {
                // The reader's position is that of the blank lines before the row.
                let position = self.record.position()?;
                let rest = &self.text.as_bytes()[position.byte() as usize..];
                let blank = rest.iter().take_while(|byte| **byte == b'\n').count();
                return Some((position.line() + blank as u64, &self.record));
            }
        }
        None
    }
}

fn is_decoration(record: &StringRecord) -> bool {
    let is_rule = |c: char| c.is_whitespace() || "-+=".contains(c);
    let is_alone = || record.iter().skip(1).all(str::is_empty);
    record.as_slice().chars().all(is_rule) || (is_alone() && is_footer(cell(record, 0)))
}

/// What a database's client prints under a result: `(2 rows)` in any language, `2 rows in set`,
/// or the time that the query took.
fn is_footer(text: &str) -> bool {
    let rest = text.trim_start_matches(|c: char| c == '(' || c.is_ascii_digit());
    let timings = ["Time: ", "Elapsed: ", "Completion time: "];
    rest.starts_with(" row")
        || (text.starts_with('(') && rest.starts_with(' ') && rest.ends_with(')'))
        || timings.iter().any(|label| text.starts_with(label))
}

/// A quote after a space is still in the cell, and so is one that marks text in a spreadsheet.
pub fn cell(record: &StringRecord, index: usize) -> &str {
    let is_padding = |c: char| c.is_whitespace() || "\"'\u{feff}\u{200b}".contains(c);
    record
        .get(index)
        .unwrap_or_default()
        .trim_matches(is_padding)
}

pub fn read(text: &str, format: &Format, progress: &mut Progress) -> Result<Calls, String> {
    let columns = Columns::find(text, format)?;
    let table = Table {
        format: with_habits(text, &columns, format),
        columns,
    };
    let (mut calls, mut without_duration) = (Calls::default(), 0);
    let mut has_no_dates = false;
    let mut rows = Rows::new(text, table.columns.separator);
    while let Some((line, record)) = rows.next() {
        progress.reading(line);
        if line < table.columns.first_line || table.is_no_data(record) {
            continue;
        }
        let mut add = || {
            table.check_shape(record, text)?;
            let at = table.time(record, &table.columns.start, "start")?;
            has_no_dates |= !is_date(at) && is_time_of_day(cell(record, table.columns.start.index));
            let duration = table.duration(record, at)?;
            without_duration += usize::from(duration.is_none());
            let region = table.columns.region.as_ref();
            let region = calls.region(region.map_or("", |column| cell(record, column.index)))?;
            calls.push(Call {
                at,
                duration: duration.unwrap_or(millis(format.duration)),
                line,
                region,
            })
        };
        add().map_err(|cause| format!("line {line}: {cause}"))?;
    }
    table.check_for_day_numbers(&calls.all)?;
    calls.notes.push(table.columns.describe());
    calls
        .notes
        .extend(table.check_for_counts(&calls.all, text)?);
    if without_duration < calls.all.len() {
        // Minutes or milliseconds in a column that does not name its unit are plain to see here.
        let total: Millis = calls.all.iter().map(|call| call.duration).sum();
        let mean = length(total / calls.all.len() as Millis);
        calls.notes.push(format!("The mean duration is {mean}."));
    }
    if has_no_dates {
        calls
            .notes
            .push("The times have no date, so they are taken to be of one day.".into());
    }
    if without_duration > 0 {
        calls.notes.push(format!(
            "With no duration, {} took the {} of --duration.",
            counted(without_duration, "row"),
            length(millis(format.duration))
        ));
    }
    Ok(calls)
}

/// Fills in the order of dates and the decimal mark from the first cells that show them.
fn with_habits(text: &str, columns: &Columns, format: &Format) -> Format {
    let mut format = format.clone();
    let mut rows = Rows::new(text, columns.separator);
    let mut has_comma = false;
    while let Some((line, record)) = rows.next() {
        for column in columns.times().filter(|_| line >= columns.first_line) {
            let cell = cell(record, column.index);
            format.date_order = format.date_order.or_else(|| order_shown(cell));
            format.decimal_mark = format.decimal_mark.or_else(|| mark_shown(cell));
            has_comma |= cell.contains(',');
        }
    }
    // Semicolons come from the countries where 1.500 is a thousand and a half.
    if !has_comma && columns.separator != b';' {
        format.decimal_mark.get_or_insert(DecimalMark::Point);
    }
    format
}

/// Whether most rows follow the last of their region after the same time, and none comes sooner.
fn is_evenly_spaced(calls: &[Call]) -> bool {
    let mut starts = Vec::from_iter(calls.iter().map(|call| (call.region, call.at)));
    starts.sort_unstable();
    let pairs = starts.windows(2).filter(|pair| pair[0].0 == pair[1].0);
    let gaps = pairs.map(|pair| pair[1].1 - pair[0].1);
    let step = gaps.clone().min().filter(|step| *step > 0);
    // A few rows can be even by chance.
    gaps.clone().filter(|gap| Some(*gap) == step).count() > (gaps.count() / 2).max(2)
}

struct Table {
    columns: Columns,
    format: Format,
}

impl Table {
    /// A comment, a spreadsheet's totals, or the header again where two exports were joined.
    fn is_no_data(&self, record: &StringRecord) -> bool {
        let index = self.columns.start.index;
        let start = cell(record, index);
        self.columns
            .header
            .get(index)
            .is_some_and(|name| name == start)
            || (cell(record, 0).starts_with("# ") && (index == 0 || start.is_empty()))
            || ["Total", "Totals", "Grand total"].iter().any(|word| {
                word.eq_ignore_ascii_case(if start.is_empty() {
                    cell(record, 0)
                } else {
                    start
                })
            })
    }

    fn check_shape(&self, record: &StringRecord, text: &str) -> Result<(), String> {
        let width = self.columns.width;
        if (width..record.len()).any(|index| !cell(record, index).is_empty()) {
            let cure = "put quotes around a cell that holds the separator";
            return Err(format!(
                "it has {} cells, not {width}; {cure}",
                record.len()
            ));
        }
        // A quote that is never closed takes the rest of the file into one cell.
        let last = record.iter().next_back().unwrap_or_default();
        if last.trim_end().contains('\n') && text.ends_with(last) && !last.ends_with('"') {
            return Err("a quote is opened and never closed".into());
        }
        Ok(())
    }

    fn time(&self, record: &StringRecord, column: &Column, role: &str) -> Result<Millis, String> {
        let read = |text: &str| {
            instant(text, column.unit, &self.format)
                .map_err(|cause| format!("the {role} {} {cause}", quote(text)))
        };
        match (cell(record, column.index), &self.columns.date) {
            ("", _) => Err(format!("the {role} is empty")),
            (time, Some(date)) if is_time_of_day(time) => {
                read(&format!("{} {time}", cell(record, date.index)))
            }
            (time, _) => read(time),
        }
    }

    fn duration(&self, record: &StringRecord, start: Millis) -> Result<Option<Millis>, String> {
        let Some(column) = self.columns.duration.as_ref().or(self.columns.end.as_ref()) else {
            return Ok(None);
        };
        let text = cell(record, column.index);
        if MISSING.iter().any(|word| word.eq_ignore_ascii_case(text)) {
            return Ok(None);
        }
        if self.columns.duration.is_some() {
            return (duration(text, column.unit, &self.format).map(Some))
                .map_err(|cause| format!("the duration {} {cause}", quote(text)));
        }
        match self.time(record, column, "end")? - start {
            // An end with no date of its own can be after midnight.
            lasted if is_time_of_day(text) => Ok(Some(lasted.rem_euclid(DAY))),
            ..0 => Err(format!("the end {} is before the start", quote(text))),
            lasted if is_date(lasted) => Err(format!("the end {} is years late", quote(text))),
            lasted => Ok(Some(lasted)),
        }
    }

    /// A dashboard exports a count for each interval, which would pass for one call a row.
    /// That is an error where the signs are clear, and a note where the rows may well be matches.
    fn check_for_counts(&self, calls: &[Call], text: &str) -> Result<Option<String>, String> {
        let columns = &self.columns;
        let is_even = columns.width > 1 && is_evenly_spaced(calls);
        let has_durations = columns.duration.is_some() || columns.end.is_some();
        let has_counts = |index| {
            let mut rows = Rows::new(text, columns.separator);
            let mut numbers =
                std::iter::from_fn(|| Some(number(cell(rows.next()?.1, index), None)));
            numbers.any(|number| number.is_some_and(|number| number != Ok(1.0)))
        };
        let mut doubt = is_even.then(|| "The starts are evenly spaced".to_owned());
        for (index, label) in columns.header.iter().enumerate() {
            let name = Name::new(label);
            let is_suspect = name.is_count() || (is_even && !has_durations && !name.is_detail());
            let is_read = columns
                .times()
                .chain(&columns.region)
                .any(|it| it.index == index);
            if is_suspect && !is_read && has_counts(index) {
                let finding = format!(
                    "column {} looks like a count for each interval",
                    quote(label)
                );
                if is_even || !has_durations {
                    let cure =
                        "export each match's start, or remove the column if the rows are matches";
                    return Err(format!(
                        "the {finding}, but a row must be one match; {cure}"
                    ));
                }
                doubt = Some(format!("The {finding}"));
            }
        }
        let risk = "each row was read as one call, so the figures are wrong if it stands for more";
        Ok(doubt.map(|doubt| format!("{doubt}; {risk}.")))
    }

    /// A spreadsheet keeps a time as days since 1900. Read as seconds, a day's calls would be a rush.
    fn check_for_day_numbers(&self, calls: &[Call]) -> Result<(), String> {
        let years_2009_to_2050 = 40_000 * SECOND..55_000 * SECOND;
        let is_day_number = |call: &Call| {
            years_2009_to_2050.contains(&call.at) && (call.at - calls[0].at).abs() < 400 * SECOND
        };
        if self.columns.start.unit.is_none()
            && calls.iter().all(is_day_number)
            && let Some(call) = calls.iter().find(|call| call.at % SECOND != 0)
        {
            return Err(format!(
                "line {}: the start could be seconds or a spreadsheet's day number; \
                 export it as a date, or end the column's name with (s) or (days)",
                call.line
            ));
        }
        Ok(())
    }
}
