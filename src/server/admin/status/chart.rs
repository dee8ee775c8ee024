//! Small charts as SVG paths, on a canvas of `STEPS` by 100 that the page stretches.

use std::fmt::Write;

use super::{
    history::{STEPS, Window},
    words::Tone,
};

const HEIGHT: f64 = 100.0;
/// A bar is at least this high, so that one failure among thousands of calls still shows.
const MIN_BAR: f64 = 6.0;

/// Stacked bars: one path for each tone, from the bottom up.
pub fn bars<const KINDS: usize>(
    window: &Window<KINDS>,
    tones: [Tone; KINDS],
) -> Vec<(Tone, String)> {
    let tallest = window
        .0
        .iter()
        .map(|(_, tally)| tally.total())
        .max()
        .unwrap_or(1) as f64;
    let mut paths =
        [Tone::Good, Tone::Idle, Tone::Warn, Tone::Bad].map(|tone| (tone, String::new()));
    for (position, tally) in &window.0 {
        let mut top = HEIGHT;
        for (tone, path) in &mut paths {
            let of_tone = tones
                .iter()
                .zip(tally.counts)
                .filter(|(kind, _)| *kind == tone);
            let count: u64 = of_tone.map(|(_, count)| count).sum();
            if count > 0 {
                let height = (count as f64 / tallest * (HEIGHT - MIN_BAR))
                    .max(MIN_BAR)
                    .round();
                top -= height;
                let _ = write!(path, "M{position} {top}h.8v{height}h-.8z");
            }
        }
    }
    paths
        .into_iter()
        .filter(|(_, path)| !path.is_empty())
        .collect()
}

/// The mean time of each step, from zero, as a line with gaps where nothing happened.
pub fn latency<const KINDS: usize>(window: &Window<KINDS>) -> String {
    let highest = peak_seconds(window).max(f64::MIN_POSITIVE);
    let mut path = String::new();
    let mut previous = STEPS;
    for (position, tally) in &window.0 {
        let y =
            (HEIGHT - tally.mean_seconds().unwrap_or(0.0) / highest * (HEIGHT - MIN_BAR)).round();
        let pen = if *position == previous + 1 { 'L' } else { 'M' };
        let _ = write!(path, "{pen}{position}.4 {y}h0");
        previous = *position;
    }
    path
}

pub fn peak_seconds<const KINDS: usize>(window: &Window<KINDS>) -> f64 {
    let means = window
        .0
        .iter()
        .filter_map(|(_, tally)| tally.mean_seconds());
    means.fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::{super::history::Tally, *};

    fn window() -> Window<2> {
        let tally = |counts, seconds| Tally { counts, seconds };
        Window(vec![
            (3, tally([999, 1], 1000.0)),
            (4, tally([500, 0], 250.0)),
            (9, tally([1, 0], 0.0)),
        ])
    }

    #[test]
    fn bars_stack_and_a_rare_failure_stays_visible() {
        assert_eq!(
            bars(&window(), [Tone::Good, Tone::Bad]),
            [
                (
                    Tone::Good,
                    "M3 6h.8v94h-.8zM4 53h.8v47h-.8zM9 94h.8v6h-.8z".into()
                ),
                (Tone::Bad, "M3 0h.8v6h-.8z".into())
            ]
        );
    }

    #[test]
    fn the_line_breaks_where_nothing_happened() {
        assert_eq!(latency(&window()), "M3.4 6h0L4.4 53h0M9.4 100h0");
    }
}
