//! The model on a real clock, which can be stopped.

use std::time::{Duration, Instant};

use allocgate_agent::SharedModel;
use allocgate_model::Cluster;
use parking_lot::Mutex;

pub struct RunningCluster {
    cluster: Mutex<Cluster>,
    pub started: Instant,
    paused_at: Mutex<Option<Duration>>,
}

impl RunningCluster {
    pub fn new(cluster: Cluster) -> Self {
        Self {
            cluster: Mutex::new(cluster),
            started: Instant::now(),
            paused_at: Mutex::default(),
        }
    }

    pub fn with<T>(&self, act: impl FnOnce(&mut Cluster, Duration) -> T) -> T {
        let mut cluster = self.cluster.lock();
        act(&mut cluster, self.now())
    }

    pub fn set_paused(&self, paused: bool) {
        *self.paused_at.lock() = paused.then(|| self.now());
    }

    fn now(&self) -> Duration {
        let paused_at = *self.paused_at.lock();
        paused_at.unwrap_or_else(|| self.started.elapsed())
    }
}

impl SharedModel for RunningCluster {
    fn with<T>(&self, act: impl FnOnce(&mut Cluster, Duration) -> T) -> T {
        RunningCluster::with(self, act)
    }
}
