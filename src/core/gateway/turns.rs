//! Requests for one server go one at a time, because two in a batch hide it from each other.
//! Whoever waited meanwhile can use what the last one learnt.

use std::{
    sync::{Arc, Weak},
    time::Instant,
};

use allocgate_api::{Failure, Stamp};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::OwnedMutexGuard,
    time::{sleep, sleep_until},
};

use crate::{gateway::Success, routing::absence::REST};

pub type News = Result<Success, Failure>;

#[derive(Clone, Default)]
pub struct Turns(Arc<Mutex<HashMap<Stamp, Weak<Line>>>>);

/// Leaves the map with the last who holds it.
struct Line {
    turns: Turns,
    stamp: Stamp,
    latest: Arc<tokio::sync::Mutex<Latest>>,
}

#[derive(Default)]
struct Latest {
    news: Option<(Instant, News)>,
    answered_at: Option<Instant>,
}

pub struct Turn {
    latest: OwnedMutexGuard<Latest>,
    line: Arc<Line>,
    came_at: Instant,
    has_asked: bool,
}

impl Turns {
    /// First come, first served.
    pub async fn take(&self, stamp: Stamp) -> Turn {
        let (came_at, line) = (Instant::now(), self.line(stamp));
        Turn {
            latest: line.latest.clone().lock_owned().await,
            line,
            came_at,
            has_asked: false,
        }
    }

    fn line(&self, stamp: Stamp) -> Arc<Line> {
        let mut lines = self.0.lock();
        let entry = lines.entry(stamp).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let line = Arc::new(Line {
                turns: self.clone(),
                stamp,
                latest: Arc::default(),
            });
            *entry = Arc::downgrade(&line);
            line
        })
    }
}

impl Turn {
    /// What was learnt while this one waited.
    pub fn news(&self) -> Option<&News> {
        let (at, news) = self.latest.news.as_ref()?;
        (*at > self.came_at).then_some(news)
    }

    /// Returns when the cluster may be asked, unless the server has just been found to have ended.
    pub async fn before_asking(&mut self) -> Result<(), Failure> {
        if let Some(Err(Failure::Ended)) = self.news() {
            return Err(Failure::Ended);
        }
        if let Some(answered_at) = self.latest.answered_at {
            sleep_until((answered_at + REST).into()).await;
        }
        self.has_asked = true;
        Ok(())
    }

    pub fn tell(&mut self, news: News) {
        self.latest.news = Some((Instant::now(), news));
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.has_asked {
            self.latest.answered_at = Some(Instant::now());
            let line = self.line.clone();
            // Keeps the line until its rest is over.
            tokio::spawn(async move {
                sleep(REST).await;
                drop(line);
            });
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let mut lines = self.turns.0.lock();
        if lines
            .get(&self.stamp)
            .is_some_and(|line| line.strong_count() == 0)
        {
            lines.remove(&self.stamp);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn news_is_only_for_those_who_waited_and_nothing_is_left_behind() {
        let (turns, stamp) = (Turns::default(), Stamp::new());
        let mut first = turns.take(stamp).await;
        first.before_asking().await.unwrap();
        assert!(turns.take(stamp).now_or_never().is_none());
        let mut waiting = Box::pin(turns.take(stamp));
        assert!((&mut waiting).now_or_never().is_none());
        first.tell(Err(Failure::Ended));
        drop(first);
        assert_eq!(waiting.await.before_asking().await, Err(Failure::Ended));
        assert!(turns.take(stamp).await.news().is_none());
        sleep(2 * REST).await;
        assert!(turns.0.lock().is_empty());
    }
}
