//! Keeps the listener's certificate and its client trust in step with their folders.
//!
//! - The two load independently: a fault in one never holds up a change to the other.
//! - A pair that cannot be used, or a folder that cannot be listed, keeps what was there before.
//!   At the start there is nothing before, so it is an error.
//! - A bad file among the client CAs trusts nobody, and the rest load.

mod files;

pub use files::{CaFiles, ClientCas, ListenerError, PairFiles};

use super::file_cache::FileCache;
use super::reporter::Reporter;
use super::watch::Watch;
use crate::policy::Lines;
use allocgate_net::tls::{Identity, ServerTls};
use allocgate_telemetry::{CertificateRole, ConfigHealth, ConfigKind};
use bytes::Bytes;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::sync::watch;

/// Two reads this far apart must agree. A CA file caught between its deletion and its return
/// would otherwise shut its callers out.
const SETTLE: Duration = Duration::from_millis(50);
const SETTLE_TRIES: usize = 3;

/// Without `client_ca_dir`, callers are not asked for a certificate.
pub fn start(
    tls_dir: &Path,
    client_ca_dir: Option<&Path>,
    is_mandatory: bool,
    health: Arc<ConfigHealth>,
) -> Result<(watch::Receiver<Arc<ServerTls>>, Watch), ListenerError> {
    let pair = Live::<Identity>::load(tls_dir, &health)?;
    let cas = client_ca_dir.map(|dir| Live::<ClientCas>::load(dir, &health));
    let mut listener = Listener {
        pair,
        cas: cas.transpose()?,
        is_mandatory,
    };
    listener.report(true, true);
    let (publish, versions) = watch::channel(listener.server_tls());
    let paths = [Some(tls_dir), client_ca_dir].into_iter().flatten();
    let watch = Watch::start(paths.map(PathBuf::from).collect(), move || {
        listener.refresh(&publish);
    });
    Ok((versions, watch))
}

struct Listener {
    pair: Live<Identity>,
    cas: Option<Live<ClientCas>>,
    /// Whether a caller must show a certificate.
    is_mandatory: bool,
}

impl Listener {
    fn server_tls(&self) -> Arc<ServerTls> {
        let trust = self.cas.as_ref().map(|cas| cas.value.trust.clone());
        Arc::new(ServerTls::asking(
            &self.pair.value,
            trust,
            self.is_mandatory,
        ))
    }

    /// Reports a load only once it is in use, so that whoever sees the report can rely on it.
    fn refresh(&mut self, publish: &watch::Sender<Arc<ServerTls>>) {
        let new_pair = self.pair.refresh();
        let new_cas = self.cas.as_mut().is_some_and(Live::refresh);
        if new_pair || new_cas {
            publish.send_replace(self.server_tls());
        }
        self.report(new_pair, new_cas);
    }

    fn report(&mut self, new_pair: bool, new_cas: bool) {
        self.pair.report(new_pair);
        if let Some(cas) = &mut self.cas {
            cas.report(new_cas);
        }
    }
}

/// For each file, a fingerprint of its certificates.
type Fingerprints = BTreeMap<String, [u8; 32]>;

/// What one of the two folders holds.
trait Part: Sized {
    const KIND: ConfigKind;
    const ROLE: CertificateRole;
    type Files: PartialEq;

    fn read(cache: &mut FileCache<Bytes>, dir: &Path) -> Result<Self::Files, ListenerError>;
    fn parse(files: &Self::Files, in_use: Option<&Self>) -> Result<Self, ListenerError>;
    fn summary(&self) -> String;
    fn warnings(&self, now: SystemTime) -> Vec<String>;
    fn expiries(&self) -> Vec<(String, SystemTime)>;
    fn fingerprints(&self) -> Fingerprints;
}

impl Part for Identity {
    const KIND: ConfigKind = ConfigKind::Tls;
    const ROLE: CertificateRole = CertificateRole::Server;
    type Files = PairFiles;

    fn read(cache: &mut FileCache<Bytes>, dir: &Path) -> Result<PairFiles, ListenerError> {
        PairFiles::read_through(cache, dir)
    }

    fn parse(files: &PairFiles, in_use: Option<&Self>) -> Result<Self, ListenerError> {
        let new = files.parse()?;
        if let Some(reason) = new.cannot_replace(in_use, SystemTime::now()) {
            let dir = files.dir.clone();
            return Err(ListenerError::PairOutOfDate { dir, reason });
        }
        Ok(new)
    }

    fn summary(&self) -> String {
        format!("certificate {}", self.label())
    }

    fn warnings(&self, now: SystemTime) -> Vec<String> {
        Identity::warnings(self, now)
    }

    fn expiries(&self) -> Vec<(String, SystemTime)> {
        vec![("tls.crt".to_owned(), self.not_after())]
    }

    fn fingerprints(&self) -> Fingerprints {
        [("tls.crt".to_owned(), self.fingerprint())].into()
    }
}

impl Part for ClientCas {
    const KIND: ConfigKind = ConfigKind::ClientCa;
    const ROLE: CertificateRole = CertificateRole::ClientCa;
    type Files = CaFiles;

    fn read(cache: &mut FileCache<Bytes>, dir: &Path) -> Result<CaFiles, ListenerError> {
        CaFiles::read_through(cache, dir)
    }

    fn parse(files: &CaFiles, _: Option<&Self>) -> Result<Self, ListenerError> {
        Ok(files.parse())
    }

    fn summary(&self) -> String {
        let names: Vec<_> = self.expiries().into_iter().map(|(name, _)| name).collect();
        match names.len() {
            0 => "trusting nobody".to_owned(),
            1..=10 => format!("trusting {}", names.join(", ")),
            many => format!("trusting {many} files"),
        }
    }

    fn warnings(&self, now: SystemTime) -> Vec<String> {
        ClientCas::warnings(self, now)
    }

    fn expiries(&self) -> Vec<(String, SystemTime)> {
        self.trust.expiries()
    }

    fn fingerprints(&self) -> Fingerprints {
        self.trust.source_fingerprints().collect()
    }
}

/// A part's version in use, beside what its folder held when last read.
struct Live<P: Part> {
    dir: PathBuf,
    health: Arc<ConfigHealth>,
    cache: FileCache<Bytes>,
    on_disk: Result<P::Files, ListenerError>,
    /// What is on disk was refused for its dates, which time alone can change.
    waits_for_its_date: bool,
    value: P,
    reporter: Reporter,
    reported: Fingerprints,
}

impl<P: Part> Live<P> {
    fn load(dir: &Path, health: &Arc<ConfigHealth>) -> Result<Self, ListenerError> {
        let mut cache = files::new_cache();
        let files = P::read(&mut cache, dir)?;
        Ok(Self {
            dir: dir.to_owned(),
            health: health.clone(),
            value: P::parse(&files, None)?,
            cache,
            on_disk: Ok(files),
            waits_for_its_date: false,
            reporter: Reporter::new(P::KIND, health.clone()),
            reported: Fingerprints::new(),
        })
    }

    /// Reads the folder again, and returns whether a new version is now in use.
    fn refresh(&mut self) -> bool {
        let change = self.read_change();
        let is_news = change.is_some();
        if let Some(files) = change {
            self.on_disk = files;
        } else if !self.waits_for_its_date {
            return false;
        }
        let files = self.on_disk.as_ref().map_err(Clone::clone);
        let parsed = files.and_then(|files| P::parse(files, Some(&self.value)));
        self.waits_for_its_date = matches!(parsed, Err(ListenerError::PairOutOfDate { .. }));
        match parsed {
            Ok(value) => {
                self.value = value;
                true
            }
            Err(error) => {
                if is_news {
                    self.reporter
                        .refused(&Lines::from_iter([error.to_string()]));
                }
                false
            }
        }
    }

    fn read(&mut self) -> Result<P::Files, ListenerError> {
        P::read(&mut self.cache, &self.dir)
    }

    fn read_change(&mut self) -> Option<Result<P::Files, ListenerError>> {
        let mut files = self.read();
        for _ in 0..SETTLE_TRIES {
            if files == self.on_disk {
                break;
            }
            std::thread::sleep(SETTLE);
            if std::mem::replace(&mut files, self.read()) == files {
                break;
            }
        }
        self.cache.sweep();
        (files != self.on_disk).then_some(files)
    }

    /// This runs on every poll, because a certificate can near its expiry with no change to its
    /// file.
    fn report(&mut self, new_version: bool) {
        let warnings = Lines::from_iter(self.value.warnings(SystemTime::now()));
        if !new_version {
            self.reporter.warn(&warnings);
            return self.reporter.remind();
        }
        let fingerprints = self.value.fingerprints();
        let changes = changes(&self.reported, &fingerprints).join(", ");
        self.health.set_content(P::KIND, &fingerprints);
        self.health.set_expiries(P::ROLE, self.value.expiries());
        self.reporter
            .loaded(self.value.summary(), &changes, &warnings);
        self.reported = fingerprints;
    }
}

fn changes(old: &Fingerprints, new: &Fingerprints) -> Lines {
    let present = new.iter().filter_map(|(name, now)| match old.get(name) {
        None => Some(format!("added {name}")),
        Some(before) => (before != now).then(|| format!("changed {name}")),
    });
    let gone = old.keys().filter(|name| !new.contains_key(*name));
    present
        .chain(gone.map(|name| format!("removed {name}")))
        .collect()
}
