//! One request at a time for each server, because two in one batch hide it from each other.
//!
//! The holder of the lock shares what it learns, so those who waited meanwhile need not ask. An
//! agent hides no server, so most requests to one need no lock.

use std::sync::{Arc, Weak};

use allocgate_api::{Failure, Stamp};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::OwnedMutexGuard,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    gateway::wait_limit::no_room_to_wait,
    idempotency::Keys,
    lookup::{Found, schedule::PAUSE_FOR_OTHER_REPLICAS},
};

/// The server as it was seen, or why it was not. Different callers can want one server, so this must
/// hold nothing that belongs to one of them, such as a handle.
type Learnt = Result<Found, Failure>;

#[derive(Clone, Default)]
pub struct ServerLocks(Arc<Mutex<HashMap<Stamp, Weak<Entry>>>>);

/// Leaves the map when the last call that holds or awaits its lock is done.
struct Entry {
    all: ServerLocks,
    stamp: Stamp,
    latest: Arc<tokio::sync::Mutex<Latest>>,
}

#[derive(Default)]
struct Latest {
    learnt: Option<(Instant, Learnt)>,
    answered_at: Option<Instant>,
}

pub struct ServerLock {
    latest: OwnedMutexGuard<Latest>,
    entry: Arc<Entry>,
    came_at: Instant,
    has_asked: bool,
    /// Whether it leaves other replicas a chance between its requests.
    pub pauses: bool,
}

impl ServerLocks {
    /// Calls get the lock in the order in which they came. One that has to wait for it holds what
    /// `admit_to_wait` gives for that long, and fails if that gives nothing.
    pub async fn lock<P>(
        &self,
        stamp: Stamp,
        admit_to_wait: impl FnOnce() -> Option<P>,
    ) -> Result<ServerLock, Failure> {
        let (came_at, entry) = (Instant::now(), self.entry(stamp));
        let latest = match entry.latest.clone().try_lock_owned() {
            Ok(latest) => latest,
            Err(_) => {
                let _permit = admit_to_wait().ok_or_else(no_room_to_wait)?;
                entry.latest.clone().lock_owned().await
            }
        };
        Ok(ServerLock {
            latest,
            entry,
            came_at,
            has_asked: false,
            pauses: true,
        })
    }

    fn entry(&self, stamp: Stamp) -> Arc<Entry> {
        let mut entries = self.0.lock();
        let slot = entries.entry(stamp).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let entry = Arc::new(Entry {
                all: self.clone(),
                stamp,
                latest: Arc::default(),
            });
            *slot = Arc::downgrade(&entry);
            entry
        })
    }
}

impl ServerLock {
    /// What another call learnt while this one waited for the lock.
    pub fn shared(&self) -> Option<&Learnt> {
        let (at, learnt) = self.latest.learnt.as_ref()?;
        (*at > self.came_at).then_some(learnt)
    }

    /// Tells the calls that are waiting what a search has shown. If the match has ended, the keys
    /// are told first, so that none replays a server that a caller has heard is gone.
    pub async fn share(&mut self, learnt: Learnt, keys: &Keys) {
        if matches!(learnt, Err(Failure::Ended)) {
            keys.note_match_ended(self.entry.stamp).await;
        }
        self.latest.learnt = Some((Instant::now(), learnt));
    }

    /// To the calls that are waiting, a match that has just been released has ended. Only one key
    /// can lead to such a match, and the release frees that key itself.
    pub fn share_release(&mut self) {
        self.latest.learnt = Some((Instant::now(), Err(Failure::Ended)));
    }

    /// Waits until other replicas have had their chance at the server. It fails if the match has
    /// just been found to have ended.
    pub async fn before_asking(&mut self) -> Result<(), Failure> {
        if let Some(Err(Failure::Ended)) = self.shared() {
            return Err(Failure::Ended);
        }
        if !self.pauses {
            return Ok(());
        }
        if let Some(answered_at) = self.latest.answered_at {
            sleep_until(answered_at + PAUSE_FOR_OTHER_REPLICAS).await;
        }
        self.has_asked = true;
        Ok(())
    }
}

impl Drop for ServerLock {
    fn drop(&mut self) {
        if let (true, Ok(runtime)) = (self.has_asked, Handle::try_current()) {
            self.latest.answered_at = Some(Instant::now());
            let entry = self.entry.clone();
            // The entry must outlast the pause, or the next call would not know to wait.
            runtime.spawn(async move {
                sleep(PAUSE_FOR_OTHER_REPLICAS).await;
                drop(entry);
            });
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut entries = self.all.0.lock();
        if (entries.get(&self.stamp)).is_some_and(|entry| entry.strong_count() == 0) {
            entries.remove(&self.stamp);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn what_is_learnt_is_only_for_those_who_waited_and_nothing_is_left_behind() {
        let (locks, stamp) = (ServerLocks::default(), Stamp::new());
        let lock = async || locks.lock(stamp, || Some(())).await.unwrap();
        let mut first = lock().await;
        first.before_asking().await.unwrap();
        assert!(lock().now_or_never().is_none());
        assert!(locks.lock(stamp, || None::<()>).await.is_err());
        let mut waiting = Box::pin(lock());
        assert!((&mut waiting).now_or_never().is_none());
        sleep(Duration::from_millis(1)).await;
        first.share_release();
        drop(first);
        assert_eq!(waiting.await.before_asking().await, Err(Failure::Ended));
        assert!(lock().await.shared().is_none());
        sleep(2 * PAUSE_FOR_OTHER_REPLICAS).await;
        assert!(locks.0.lock().is_empty());
    }
}
