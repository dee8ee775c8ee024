//! What the chart's Job does in the cluster before each install and upgrade.
//!
//! A render of the chart sees no cluster and must be the same every time, so whatever is random
//! or depends on the cluster's state happens here. Every write is conditional on what was read,
//! so any number of runs, even at once, end in the same state.

mod clean_up;
mod replicas;
mod secrets;

use std::time::Duration;

pub use self::clean_up::clean_up;
pub use self::replicas::hand_over_replicas;
pub use self::secrets::Secrets;
use crate::connection_failure;

/// Each conflict means that another writer made progress, so a few tries are enough.
const TRIES: usize = 10;
const TIMEOUT: Duration = Duration::from_secs(30);

enum Failure {
    Api(kube::Error),
    Other(String),
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        Self::Api(error)
    }
}

impl From<String> for Failure {
    fn from(reason: String) -> Self {
        Self::Other(reason)
    }
}

/// Runs a step that reads and then writes, again whenever someone else wrote in between.
async fn retry_conflicts<T>(
    object: &str,
    step: impl AsyncFn() -> Result<T, Failure>,
) -> Result<T, String> {
    for _ in 0..TRIES {
        let reason = match tokio::time::timeout(TIMEOUT, step()).await {
            Ok(Ok(done)) => return Ok(done),
            Ok(Err(Failure::Api(kube::Error::Api(status)))) if status.code == 409 => continue,
            Ok(Err(Failure::Api(error))) => explain(&error),
            Ok(Err(Failure::Other(reason))) => reason,
            Err(_) => format!("the API server did not answer within {TIMEOUT:?}"),
        };
        return Err(format!("{object}: {reason}"));
    }
    Err(format!("{object}: something else keeps changing it"))
}

fn explain(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) if status.code == 403 => {
            let refusal = &status.message;
            format!("{refusal}; grant what the chart's Role for this Job does with rbac.create")
        }
        kube::Error::Api(status) => {
            format!(
                "the API server answered {}: {}",
                status.code, status.message
            )
        }
        _ => connection_failure(error),
    }
}
