//! Policies and their Secrets from the Kubernetes API.
//!
//! Each policy is judged alone: a bad one keeps its own last good version and holds up no other.
//! Only Secrets that a policy names are requested, and a policy is published together with its
//! Secret. While the API server is away, what was last seen stays in use.

mod policies;
mod secrets;

use std::sync::Arc;
use std::time::Duration;

use allocgate_config::policy::Reading;
use allocgate_config::reload::{Publisher, RoutingSources, SecretFolder, watch::Watch};
use tokio::sync::{Notify, oneshot};

use self::policies::Policies;
pub use self::secrets::NamedSecrets;
use crate::connect;

/// Lets the objects of one `kubectl apply` arrive together.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// The source also wakes this often without a change, for reminders and expiry warnings.
const IDLE_CHECK: Duration = Duration::from_secs(10);

/// Publishes once before it returns. Dropping the result ends the watches and their thread.
pub async fn start(
    sources: &RoutingSources,
    namespaces: &[String],
    publisher: Publisher,
) -> Result<impl Send + Sync + use<>, String> {
    let (sources, namespaces) = (sources.clone(), namespaces.to_vec());
    let (report_start, started) = oneshot::channel();
    let (guard, dropped) = oneshot::channel::<()>();
    let run = async move {
        match Source::load(&sources, &namespaces, publisher).await {
            Err(error) => drop(report_start.send(Err(error))),
            Ok(source) => {
                let _ = report_start.send(Ok(()));
                tokio::select! {
                    () = source.follow() => {}
                    _ = dropped => {}
                }
            }
        }
    };
    // A thread of its own, so that a large reload delays no call.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime
        .enable_all()
        .build()
        .map_err(|error| error.to_string())?;
    let thread = std::thread::Builder::new().name("kubernetes".to_owned());
    thread
        .spawn(move || runtime.block_on(run))
        .map_err(|error| error.to_string())?;
    started.await.map_err(|error| error.to_string())??;
    Ok(guard)
}

/// The policies as they are now, and the Secrets that they name.
pub async fn read_once(namespaces: &[String]) -> Result<(Reading, NamedSecrets), String> {
    let (client, changed) = (connect().await?, Arc::default());
    let reading = Policies::list(&client, namespaces, &changed)
        .await?
        .read(&[]);
    let mut secrets = NamedSecrets::new(client, changed);
    secrets.follow(&reading.policies).await;
    Ok((reading, secrets))
}

struct Source {
    changed: Arc<Notify>,
    policies: Policies,
    secrets: NamedSecrets,
    folder: SecretFolder,
    _folder_watch: Option<Watch>,
    publisher: Publisher,
    offered: Option<Reading>,
}

impl Source {
    /// Fails if the policies cannot be listed: there is nothing to fall back on yet.
    async fn load(
        sources: &RoutingSources,
        namespaces: &[String],
        publisher: Publisher,
    ) -> Result<Self, String> {
        let client = connect().await?;
        let changed = Arc::new(Notify::new());
        let folder_watch = sources.local_allocator_secret.is_some().then(|| {
            let changed = Arc::clone(&changed);
            Watch::start(vec![sources.secrets_dir.clone()], move || {
                changed.notify_one()
            })
        });
        let mut source = Source {
            policies: Policies::list(&client, namespaces, &changed).await?,
            secrets: NamedSecrets::new(client, Arc::clone(&changed)),
            folder: SecretFolder::new(&sources.secrets_dir),
            _folder_watch: folder_watch,
            publisher,
            offered: None,
            changed,
        };
        source.update().await;
        Ok(source)
    }

    async fn follow(mut self) {
        loop {
            let _ = tokio::time::timeout(IDLE_CHECK, self.changed.notified()).await;
            tokio::time::sleep(DEBOUNCE).await;
            self.update().await;
        }
    }

    async fn update(&mut self) {
        let reading = self.policies.read(self.publisher.policies().all());
        let is_new = self.offered.as_ref() != Some(&reading);
        if is_new {
            self.secrets.follow(&reading.policies).await;
            self.offered = Some(reading.clone());
        }
        let lookup = self.secrets.lookup(&mut self.folder);
        self.publisher
            .update_despite_errors(is_new.then_some(reading), lookup);
    }
}
