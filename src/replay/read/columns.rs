//! Finds a CSV's separator, its header, and the columns that matter.

use allocgate_config::policy::quote;

use super::{
    DateOrder, DecimalMark, Format,
    names::{DURATIONS, ENDS, Name, REGIONS, STARTS, words},
    table::{Rows, cell},
    time::{duration, instant, is_date},
};
use crate::Millis;

/// A comma comes last, because it also stands in numbers and dates.
const SEPARATORS: [u8; 4] = *b"\t;|,";
/// The header must be among this many rows.
const FIRST_ROWS: usize = 50;

pub struct Column {
    pub index: usize,
    /// How to speak of it to the user.
    pub label: String,
    /// The unit that its name gives.
    pub unit: Option<Millis>,
}

pub struct Columns {
    pub separator: u8,
    /// Empty if the file has none.
    pub header: Vec<String>,
    pub first_line: u64,
    pub width: usize,
    pub start: Column,
    /// The day, for times that have none.
    pub date: Option<Column>,
    pub duration: Option<Column>,
    pub end: Option<Column>,
    pub region: Option<Column>,
}

/// One of the file's first rows, under one separator.
struct Row {
    separator: u8,
    line: u64,
    cells: Vec<String>,
}

impl Row {
    fn column(&self, index: usize, is_header: bool) -> Column {
        let name = self.cells.get(index).filter(|_| is_header);
        Column {
            index,
            label: name.map_or(format!("column {}", index + 1), |name| quote(name)),
            unit: name.and_then(|name| Name::new(name).unit),
        }
    }

    /// The column with the likeliest of these names. "Start time" is likelier than "Start date".
    fn usual(&self, names: &str) -> Option<usize> {
        let ranks = self.cells.iter().enumerate().filter_map(|(index, cell)| {
            let name = Name::new(cell);
            Some((name.rank(names)?, name.ends_in_date(), index))
        });
        ranks.min().map(|(.., index)| index)
    }

    /// The column with the name that a flag gave.
    fn named(&self, wanted: &str) -> Option<usize> {
        let wanted = words(wanted).concat();
        (self.cells.iter()).position(|cell| words(cell).concat() == wanted)
    }

    /// How many of its cells name a column that matters.
    fn known_names(&self, format: &Format) -> usize {
        let flags = [
            &format.start_column,
            &format.duration_column,
            &format.end_column,
            &format.region_column,
        ];
        let names = flags
            .into_iter()
            .flatten()
            .filter(|it| position(it).is_none());
        let usual = [STARTS, DURATIONS, ENDS, REGIONS].map(|names| self.usual(names));
        (names.map(|name| self.named(name)).chain(usual))
            .flatten()
            .count()
    }

    fn has_data(&self) -> bool {
        self.cells.iter().any(|cell| as_time(cell).is_some())
    }
}

/// Reads a cell before the file's habits are known, only to tell data from words.
fn as_time(cell: &str) -> Option<Millis> {
    let readings = [
        (DateOrder::DayFirst, DecimalMark::Point),
        (DateOrder::MonthFirst, DecimalMark::Comma),
    ];
    readings.into_iter().find_map(|(order, mark)| {
        let format = Format {
            date_order: Some(order),
            decimal_mark: Some(mark),
            ..Format::default()
        };
        instant(cell, None, &format).ok()
    })
}

fn position(flag: &str) -> Option<usize> {
    flag.parse::<usize>().ok()?.checked_sub(1)
}

fn first_rows(text: &str, separator: u8) -> Vec<Row> {
    let mut rows = Rows::new(text, separator);
    let next = || {
        let (line, record) = rows.next()?;
        let cells = (0..record.len().min(1000)).map(|index| cell(record, index).to_owned());
        Some(Row {
            separator,
            line,
            cells: cells.collect(),
        })
    };
    std::iter::from_fn(next).take(FIRST_ROWS).collect()
}

/// The header or, failing that, the first row of data; and whether it is the header.
fn top_row(text: &str, format: &Format) -> Result<(Row, bool), String> {
    let mut tables = Vec::from(SEPARATORS.map(|separator| first_rows(text, separator)));
    // A title can hold any separator, so the one that counts is that of most rows.
    let splits =
        |rows: &Vec<Row>| 2 * rows.iter().filter(|r| r.cells.len() > 1).count() > rows.len();
    let names = |rows: &Vec<Row>| rows.iter().map(|row| row.known_names(format)).max();
    let best = (0..tables.len()).rev().max_by_key(|index| {
        let rows = &tables[*index];
        (names(rows), splits(rows))
    });
    let mut rows = tables.swap_remove(best.unwrap_or_default());
    let headers = (0..rows.len())
        .rev()
        .filter(|index| !rows[*index].has_data());
    let scores = headers.map(|index| (rows[index].known_names(format), index));
    if let Some((1.., index)) =
        scores.max_by_key(|(names, index)| (*names, rows[*index].cells.len()))
    {
        return Ok((rows.swap_remove(index), true));
    }
    let width = rows.last().ok_or("it is empty")?.cells.len();
    let data = rows
        .iter()
        .position(|row| row.has_data() && row.cells.len() >= width);
    let data = data.ok_or("it is neither an access log nor a CSV with a column of times")?;
    let filled = |row: &Row| row.cells.iter().filter(|cell| !cell.is_empty()).count();
    let is_header = data > 0 && filled(&rows[data - 1]) >= width.min(2);
    Ok((rows.swap_remove(data - usize::from(is_header)), is_header))
}

impl Columns {
    pub fn find(text: &str, format: &Format) -> Result<Self, String> {
        let (row, is_header) = top_row(text, format)?;
        let width = row.cells.len();
        let listed = || {
            let cells = Vec::from_iter(row.cells.iter().take(30).map(|cell| quote(cell)));
            format!("line {} has {}", row.line, cells.join(", "))
        };
        let usual = |names| row.usual(names).filter(|_| is_header);
        let given = |flag: &Option<String>, otherwise: Option<usize>| match flag.as_deref() {
            None => Ok(otherwise),
            Some("none") => Ok(None),
            Some(name) => (position(name).filter(|index| *index < width))
                .or(row.named(name).filter(|_| is_header))
                .map(Some)
                .ok_or_else(|| format!("there is no column {}: {}", quote(name), listed())),
        };
        let [start, lasts, end, region] = match is_header {
            true if width == 1 => [Some(0), None, None, None],
            true => [STARTS, DURATIONS, ENDS, REGIONS].map(usual),
            false if format.start_column.is_none() => by_position(&row.cells),
            false => [None; 4],
        };
        let start = given(&format.start_column, start)?.ok_or_else(|| {
            let cure = "give its name or number with --start-column";
            format!(
                "the column of start times is not known; {cure}: {}",
                listed()
            )
        })?;
        let other = |index: Option<usize>| index.filter(|index| *index != start);
        let lasts = other(lasts).filter(|_| format.end_column.is_none());
        let lasts = given(&format.duration_column, lasts)?;
        let end = given(&format.end_column, other(end))?.filter(|_| lasts.is_none());
        let column = |index: Option<usize>| index.map(|index| row.column(index, is_header));
        Ok(Self {
            separator: row.separator,
            header: if is_header {
                row.cells.clone()
            } else {
                Vec::new()
            },
            first_line: row.line + u64::from(is_header),
            width,
            start: row.column(start, is_header),
            date: column(other(
                row.cells.iter().position(|cell| Name::new(cell).is_day()),
            )),
            duration: column(lasts),
            end: column(end),
            region: column(given(&format.region_column, other(region))?),
        })
    }

    /// The columns that are read as times or durations.
    pub fn times(&self) -> impl Iterator<Item = &Column> {
        let others = [&self.date, &self.duration, &self.end];
        others.into_iter().flatten().chain([&self.start])
    }

    /// Tells the user which columns were read.
    pub fn describe(&self) -> String {
        let roles = [
            ("duration", &self.duration),
            ("end", &self.end),
            ("region", &self.region),
        ];
        let others = roles.into_iter().filter_map(|(role, column)| {
            Some(format!(", the {role} from {}", column.as_ref()?.label))
        });
        format!(
            "Read the start from {}{}.",
            self.start.label,
            String::from_iter(others)
        )
    }
}

/// With no header, a row is a start, then perhaps a duration or an end, then perhaps a region.
/// Returns the columns of the start, duration, end and region.
fn by_position(cells: &[String]) -> [Option<usize>; 4] {
    let filled = cells.iter().rposition(|cell| !cell.is_empty()).unwrap_or(0) + 1;
    let region = (filled == 3).then_some(2);
    let is_duration = |cell: &str| {
        cell.is_empty()
            || as_time(cell).is_some()
            || duration(cell, None, &Format::default()).is_ok()
    };
    match &cells[..filled] {
        [_] => [Some(0), None, None, None],
        [start, second] | [start, second, _] => match (as_time(start), as_time(second)) {
            (Some(start), Some(end)) if is_date(start) && is_date(end) => {
                [Some(0), None, Some(1), region]
            }
            (_, Some(time)) if is_date(time) => [None; 4],
            _ if is_duration(second) => [Some(0), Some(1), None, region],
            _ if filled == 2 => [Some(0), None, None, Some(1)],
            _ => [None; 4],
        },
        _ => [None; 4],
    }
}
