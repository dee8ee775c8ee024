//! The attempts that this copy is working on. A lookup or a repeat of one waits for it to end, and
//! so cannot overtake it.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::receipts::Receipt;

#[derive(Default, Clone)]
pub struct RunningAttempts(Arc<Mutex<HashMap<Receipt, watch::Receiver<()>>>>);

/// Counts as running until it is dropped.
pub struct Running {
    all: RunningAttempts,
    receipts: Vec<Receipt>,
    _ends: watch::Sender<()>,
}

impl RunningAttempts {
    /// Waits until no attempt with one of these receipts is running.
    pub async fn begin(&self, receipts: Vec<Receipt>) -> Running {
        loop {
            let other = {
                let mut all = self.0.lock();
                let Some(other) = receipts.iter().find(|receipt| all.contains_key(receipt)) else {
                    let (ends, ended) = watch::channel(());
                    all.extend(receipts.iter().map(|receipt| (*receipt, ended.clone())));
                    return Running {
                        all: self.clone(),
                        receipts,
                        _ends: ends,
                    };
                };
                *other
            };
            self.until_ended(other).await;
        }
    }

    pub async fn until_ended(&self, receipt: Receipt) {
        let ended = self.0.lock().get(&receipt).cloned();
        if let Some(mut ended) = ended {
            let _ = ended.changed().await;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut all = self.all.0.lock();
        for receipt in &self.receipts {
            all.remove(receipt);
        }
    }
}
