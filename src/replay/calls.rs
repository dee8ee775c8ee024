//! The calls of a file, and the choice of those to replay.

use std::collections::HashMap;

use allocgate_config::policy::quote;

use crate::{
    DAY, Millis,
    read::{Format, bound},
    report::words::{length, moment},
};

pub const MAX_CALLS: usize = 20_000_000;
const MAX_REGIONS: usize = 1000;
/// A longer silence is taken for a mistake in a time.
const MAX_GAP: Millis = 30 * DAY;
pub const NO_REGION: &str = "(no region)";

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub at: Millis,
    /// How long its match lasts, from when it gets a server.
    pub duration: Millis,
    pub line: u64,
    /// An index into [`Calls::regions`].
    pub region: usize,
}

#[derive(Default)]
pub struct Calls {
    pub(crate) all: Vec<Call>,
    /// Each region as it was first spelled.
    regions: Vec<String>,
    by_lower_case: HashMap<String, usize>,
    /// What the user should know of how the file was read.
    pub(crate) notes: Vec<String>,
}

/// The part of a file to replay, in the user's words.
#[derive(Default)]
pub struct Selection {
    pub region: Option<String>,
    pub from: Option<String>,
    pub to: Option<String>,
}

/// One fleet's calls, in order of arrival. There is at least one.
pub struct Region {
    pub name: String,
    pub calls: Vec<Call>,
}

impl Calls {
    /// The index of the region with this name, in any letter case.
    pub(crate) fn region(&mut self, name: &str) -> Result<usize, String> {
        let name = if name.is_empty() { NO_REGION } else { name };
        let key = name.to_lowercase();
        if let Some(index) = self.by_lower_case.get(&key) {
            return Ok(*index);
        }
        if name.contains(char::is_control) || name.chars().count() > 100 {
            let cause = "has a control character or over 100 characters; is a quote left open?";
            return Err(format!("the region {} {cause}", quote(name)));
        }
        if self.regions.len() == MAX_REGIONS {
            let cure = "name the right column with --region-column, or give it as none";
            return Err(format!("there are over {MAX_REGIONS} regions; {cure}"));
        }
        self.by_lower_case.insert(key, self.regions.len());
        self.regions.push(name.to_owned());
        Ok(self.regions.len() - 1)
    }

    pub(crate) fn push(&mut self, call: Call) -> Result<(), String> {
        if self.all.len() == MAX_CALLS {
            return Err(format!("there are over {MAX_CALLS} calls; split the file"));
        }
        self.all.push(call);
        Ok(())
    }

    /// Keeps the selected calls, of which there must be some, and puts them in order of arrival.
    pub fn select(&mut self, selection: &Selection, format: &Format) -> Result<(), String> {
        // Calls of one instant are ordered by duration, so that the rows' order changes nothing.
        (self.all).sort_unstable_by_key(|call| (call.at, call.duration, call.line));
        let (Some(&first), Some(&last)) = (self.all.first(), self.all.last()) else {
            return Err(format!(
                "there is no call to replay. {}",
                self.notes.join(" ")
            ));
        };
        let read = |flag: &str, text: &Option<String>, default| match text {
            Some(text) => bound(text, first.at, format)
                .map_err(|cause| format!("{flag} {} {cause}", quote(text))),
            None => Ok(default),
        };
        let span = read("--from", &selection.from, Millis::MIN)?
            ..read("--to", &selection.to, Millis::MAX)?;
        let region = selection.region.as_deref().map(|name| self.find(name));
        let region = region.transpose()?;
        (self.all)
            .retain(|call| span.contains(&call.at) && region.is_none_or(|r| r == call.region));
        if self.all.is_empty() {
            let (first, last) = (moment(first.at), moment(last.at));
            return Err(format!(
                "no call is between --from and --to; the file runs from {first} to {last}"
            ));
        }
        self.check_gaps()
    }

    fn find(&self, name: &str) -> Result<usize, String> {
        let index = self.by_lower_case.get(&name.trim().to_lowercase());
        index.copied().ok_or_else(|| match &self.regions[..] {
            [only] if only == NO_REGION => {
                "there are no regions; name their column with --region-column".to_owned()
            }
            all => format!(
                "there is no region {}, only {}",
                quote(name),
                all.join(", ")
            ),
        })
    }

    /// One mistyped time would keep the fixed buffer idle for years, and flatter the rule.
    fn check_gaps(&mut self) -> Result<(), String> {
        let calls = &self.all;
        let gap_before = |index: &usize| calls[*index].at - calls[index - 1].at;
        let Some(index) = (1..calls.len()).max_by_key(gap_before) else {
            return Ok(());
        };
        let gap = gap_before(&index);
        let (stray, side) = match index <= calls.len() / 2 {
            true => (calls[index - 1], "before the next"),
            false => (calls[index], "after the previous"),
        };
        let finding = format!(
            "{}: its time, {}, is {} {side} call; correct it, or choose a span with --from and --to",
            stray.line,
            moment(stray.at),
            length(gap)
        );
        if gap > MAX_GAP {
            return Err(format!("line {finding}"));
        }
        if gap > DAY && 2 * gap > calls[calls.len() - 1].at - calls[0].at {
            (self.notes).push(format!("Most of the span has no call. See line {finding}."));
        }
        Ok(())
    }

    /// The regions that have calls, the busiest first.
    pub(crate) fn into_regions(self) -> Vec<Region> {
        let mut regions = Vec::from_iter(self.regions.into_iter().map(|name| Region {
            name,
            calls: Vec::new(),
        }));
        for call in self.all {
            regions[call.region].calls.push(call);
        }
        regions.retain(|region| !region.calls.is_empty());
        regions.sort_by(|a, b| (b.calls.len(), &a.name).cmp(&(a.calls.len(), &b.name)));
        regions
    }
}

impl Region {
    pub fn span(&self) -> Millis {
        self.calls[self.calls.len() - 1].at - self.calls[0].at
    }

    pub fn is_named(&self) -> bool {
        self.name != NO_REGION
    }
}
