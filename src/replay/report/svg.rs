//! The report as a picture: three panels over one time axis.

use jiff::Timestamp;

use super::{
    Axis, Figures, Report, highest,
    words::{amount, length, percent},
};
use crate::{DAY, HOUR, MINUTE, Millis, SECOND, read::is_date};

const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 660.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 40.0;
const WEBHOOK: &str = "#0969da";
const BUFFER: &str = "#d1600a";
const CALLS: &str = "#57606a";

impl Report {
    pub fn svg(&self) -> String {
        let (chart, total) = (&self.chart, &self.total);
        let ratio = (total.spare_ratio).map_or(String::new(), |ratio| {
            format!(": {ratio:.2} × the best fixed buffer's spare servers")
        });
        let title = escape(&(self.subject() + &ratio));
        let settings = escape(&format!(
            "{}, sync {} s, {}. The floor is {} server-hours.",
            self.query,
            self.sync_seconds,
            self.scheduling,
            amount(total.webhook.floor_hours)
        ));
        let missed = format!(
            "Calls that found no server, in each {}",
            length(chart.axis.step_length())
        );
        let panel = |title, top, height, lines: &[_]| panel(chart.axis, title, top, height, lines);
        let parts = [
            legend(78.0, WEBHOOK, "Webhook", &total.webhook),
            legend(98.0, BUFFER, &self.buffer_name(), &total.buffer),
            panel(
                "Calls a minute",
                145.0,
                100.0,
                &[(CALLS, &chart.calls_a_minute)],
            ),
            panel(
                "Servers Ready or starting",
                290.0,
                190.0,
                &[(BUFFER, &chart.buffer_idle), (WEBHOOK, &chart.webhook_idle)],
            ),
            panel(
                &missed,
                525.0,
                90.0,
                &[
                    (BUFFER, &chart.buffer_missed),
                    (WEBHOOK, &chart.webhook_missed),
                ],
            ),
            time_labels(chart.axis, 634.0),
        ];
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">
<title>{title}</title>
<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>
<text x="{LEFT}" y="30" font-size="16" font-weight="600">{title}</text>
<text x="{LEFT}" y="51" fill="{CALLS}">{settings}</text>
{}</svg>
"##,
            parts.concat()
        )
    }
}

fn legend(y: f64, colour: &str, name: &str, figures: &Figures) -> String {
    format!(
        r#"<path d="M{LEFT} {}h22" stroke="{colour}" stroke-width="3"/><text x="{}" y="{y}">{name}: {} at once, {} spare server-hours</text>
"#,
        y - 4.0,
        LEFT + 30.0,
        percent(figures.at_once),
        amount(figures.spare_hours)
    )
}

fn panel(axis: Axis, title: &str, top: f64, height: f64, lines: &[(&str, &Vec<f64>)]) -> String {
    let most = highest(lines.iter().flat_map(|line| line.1)).max(1.0);
    let interval = round_up(most / (height / 40.0).round());
    let intervals = (most / interval).ceil();
    let y = |value: f64| top + height * (1.0 - value / (interval * intervals));
    let grid = |path: String| format!(r##"<path d="{path}" stroke="#e3e7eb"/>"##);

    let above = top - 12.0;
    let mut svg = format!(r#"<text x="{LEFT}" y="{above}" font-weight="600">{title}</text>"#);
    for value in (0..=intervals as u32).map(|index| f64::from(index) * interval) {
        svg += &grid(format!("M{LEFT} {:.1}H{RIGHT}", y(value)));
        svg += &label(LEFT - 8.0, y(value) + 4.0, "end", &amount(value));
    }
    for at in ticks(axis).1 {
        svg += &grid(format!("M{:.1} {top}v{height}", x(axis, at)));
    }
    for (colour, values) in lines {
        let points = values.iter().enumerate().map(|(step, value)| {
            let middle = axis.end_of(step) - axis.step_length() / 2;
            format!("{:.1},{:.1}", x(axis, middle), y(*value))
        });
        svg += &format!(
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="1.8" stroke-linejoin="round"/>"#,
            Vec::from_iter(points).join(" ")
        );
    }
    svg + "\n"
}

fn x(axis: Axis, at: Millis) -> f64 {
    let span = axis.end_of(Axis::STEPS - 1) - axis.first;
    LEFT + (RIGHT - LEFT) * (at - axis.first) as f64 / span as f64
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!(
        r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" font-size="12" fill="{CALLS}">{text}</text>"#
    )
}

/// The next number that is 1, 2 or 5 times a power of ten.
fn round_up(number: f64) -> f64 {
    let power = 10_f64.powf(number.log10().floor());
    let mut round = [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power);
    round.find(|round| *round >= number).unwrap_or(10.0 * power)
}

/// A round interval, and up to nine of its multiples.
fn ticks(axis: Axis) -> (Millis, impl Iterator<Item = Millis>) {
    let least = (axis.last - axis.first) / 8;
    let round = ([SECOND, MINUTE].into_iter())
        .flat_map(|unit| [1, 2, 5, 10, 15, 30].map(|count| count * unit))
        .chain([1, 2, 3, 6, 12, 24].map(|count| count * HOUR))
        .find(|interval| *interval >= least);
    let interval = round.unwrap_or_else(|| round_up(least as f64 / DAY as f64) as Millis * DAY);
    let first = axis.first + (-axis.first).rem_euclid(interval);
    (interval, (first..=axis.last).step_by(interval as usize))
}

fn time_labels(axis: Axis, y: f64) -> String {
    let (interval, times) = ticks(axis);
    let (pattern, unit, name) = match interval {
        DAY.. => ("%b %-d", HOUR, "h"),
        HOUR.. => ("%b %-d %H:%M", HOUR, "h"),
        MINUTE.. => ("%H:%M", MINUTE, "min"),
        _ => ("%H:%M:%S", SECOND, "s"),
    };
    let text = |at| match Timestamp::from_millisecond(at) {
        Ok(time) if is_date(at) => time.strftime(pattern).to_string(),
        _ => format!("{} {name}", at / unit),
    };
    let mut svg = String::from_iter(times.map(|at| label(x(axis, at), y, "middle", &text(at))));
    if is_date(axis.first) {
        svg += &label(RIGHT, y + 17.0, "end", "UTC");
    }
    svg + "\n"
}

/// A region's name has no control character, but may have the two others that XML forbids.
fn escape(text: &str) -> String {
    (text
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;"))
    .replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
