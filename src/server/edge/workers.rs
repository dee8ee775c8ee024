//! One single-threaded runtime a core, each with its own share of the connections.
//!
//! A call then stays on one core from its first byte to its last, and the writes of the calls
//! that are ready together leave in one system call. A work-stealing runtime gives neither.

use std::{io, num::NonZeroUsize, sync::Arc, thread};

use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::{CancellationToken, DropGuard};

/// A busy worker runs this many tasks before it looks for new events, where tokio's default is 61.
/// That takes under a millisecond, and lets more calls share each system call.
const TASKS_BETWEEN_POLLS: u32 = 251;

/// The threads end when this is dropped.
pub struct Workers {
    /// Each connection holds a clone of its runtime's `Arc`, which makes the count its load.
    runtimes: Vec<Arc<Handle>>,
    _stop: DropGuard,
}

impl Workers {
    /// The runtime of one worker. The program makes the first before it starts the gateway.
    pub fn runtime() -> io::Result<Runtime> {
        let mut builder = Builder::new_current_thread();
        builder
            .event_interval(TASKS_BETWEEN_POLLS)
            .enable_all()
            .build()
    }

    /// The current runtime is the first worker. The core count honours affinity and cgroup quota.
    pub fn start() -> io::Result<Arc<Self>> {
        let stop = CancellationToken::new();
        let mut runtimes = vec![Arc::new(Handle::current())];
        for number in 1..thread::available_parallelism().map_or(1, NonZeroUsize::get) {
            let runtime = Self::runtime()?;
            runtimes.push(Arc::new(runtime.handle().clone()));
            let stopped = stop.clone().cancelled_owned();
            thread::Builder::new()
                .name(format!("worker-{number}"))
                .spawn(move || runtime.block_on(stopped))?;
        }
        Ok(Arc::new(Self {
            runtimes,
            _stop: stop.drop_guard(),
        }))
    }

    pub fn only_this_thread() -> Arc<Self> {
        Arc::new(Self {
            runtimes: vec![Arc::new(Handle::current())],
            _stop: CancellationToken::new().drop_guard(),
        })
    }

    /// Runs a connection on the runtime that has the fewest.
    pub(super) fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        let least_loaded = self
            .runtimes
            .iter()
            .min_by_key(|runtime| Arc::strong_count(runtime));
        let runtime = least_loaded.expect("there is always the current runtime");
        let load = runtime.clone();
        runtime.spawn(async move {
            connection.await;
            drop(load);
        });
    }
}
