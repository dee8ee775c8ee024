//! When each call is due.
//!
//! At a fixed rate, call n is due n / rate after the start, whatever happened to earlier
//! calls. Its latency counts from then, so time spent waiting for a free stream is not
//! hidden.

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use tokio::sync::Semaphore;

/// How long past a fixed-rate run's end overdue calls may still start.
const CATCH_UP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Bound {
    Calls(u64),
    Time(Duration),
    /// Whichever comes first.
    Either(u64, Duration),
}

#[derive(Clone, Copy)]
pub struct Plan {
    pub bound: Bound,
    /// Calls a second. `None` is a closed loop: each stream calls again at once.
    pub rate: Option<NonZeroU32>,
}

impl Plan {
    pub fn closed_loop(bound: Bound) -> Self {
        Self { bound, rate: None }
    }

    pub fn fixed_rate(rate: NonZeroU32, bound: Bound) -> Self {
        let rate = Some(rate);
        Self { bound, rate }
    }

    /// The most calls that the run can send, if that is known.
    pub fn most_calls(&self) -> Option<u64> {
        let due = (self.rate.zip(self.time_limit())).map(|(rate, time)| {
            let calls = (time.as_nanos() * u128::from(rate.get())).div_ceil(1_000_000_000);
            calls.try_into().unwrap_or(u64::MAX)
        });
        match self.bound {
            Bound::Calls(calls) | Bound::Either(calls, _) => Some(calls.min(due.unwrap_or(calls))),
            Bound::Time(_) => due,
        }
    }

    pub fn time_limit(&self) -> Option<Duration> {
        match self.bound {
            Bound::Time(time) | Bound::Either(_, time) => Some(time),
            Bound::Calls(_) => None,
        }
    }
}

pub struct Schedule {
    start: Instant,
    rate: Option<NonZeroU32>,
    calls: u64,
    cut_off: Duration,
    taken: AtomicU64,
    /// A permit for each call that is due and not sent. Closed when the run is over.
    due: Arc<Semaphore>,
}

impl Schedule {
    pub fn start(plan: Plan) -> Self {
        let catch_up = plan.rate.map_or(Duration::ZERO, |_| CATCH_UP);
        let schedule = Self {
            start: Instant::now(),
            rate: plan.rate,
            calls: plan.most_calls().unwrap_or(u64::MAX),
            cut_off: (plan.time_limit()).map_or(Duration::MAX, |time| time + catch_up),
            taken: AtomicU64::new(0),
            due: Arc::new(Semaphore::new(0)),
        };
        if let Some(rate) = plan.rate {
            let (start, calls, due) = (schedule.start, schedule.calls, schedule.due.clone());
            // A thread, because tokio's timer rounds up to a millisecond: at 5,000 calls a
            // second it would send bursts of five and add more than the proxy does.
            thread::spawn(move || {
                for call in (0..calls).take_while(|_| !due.is_closed()) {
                    thread::sleep(offset(call, rate).saturating_sub(start.elapsed()));
                    due.add_permits(1);
                }
            });
        }
        schedule
    }

    /// Waits until a call is due, and returns when it was meant to be sent.
    pub async fn next(&self) -> Option<Instant> {
        let permit = match self.rate {
            Some(_) => Some(self.due.acquire().await.ok()?),
            None => None,
        };
        let now = Instant::now();
        // However late the first call starts, a run has one.
        let over = now - self.start >= self.cut_off && self.taken.load(Relaxed) > 0;
        if self.due.is_closed() || over {
            self.stop();
            return None;
        }
        if let Some(permit) = permit {
            permit.forget();
        }
        let call = self.taken.fetch_add(1, Relaxed);
        if call + 1 >= self.calls {
            self.stop();
        }
        let intended = self
            .rate
            .map_or(now, |rate| self.start + offset(call, rate));
        (call < self.calls).then_some(intended)
    }

    pub fn stop(&self) {
        self.due.close();
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Calls that are due and have found no free stream.
    pub fn backlog(&self) -> u64 {
        self.due.available_permits() as u64
    }
}

fn offset(call: u64, rate: NonZeroU32) -> Duration {
    Duration::from_secs(call) / rate.get()
}
