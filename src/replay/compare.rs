//! Plays each region's calls under the rule, and finds the fixed buffer that does as well.

use crate::{
    Progress, Report, Settings,
    calls::{Calls, Region},
    cluster::{Autoscaler, Cluster, Outcome},
    millis,
    report::Axis,
};

/// The rule is asked on every sync, even when nobody calls, so a long span takes long to replay.
const MAX_REVIEWS: i64 = 100_000_000;

pub struct Comparison {
    pub region: Region,
    pub rule: Outcome,
    pub buffer_size: u32,
    pub buffer: Outcome,
}

/// `calls` must have been through [`Calls::select`].
pub fn replay(
    mut calls: Calls,
    settings: &Settings,
    progress: &mut Progress,
) -> Result<Report, String> {
    let axis = Axis::of(&calls.all);
    let notes = std::mem::take(&mut calls.notes);
    let regions = calls.into_regions();
    let spans = regions.iter().map(|r| r.span() + millis(settings.wait));
    let reviews = spans.sum::<i64>() / millis(settings.sync);
    if reviews > MAX_REVIEWS {
        return Err(format!(
            "that takes {reviews} reviews, and the limit is {MAX_REVIEWS}; \
             give a longer --sync, one --region, or a span with --from and --to"
        ));
    }
    let count = regions.len();
    let mut fleets = Vec::new();
    for (region, number) in regions.into_iter().zip(1..) {
        let calls = &region.calls;
        let mut play = |autoscaler, max_missed| {
            let name = match autoscaler {
                Autoscaler::Webhook(_) => "the webhook".to_owned(),
                Autoscaler::Buffer(size) => format!("a buffer of {size}"),
            };
            Cluster::new(settings, axis, calls, autoscaler).play(max_missed, |arrived| {
                let percent = 100 * arrived / calls.len();
                progress.show(format_args!(
                    "Replaying fleet {number} of {count} with {name}: {percent}%"
                ));
            })
        };
        let any = calls.len();
        let rule = play(Autoscaler::Webhook(Box::new(settings.rule()?)), any);
        let rule = rule.expect("no more calls can miss than there are");
        // With a server for each call, nobody waits. Under `max` even the largest may fall short,
        // and is then the best that there is.
        let largest = settings.limit().min(calls.len() as u32).max(1);
        let missed = calls.len() - rule.at_once;
        let (buffer_size, buffer) = smallest(largest, |size| {
            let max_missed = if size == largest { any } else { missed };
            play(Autoscaler::Buffer(size), max_missed)
        });
        fleets.push(Comparison {
            region,
            rule,
            buffer_size,
            buffer,
        });
    }
    Ok(Report::new(&fleets, settings, axis, notes))
}

/// Finds the size that passes where one less does not, by doubling and then halving. `largest` must
/// pass. Doubling from 1 is cheap, because a buffer that is far too small fails early.
fn smallest<T>(largest: u32, mut passes: impl FnMut(u32) -> Option<T>) -> (u32, T) {
    let mut too_small = 0;
    let mut best = loop {
        let size = (2 * too_small).clamp(1, largest);
        match passes(size) {
            Some(outcome) => break (size, outcome),
            None => too_small = size,
        }
    };
    while best.0 - too_small > 1 {
        let size = best.0.midpoint(too_small);
        match passes(size) {
            Some(outcome) => best = (size, outcome),
            None => too_small = size,
        }
    }
    best
}
