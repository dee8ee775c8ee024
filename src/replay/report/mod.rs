//! The figures of a replay. The structs are the JSON, and `text` and `svg` show them.

mod svg;
mod text;
pub mod words;

use serde::Serialize;

use crate::{
    HOUR, MINUTE, Millis, Settings, calls::Call, cluster::Outcome, compare::Comparison, millis,
    seconds,
};

/// The time from the first call to the last, in equal steps for the charts.
#[derive(Clone, Copy)]
pub struct Axis {
    first: Millis,
    last: Millis,
}

impl Axis {
    pub const STEPS: usize = 120;

    pub fn of(calls: &[Call]) -> Self {
        Self {
            first: calls[0].at,
            last: calls[calls.len() - 1].at,
        }
    }

    /// The steps are long enough that the last call is inside the last one.
    fn step_length(self) -> Millis {
        (self.last - self.first) / Self::STEPS as Millis + 1
    }

    pub fn step(self, at: Millis) -> usize {
        ((at - self.first) / self.step_length()) as usize
    }

    pub fn end_of(self, step: usize) -> Millis {
        self.first + (step as Millis + 1) * self.step_length()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    query: String,
    sync_seconds: f64,
    scheduling: String,
    wait_seconds: f64,
    span_seconds: f64,
    notes: Vec<String>,
    total: Row,
    regions: Vec<Row>,
    #[serde(skip)]
    chart: Chart,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    region: Option<String>,
    calls: usize,
    webhook: Figures,
    /// Several fleets have no one size.
    buffer_size: Option<u32>,
    buffer: Figures,
    /// The webhook's spare server-hours over the buffer's, if the buffer has any.
    spare_ratio: Option<f64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Figures {
    at_once: f64,
    waited: usize,
    gave_up: usize,
    /// Of the calls that waited and got a server.
    mean_wait_seconds: f64,
    /// These three are of all the calls that got a server.
    p95_wait_seconds: f64,
    p99_wait_seconds: f64,
    longest_wait_seconds: f64,
    matches: u64,
    peak_servers: u64,
    idle_hours: f64,
    floor_hours: f64,
    spare_hours: f64,
}

/// All the fleets together, with a value for each step of the axis.
struct Chart {
    axis: Axis,
    calls_a_minute: Vec<f64>,
    /// The mean number of servers that were Ready or starting.
    webhook_idle: Vec<f64>,
    buffer_idle: Vec<f64>,
    webhook_missed: Vec<f64>,
    buffer_missed: Vec<f64>,
}

impl Report {
    pub(crate) fn new(
        fleets: &[Comparison],
        settings: &Settings,
        axis: Axis,
        mut notes: Vec<String>,
    ) -> Self {
        let peak = fleets.iter().map(|fleet| fleet.rule.peak).max();
        let max = settings.max.or(peak).unwrap_or_default();
        if settings.max.is_none() {
            notes.push("There was no --max, so the query has the most that a fleet needed.".into());
        }
        let regions = Vec::from_iter(fleets.chunks(1).map(|fleet| Row::of(fleet, settings)));
        if (regions.iter()).any(|row| row.buffer.at_once < row.webhook.at_once) {
            notes.push("Where no buffer within --max serves as many, the largest is shown.".into());
        }
        notes.extend(note_on_empty_fleets(fleets));
        Self {
            query: settings.query(max),
            sync_seconds: settings.sync.as_secs_f64(),
            scheduling: format!("{:?}", settings.scheduling),
            wait_seconds: settings.wait.as_secs_f64(),
            span_seconds: seconds(axis.last - axis.first),
            notes,
            total: Row::of(fleets, settings),
            regions,
            chart: Chart::of(fleets, axis),
        }
    }

    /// Such as "18,292 calls in europe over 24 h".
    fn subject(&self) -> String {
        let place = match (&self.total.region, self.regions.len()) {
            (Some(region), _) => format!(" in {region}"),
            (None, 1) => String::new(),
            (None, count) => format!(" in {count} regions"),
        };
        let Axis { first, last } = self.chart.axis;
        let calls = words::counted(self.total.calls, "call");
        format!("{calls}{place} over {}", words::length(last - first))
    }

    fn buffer_name(&self) -> String {
        match self.total.buffer_size {
            Some(size) => format!("Buffer {size}"),
            None => "Best buffers".to_owned(),
        }
    }
}

impl Row {
    fn of(fleets: &[Comparison], settings: &Settings) -> Self {
        let startup = millis(settings.startup);
        let webhook = Figures::of(fleets.iter().map(|fleet| &fleet.rule), startup);
        let buffer = Figures::of(fleets.iter().map(|fleet| &fleet.buffer), startup);
        let only = fleets.first().filter(|_| fleets.len() == 1);
        Self {
            region: only
                .filter(|it| it.region.is_named())
                .map(|it| it.region.name.clone()),
            calls: fleets.iter().map(|fleet| fleet.region.calls.len()).sum(),
            buffer_size: only.map(|fleet| fleet.buffer_size),
            spare_ratio: (buffer.spare_hours > 0.0)
                .then(|| webhook.spare_hours / buffer.spare_hours),
            webhook,
            buffer,
        }
    }
}

impl Figures {
    fn of<'a>(outcomes: impl Iterator<Item = &'a Outcome>, startup: Millis) -> Self {
        let (mut at_once, mut gave_up, mut matches, mut peak_servers) = (0, 0, 0, 0);
        let (mut waits, mut idle, mut spare) = (Vec::<Millis>::new(), 0.0, 0.0);
        for outcome in outcomes {
            at_once += outcome.at_once;
            gave_up += outcome.gave_up;
            matches += outcome.matches;
            peak_servers += u64::from(outcome.peak);
            waits.extend(&outcome.waits);
            let own_idle: f64 = outcome.idle.iter().sum();
            idle += own_idle;
            // In a short span, many start-ups fall before the first call or after the last.
            spare += (own_idle - outcome.matches as f64 * startup as f64).max(0.0);
        }
        waits.sort_unstable();
        let percentile = |percent: usize| {
            let rank = ((at_once + waits.len()) * percent).div_ceil(100);
            (rank.checked_sub(at_once + 1)).map_or(0.0, |index| seconds(waits[index]))
        };
        Self {
            at_once: at_once as f64 / (at_once + waits.len() + gave_up) as f64,
            waited: waits.len(),
            gave_up,
            mean_wait_seconds: seconds(waits.iter().sum()) / waits.len().max(1) as f64,
            p95_wait_seconds: percentile(95),
            p99_wait_seconds: percentile(99),
            longest_wait_seconds: percentile(100),
            matches,
            peak_servers,
            idle_hours: idle / HOUR as f64,
            floor_hours: matches as f64 * startup as f64 / HOUR as f64,
            spare_hours: spare / HOUR as f64,
        }
    }
}

impl Chart {
    fn of(fleets: &[Comparison], axis: Axis) -> Self {
        let length = axis.step_length() as f64;
        let sum = |series: fn(&Comparison) -> &Vec<f64>, divisor: f64| {
            let at = |step| fleets.iter().map(|f| series(f)[step]).sum::<f64>() / divisor;
            Vec::from_iter((0..Axis::STEPS).map(at))
        };
        let mut calls_a_minute = vec![0.0; Axis::STEPS];
        for call in fleets.iter().flat_map(|fleet| &fleet.region.calls) {
            calls_a_minute[axis.step(call.at)] += MINUTE as f64 / length;
        }
        Self {
            axis,
            calls_a_minute,
            webhook_idle: sum(|fleet| &fleet.rule.idle, length),
            buffer_idle: sum(|fleet| &fleet.buffer.idle, length),
            webhook_missed: sum(|fleet| &fleet.rule.missed, 1.0),
            buffer_missed: sum(|fleet| &fleet.buffer.missed, 1.0),
        }
    }
}

/// Names the fleets that were at zero servers for over a quarter of their missed calls.
fn note_on_empty_fleets(fleets: &[Comparison]) -> Option<String> {
    let often_empty = fleets
        .iter()
        .filter(|it| 4 * it.rule.found_empty > it.region.calls.len() - it.rule.at_once);
    let place = match &Vec::from_iter(often_empty.map(|fleet| &*fleet.region.name))[..] {
        [] => return None,
        _ if fleets.len() == 1 => String::new(),
        names => format!(" in {}", names.join(", ")),
    };
    Some(format!(
        "Many of the missed calls{place} found the fleet at zero servers; \
         --buffer 1 shows what keeping one server would do."
    ))
}

fn highest<'a>(values: impl IntoIterator<Item = &'a f64>) -> f64 {
    values.into_iter().copied().fold(0.0, f64::max)
}
