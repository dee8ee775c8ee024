//! The Kubernetes events that Agones records for an allocation. No call waits for them.

use std::sync::Arc;

use allocgate_telemetry::LogLimit;
use tokio::{sync::Semaphore, time::timeout};

use crate::{Agent, Event, NO_ANSWER, REQUEST_TIME, view::Batch};

/// Agones's recorder also stops after a burst of this many for one object.
const MAX_FOR_A_MATCH: usize = 25;
const MAX_WAITING: usize = 5000;
/// Few are sent at once, so that a burst leaves the API server to the allocations.
const MAX_SENDING: usize = 2;

static FAILURE_LOG: LogLimit = LogLimit::new();

pub struct Events {
    waiting: Arc<Semaphore>,
    sending: Semaphore,
}

impl Default for Events {
    fn default() -> Self {
        Self {
            waiting: Arc::new(Semaphore::new(MAX_WAITING)),
            sending: Semaphore::new(MAX_SENDING),
        }
    }
}

impl Agent {
    pub(crate) fn record_events(self: &Arc<Self>, batch: &Batch) {
        if batch.allocations == 0 || batch.earlier_allocations >= MAX_FOR_A_MATCH {
            return;
        }
        let allocated = Event {
            namespace: batch.after.namespace.clone(),
            name: batch.after.name.clone(),
            uid: batch.before.uid.clone(),
            is_warning: false,
            reason: "Allocated",
            message: "Allocated".into(),
            count: batch.allocations,
        };
        for (reason, message) in &batch.warnings {
            self.record(Event {
                is_warning: true,
                reason,
                message: message.clone(),
                count: 1,
                ..allocated.clone()
            });
        }
        self.record(allocated);
    }

    fn record(self: &Arc<Self>, event: Event) {
        let Ok(place) = self.events.waiting.clone().try_acquire_owned() else {
            return self.metrics.lost_events.inc();
        };
        let agent = self.clone();
        self.tasks.spawn(async move {
            let _permits = (place, agent.events.sending.acquire().await);
            let sent = timeout(REQUEST_TIME, agent.api.record(event)).await;
            if let Err(cause) = sent.unwrap_or(Err(NO_ANSWER.into())) {
                agent.metrics.lost_events.inc();
                if let Some(suppressed) = FAILURE_LOG.allow() {
                    tracing::warn!(cause, suppressed, "cannot record an event");
                }
            }
        });
    }
}
