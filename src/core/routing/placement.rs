//! A caller's wishes about regions and clusters, from the placement headers.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use allocgate_api::{
    clip,
    headers::{CLUSTERS, LATENCY, MAX_LATENCY, PREFER, REGIONS},
    parse_duration,
};
use allocgate_config::policy::Policy;
use http::HeaderName;
use percent_encoding::percent_decode_str;

use super::LeftOut;

const MAX_HEADER_BYTES: usize = 8192;
const MAX_REGIONS: usize = 100;
const MAX_CAPS: usize = 16;
const MAX_MILLISECONDS: f64 = 600_000.0;

/// What one call's placement headers ask for. Names compare without regard to letter case, and the
/// default leaves the policies' own order as it is.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Placement {
    players: usize,
    latencies: HashMap<String, Measured>,
    /// Each latency cap with the wait after which it applies. Both ascend.
    caps: Vec<(f64, Duration)>,
    regions: Option<Vec<String>>,
    clusters: Option<Vec<String>>,
    /// Within a tier, every cluster is asked for one selector before any is asked for the next.
    pub prefers_selectors: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Measured {
    players: usize,
    sum: f64,
    worst: f64,
}

/// A region with a lower rank is tried first. Regions of equal rank share their tiers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Listed(usize),
    /// Mean latency in microseconds.
    Measured(u64),
    /// The mean latency of a region that only some players measured. It may be far worse for the
    /// others, so these regions come after all that every player measured.
    PartlyMeasured(u64),
    Unmeasured,
}

impl Placement {
    /// Reads the placement headers among these. The error names the header and the cause.
    pub fn parse<'h>(
        headers: impl IntoIterator<Item = (&'h HeaderName, impl AsRef<str>)>,
    ) -> Result<Self, String> {
        let mut placement = Self::default();
        for (name, text) in headers {
            (placement.read(name, text.as_ref())).map_err(|cause| format!("{name}: {cause}"))?;
        }
        Ok(placement)
    }

    fn read(&mut self, name: &HeaderName, text: &str) -> Result<(), String> {
        match name {
            _ if name == LATENCY => self.add_players(bounded(text)?)?,
            _ if name == MAX_LATENCY => self.caps = caps(text)?,
            _ if name == REGIONS => self.regions = Some(name_list(text, "regions")?),
            _ if name == CLUSTERS => self.clusters = Some(name_list(text, "clusters")?),
            _ if name == PREFER => self.prefers_selectors = prefers_selectors(text)?,
            _ => {}
        }
        Ok(())
    }

    /// Drops the caps that a call which waits this long never reaches.
    pub fn waiting(mut self, wait: Duration) -> Self {
        self.caps.retain(|&(_, after)| after <= wait);
        self
    }

    fn add_players(&mut self, text: &str) -> Result<(), String> {
        // A player with no figures still counts, as unmeasured everywhere.
        for player in text.trim().split_terminator(';') {
            self.players += 1;
            let mut seen = HashSet::new();
            for pair in items(player, ',') {
                let split = pair
                    .split_once('=')
                    .filter(|(region, _)| !region.is_empty());
                let (region, latency) = split.ok_or_else(|| {
                    format!("expected region=milliseconds, found {:?}", clip(pair, 40))
                })?;
                let (region, latency) = (region.trim().to_lowercase(), milliseconds(latency)?);
                if !seen.insert(region.clone()) {
                    let region = clip(&region, 40);
                    return Err(format!(
                        "{region:?} is given twice; separate players with ';'"
                    ));
                }
                let measured = self.latencies.entry(region).or_default();
                measured.players += 1;
                measured.sum += latency;
                measured.worst = measured.worst.max(latency);
            }
        }
        match self.latencies.len() {
            0 => Err("expected region=milliseconds, found nothing".into()),
            1..=MAX_REGIONS => Ok(()),
            _ => Err(format!("more than {MAX_REGIONS} regions")),
        }
    }

    /// Returns the policy's rank, and how long the call must have waited before its latency cap
    /// allows the policy's region. The error says why the headers leave the policy out.
    pub(super) fn rank(&self, policy: &Policy) -> Result<(Rank, Duration), LeftOut> {
        if let Some(clusters) = &self.clusters {
            // A caller may copy the name from `allocgate-cluster`, where it is percent-encoded.
            let name = policy.cluster_name.to_lowercase();
            let decoded = |listed| {
                percent_decode_str(listed)
                    .decode_utf8_lossy()
                    .to_lowercase()
            };
            if !clusters
                .iter()
                .any(|listed| *listed == name || decoded(listed) == name)
            {
                return Err(LeftOut::NotInClusters);
            }
        }
        if self.players == 0 && self.caps.is_empty() && self.regions.is_none() {
            return Ok((Rank::Unmeasured, Duration::ZERO));
        }
        let region = policy.region.to_lowercase();
        let listed = self.regions.as_ref().map(|regions| {
            let position = regions.iter().position(|listed| *listed == region);
            position.ok_or(LeftOut::NotInRegions)
        });
        let listed = listed.transpose()?;
        let measured = self.latencies.get(&region);
        let by_all = measured.filter(|measured| measured.players == self.players);
        let mut after = Duration::ZERO;
        if !self.caps.is_empty() {
            let worst = by_all.ok_or(LeftOut::Unmeasured)?.worst;
            let first_to_allow = self.caps.iter().find(|(cap, _)| worst <= *cap);
            after = first_to_allow.ok_or(LeftOut::TooFar)?.1;
        }
        let mean =
            |measured: &Measured| (measured.sum * 1000.0 / measured.players as f64).round() as u64;
        let rank = match (listed, by_all, measured) {
            (Some(position), ..) => Rank::Listed(position),
            (_, Some(measured), _) => Rank::Measured(mean(measured)),
            (_, _, Some(measured)) => Rank::PartlyMeasured(mean(measured)),
            _ => Rank::Unmeasured,
        };
        Ok((rank, after))
    }
}

fn bounded(text: &str) -> Result<&str, String> {
    if text.len() > MAX_HEADER_BYTES {
        return Err(format!("longer than {MAX_HEADER_BYTES} bytes"));
    }
    Ok(text)
}

fn items(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator)
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

fn milliseconds(text: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok();
    number
        .filter(|number| (0.0..=MAX_MILLISECONDS).contains(number))
        .ok_or_else(|| {
            format!(
                "expected milliseconds from 0 to {MAX_MILLISECONDS}, found {:?}",
                clip(text, 40)
            )
        })
}

fn prefers_selectors(text: &str) -> Result<bool, String> {
    match text.trim().to_lowercase().as_str() {
        "clusters" => Ok(false),
        "selectors" => Ok(true),
        other => Err(format!(
            "expected clusters or selectors, found {:?}",
            clip(other, 40)
        )),
    }
}

/// Reads latency caps that loosen as the call waits, such as `50,100@10s,200@20s`.
fn caps(text: &str) -> Result<Vec<(f64, Duration)>, String> {
    let mut caps: Vec<(f64, Duration)> = Vec::new();
    for item in text.split(',') {
        let (cap, after) = item.split_once('@').unwrap_or((item, "0"));
        let (cap, after) = (milliseconds(cap)?, parse_duration(after.trim())?);
        let follows = |&(tighter, sooner): &(f64, Duration)| tighter <= cap && sooner < after;
        if !caps.last().map_or(after.is_zero(), follows) {
            return Err(
                "expected a cap, then looser ones with later times, such as 50,100@10s".into(),
            );
        }
        if caps.len() == MAX_CAPS {
            return Err(format!("more than {MAX_CAPS} caps"));
        }
        caps.push((cap, after));
    }
    Ok(caps)
}

fn name_list(text: &str, what: &str) -> Result<Vec<String>, String> {
    let names: Vec<_> = items(bounded(text)?, ',').map(str::to_lowercase).collect();
    match names.len() {
        0 => Err(format!(
            "expected {what} separated by commas, found nothing"
        )),
        1..=MAX_REGIONS => Ok(names),
        _ => Err(format!("more than {MAX_REGIONS} {what}")),
    }
}
