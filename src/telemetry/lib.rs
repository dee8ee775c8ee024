//! Everything that operators see: metrics, logs, traces, and the state of the configuration.
//!
//! - No call waits for telemetry. Lines and spans go through bounded queues, and are dropped when
//!   their reader is too slow.
//! - Metric labels are configured names and closed enums, never callers' text.
//! - Nothing of a request's body is recorded but its namespace, and callers' text is clipped.

mod access_log;
mod config_health;
mod journal;
mod line_queue;
mod logging;
mod metrics;
mod observer;
mod otlp;
mod traces;

pub use config_health::{CertificateRole, ConfigHealth, ConfigKind, ConfigReport};
pub use journal::{Ending, Group, Journal, JournalEntry, MAX_FOUND, MAX_ID_BYTES};
pub use logging::{LogLimit, Logging};
pub use metrics::{
    AttemptResult, ClusterMetrics, Metrics, Protocol, UnknownResult, process_registry, tls_refusals,
};
pub use observer::{AttemptRecord, CallRecord, Observer, ObserverError};
pub use traces::CallTrace;

/// Adds a series to a registry. Names are constants, so a clash is a bug.
pub fn register<C>(registry: &prometheus::Registry, series: prometheus::Result<C>) -> C
where
    C: prometheus::core::Collector + Clone + 'static,
{
    let series = series.expect("a valid metric name");
    registry
        .register(Box::new(series.clone()))
        .expect("a metric name used once");
    series
}

/// A closed set of label values.
#[macro_export]
macro_rules! label_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $label:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $label)] $variant,)+
        }

        impl $name {
            #[allow(dead_code, reason = "not every set is listed somewhere")]
            pub const ALL: [Self; [$($label),+].len()] = [$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $label,)+
                }
            }
        }
    };
}
