//! The demo's queues file, and the edits to it that roll a second fleet out and back.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{sync::watch, time::timeout};

/// The new version's weight, out of 100, at each step.
const STEPS: [u32; 3] = [5, 50, 100];
const STEP_TIME: Duration = Duration::from_secs(20);

pub struct Rollout {
    file: PathBuf,
}

impl Rollout {
    pub fn not_begun(folder: &Path) -> io::Result<Self> {
        let file = folder.join("queues.yaml");
        let rollout = Self { file };
        rollout.set_weight(0).map(|()| rollout)
    }

    /// Takes the steps whenever `wanted` is set to true, and goes back at once when it is set to false.
    pub async fn follow(&self, mut wanted: watch::Receiver<bool>) -> io::Result<()> {
        let mut steps = [].iter();
        loop {
            if let Ok(Ok(())) = timeout(STEP_TIME, wanted.changed()).await {
                steps = if *wanted.borrow() {
                    STEPS.iter()
                } else {
                    [0].iter()
                };
            }
            steps.next().map_or(Ok(()), |new| self.set_weight(*new))?;
        }
    }

    fn set_weight(&self, new: u32) -> io::Result<()> {
        let old = 100 - new;
        let text = format!(
            "\
# Each call draws a fleet by weight, and falls back to the other. Weight 0 is never used.
queues:
  - name: arena
    match: {{namespace: default}}
    versions:
      - {{matchLabels: {{agones.dev/fleet: arena}}, weight: {old}}}
      - {{matchLabels: {{agones.dev/fleet: arena-next}}, weight: {new}}}
"
        );
        fs::write(&self.file, text)
    }
}
