//! What keeps the store from taking or keeping keys, for the status page and the metrics.

use std::sync::Arc;

use allocgate_telemetry::register;
use prometheus::{PullingGauge, Registry};
use serde::Serialize;

use super::Store;

#[derive(Debug, Default, Serialize)]
pub struct Health {
    /// Why Redis does not answer.
    pub failure: Option<String>,
    /// Why Redis may evict keys.
    pub eviction: Option<Risk>,
    /// New keys are refused for lack of room.
    pub full: bool,
}

/// Why Redis may evict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Risk {
    /// It has this `maxmemory-policy`.
    Policy(String),
    PolicyUnseen,
}

impl Store {
    pub fn health(&self) -> Health {
        match self {
            Self::Memory(memory) => Health {
                full: memory.is_full(),
                ..Health::default()
            },
            #[cfg(feature = "redis")]
            Self::Redis(redis) => redis.health(),
            #[cfg(test)]
            Self::Simulated(_) => Health::default(),
        }
    }

    pub fn register_metrics(self: &Arc<Self>, registry: &Registry) {
        let gauge = |name: &str, help: &str, holds: fn(Health) -> bool| {
            let store = self.clone();
            let read = Box::new(move || holds(store.health()).into());
            register(registry, PullingGauge::new(name, help, read));
        };
        gauge(
            "allocgate_idempotency_store_evicts",
            "1 while Redis's maxmemory-policy lets it evict idempotency keys, or cannot be seen.",
            |health| health.eviction.is_some(),
        );
        gauge(
            "allocgate_idempotency_store_full",
            "1 while the idempotency store refuses new keys for lack of room.",
            |health| health.full,
        );
    }
}
