//! One connection to Redis, made when needed and replaced after any failure.
//!
//! The URL holds the password, so it is never printed, and nothing here implements `Debug`.
//! The `redis` crate's connection manager would hide a reconnect, and we must ask each new
//! connection which run of Redis it reached.

mod dial;
mod witness;

use std::sync::{Arc, Once};
use std::time::Duration;

use allocgate_telemetry::LogLimit;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{
    Cmd, ErrorKind, FromRedisValue, InfoDict, RedisError, Script, ServerErrorKind, ToRedisArgs,
    Value,
};
use serde_json::json;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};

use self::dial::{Dialer, Opened};
use self::witness::{Seen, Witness};
use super::{BadSettings, Settings, StoreError};

/// The timeout for connecting, and for each command.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// This is added to a wait that Redis asks for, since its clock may run behind ours.
const CLOCK_MARGIN: Duration = Duration::from_millis(20);
const USUAL_COMMAND_BYTES: usize = 2048;
/// Cluster mode refuses declared keys of different slots, but lets a script reach every key of its
/// own node. So with one shard, the keys go in the last argument.
const KEYS_FROM_ARGUMENT: &str = "local KEYS = cjson.decode(ARGV[#ARGV])\n";

const NOT_STANDALONE: &str = "--idempotency-store is a Sentinel or a cluster that cannot be used; \
    cluster mode works only with one shard, database 0 and the right to INFO, and not serverless; \
    give the address of a primary that has cluster mode disabled";

pub struct Link {
    dialer: Dialer,
    script: Script,
    script_for_one_shard: Box<Script>,
    /// Only for a durable Redis.
    witness: Option<Witness>,
    runtime: Handle,
    state: Mutex<State>,
    log: LogLimit,
}

#[derive(Default)]
struct State {
    current: Option<Arc<Connecting>>,
    /// How the last connect timed out. While this is set, operations fail at once instead of
    /// waiting for the next connect.
    silence: Option<Failure>,
    /// Why the last operation failed, if it did.
    failure: Option<String>,
}

type Connecting = Shared<BoxFuture<'static, Result<Session, Failure>>>;

#[derive(Clone)]
struct Session {
    opened: Opened,
    /// Redis's `run_id`, which changes with a restart or a failover. Empty if it would not say.
    run: Arc<str>,
    is_cluster: bool,
}

#[derive(Clone)]
enum Failure {
    Timeout,
    /// A port without TLS waits for the end of a line, which a handshake need not contain.
    HandshakeTimeout,
    /// No connection came about, for this reason.
    Connect(String),
    /// It is a Redis Cluster that we cannot use, or a Sentinel.
    NotStandalone,
    /// Redis has restarted, and does nothing for this long, while the replicas say what they saw.
    Restarted(Duration),
    Redis(RedisError),
}

impl Link {
    pub fn new(url: &str, settings: &Settings, script: &str) -> Result<Self, BadSettings> {
        let dialer = Dialer::new(url, settings.ca_file.as_deref())?;
        if !settings.is_durable {
            return Ok(Self::through(dialer, script));
        }
        Ok(Self {
            witness: Some(Witness::default()),
            ..Self::through(dialer, &Witness::wrap(script))
        })
    }

    /// A connection of its own to the same Redis.
    pub fn another(&self, script: &str) -> Self {
        Self::through(self.dialer.clone(), script)
    }

    fn through(dialer: Dialer, script: &str) -> Self {
        Self {
            dialer,
            script: Script::new(script),
            script_for_one_shard: Script::new(&[KEYS_FROM_ARGUMENT, script].concat()).into(),
            witness: None,
            runtime: Handle::current(),
            state: Mutex::default(),
            log: LogLimit::new(),
        }
    }

    /// Why the last operation failed, if it did.
    pub fn failure(&self) -> Option<String> {
        self.state.lock().failure.clone()
    }

    /// Runs an operation that is safe to repeat, again if the connection turns out to be closed.
    pub async fn query<T: FromRedisValue>(
        &self,
        operation: &str,
        keys: &[String],
        arguments: impl ToRedisArgs,
    ) -> Result<T, StoreError> {
        self.repeatable(|session| self.run_script(session, operation, keys, &arguments))
            .await
    }

    /// The text of `INFO memory`. Empty if the server does not allow `INFO`.
    pub async fn memory_info(&self) -> Result<String, StoreError> {
        self.repeatable(|mut session| async move {
            let connection = &mut session.opened.connection;
            let memory = info(connection, "INFO", "memory").await?;
            // `INFO` was forbidden when this connection was made, and is allowed now. Reconnect to
            // learn the `run_id`.
            if session.run.is_empty()
                && !memory.is_empty()
                && facts(connection, "INFO", "server")
                    .await?
                    .contains_key(&"run_id")
            {
                self.state.lock().current = None;
            }
            Ok(memory)
        })
        .await
    }

    /// Runs an operation once.
    pub async fn change<T: FromRedisValue>(
        &self,
        operation: &str,
        keys: &[String],
        arguments: impl ToRedisArgs,
    ) -> Result<T, StoreError> {
        let work = |session| self.run_script(session, operation, keys, &arguments);
        self.report(self.run(work).await)
    }

    async fn repeatable<T, F>(&self, work: impl Fn(Session) -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let result = match self.run(&work).await {
            Err(Failure::Redis(error)) if error.is_connection_dropped() => {
                Box::pin(self.run(&work)).await
            }
            result => result,
        };
        self.report(result)
    }

    async fn run_script<T: FromRedisValue>(
        &self,
        session: Session,
        operation: &str,
        keys: &[String],
        arguments: &impl ToRedisArgs,
    ) -> Result<T, Failure> {
        let Some(witness) = &self.witness else {
            return self.invoke(session, operation, keys, arguments).await;
        };
        let (told, run) = (witness.seen(), session.run.clone());
        let keys = [&[witness::KEY.to_owned()], keys].concat();
        let arguments = (&*told.run, told.writes, arguments);
        let (wait, writes, result): (u64, u64, Value) =
            self.invoke(session, operation, &keys, &arguments).await?;
        witness.observe(&told, Seen { run, writes });
        match wait {
            0 => Ok(T::from_redis_value(result).map_err(RedisError::from)?),
            _ => Err(Failure::Restarted(Duration::from_millis(wait))),
        }
    }

    async fn invoke<T: FromRedisValue>(
        &self,
        mut session: Session,
        operation: &str,
        keys: &[String],
        arguments: &impl ToRedisArgs,
    ) -> Result<T, Failure> {
        let (script, declared, passed) = match session.is_cluster {
            false => (&self.script, keys, None),
            true => (
                &*self.script_for_one_shard,
                &[][..],
                Some(json!(keys).to_string()),
            ),
        };
        // `Script::invoke_async` does the same, but copies each argument twice on the way.
        let mut call = Cmd::with_capacity(16, USUAL_COMMAND_BYTES);
        call.arg("EVALSHA")
            .arg(script.get_hash())
            .arg(declared.len())
            .arg(declared);
        call.arg(operation)
            .arg(&*session.run)
            .arg(arguments)
            .arg(passed);
        let connection = &mut session.opened.connection;
        match call.query_async(connection).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                Box::pin(script.load_async(connection)).await?;
                Ok(Box::pin(call.query_async(connection)).await?)
            }
            result => Ok(result?),
        }
    }

    async fn run<T, F>(&self, work: impl Fn(Session) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let (connecting, silence) = {
            let mut state = self.state.lock();
            (
                state.current.get_or_insert_with(|| self.connect()).clone(),
                state.silence.clone(),
            )
        };
        let session = match silence {
            Some(silence) => Connecting::clone(&connecting)
                .now_or_never()
                .ok_or(silence)?,
            None => Connecting::clone(&connecting).await,
        };
        let silence = session
            .as_ref()
            .err()
            .filter(|failure| failure.is_timeout());
        let silence = silence.cloned();
        let result = async {
            let session = session?;
            let wait = match within_timeout(work(session.clone())).await {
                Err(Failure::Restarted(wait)) => wait,
                result => return result,
            };
            sleep(wait + CLOCK_MARGIN).await;
            Box::pin(within_timeout(work(session))).await
        }
        .await;

        let mut state = self.state.lock();
        if state
            .current
            .as_ref()
            .is_some_and(|current| Arc::ptr_eq(current, &connecting))
        {
            state.silence = silence;
            // Errors such as READONLY after a failover are also cured by a new connection.
            if result
                .as_ref()
                .is_err_and(|failure| !failure.is_out_of_memory())
            {
                state.current = None;
            }
        }
        result
    }

    fn connect(&self) -> Arc<Connecting> {
        let dialer = self.dialer.clone();
        let task = self.runtime.spawn(async move {
            let (mut opened, info) = dialer.open(Instant::now() + TIMEOUT).await?;
            // Valkey calls this field `server_mode`.
            let mode: Option<String> = info.get("redis_mode").or(info.get("server_mode"));
            let shards: Option<usize> = match mode.as_deref() {
                Some("standalone") => None,
                _ => within_timeout(facts(&mut opened.connection, "CLUSTER", "INFO"))
                    .await?
                    .get("cluster_size"),
            };
            if shards > Some(1) || mode.as_deref() == Some("sentinel") {
                return Err(Failure::NotStandalone);
            }
            let run: Option<String> = info.get("run_id");
            if run.is_none() {
                static SAID: Once = Once::new();
                SAID.call_once(|| {
                    tracing::warn!(
                        "Redis does not give its run_id, so a restart from an old snapshot or a \
                         failover would go unnoticed; allow INFO"
                    );
                });
            }
            Ok(Session {
                opened,
                run: run.unwrap_or_default().into(),
                is_cluster: shards.is_some() || mode.as_deref() == Some("cluster"),
            })
        });
        Arc::new(
            task.map(|joined| joined.unwrap_or(Err(Failure::Timeout)))
                .boxed()
                .shared(),
        )
    }

    fn report<T>(&self, result: Result<T, Failure>) -> Result<T, StoreError> {
        let outage = result.as_ref().err().filter(|it| !it.is_out_of_memory());
        let outage = outage.map(|failure| self.describe(failure));
        let is_down = outage.is_some();
        if std::mem::replace(&mut self.state.lock().failure, outage).is_some() && !is_down {
            tracing::info!("the idempotency store answers again");
        }
        result.map_err(|failure| {
            self.log(&failure);
            match is_down {
                true => StoreError::Down,
                false => StoreError::Full,
            }
        })
    }

    fn log(&self, failure: &Failure) {
        if let Failure::NotStandalone = failure {
            static SAID: Once = Once::new();
            SAID.call_once(|| tracing::error!("{NOT_STANDALONE}"));
        } else if let Some(suppressed) = self.log.allow() {
            let cause = self.describe(failure);
            tracing::warn!(cause, suppressed, "the idempotency store failed");
        }
    }

    fn describe(&self, failure: &Failure) -> String {
        match failure {
            Failure::Timeout => format!("no answer within {TIMEOUT:?}"),
            Failure::HandshakeTimeout => format!(
                "no answer to the TLS handshake within {TIMEOUT:?}; if Redis has no TLS on this \
                 port, use redis://"
            ),
            Failure::Connect(cause) => cause.clone(),
            Failure::NotStandalone => NOT_STANDALONE.to_owned(),
            Failure::Restarted(_) => "Redis has just restarted".to_owned(),
            Failure::Redis(error) => {
                let text = error.to_string();
                // A server that does not know a command quotes its arguments back.
                let text = text.split(", with args beginning with").next();
                let text = text.unwrap_or_default();
                match self.dialer.password() {
                    Some(password) => text.replace(password, "***"),
                    None => text.to_owned(),
                }
            }
        }
    }
}

impl Failure {
    fn is_timeout(&self) -> bool {
        matches!(self, Self::Timeout | Self::HandshakeTimeout)
    }

    /// Redis 6 gives this error no code, only its words inside a script's error.
    fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Redis(error) if error.code() == Some("OOM")
            || error.to_string().contains("OOM command not allowed"))
    }
}

impl From<RedisError> for Failure {
    /// Recognises the errors of a cluster that we cannot use, for when `INFO` and `CLUSTER INFO`
    /// did not show it.
    fn from(error: RedisError) -> Self {
        let words = [
            "not allowed in cluster mode",
            "non local key",
            "without any input keys",
        ];
        let is_cluster = matches!(error.code(), Some("CROSSSLOT" | "MOVED" | "CLUSTERDOWN"))
            || words.iter().any(|words| error.to_string().contains(words));
        match is_cluster {
            true => Self::NotStandalone,
            false => Self::Redis(error),
        }
    }
}

async fn facts(
    connection: &mut MultiplexedConnection,
    command: &str,
    about: &str,
) -> Result<InfoDict, Failure> {
    Ok(InfoDict::new(&info(connection, command, about).await?))
}

/// Runs an `INFO` command. The result is empty if the server does not allow it.
async fn info(
    connection: &mut MultiplexedConnection,
    command: &str,
    about: &str,
) -> Result<String, Failure> {
    match redis::cmd(command).arg(about).query_async(connection).await {
        Err(error) if matches!(error.code(), Some("NOPERM" | "ERR")) => Ok(String::new()),
        result => Ok(result?),
    }
}

fn within_timeout<T>(
    work: impl Future<Output = Result<T, Failure>>,
) -> impl Future<Output = Result<T, Failure>> {
    timeout(TIMEOUT, work).map(|result| result.unwrap_or(Err(Failure::Timeout)))
}
