//! The one place where a finished call is told to the journal and the access log.
//!
//! Under load, with the access log and traces off, a call that went well costs one atomic add.

use std::{
    borrow::Cow,
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use allocgate_api::ClusterReport;
use http::HeaderMap;
use prometheus::Registry;
use serde::{Serialize, Serializer};

use super::{
    AttemptResult, Ending, Journal, Protocol,
    access_log::AccessLog,
    otlp::{self, OtlpError},
    traces::{CallTrace, Traces},
};

/// How long a stop waits for the collector, and for the reader of the access log.
const FLUSH_LIMIT: Duration = Duration::from_secs(3);

/// A call whose caller has been answered or has gone. It holds nothing of the request's body
/// but its namespace, and callers' text in it is clipped.
#[derive(Serialize)]
pub struct CallRecord<'a> {
    pub request_id: String,
    pub protocol: Protocol,
    /// Its name in the clients file, else its certificate's.
    pub caller: Option<&'a str>,
    /// The other end of the connection.
    pub peer: SocketAddr,
    /// Empty if the request could not be read.
    pub namespace: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<&'a str>,
    /// The version that the call drew in its queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<&'a str>,
    pub ending: Ending,
    pub code: &'static str,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub error: &'a str,
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub took: Duration,
    pub cluster: Option<Cow<'a, str>>,
    pub server: Option<&'a str>,
    pub replayed: bool,
    pub trace_id: Option<String>,
    pub attempts: Vec<AttemptRecord<'a>>,
    /// Clusters that were known to be down, and not tried.
    #[serde(skip)]
    pub skipped: &'a [ClusterReport],
}

#[derive(Serialize)]
pub struct AttemptRecord<'a> {
    /// Counts from 0 within the call.
    #[serde(skip)]
    pub id: usize,
    pub cluster: &'a str,
    pub outcome: AttemptResult,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub error: &'a str,
    #[serde(skip)]
    pub started: Instant,
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub took: Duration,
}

fn seconds<S: Serializer>(took: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(took.as_micros() as f64 / 1e6)
}

#[derive(Debug, thiserror::Error)]
pub enum ObserverError {
    #[error(transparent)]
    Traces(#[from] OtlpError),
    #[error("cannot start the access log: {0}")]
    AccessLog(#[from] io::Error),
}

pub struct Observer {
    pub journal: Journal,
    access_log: Option<AccessLog>,
    traces: Option<Traces>,
}

impl Observer {
    /// Traces are on if the `OTEL_` variables say so.
    pub fn start(access_log: bool, registry: &Registry) -> Result<Self, ObserverError> {
        let dropped = AccessLog::dropped_counter(registry);
        Ok(Self {
            journal: Journal::default(),
            access_log: access_log
                .then(|| AccessLog::start(io::stdout(), dropped))
                .transpose()?,
            traces: otlp::provider_from_env()?.map(Traces::new),
        })
    }

    pub fn trace(&self, headers: &HeaderMap, arrived: Instant) -> Option<Box<CallTrace>> {
        self.traces
            .as_ref()
            .map(|traces| Box::new(traces.begin(headers, arrived)))
    }

    /// `describe` runs only if something wants the record.
    pub fn call_ended<'a>(
        &self,
        ending: Ending,
        trace: Option<&CallTrace>,
        describe: impl FnOnce() -> CallRecord<'a>,
    ) {
        let is_kept = self.journal.wants(ending);
        if is_kept || self.access_log.is_some() || trace.is_some() {
            let record = describe();
            if is_kept {
                self.journal.add((&record).into());
            }
            if let Some(log) = &self.access_log {
                log.write(&record);
            }
            if let Some(trace) = trace {
                trace.end_call(&record);
            }
        }
        self.journal.count(ending);
    }

    /// Sends what is still queued. Blocks, and needs the runtime that `start` ran on to be running.
    pub fn flush(&self) {
        if let Some(log) = &self.access_log {
            log.flush(FLUSH_LIMIT);
        }
        if let Some(traces) = &self.traces {
            traces.shut_down(FLUSH_LIMIT);
        }
    }
}
