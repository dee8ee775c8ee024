//! Sends allocation calls, checks every answer and counts the outcomes.
//!
//! Each stream is one task with one call in flight, so the load never exceeds
//! connections × streams. A run always has a bound, in calls or in time.

mod answer;
mod call;
mod connection;
mod schedule;
mod tally;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};

use self::{answer::Outcome, call::Template, tally::Tally};
pub use self::{
    call::{Call, Protocol},
    connection::{Caller, Target},
    schedule::{Bound, Plan, Schedule},
    tally::{Latency, Summary},
};
use crate::error::{Error, Result};

/// More handshakes at once would overflow a listener's backlog.
const PARALLEL_DIALS: usize = 32;
/// Past the call's deadline, time for the gateway's own DeadlineExceeded to arrive.
const DEADLINE_GRACE: Duration = Duration::from_secs(1);
/// Keeps a closed loop from spinning on a gateway that is gone.
const PAUSE_AFTER_BREAK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Shape {
    pub connections: usize,
    /// Calls in flight on each connection. HTTP/1.1 opens a connection for each.
    pub streams: usize,
}

/// Open connections, which can be used for one run after another.
pub struct Generator {
    callers: Vec<Caller>,
    /// Each call takes one of these at random.
    templates: Arc<[Template]>,
}

/// A view of a run in progress.
#[derive(Clone)]
pub struct Progress(Arc<Run>);

struct Run {
    schedule: Schedule,
    tally: Mutex<Tally>,
}

impl Generator {
    pub async fn connect(target: &Target, call: &Call, shape: Shape) -> Result<Self> {
        let (connections, streams) = match call.protocol {
            Protocol::RestHttp1 => (shape.connections * shape.streams, 1),
            Protocol::Grpc | Protocol::Rest => (shape.connections, shape.streams),
        };
        let first_callers: Vec<_> = stream::iter(0..connections)
            .map(|_| Caller::connect(target, call.protocol))
            .buffer_unordered(PARALLEL_DIALS)
            .try_collect()
            .await
            .map_err(|source| Error::Connect {
                target: target.to_string(),
                source,
            })?;
        // In this order, consecutive calls go to different connections.
        let mut callers = first_callers;
        for index in 0..connections * (streams - 1) {
            callers.push(callers[index].share());
        }
        let templates = [Template::new(target, call)].into();
        Ok(Self { callers, templates })
    }

    /// Sends a mix of these calls from now on. They must have the connections' protocol.
    pub fn mix(&mut self, target: &Target, calls: &[Call]) {
        self.templates = calls.iter().map(|it| Template::new(target, it)).collect();
    }

    pub async fn run(&mut self, plan: Plan) -> Summary {
        self.start(plan).1.await
    }

    /// Starts the run; the future waits for its last call.
    pub fn start(&mut self, plan: Plan) -> (Progress, impl Future<Output = Summary>) {
        let run = Arc::new(Run {
            schedule: Schedule::start(plan),
            tally: Mutex::default(),
        });
        let tasks: Vec<_> = (self.callers.drain(..))
            .map(|caller| tokio::spawn(work(caller, self.templates.clone(), run.clone())))
            .collect();
        let progress = Progress(run);
        let stop_on_drop = StopOnDrop(progress.clone());
        let finished = async move {
            let callers = join_all(tasks).await.into_iter();
            self.callers = callers
                .map(|task| task.expect("a stream panicked"))
                .collect();
            let StopOnDrop(progress) = &stop_on_drop;
            progress.summary()
        };
        (progress, finished)
    }
}

impl Progress {
    pub fn summary(&self) -> Summary {
        let Run { schedule, tally } = &*self.0;
        let tally = tally.lock().expect("a stream panicked");
        tally.summary(schedule.elapsed(), schedule.backlog())
    }

    /// No further call starts; those in flight finish.
    pub fn stop(&self) {
        self.0.schedule.stop();
    }
}

struct StopOnDrop(Progress);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

async fn work(mut caller: Caller, templates: Arc<[Template]>, run: Arc<Run>) -> Caller {
    while let Some(intended) = run.schedule.next().await {
        let template = &templates[fastrand::usize(..templates.len())];
        let limit = template.timeout() + DEADLINE_GRACE;
        let id = template.next_id();
        let sent = tokio::time::timeout(limit, caller.call(|| template.request(&id))).await;
        let latency = Instant::now().saturating_duration_since(intended);
        let outcome = match &sent {
            Ok(Ok(reply)) => answer::judge(template.protocol(), reply, &id),
            Ok(Err(error)) => Outcome::Broken(error.to_string()),
            Err(_) => Outcome::NoAnswer,
        };
        let broken = matches!(outcome, Outcome::Broken(_));
        let tally = &run.tally;
        (tally.lock().expect("a stream panicked")).record(outcome, latency);
        if broken {
            tokio::time::sleep(PAUSE_AFTER_BREAK).await;
        }
    }
    caller
}
