//! What end-to-end tests are made of. `use crate::support::*`, then:
//!
//! ```ignore
//! let (eu, us) = (Cluster::start("eu", 5), Cluster::start("us", 5));
//! let gateway = Gateway::start(&[eu.policy(), us.policy().priority(2)]).await;
//! eu.fail_next(1, Fault::Lose(Loss::Reset));
//! let reply = gateway.call().header("idempotency-key", "a").grpc().await;
//! assert_eq!(reply.server(), eu.allocated()[0].name);
//! eventually("a lookup", async || !eu.lookups().is_empty()).await;
//! ```
//!
//! A test that runs an outside program, as `rest()` runs curl, names it in `#[needs(curl)]`.
//! Everything listens on loopback, on ports the system picks, and stops when dropped.
//! Waits are for a condition, with a limit that only a fault reaches.

mod browser;
mod call;
mod cluster;
mod gateway;
mod grpc;
mod handles;
mod needed;
mod pki;
mod policy;
mod process;
mod programs;
mod redis;
mod reply;
mod simulate;

pub use std::time::Duration;
use std::{fs, path::Path, time::Instant};

pub use allocgate_api::pb;
pub use allocgate_model::{Fleet, GameServer, State};
pub use allocgate_net::tls::dev::{Authority, Issued};
pub use allocgate_simulator::{Fault, Health, Loss, Received, SimulatorSettings};
pub use needs::needs;
pub use serde_json::{Value, json};
pub use tonic::Code;

pub use self::{
    browser::Browser,
    call::{Call, Via},
    cluster::Cluster,
    gateway::{Gateway, GatewayBuilder, http_get},
    handles::{HANDLE, find, handle_of, list_matches, match_names, release},
    needed::{allow_programs, program},
    pki::{LOOPBACK, PKI, write_identity},
    policy::{Policy, policy_file},
    process::{Finished, Process, ReservedPort, allocgate, finish, send_signal, static_token},
    redis::{REDIS_PASSWORD, Redis},
    reply::Reply,
    simulate::Simulate,
};

pub const ATTEMPT_LABEL: &str = "allocgate.dev/attempt";
pub const NO_SERVER: &str = "there is no available GameServer to allocate";

/// How long any one wait may take.
pub const LIMIT: Duration = Duration::from_secs(60);

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Waits until `holds`; panics, naming `what`, at the limit.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually_some(what, async || holds().await.then_some(())).await;
}

pub async fn eventually_some<T>(what: &str, mut find: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = find().await {
            return found;
        }
        assert!(started.elapsed() < LIMIT, "gave up waiting for {what}");
        tokio::time::sleep(ms(20)).await;
    }
}

/// Creates or replaces a file in one step, making its folders.
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    let folder = path.as_ref().parent().unwrap();
    fs::create_dir_all(folder).unwrap();
    // Its name starts with a dot, so no watcher reads it half-written.
    let draft = tempfile::NamedTempFile::new_in(folder).unwrap();
    fs::write(&draft, content).unwrap();
    draft.persist(path).unwrap();
}
