//! The demo's caller: REST over mTLS, as a matchmaker would call.

use std::{fs, net::SocketAddr, path::Path, time::Duration};

use allocgate_api::REST_PATH;
use allocgate_net::tls::{Identity, https};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::sync::{Notify, watch};

use crate::cli::Error;

pub const REQUEST: &str = r#"{"multiClusterSetting":{"enabled":true}}"#;
/// The `allocgate-wait` of each call, which is long enough for a fleet to start from zero.
pub const WAIT: &str = "20s";
/// eu-1 and eu-2 together can carry this rate; one alone cannot.
const BETWEEN_CALLS: Duration = Duration::from_millis(200);
/// A rush starts twice as many matches as eu-1 and eu-2 can hold, within 16 s.
const RUSH_CALLS: usize = 400;
const BETWEEN_RUSH_CALLS: Duration = Duration::from_millis(40);

#[derive(Clone)]
pub struct Matchmaker {
    client: Client<https::Connector, Full<Bytes>>,
    url: String,
}

impl Matchmaker {
    pub fn new(certs: &Path, gateway: SocketAddr) -> Result<Self, Error> {
        let read = |file| fs::read(certs.join(file));
        let identity = Identity::from_pem(&read("tls.crt")?, &read("tls.key")?)?;
        let connector = https::connector(Some(&identity), Some(&read("ca.crt")?))?;
        Ok(Self {
            client: Client::builder(TokioExecutor::new()).build(connector),
            url: format!("https://{gateway}{REST_PATH}"),
        })
    }

    pub async fn allocate(&self) -> Result<serde_json::Value, Error> {
        let request = http::Request::post(&self.url).header("allocgate-wait", WAIT);
        let request = request.body(REQUEST.into())?;
        let (head, body) = self.client.request(request).await?.into_parts();
        let answer = serde_json::from_slice(&body.collect().await?.to_bytes())?;
        if !head.status.is_success() {
            return Err(format!("the gateway answered {}: {answer}", head.status).into());
        }
        Ok(answer)
    }

    /// Calls at a steady rate while `wanted`. Failures are left for the status page to show.
    pub async fn keep_calling(&self, mut wanted: watch::Receiver<bool>) {
        while wanted.wait_for(|wanted| *wanted).await.is_ok() {
            self.call_and_pause(BETWEEN_CALLS).await;
        }
    }

    pub async fn rush_whenever(&self, asked: &Notify) {
        loop {
            asked.notified().await;
            for _ in 0..RUSH_CALLS {
                self.call_and_pause(BETWEEN_RUSH_CALLS).await;
            }
        }
    }

    async fn call_and_pause(&self, pause: Duration) {
        let caller = self.clone();
        tokio::spawn(async move { caller.allocate().await });
        tokio::time::sleep(pause).await;
    }
}
