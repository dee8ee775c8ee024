//! Keeps a simulated cluster in step with its folder of `Fleet` and `FleetAutoscaler` files.
//!
//! The folder is applied whole or not at all: a fleet that is left out loses its servers.

use std::path::{Path, PathBuf};

use allocgate_config::{
    policy::MAX_FILE_BYTES,
    reload::{FileCache, list, watch::Watch},
};
use allocgate_model::FleetReading;

use super::Fleet;

pub struct FleetFolder {
    root: PathBuf,
    cache: FileCache<FleetReading>,
    last: FleetReading,
}

impl FleetFolder {
    /// The folder and its fleets, or every error on one line.
    pub fn open(root: &Path) -> Result<(Self, Vec<Fleet>), String> {
        let mut folder = Self {
            root: root.to_owned(),
            cache: FileCache::new(MAX_FILE_BYTES),
            last: FleetReading::default(),
        };
        folder.last = folder.read();
        let fleets = folder.validate()?;
        Ok((folder, fleets))
    }

    /// Calls `apply` with each new usable version, until the watch is dropped.
    pub fn watch(mut self, apply: impl Fn(Vec<Fleet>) + Send + 'static) -> Watch {
        Watch::start(vec![self.root.clone()], move || {
            let reading = self.read();
            if reading == self.last {
                return;
            }
            self.last = reading;
            match self.validate() {
                Ok(fleets) => {
                    let count = fleets.len();
                    apply(fleets);
                    tracing::info!(fleets = count, "fleets reloaded");
                }
                Err(error) => {
                    tracing::error!(error, "fleets refused; the last good ones stay in use")
                }
            }
        })
    }

    fn read(&mut self) -> FleetReading {
        let mut all = FleetReading::default();
        let files = list(&self.root, "fleet").unwrap_or_else(|error| {
            all.findings.errors.push(error);
            Vec::new()
        });
        for file in files {
            let shown = file.shown.to_string_lossy();
            let parse = |bytes: Vec<u8>| FleetReading::of_file(&shown, &bytes);
            match self.cache.read(&file.path, file.version, parse) {
                Ok(reading) => all.absorb(&reading),
                Err(error) => all.findings.errors.push(format!("{shown}: {error}")),
            }
        }
        self.cache.sweep();
        all
    }

    fn validate(&self) -> Result<Vec<Fleet>, String> {
        let fleets = self
            .last
            .clone()
            .into_fleets()
            .map_err(|errors| errors.join("; "))?;
        for warning in self.last.warnings() {
            tracing::warn!(warning, "fleet warning");
        }
        if fleets.is_empty() {
            tracing::warn!(folder = %self.root.display(), "no Fleet found, so the cluster has no servers");
        }
        Ok(fleets)
    }
}
