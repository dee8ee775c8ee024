//! How long a large policy file takes to come into force.

use std::time::{Duration, Instant};

use super::{Bench, slowest};
use crate::{
    backend::Behavior,
    bench::{
        gateway::{Gateway, Policy, policy_file},
        procfs,
        report::{
            Cell::{Median, Spread},
            Section,
        },
        rig::{self, ONE_CALL, flawless},
        samples::Samples,
    },
    error::Result,
    generator::{Bound, Generator, Plan, Protocol},
};

const POLICIES: usize = 10_000;
const POLL: Duration = Duration::from_millis(5);
const GIVE_UP: Duration = Duration::from_secs(60);

struct Reload {
    milliseconds: f64,
    slowest_call: f64,
    peak_mib: f64,
}

pub async fn many_policies(bench: &Bench) -> Result<Section> {
    let rig = &bench.rig;
    let backend = rig.backend(Behavior::default()).await?;
    let mut policies = Policy::series(POLICIES, &backend.port);
    let gateway = Gateway::start(rig, &policies).await?;
    let target = rig.target(&gateway.port);
    let mut generator = Generator::connect(&target, &rig::call(Protocol::Grpc), ONE_CALL).await?;
    let one_call = Plan::closed_loop(Bound::Calls(1));
    flawless("before a reload", generator.run(one_call).await)?;

    let reload = async || {
        // Every policy changes, and the best cluster's new name shows when they apply.
        policies.iter_mut().for_each(|policy| policy.weight += 1);
        policies[0].cluster = format!("best-{}", policies[0].weight);
        gateway.replace_policies(&policy_file(&policies))?;
        let (replaced, mut slowest_call) = (Instant::now(), 0.0_f64);
        while replaced.elapsed() < GIVE_UP {
            let call = flawless("during a reload", generator.run(one_call).await)?;
            slowest_call = slowest_call.max(slowest(&call));
            if call.by_cluster.contains_key(&policies[0].cluster) {
                return Ok(Reload {
                    milliseconds: replaced.elapsed().as_secs_f64() * 1000.0,
                    slowest_call,
                    peak_mib: procfs::peak_resident_mib(gateway.process.pid())?,
                });
            }
            tokio::time::sleep(POLL).await;
        }
        Err(gateway.process.failure("did not apply the new policies"))
    };
    let reloads = bench.each_round(reload).await?;

    let note = "From the swap of the file to the first answer routed by it, on one core.";
    let columns = ["", "Reload, ms", "Slowest call meanwhile, ms", "Peak MiB"];
    let mut section = Section::new("Reload", note, &columns);
    let time = Samples::of(&reloads, |reload| reload.milliseconds);
    let cells = [
        Spread(&time, 0),
        Spread(&Samples::of(&reloads, |reload| reload.slowest_call), 1),
        Median(&Samples::of(&reloads, |reload| reload.peak_mib), 0),
    ];
    section.row("10,000 policies", &cells);
    Ok(section)
}
