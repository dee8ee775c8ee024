//! A caller's wishes about regions, from the placement headers.

use std::collections::{HashMap, HashSet};

use super::LeftOut;
use crate::protocol::{
    clip,
    headers::{LATENCY, MAX_LATENCY, REGIONS},
};

const MAX_HEADER_BYTES: usize = 8192;
const MAX_REGIONS: usize = 100;
const MAX_MILLISECONDS: f64 = 600_000.0;

/// Region names compare without regard to letter case. The default asks for nothing.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Placement {
    players: usize,
    latencies: HashMap<String, Measured>,
    max_latency: Option<f64>,
    regions: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Measured {
    players: usize,
    sum: f64,
    worst: f64,
}

/// Lower goes first; regions of equal rank share their tiers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Listed(usize),
    /// Mean latency in microseconds.
    Measured(u64),
    /// A mean that leaves players out flatters the region, so it only orders these among themselves.
    PartlyMeasured(u64),
    Unmeasured,
}

impl Placement {
    /// Takes the three headers' values. The error names the header and the cause.
    pub fn parse(
        latency: Option<&str>,
        max_latency: Option<&str>,
        regions: Option<&str>,
    ) -> Result<Self, String> {
        let mut placement = Self::default();
        if let Some(text) = latency {
            let read = bounded(text).and_then(|text| placement.add_players(text));
            read.map_err(|cause| format!("{LATENCY}: {cause}"))?;
        }
        let max_latency = max_latency.map(milliseconds).transpose();
        placement.max_latency = max_latency.map_err(|cause| format!("{MAX_LATENCY}: {cause}"))?;
        let regions = regions.map(|text| bounded(text).and_then(region_list));
        placement.regions = regions
            .transpose()
            .map_err(|cause| format!("{REGIONS}: {cause}"))?;
        Ok(placement)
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

    pub(super) fn rank(&self, region: &str) -> Result<Rank, LeftOut> {
        if self.players == 0 && self.max_latency.is_none() && self.regions.is_none() {
            return Ok(Rank::Unmeasured);
        }
        let region = region.to_lowercase();
        let listed = self.regions.as_ref().map(|regions| {
            let position = regions.iter().position(|listed| *listed == region);
            position.ok_or(LeftOut::NotInRegions)
        });
        let listed = listed.transpose()?;
        let measured = self.latencies.get(&region);
        let by_all = measured.filter(|measured| measured.players == self.players);
        if let Some(limit) = self.max_latency
            && by_all.ok_or(LeftOut::Unmeasured)?.worst > limit
        {
            return Err(LeftOut::TooFar);
        }
        let mean =
            |measured: &Measured| (measured.sum * 1000.0 / measured.players as f64).round() as u64;
        Ok(match (listed, by_all, measured) {
            (Some(position), ..) => Rank::Listed(position),
            (_, Some(measured), _) => Rank::Measured(mean(measured)),
            (_, _, Some(measured)) => Rank::PartlyMeasured(mean(measured)),
            _ => Rank::Unmeasured,
        })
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

fn region_list(text: &str) -> Result<Vec<String>, String> {
    let regions: Vec<_> = items(text, ',').map(str::to_lowercase).collect();
    match regions.len() {
        0 => Err("expected regions separated by commas, found nothing".into()),
        1..=MAX_REGIONS => Ok(regions),
        _ => Err(format!("more than {MAX_REGIONS} regions")),
    }
}
