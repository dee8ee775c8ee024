//! A plan in words. Every policy appears exactly once: in a tier, or among those left out.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::Duration;

use allocgate_config::policy::{Policy, PolicySet};
use allocgate_core::routing::{Placement, Plan};
use serde::Serialize;

use super::queue::QueueExplanation;

pub struct Request<'a> {
    pub namespace: &'a str,
    pub labels: Vec<(&'a str, &'a str)>,
    pub placement: Placement,
    pub backfill: bool,
    pub wait: Option<Duration>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation<'a> {
    namespace: &'a str,
    selector: BTreeMap<&'a str, &'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<QueueExplanation>,
    tiers: Vec<Tier<'a>>,
    left_out: Vec<LeftOut<'a>>,
    /// Why there is no tier.
    #[serde(skip_serializing_if = "Option::is_none")]
    no_cluster: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    wait_seconds: Option<f64>,
    prefer: &'static str,
}

#[derive(Serialize)]
struct Tier<'a> {
    priority: u32,
    clusters: Vec<Candidate<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Candidate<'a> {
    #[serde(flatten)]
    subject: Subject<'a>,
    /// The part of the tier's calls that try this one first, from 0 to 1.
    share: f64,
    weight: u32,
    endpoints: Vec<String>,
    target_namespace: &'a str,
    max_in_flight: Option<u32>,
    /// How long a call must wait before its latency cap allows this cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    within_cap_after_seconds: Option<f64>,
    /// How long a call must wait before it spills to this cluster, while an earlier tier is up.
    #[serde(skip_serializing_if = "Option::is_none")]
    spill_after_seconds: Option<f64>,
}

#[derive(Serialize)]
struct LeftOut<'a> {
    #[serde(flatten)]
    subject: Subject<'a>,
    reason: String,
}

#[derive(Serialize)]
struct Subject<'a> {
    cluster: &'a str,
    policy: String,
    region: &'a str,
    drained: bool,
    origin: &'a str,
}

impl<'a> Subject<'a> {
    fn of(policy: &'a Policy) -> Self {
        Subject {
            cluster: &policy.cluster_name,
            policy: policy.id(),
            region: &policy.region,
            drained: policy.drain,
            origin: &policy.origin,
        }
    }
}

impl<'a> Explanation<'a> {
    /// `obstacles` is parallel to the policies: why each cannot be dialled.
    pub fn new(
        set: &'a PolicySet,
        obstacles: &[Option<String>],
        request: &Request<'a>,
        queue: Option<QueueExplanation>,
    ) -> Self {
        let policies = set.all();
        let selected = set.select(request.namespace, &request.labels);
        let usable: Vec<_> = selected
            .iter()
            .copied()
            .filter(|index| obstacles[*index].is_none())
            .collect();
        let plan = Plan::new(policies, &usable, &request.placement, request.backfill);

        let mut reasons: Vec<_> = policies
            .iter()
            .zip(obstacles)
            .map(|(policy, obstacle)| mismatch(policy, request).or(obstacle.clone()))
            .collect();
        for (index, reason) in &plan.left_out {
            reasons[*index] = Some(reason.to_string());
        }
        let tiers = tiers(
            &plan,
            policies,
            request.wait.unwrap_or_default(),
            &mut reasons,
        );
        let no_cluster = tiers
            .is_empty()
            .then(|| match (selected.len(), usable.len()) {
                (0, _) => "no policy matches this namespace and selector".to_owned(),
                (_, 0) => "no matching policy can be used".to_owned(),
                _ => plan.why_no_cluster(policies),
            });

        let mut left_out: Vec<_> = policies
            .iter()
            .zip(reasons)
            .filter_map(|(policy, reason)| Some((policy, reason?)))
            .collect();
        left_out.sort_by_key(|(policy, _)| policy.namespace != request.namespace);
        Explanation {
            namespace: request.namespace,
            selector: request.labels.iter().copied().collect(),
            queue,
            tiers,
            left_out: left_out
                .into_iter()
                .map(|(policy, reason)| LeftOut {
                    subject: Subject::of(policy),
                    reason,
                })
                .collect(),
            no_cluster,
            wait_seconds: request.wait.map(|wait| wait.as_secs_f64()),
            prefer: if request.placement.prefers_selectors {
                "selectors"
            } else {
                "clusters"
            },
        }
    }
}

fn mismatch(policy: &Policy, request: &Request<'_>) -> Option<String> {
    if policy.namespace != request.namespace {
        return Some("another namespace".to_owned());
    }
    let (key, wanted) = request
        .labels
        .iter()
        .find(|label| !policy.matches(&[**label]))?;
    Some(match policy.labels.get(*key) {
        Some(own) => format!("label {key} is {own:?}, and the selector wants {wanted:?}"),
        None => format!("no label {key}, which the selector wants"),
    })
}

/// A call tries a cluster once, so its policies in later tiers get a reason in place of a share.
fn tiers<'a>(
    plan: &Plan,
    policies: &'a [Policy],
    wait: Duration,
    reasons: &mut [Option<String>],
) -> Vec<Tier<'a>> {
    let mut tiers = Vec::new();
    let seconds = |time: Duration| (!time.is_zero()).then_some(time.as_secs_f64());
    let mut first_tier = HashMap::new();
    for tier in &plan.tiers {
        let number = tiers.len() + 1;
        let mut choices = Vec::new();
        for choice in &tier.choices {
            match *first_tier.entry(choice.cluster).or_insert(number) {
                first if first == number => choices.push(choice),
                first => {
                    reasons[choice.policy] =
                        Some(format!("its clusterName is already tried in tier {first}"))
                }
            }
        }
        let total: f64 = choices.iter().map(|choice| choice.weight).sum();
        let candidates = choices.iter().map(|choice| {
            let policy = &policies[choice.policy];
            Candidate {
                subject: Subject::of(policy),
                share: choice.weight / total,
                weight: policy.weight,
                endpoints: policy.endpoints.iter().map(ToString::to_string).collect(),
                target_namespace: &policy.target_namespace,
                max_in_flight: policy.max_in_flight,
                within_cap_after_seconds: seconds(choice.within_cap_after),
                spill_after_seconds: seconds(choice.spill_after.min(wait)).filter(|_| number > 1),
            }
        });
        let clusters: Vec<_> = candidates.collect();
        if !clusters.is_empty() {
            tiers.push(Tier {
                priority: tier.priority,
                clusters,
            });
        }
    }
    tiers
}

impl fmt::Display for Explanation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let selector: Vec<_> = self
            .selector
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        match selector.is_empty() {
            true => writeln!(f, "Namespace {}, no selector", self.namespace)?,
            false => writeln!(
                f,
                "Namespace {}, selector {}",
                self.namespace,
                selector.join(",")
            )?,
        }
        if let Some(queue) = &self.queue {
            write!(f, "\n{queue}")?;
        }
        let candidates = self.tiers.iter().flat_map(|tier| &tier.clusters);
        let width = candidates
            .map(|candidate| candidate.subject.cluster.len())
            .max()
            .unwrap_or(0);
        for (index, tier) in self.tiers.iter().enumerate() {
            writeln!(f, "\nTier {} (priority {})", index + 1, tier.priority)?;
            for candidate in &tier.clusters {
                writeln!(f, "  {candidate:width$}")?;
            }
        }
        if self.prefer == "selectors" && !self.tiers.is_empty() {
            writeln!(
                f,
                "\nIn each tier, every cluster is asked for one selector before any is asked for the next"
            )?;
        }
        match (&self.no_cluster, self.wait_seconds) {
            (Some(why), _) => writeln!(f, "\nThe call would fail: {why}")?,
            (None, Some(seconds)) => writeln!(
                f,
                "\nWhile all of these are empty, the call waits up to {seconds}s, within its deadline"
            )?,
            (None, None) => {}
        }
        if !self.left_out.is_empty() {
            writeln!(f, "\nLeft out")?;
        }
        let width = self
            .left_out
            .iter()
            .map(|entry| entry.subject.policy.len())
            .max()
            .unwrap_or(0);
        self.left_out.iter().try_for_each(|entry| {
            writeln!(f, "  {:width$}  {}", entry.subject.policy, entry.reason)
        })
    }
}

/// The format's width is that of the name column.
impl fmt::Display for Candidate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Subject {
            cluster,
            policy,
            region,
            drained,
            ..
        } = &self.subject;
        let (width, percent) = (f.width().unwrap_or(0), self.share * 100.0);
        let endpoints = if self.endpoints.is_empty() {
            "the local allocator".to_owned()
        } else {
            self.endpoints.join(" ")
        };
        write!(
            f,
            "{cluster:width$}  {percent:5.1}%  policy {policy}, region {region}, at {endpoints}"
        )?;
        if let Some(limit) = self.max_in_flight {
            write!(f, ", at most {limit} in flight")?;
        }
        if let Some(seconds) = self.within_cap_after_seconds {
            write!(f, ", within the latency cap after {seconds}s")?;
        }
        if let Some(seconds) = self.spill_after_seconds {
            write!(
                f,
                ", after waiting {seconds}s unless the tiers ahead are down"
            )?;
        }
        if *drained {
            write!(f, ", drained: ALLOCATED selectors only")?;
        }
        Ok(())
    }
}
