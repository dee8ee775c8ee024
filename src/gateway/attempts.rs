//! A call's attempts: the record of each, and the I/O that is still under way for them.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant, SystemTime},
};

use futures_util::{FutureExt, future::BoxFuture};
use smallvec::SmallVec;

use crate::{
    protocol::{ClusterReport, Lookup, Server, Stamp},
    recovery::Doubt,
    routing::AttemptId,
    upstream::{Found, Lease, Outcome, Route, Sent},
};

/// A lookup any sooner after the attempt can overtake it.
const FIRST_SEEK: Duration = Duration::from_millis(600);
/// Doubles each time: a cluster that is slow to answer needs no more load.
const SEEK_PAUSE: Duration = Duration::from_secs(1);
const SEEK_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Attempt {
    pub route: Arc<Route>,
    pub started: Instant,
    /// `None` until it is sent, and when tracking is off and the call has no key.
    pub stamp: Option<Stamp>,
    /// Tracking is off: the stamp names the attempt in its key's record, and is on no server.
    pub untracked: bool,
    /// Its server came from a lookup, ahead of its own answer.
    pub found_early: bool,
    /// When its silence counts against the cluster, however long or short the caller's deadline.
    pub slow_at: Option<Instant>,
    /// How it ended and how long that took.
    pub end: Option<(Outcome, Duration)>,
    /// Set if an earlier call with the same key made it.
    pub earlier: Option<Box<Doubt>>,
}

impl Attempt {
    pub fn new(route: Arc<Route>, started: Instant) -> Self {
        Self {
            route,
            started,
            stamp: None,
            untracked: false,
            found_early: false,
            slow_at: None,
            end: None,
            earlier: None,
        }
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.end.as_ref().map(|(outcome, _)| outcome)
    }

    pub fn may_have_allocated(&self) -> bool {
        matches!(
            self.outcome(),
            Some(Outcome::Allocated(_) | Outcome::Unknown(_))
        )
    }

    pub fn doubt(&self, backfill: bool) -> Option<Doubt> {
        self.earlier.as_deref().cloned().or_else(|| {
            Some(Doubt {
                stamp: self.stamp?,
                place: self.route.place.clone(),
                backfill,
                untracked: self.untracked,
                sent_at: SystemTime::now() - self.started.elapsed(),
            })
        })
    }
}

pub enum Work {
    Connecting(BoxFuture<'static, Result<Lease, String>>),
    Sent(Sent),
    LookingUp(BoxFuture<'static, Found>),
    /// Runs beside `Sent`, in case its answer never comes. The first to finish ends both.
    Seeking(BoxFuture<'static, Server>),
}

pub enum Event {
    Connected(AttemptId, Lease),
    Ended(AttemptId, Outcome),
    LookedUp(AttemptId, Found),
    CallerGone,
    /// The time that was waited for has come.
    Time,
}

#[derive(Default)]
pub struct Attempts {
    /// Indexed by [`AttemptId`].
    pub all: SmallVec<[Attempt; 1]>,
    /// With the time at which each is given up.
    under_way: SmallVec<[(AttemptId, Instant, Work); 1]>,
}

impl Attempts {
    pub fn begin(&mut self, id: AttemptId, expires: Instant, work: Work) {
        self.under_way.push((id, expires, work));
    }

    /// This call's own.
    pub fn made(&self) -> impl Iterator<Item = &Attempt> {
        self.all.iter().filter(|attempt| attempt.earlier.is_none())
    }

    pub fn end(&mut self, id: AttemptId, outcome: Outcome, now: Instant) {
        let attempt = &mut self.all[id];
        let took = now.saturating_duration_since(attempt.started);
        attempt
            .route
            .cluster
            .metrics
            .attempt(outcome.result(), took);
        attempt.end = Some((outcome, took));
    }

    /// If the attempt is waiting for its answer, looks for its server meanwhile.
    pub fn seek(&mut self, id: AttemptId) {
        let attempt = &self.all[id];
        let mut work = self.under_way.iter().filter(|(owner, ..)| *owner == id);
        let (Some((_, expires, Work::Sent(_))), None) = (work.next(), work.next()) else {
            return;
        };
        let Some(stamp) = attempt.stamp.filter(|_| !attempt.untracked) else {
            return;
        };
        let (route, first) = (attempt.route.clone(), attempt.started + FIRST_SEEK);
        let seeking = async move {
            tokio::time::sleep_until(first.into()).await;
            let mut pause = SEEK_PAUSE;
            loop {
                if let Found::Server(server) =
                    route.look_up(stamp, Lookup::Find, SEEK_TIMEOUT).await
                {
                    return server;
                }
                tokio::time::sleep(pause).await;
                pause *= 2;
            }
        };
        self.begin(id, *expires, Work::Seeking(seeking.boxed()));
    }

    /// Takes a piece of work off the list, and any that raced it.
    fn take(&mut self, index: usize) -> (AttemptId, Work) {
        let (id, _, work) = self.under_way.remove(index);
        if matches!(work, Work::Sent(_) | Work::Seeking(_)) {
            self.under_way.retain(|(owner, ..)| *owner != id);
        }
        (id, work)
    }

    /// Drops what can no longer allocate: nothing is sent after this.
    pub fn keep_only_sent(&mut self) {
        let mut index = 0;
        while let Some((id, _, work)) = self.under_way.get(index) {
            if matches!(work, Work::Sent(_)) {
                index += 1;
                continue;
            }
            if matches!(work, Work::Connecting(_)) {
                self.end(
                    *id,
                    Outcome::Unreachable("the call ended before it could be sent".into()),
                    Instant::now(),
                );
            }
            self.under_way.remove(index);
        }
    }

    pub fn earliest_expiry(&self) -> Option<Instant> {
        let due = |(id, expires, _): &(AttemptId, Instant, Work)| {
            self.all[*id]
                .slow_at
                .map_or(*expires, |at| at.min(*expires))
        };
        self.under_way.iter().map(due).min()
    }

    /// The next thing to happen, by `until` at the latest. One timer serves all the work.
    pub async fn next(
        &mut self,
        until: Instant,
        mut gone: impl FnMut(&mut Context<'_>) -> Poll<()>,
    ) -> Event {
        let wake = self
            .earliest_expiry()
            .map_or(until, |expiry| expiry.min(until));
        let mut timer = pin!(tokio::time::sleep_until(wake.into()));
        poll_fn(|cx| {
            if let Some(event) = self.poll_work(cx) {
                return Poll::Ready(event);
            }
            if gone(cx).is_ready() {
                return Poll::Ready(Event::CallerGone);
            }
            timer.as_mut().poll(cx).map(|()| self.expire(wake))
        })
        .await
    }

    fn poll_work(&mut self, cx: &mut Context<'_>) -> Option<Event> {
        let (index, event) =
            self.under_way
                .iter_mut()
                .enumerate()
                .find_map(|(index, (id, _, work))| {
                    let polled = match work {
                        Work::Sent(sent) => sent
                            .poll_outcome(&self.all[*id].route, cx)
                            .map(|outcome| Event::Ended(*id, outcome)),
                        Work::LookingUp(lookup) => lookup
                            .poll_unpin(cx)
                            .map(|found| Event::LookedUp(*id, found)),
                        Work::Seeking(seeking) => seeking.poll_unpin(cx).map(|server| {
                            self.all[*id].found_early = true;
                            Event::Ended(*id, Outcome::Allocated(server))
                        }),
                        Work::Connecting(lease) => lease.poll_unpin(cx).map(|lease| match lease {
                            Ok(lease) => Event::Connected(*id, lease),
                            Err(error) => Event::Ended(*id, Outcome::Unreachable(error)),
                        }),
                    };
                    match polled {
                        Poll::Ready(event) => Some((index, event)),
                        Poll::Pending => None,
                    }
                })?;
        self.take(index);
        Some(event)
    }

    fn expire(&mut self, now: Instant) -> Event {
        for (id, _, work) in &mut self.under_way {
            let attempt = &mut self.all[*id];
            if attempt.slow_at.take_if(|at| *at <= now).is_some()
                && let Work::Sent(sent) = work
            {
                sent.overdue(&attempt.route);
            }
        }
        let Some(index) = self
            .under_way
            .iter()
            .position(|(_, expires, _)| *expires <= now)
        else {
            return Event::Time;
        };
        let (id, work) = self.take(index);
        match work {
            Work::Seeking(_) => unreachable!("its `Sent` is ahead of it, with the same expiry"),
            Work::Connecting(lease) => {
                // If it had a place, that is free again now.
                drop(lease);
                let outcome = if self.all[id].route.is_crowded() {
                    Outcome::Crowded
                } else {
                    Outcome::Unreachable("no connection in time".into())
                };
                Event::Ended(id, outcome)
            }
            Work::LookingUp(_) => Event::LookedUp(id, Found::Failed("no answer in time".into())),
            Work::Sent(mut sent) => {
                sent.overdue(&self.all[id].route);
                Event::Ended(
                    id,
                    Outcome::Unknown("no answer within --remote-allocation-timeout".into()),
                )
            }
        }
    }

    /// Each cluster's last word.
    pub fn reports(&self) -> impl Iterator<Item = ClusterReport> {
        let mut seen = foldhash::HashSet::default();
        let last = self
            .all
            .iter()
            .rev()
            .filter(move |attempt| seen.insert(&attempt.route.cluster.name));
        last.map(|attempt| {
            let (outcome, message) = match (attempt.outcome(), &attempt.earlier) {
                (Some(outcome), _) => (outcome.result().as_str(), outcome.message()),
                (None, Some(_)) => (
                    "unknown",
                    "an earlier call with this key may have allocated here",
                ),
                (None, None) => ("unknown", "no answer yet"),
            };
            ClusterReport {
                cluster: attempt.route.cluster.name.clone(),
                outcome,
                message: message.into(),
            }
        })
    }
}
