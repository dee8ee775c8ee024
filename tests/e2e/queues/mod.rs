//! `--queues-file`.

mod commands;
mod headers;
mod versions;

use crate::support::*;

const CALLS: &str = "allocgate_queue_calls_total";
const FILE: &str = "queues.yaml";
const QUEUE: &str = "allocgate-queue";

/// A cluster whose fleets `v1` and `v2` have this many Ready servers.
fn with_versions(name: &str, v1: usize, v2: usize) -> Cluster {
    Cluster::start_with(name, 0, |settings| settings.fleets = fleets(v1, v2))
}

fn fleets(v1: usize, v2: usize) -> Vec<Fleet> {
    vec![Fleet::new("v1", v1), Fleet::new("v2", v2)]
}

/// One queue for every call. `more` is further keys of that queue, in flow style.
fn weights(v1: u32, v2: u32, more: &str) -> String {
    format!(
        "queues:
  - {{name: arena, {more}
     versions: [{{matchLabels: {{agones.dev/fleet: v1}}, weight: {v1}}},
                {{matchLabels: {{agones.dev/fleet: v2}}, weight: {v2}}}]}}
"
    )
}

fn with_queues(policies: &[Policy], file: impl AsRef<[u8]>) -> GatewayBuilder {
    Gateway::with(policies)
        .file(FILE, file)
        .flag("--queues-file=queues.yaml")
}

/// Saves the file, and waits until the gateway has loaded or refused it.
async fn save(gateway: &Gateway, file: &str, result: &str) {
    let labels = format!("kind=queues,result={result}");
    let before = gateway.metric("allocgate_reloads_total", &labels).await;
    write(gateway.path(FILE), file);
    (gateway.wait_for_metric("allocgate_reloads_total", &labels, before + 1.0)).await;
}

fn version(reply: &Reply) -> &str {
    &reply.server()[..2]
}

/// A call is counted only once its answer has been written, so the count can lag behind the answer.
async fn wait_for_calls(gateway: &Gateway, version: &str, outcome: &str, calls: f64) {
    let labels = format!("version=agones.dev/fleet={version},outcome={outcome}");
    gateway.wait_for_metric(CALLS, &labels, calls).await;
}
