//! What recovery needs from the clusters, as a trait so that minutes of backoff can be tested on
//! a paused clock.

use std::sync::Arc;
use std::time::Duration;

use allocgate_api::Lookup;
use allocgate_telemetry::{Metrics, UnknownResult};
use futures_util::future::BoxFuture;

use super::Doubt;
use crate::routing::Found;
use crate::upstream::{Place, Upstreams};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);

pub trait Clusters: Send + Sync {
    /// False until policies have loaded.
    fn knows_any(&self) -> bool;
    fn knows(&self, place: &Place) -> bool;
    fn label<'a>(&'a self, doubt: &'a Doubt) -> BoxFuture<'a, Found>;
    fn count(&self, cluster: &str, result: UnknownResult);
}

pub struct RealClusters {
    pub upstreams: Arc<Upstreams>,
    pub metrics: Arc<Metrics>,
}

impl Clusters for RealClusters {
    fn knows_any(&self) -> bool {
        self.upstreams.has_routes()
    }

    fn knows(&self, place: &Place) -> bool {
        !self.upstreams.routes_to(place).is_empty()
    }

    fn label<'a>(&'a self, doubt: &'a Doubt) -> BoxFuture<'a, Found> {
        Box::pin(async move {
            let mut first_cause = None;
            // Always from the best: the others may lead to a different cluster of the same name.
            for route in self.upstreams.routes_to(&doubt.place) {
                match route
                    .look_up(doubt.stamp, Lookup::MarkOrphaned, LOOKUP_TIMEOUT)
                    .await
                {
                    Found::Server(server) => return Found::Server(server),
                    Found::Miss if route.place.shares_an_endpoint(&doubt.place) => {
                        return Found::Miss;
                    }
                    Found::Miss => {}
                    Found::Failed(cause) => first_cause = first_cause.or(Some(cause)),
                }
            }
            Found::Failed(
                first_cause
                    .unwrap_or_else(|| "no route to the endpoints that were asked".to_owned()),
            )
        })
    }

    fn count(&self, cluster: &str, result: UnknownResult) {
        self.metrics.unknown_outcome(cluster, result);
    }
}
