//! Opens a connection to Redis, and says why one could not be opened.
//!
//! TLS is ours and not the `redis` crate's, so that Redis is trusted by the same rules as a
//! cluster, and a refusal names the certificate and the fix.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use allocgate_net::tls::{ClientTls, Unconfirmed};
use futures_util::future::select_ok;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, ErrorKind, InfoDict, IntoConnectionInfo,
    RedisConnectionInfo,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{Failure, facts};
use crate::store::BadSettings;

#[derive(Clone)]
pub struct Dialer {
    address: ConnectionAddr,
    login: RedisConnectionInfo,
    /// The file is read for each connection, so that a new CA needs no restart.
    ca_file: Option<PathBuf>,
}

/// A connection that Redis has answered on. It closes when the last copy is dropped.
#[derive(Clone)]
pub struct Opened {
    pub connection: MultiplexedConnection,
    _driver: Arc<AbortOnDropHandle<()>>,
}

impl Dialer {
    pub fn new(url: &str, ca_file: Option<&Path>) -> Result<Self, BadSettings> {
        let parsed = url.into_connection_info().map_err(|_| BadSettings::Url)?;
        match (parsed.addr(), ca_file) {
            (ConnectionAddr::TcpTls { insecure: true, .. }, _) => {
                return Err(BadSettings::Insecure);
            }
            (_, None) => {}
            (ConnectionAddr::TcpTls { .. }, _) => drop(tls(ca_file).map_err(BadSettings::CaFile)?),
            _ => return Err(BadSettings::CaWithoutTls),
        }
        Ok(Self {
            address: parsed.addr().clone(),
            // `CLIENT SETINFO` would fill the log of a server whose ACL does not allow it.
            login: parsed.redis_settings().clone().set_skip_set_lib_name(),
            ca_file: ca_file.map(Path::to_owned),
        })
    }

    pub fn password(&self) -> Option<&str> {
        self.login.password().filter(|word| !word.is_empty())
    }

    /// Returns the connection with Redis's `INFO server`.
    pub async fn open(&self, deadline: Instant) -> Result<(Opened, InfoDict), Failure> {
        match &self.address {
            ConnectionAddr::TcpTls { host, port, .. } => self.open_tls(host, *port, deadline).await,
            ConnectionAddr::Tcp(host, port) => self.open_plain(host, *port, deadline).await,
            ConnectionAddr::Unix(path) => {
                let socket = UnixStream::connect(path).await.map_err(unreachable)?;
                self.greet(socket, deadline).await
            }
            _ => Err(Failure::Connect(BadSettings::Url.to_string())),
        }
    }

    async fn open_plain(
        &self,
        host: &str,
        port: u16,
        deadline: Instant,
    ) -> Result<(Opened, InfoDict), Failure> {
        let socket = connect(host, port, deadline).await?;
        match self.greet(socket, deadline).await {
            // A TLS port closes the connection on plain text, perhaps after an alert.
            Err(Failure::Redis(error)) if matches!(error.kind(), ErrorKind::Io | ErrorKind::Parse) => {
                Err(Failure::Connect(
                    "Redis closed the connection without an answer; if this port has TLS, use rediss://"
                        .into(),
                ))
            }
            result => result,
        }
    }

    async fn open_tls(
        &self,
        host: &str,
        port: u16,
        deadline: Instant,
    ) -> Result<(Opened, InfoDict), Failure> {
        let tls = tls(self.ca_file.as_deref()).map_err(Failure::Connect)?;
        let socket = connect(host, port, deadline).await?;
        let stream = timeout_at(deadline, tls.connect(socket, host))
            .await
            .map_err(|_| Failure::HandshakeTimeout)?
            .map_err(|refusal| Failure::Connect(refusal.for_redis()))?;
        let (stream, refusal) = Unconfirmed::new(stream);
        let greeted = self.greet(stream, deadline).await;
        greeted.map_err(|failure| match refusal.get() {
            Some(refusal) => Failure::Connect(refusal.for_redis()),
            None => failure,
        })
    }

    async fn greet(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        deadline: Instant,
    ) -> Result<(Opened, InfoDict), Failure> {
        let greeting = async {
            let config = AsyncConnectionConfig::new().set_response_timeout(None);
            let (mut connection, driver) =
                MultiplexedConnection::new_with_config(&self.login, stream, config).await?;
            let _driver = Arc::new(AbortOnDropHandle::new(tokio::spawn(driver)));
            let server = facts(&mut connection, "INFO", "server").await?;
            Ok((
                Opened {
                    connection,
                    _driver,
                },
                server,
            ))
        };
        timeout_at(deadline, greeting)
            .await
            .map_err(|_| Failure::Timeout)?
    }
}

fn tls(ca_file: Option<&Path>) -> Result<ClientTls, String> {
    let Some(path) = ca_file else {
        return ClientTls::without_http(None).map_err(|_| {
            "this system has no root certificates; give Redis's CA in --redis-ca-file".to_owned()
        });
    };
    let read = || {
        // Opening a pipe would block the thread.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        ClientTls::without_http(Some(&fs::read(path)?)).map_err(io::Error::other)
    };
    read().map_err(|error| format!("--redis-ca-file {}: {error}", path.display()))
}

/// Tries all of the host's addresses at once, so that a dead one costs no time.
async fn connect(host: &str, port: u16, deadline: Instant) -> Result<TcpStream, Failure> {
    let connecting = async {
        let addresses = lookup_host((host, port)).await?;
        let tries = Vec::from_iter(addresses.map(|address| Box::pin(TcpStream::connect(address))));
        if tries.is_empty() {
            return Err(io::Error::other("the host has no address"));
        }
        Ok(select_ok(tries).await?.0)
    };
    let connected = timeout_at(deadline, connecting).await;
    connected
        .map_err(|_| Failure::Timeout)?
        .map_err(unreachable)
}

fn unreachable(error: io::Error) -> Failure {
    Failure::Connect(format!("cannot connect: {error}"))
}
