//! What holds on every run of the simulation, judged by the clusters' own record.

use allocgate_api::Failure;

use super::world::{Fault, Run, Scenario, Speed};
use crate::routing::Placement;

pub fn check(scenario: &Scenario, run: &Run, seed: u64) {
    let mut made = vec![Vec::new(); run.calls.len()];
    for request in &run.requests {
        assert!(request.owners <= 1, "seed {seed}: two owners: {request:?}");
        assert!(
            request.owners == 1 || !request.allocated,
            "seed {seed}: leaked: {request:?}"
        );
        // One lookup is always left for recovery.
        let most = if request.fault == Some(Fault::Internal) {
            2
        } else {
            9
        };
        assert!(request.lookups <= most, "seed {seed}: {request:?}");
        assert!(
            scenario.rules.stamped || request.lookups == 0,
            "seed {seed}: {request:?}"
        );
        made[request.call].push(request);
    }
    for (call, made) in run.calls.iter().zip(made) {
        let context = || format!("seed {seed}: {call:?} {made:#?}");
        let (replied, result) = call
            .reply
            .as_ref()
            .unwrap_or_else(|| panic!("no reply: {}", context()));
        let (arrived, deadline) = (call.caller.at, call.caller.at + call.caller.deadline);
        assert!(*replied <= deadline, "after the deadline: {}", context());
        if let Ok(request) = result {
            assert!(
                run.requests[*request].allocated,
                "no such server: {}",
                context()
            );
        }

        for (nth, request) in made.iter().enumerate() {
            assert!(
                request.at <= *replied,
                "sent after the reply: {}",
                context()
            );
            if let (1.., Speed::Steady(takes)) = (nth, scenario.speeds[request.cluster]) {
                assert!(
                    request.at + takes <= deadline,
                    "sent too late: {}",
                    context()
                );
            }
            let is_lost = matches!(
                request.fault,
                Some(Fault::Hang | Fault::LoseAnswer | Fault::Reset(_) | Fault::Internal)
            );
            let mut later = made[nth + 1..].iter();
            if is_lost && scenario.rules.fail_on_unknown {
                assert!(later.next().is_none(), "failed over: {}", context());
            } else if is_lost
                && let Some(again) = later.find(|next| next.cluster == request.cluster)
            {
                let has_aged_out = call.caller.wait.is_some() && again.at >= request.at + 3000;
                assert!(has_aged_out, "asked again while in doubt: {}", context());
            }
        }

        if *result == Err(Failure::NoServer) && call.caller.placement == Placement::default() {
            // A line's word may be two batches old, and each cluster may keep the call for three.
            let round = 2200 + 1600 * run.clusters.len() as u64;
            let since = call
                .caller
                .wait
                .map_or(arrived, |_| replied.saturating_sub(round));
            for (index, cluster) in run.clusters.iter().enumerate() {
                let at_first = cluster.history.iter().rfind(|(at, _)| *at < since);
                let mut later = cluster
                    .history
                    .iter()
                    .filter(|(at, _)| (since..=*replied).contains(at));
                let was_free =
                    at_first.is_some_and(|(_, free)| *free > 0) && later.all(|(_, free)| *free > 0);
                let failed_it = |request: &super::world::Request| {
                    request.cluster == index && request.fault.is_some()
                };
                let is_excused = match call.caller.retries {
                    Some(_) => run.requests.iter().any(failed_it),
                    None => made.iter().copied().any(failed_it),
                };
                assert!(
                    !was_free || is_excused,
                    "cluster {index} had a server: {}",
                    context()
                );
            }
        }
    }
}
