//! Agones's autoscaler controller: at each sync, asks a fleet's policy for its size.

use std::{error::Error, sync::Arc, time::Duration};

use allocgate_api::clip;
use allocgate_model::{Fleet, FleetStatus, ScalingPolicy, Webhook};
use allocgate_net::tls::https;
use bytes::Bytes;
use http::{
    Request, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::allocator::Allocator;

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_ANSWER_BYTES: usize = 4 << 20;

type Failure = Box<dyn Error + Send + Sync>;

/// Runs the fleets' autoscalers, anew after each edit. Ends when the sender is dropped.
pub async fn run(allocator: Arc<Allocator>, mut fleets: watch::Receiver<Vec<Fleet>>) {
    loop {
        let scale = |fleet: &Fleet| keep_scaled(allocator.clone(), fleet.clone());
        let _running: JoinSet<_> = fleets.borrow_and_update().iter().map(scale).collect();
        if fleets.changed().await.is_err() {
            return;
        }
    }
}

async fn keep_scaled(allocator: Arc<Allocator>, fleet: Fleet) {
    let Some(autoscaler) = &fleet.autoscaler else {
        return;
    };
    let mut steps: Vec<_> = autoscaler.chain.iter().map(Step::new).collect();
    loop {
        for step in &mut steps {
            if let Some(replicas) = step.replicas(&allocator, &fleet).await {
                allocator
                    .cluster
                    .with(|cluster, now| cluster.set_replicas(&fleet, replicas, now));
                break;
            }
        }
        sleep(autoscaler.interval).await;
    }
}

/// One policy of a chain, and what it keeps between syncs.
struct Step<'a> {
    policy: &'a ScalingPolicy,
    client: Option<Client<https::Connector, Full<Bytes>>>,
    failure: Option<String>,
}

#[derive(Deserialize)]
struct Review {
    response: Decision,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Decision {
    scale: bool,
    replicas: u32,
}

impl<'a> Step<'a> {
    fn new(policy: &'a ScalingPolicy) -> Self {
        Self {
            policy,
            client: None,
            failure: None,
        }
    }

    /// `None` if the policy failed. A failure is logged when it differs from the last.
    async fn replicas(&mut self, allocator: &Allocator, fleet: &Fleet) -> Option<usize> {
        let status = || {
            allocator
                .cluster
                .with(|cluster, now| cluster.status(fleet, now))
        };
        let webhook = match self.policy {
            ScalingPolicy::Buffer(buffer) => {
                return Some(buffer.replicas(status().allocated_replicas));
            }
            ScalingPolicy::Room(policy) => {
                let replicas = allocator.cluster.with(|cluster, now| {
                    let status = cluster.status(fleet, now);
                    policy.replicas(&fleet.template, &status, cluster.idle_servers(fleet))
                });
                let error = "the template lacks it, or it has no room";
                let failure = replicas.is_none().then(|| error.to_owned());
                if failure.is_some() && failure != self.failure {
                    let (fleet, key) = (&fleet.name, &policy.key);
                    tracing::warn!(fleet, key, error, "the autoscaler's counter or list failed");
                }
                self.failure = failure;
                return replicas;
            }
            ScalingPolicy::Webhook(webhook) => webhook,
        };
        let answer = timeout(WEBHOOK_TIMEOUT, self.ask(webhook, fleet, &status())).await;
        let answer = answer.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let failure = answer.as_ref().err().map(|error| with_causes(&**error));
        if failure != self.failure {
            let (fleet, url) = (&fleet.name, webhook.url.to_string());
            match &failure {
                Some(error) => tracing::warn!(fleet, url, error, "the autoscaler's webhook failed"),
                None => tracing::info!(fleet, url, "the autoscaler's webhook answers again"),
            }
            self.failure = failure;
        }
        answer.ok()
    }

    async fn ask(
        &mut self,
        webhook: &Webhook,
        fleet: &Fleet,
        status: &FleetStatus,
    ) -> Result<usize, Failure> {
        let client = match &self.client {
            Some(client) => client,
            None => {
                let connector = https::connector(None, webhook.ca_pem.as_deref())?;
                self.client
                    .insert(Client::builder(TokioExecutor::new()).build(connector))
            }
        };
        let review = json!({
            "request": {
                "uid": format!("{:032x}", fastrand::u128(..)),
                "name": fleet.name,
                "namespace": fleet.namespace,
                "status": status,
                "labels": fleet.metadata.labels,
                "annotations": fleet.metadata.annotations,
            },
            "response": null,
        });
        let mut request = Request::post(&webhook.url).header(CONTENT_TYPE, "application/json");
        if let Some(authorization) = &webhook.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let request = request.body(review.to_string().into())?;
        let (head, body) = client.request(request).await?.into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES)
            .collect()
            .await?
            .to_bytes();
        // Agones logs neither body, but here they are the quickest way to the cause.
        let text = || clip(String::from_utf8_lossy(&body).trim(), 200);
        if head.status != StatusCode::OK {
            return Err(format!("{}: {}", head.status, text()).into());
        }
        let Review { response } = serde_json::from_slice(&body)
            .map_err(|_| format!("the answer is not a FleetAutoscaleReview: {}", text()))?;
        Ok(if response.scale {
            response.replicas as usize
        } else {
            status.replicas
        })
    }
}

fn with_causes(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}
