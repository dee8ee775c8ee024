//! The report for a terminal.

use std::fmt::{Display, Formatter, Result};

use super::{
    Figures, Report, Row, highest,
    words::{amount, moment, percent, whole},
};
use crate::calls::NO_REGION;

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const STEPS_IN_A_BAR: usize = 2;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let (first, last) = (moment(self.chart.axis.first), moment(self.chart.axis.last));
        writeln!(f, "{}, from {first} to {last}", self.subject())?;
        writeln!(f, "Query: {}", self.query)?;
        writeln!(
            f,
            "Sync {} s, {} scheduling, and calls wait up to {} s\n",
            self.sync_seconds, self.scheduling, self.wait_seconds
        )?;
        if self.regions.len() > 1 {
            self.write_regions(f)?;
        }
        self.write_total(f)?;
        if let Some(ratio) = self.total.spare_ratio {
            let times = "× the spare server-hours of the best fixed buffer";
            writeln!(f, "The webhook has {ratio:.2} {times}.\n")?;
        }
        self.write_chart(f)?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{note}"))
    }
}

impl Report {
    fn write_regions(&self, f: &mut Formatter<'_>) -> Result {
        let cells = |name: &str, row: &Row| {
            vec![
                name.to_owned(),
                whole(row.calls),
                percent(row.webhook.at_once),
                wait(row.webhook.mean_wait_seconds),
                hours(row.webhook.spare_hours),
                row.buffer_size.map_or("-".into(), whole),
                percent(row.buffer.at_once),
                hours(row.buffer.spare_hours),
                (row.spare_ratio).map_or("-".into(), |ratio| format!("{ratio:.2}")),
                hours(row.webhook.floor_hours),
            ]
        };
        let head = [
            ",,Webhook,Mean wait,Spare,Best,Buffer,Spare,,Floor",
            "Region,Calls,at once,if waited,hours,buffer,at once,hours,Ratio,hours",
        ];
        let mut rows = Vec::from(head.map(|line| line.split(',').map(String::from).collect()));
        for row in &self.regions {
            rows.push(cells(row.region.as_deref().unwrap_or(NO_REGION), row));
        }
        rows.push(cells("Total", &self.total));
        write_table(f, &rows)
    }

    fn write_total(&self, f: &mut Formatter<'_>) -> Result {
        let row = |name: &str, cell: fn(&Figures) -> String| {
            let Row {
                webhook, buffer, ..
            } = &self.total;
            vec![name.to_owned(), cell(webhook), cell(buffer)]
        };
        let rows = [
            vec![String::new(), "Webhook".into(), self.buffer_name()],
            row("Served at once", |it| percent(it.at_once)),
            row("Calls that waited", |it| whole(it.waited)),
            row("  their mean wait", |it| wait(it.mean_wait_seconds)),
            row("  the longest", |it| wait(it.longest_wait_seconds)),
            row("Calls that gave up", |it| whole(it.gave_up)),
            row("p95 wait of all served", |it| wait(it.p95_wait_seconds)),
            row("Most servers", |it| whole(it.peak_servers)),
            row("Floor, server-hours", |it| hours(it.floor_hours)),
            row("Spare, server-hours", |it| hours(it.spare_hours)),
        ];
        write_table(f, &rows)
    }

    fn write_chart(&self, f: &mut Formatter<'_>) -> Result {
        let chart = &self.chart;
        let means = |values: &[f64]| {
            let bars = values.chunks(STEPS_IN_A_BAR);
            Vec::from_iter(bars.map(|steps| steps.iter().sum::<f64>() / steps.len() as f64))
        };
        let calls = means(&chart.calls_a_minute);
        let (webhook, buffer) = (means(&chart.webhook_idle), means(&chart.buffer_idle));
        let most_idle = highest(webhook.iter().chain(&buffer));
        let mut line = |title: &str, name: &str, values: &[f64], top: f64| {
            // Only zero is blank. With a `top` of zero the quotient is NaN, which the cast makes 0.
            let bar = |value: &f64| BARS[((value / top * 8.0).ceil() as usize).min(8)];
            let bars = String::from_iter(values.iter().map(bar));
            writeln!(f, "{title}  {name:<7} {bars} {}", amount(highest(values)))
        };
        line(
            "Calls a minute, and the peak\n",
            "",
            &calls,
            highest(&calls),
        )?;
        line(
            "Servers Ready or starting\n",
            "Webhook",
            &webhook,
            most_idle,
        )?;
        line("", "Buffer", &buffer, most_idle)?;
        writeln!(f)
    }
}

fn wait(seconds: f64) -> String {
    format!("{} s", amount(seconds))
}

fn hours(hours: f64) -> String {
    let text = format!("{hours:.2}");
    let (integer, fraction) = text.split_at(text.len() - 3);
    whole(integer) + fraction
}

/// The first column is aligned to the left, and the others to the right.
fn write_table(f: &mut Formatter<'_>, rows: &[Vec<String>]) -> Result {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..rows[0].len()).filter_map(width));
    for row in rows {
        write!(f, "{:<1$}", row[0], widths[0])?;
        for (cell, width) in row.iter().zip(&widths).skip(1) {
            write!(f, "  {cell:>width$}")?;
        }
        writeln!(f)?;
    }
    writeln!(f)
}
