//! Follows the API objects of one list, and knows when it has fallen behind.
//!
//! A watch that has nothing to say looks the same as one whose connection has died silently. So it
//! is checked from time to time, and on demand:
//!
//! 1. The API server is asked for the latest version among all objects of the kind.
//! 2. If the watch has come that far, it has missed nothing.
//! 3. Otherwise that version may be of an object that we do not follow. A second watch starts from
//!    where the first one stands. If it has a change to give, it takes the first one's place.

use std::{fmt::Debug, pin::pin, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use kube::{
    Api, Resource,
    api::{ListParams, WatchEvent, WatchParams},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

/// Only one page of whole objects is in memory at a time.
const PAGE_SIZE: u32 = 200;
/// The timeout for each page of a list. kube sets none of its own.
const LIST_TIMEOUT: Duration = Duration::from_secs(15);
/// Just before it ends a watch, the API server tells it the latest version. It keeps changes for
/// 75 s, so a watch that is renewed this often can always go on from where it stands.
const WATCH_SECONDS: u32 = 30;
/// How long a watch that is behind gets to deliver, before a second one starts.
const USUAL_LAG: Duration = Duration::from_millis(10);
/// A new watch gives the changes that it has missed at once, so its silence means that there are none.
/// A slow API server is slow at that too. So the silence must last twice as long as the check took to
/// open that watch, within these bounds.
const SHORTEST_SILENCE: Duration = Duration::from_millis(25);
const LONGEST_SILENCE: Duration = Duration::from_millis(500);
const FIRST_RETRY: Duration = Duration::from_millis(100);
/// No object can have this name, so asking for it costs the API server almost nothing.
const NO_NAME: &str = "-";
pub const NO_ANSWER: &str = "the API server does not answer";

pub enum Change<K> {
    /// Every object follows as [`Self::Listed`].
    ListBegan,
    Listed(K),
    /// With the list's version.
    ListEnded(u64),
    Applied(K),
    Deleted(K),
    /// The changes so far are all that there have been. It comes once after each list or failure.
    Current,
    /// The watch has failed, for this reason, and is being started again.
    Stale(String),
    /// The same, because we have no right to these objects.
    Forbidden(String),
}

/// How closely a watch is checked.
#[derive(Clone, Copy)]
pub struct Checks {
    pub every: Duration,
    /// The watch is stale if a check takes longer.
    pub time_limit: Duration,
    pub slowest_retry: Duration,
    /// Also check that the API server can read etcd. Cut off from it, an API server goes on
    /// answering watches from its cache. This needs the right to `get`.
    pub reads_storage: bool,
}

impl Checks {
    /// For objects whose changes can wait.
    pub const RELAXED: Self = Self {
        every: Duration::from_secs(20),
        time_limit: LIST_TIMEOUT,
        slowest_retry: Duration::from_secs(10),
        reads_storage: false,
    };
}

type Asker = oneshot::Sender<()>;

/// Follows the API until it is dropped.
pub struct Watch {
    ask: mpsc::UnboundedSender<Asker>,
    _task: AbortOnDropHandle<()>,
}

impl Watch {
    /// Follows all the objects of `api`, or only the one with this `name`.
    pub fn start<K>(
        api: Api<K>,
        name: Option<&str>,
        checks: Checks,
        tell: impl FnMut(Change<K>) + Send + 'static,
    ) -> Self
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    {
        let (ask, askers) = mpsc::unbounded_channel();
        let follower = Follower {
            source: Source {
                api,
                fields: name.map(by_name),
                checks,
            },
            tell: Box::new(tell),
            askers,
            position: None,
            nothing_up_to: 0,
            is_current: false,
        };
        Self {
            ask,
            _task: AbortOnDropHandle::new(tokio::spawn(follower.run())),
        }
    }

    /// Returns once every change that was made before this call has been told. Those who ask
    /// during a check share the next one.
    pub async fn catch_up(&self) -> Result<(), String> {
        let (asker, answer) = oneshot::channel();
        let _ = self.ask.send(asker);
        answer.await.map_err(|_| "its watch has just failed".into())
    }
}

/// Why following has stopped.
enum Stop {
    /// The API server no longer has the changes since our position, which is routine.
    MustList,
    Forbidden(String),
    Failed(String),
}

impl From<kube::Error> for Stop {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code == 410 => Self::MustList,
            kube::Error::Api(status) if status.code == 403 => {
                Self::Forbidden(format!("{}; grant list and watch", status.message))
            }
            kube::Error::Api(status) => Self::Failed(match status.code {
                404 => "the API server does not know this kind; is Agones installed?".to_owned(),
                code => format!("the API server answered {code}: {}", status.message.trim()),
            }),
            error => Self::Failed(super::connection_failure(&error)),
        }
    }
}

/// The requests to the API server.
#[derive(Clone)]
struct Source<K> {
    api: Api<K>,
    fields: Option<String>,
    checks: Checks,
}

struct Events<K> {
    stream: BoxStream<'static, kube::Result<WatchEvent<K>>>,
    opened_at: Instant,
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Source<K> {
    async fn watch_from(&self, version: u64) -> Result<Events<K>, Stop> {
        let params = WatchParams {
            field_selector: self.fields.clone(),
            ..WatchParams::default().timeout(WATCH_SECONDS)
        };
        let version = version.to_string();
        let stream = within(self.checks.time_limit, self.api.watch(&params, &version)).await?;
        Ok(Events {
            stream: stream.boxed(),
            opened_at: Instant::now(),
        })
    }

    /// A version that includes every finished write. The API server's cache may be behind it.
    async fn stored_version(&self) -> Result<u64, Stop> {
        let list = self.api.list_metadata(&self.small_list()).await?;
        version(list.metadata.resource_version.as_deref())
    }

    /// The version of the API server's cache, which is where watches come from. It is quicker to
    /// get, and a quiet watch usually stands there already.
    async fn cached_version(&self) -> Result<u64, Stop> {
        let params = self.small_list().match_any();
        let storage = async {
            match self.checks.reads_storage {
                true => self.api.get_opt(NO_NAME).await.map(drop),
                false => Ok(()),
            }
        };
        let (list, ()) = tokio::try_join!(self.api.list_metadata(&params), storage)?;
        version(list.metadata.resource_version.as_deref())
    }

    fn small_list(&self) -> ListParams {
        (self.fields.as_ref()).map_or_else(empty_list, |name| ListParams::default().fields(name))
    }
}

struct Follower<K> {
    source: Source<K>,
    tell: Box<dyn FnMut(Change<K>) + Send>,
    askers: mpsc::UnboundedReceiver<Asker>,
    /// Every change up to this version has been told. It is `None` until a list is complete.
    position: Option<u64>,
    /// A second watch has shown that there is no change between `position` and this version. It
    /// could have been slow, so a watch still starts from `position`.
    nothing_up_to: u64,
    is_current: bool,
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static> Follower<K> {
    async fn run(mut self) {
        let mut delay = FIRST_RETRY;
        loop {
            let Err(stop) = self.follow().await;
            if std::mem::take(&mut self.is_current) {
                delay = FIRST_RETRY;
            }
            match stop {
                Stop::MustList => self.position = None,
                Stop::Forbidden(cause) => (self.tell)(Change::Forbidden(cause)),
                Stop::Failed(cause) => (self.tell)(Change::Stale(cause)),
            }
            while self.askers.try_recv().is_ok() {}
            sleep(delay.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            delay = self.source.checks.slowest_retry.min(2 * delay);
        }
    }

    async fn follow(&mut self) -> Result<std::convert::Infallible, Stop> {
        let (source, checks) = (self.source.clone(), self.source.checks);
        let position = match self.position {
            None => self.list().await?,
            // Versions go back when etcd is restored, and a watch would then wait for ever.
            Some(position)
                if within(checks.time_limit, source.cached_version()).await? < position =>
            {
                return Err(Stop::MustList);
            }
            Some(position) => position,
        };
        let mut events = source.watch_from(position).await?;
        let mut askers = Vec::new();
        loop {
            within(
                checks.time_limit,
                self.check(&mut events, !askers.is_empty()),
            )
            .await?;
            if !std::mem::replace(&mut self.is_current, true) {
                (self.tell)(Change::Current);
            }
            for asker in askers.drain(..) {
                let _ = Asker::send(asker, ());
            }
            let mut next_check = pin!(sleep(checks.every));
            loop {
                tokio::select! {
                    biased;
                    1.. = self.askers.recv_many(&mut askers, usize::MAX) => break,
                    () = &mut next_check => break,
                    event = events.stream.next() => self.take(event, &mut events).await?,
                }
            }
        }
    }

    async fn list(&mut self) -> Result<u64, Stop> {
        (self.tell)(Change::ListBegan);
        let mut params = ListParams {
            field_selector: self.source.fields.clone(),
            ..ListParams::default().limit(PAGE_SIZE)
        };
        loop {
            let page = within(LIST_TIMEOUT, self.source.api.list(&params)).await?;
            (page.items.into_iter()).for_each(|object| (self.tell)(Change::Listed(object)));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                let version = version(page.metadata.resource_version.as_deref())?;
                (self.tell)(Change::ListEnded(version));
                (self.position, self.nothing_up_to) = (Some(version), version);
                return Ok(version);
            }
        }
    }

    /// `is_asked` means that a caller waits in [`Watch::catch_up`], and needs every finished write.
    async fn check(&mut self, events: &mut Events<K>, is_asked: bool) -> Result<(), Stop> {
        let (source, began) = (self.source.clone(), Instant::now());
        let latest = match is_asked {
            true => self.follow_during(events, source.stored_version()).await?,
            false => self.follow_during(events, source.cached_version()).await?,
        };
        while let Some(position) = self
            .position
            .filter(|at| latest > self.nothing_up_to.max(*at))
        {
            if let Ok(event) = timeout(USUAL_LAG, events.stream.next()).await {
                self.take(event, events).await?;
                continue;
            }
            let mut second = self
                .follow_during(events, source.watch_from(position))
                .await?;
            let silence = 2 * began.elapsed().saturating_sub(USUAL_LAG);
            let silence = silence.clamp(SHORTEST_SILENCE, LONGEST_SILENCE);
            match timeout(silence, second.stream.next()).await {
                Err(_) => self.nothing_up_to = latest,
                Ok(event) => {
                    *events = second;
                    self.take(event, events).await?;
                }
            }
        }
        Ok(())
    }

    async fn follow_during<T>(
        &mut self,
        events: &mut Events<K>,
        request: impl Future<Output = Result<T, Stop>>,
    ) -> Result<T, Stop> {
        let mut request = pin!(request);
        loop {
            tokio::select! {
                biased;
                answer = &mut request => return answer,
                event = events.stream.next() => self.take(event, events).await?,
            }
        }
    }

    /// Tells one event, or renews the watch if it has ended.
    async fn take(
        &mut self,
        event: Option<kube::Result<WatchEvent<K>>>,
        events: &mut Events<K>,
    ) -> Result<(), Stop> {
        let position = self.position.ok_or(Stop::MustList)?;
        let version_of = |object: &K| version(object.meta().resource_version.as_deref());
        let (at, change) = match event.transpose()? {
            Some(WatchEvent::Added(it) | WatchEvent::Modified(it)) => {
                (version_of(&it)?, Some(Change::Applied(it)))
            }
            Some(WatchEvent::Deleted(it)) => (version_of(&it)?, Some(Change::Deleted(it))),
            Some(WatchEvent::Bookmark(it)) => (version(Some(&it.metadata.resource_version))?, None),
            Some(WatchEvent::Error(status)) => return Err(kube::Error::Api(status).into()),
            None if events.opened_at.elapsed() < FIRST_RETRY => {
                return Err(Stop::Failed(
                    "the API server ends each watch at once".into(),
                ));
            }
            None => {
                *events = self.source.watch_from(position).await?;
                return Ok(());
            }
        };
        // A second watch repeats what the first has given while the second was starting.
        if at > position {
            self.position = Some(at);
            change.into_iter().for_each(&mut self.tell);
        }
        Ok(())
    }
}

async fn within<T>(
    limit: Duration,
    request: impl Future<Output = Result<T, impl Into<Stop>>>,
) -> Result<T, Stop> {
    let answer = timeout(limit, request).await;
    answer
        .map_err(|_| Stop::Failed(NO_ANSWER.into()))?
        .map_err(Into::into)
}

/// A list that has no objects, and serves to learn a version.
pub fn empty_list() -> ListParams {
    ListParams::default().fields(&by_name(NO_NAME))
}

fn by_name(name: &str) -> String {
    format!("metadata.name={name}")
}

/// Kubernetes's versions are numbers, which rise with each change to an object of the kind.
fn version(text: Option<&str>) -> Result<u64, Stop> {
    let number = text.and_then(|text| text.parse().ok());
    number.ok_or_else(|| {
        Stop::Failed("the API server gave a resourceVersion that is not a number".into())
    })
}
