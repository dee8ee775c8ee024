//! A release that is running: Kubernetes's own controllers make its Pods, and each Pod of the
//! gateway gets a process.

use std::{collections::BTreeSet, fs, path::Path};

use crate::{
    api_server::Namespace,
    chart::{items, text},
    harness::*,
    pod::{self, on_any_ports},
    stores::Valkey,
    support::*,
};

/// The chart's default.
const REPLICAS: usize = 3;

/// One more than are running, so that the autoscaler is seen to act without any metrics.
const MIN_REPLICAS: usize = REPLICAS + 1;

/// `/var/run` leads to `/run`, which is the sandbox's own.
const ACCOUNT_FOLDER: &str = "/run/secrets/kubernetes.io/serviceaccount";

pub fn start_controllers(cluster: &LiveCluster) -> Process {
    cluster.agones.kubernetes.start_collectors_and(&[
        "deployment-controller",
        "replicaset-controller",
        "horizontal-pod-autoscaler-controller",
    ])
}

/// Values that give the release this cluster's policy as a file. It also stores the policy's Secret.
pub fn policy_values(cluster: &LiveCluster, namespace: &Namespace) -> Value {
    namespace.apply(pod::cluster_secret("allocator-client", &PKI.secret));
    let policy = cluster.policy().namespace(namespace.name);
    json!({"files": {"policy.yaml": policy.0}, "secretNames": ["allocator-client"]})
}

pub fn with_autoscaling(mut values: Value) -> Value {
    values["autoscaling"] = json!({"enabled": true, "minReplicas": MIN_REPLICAS});
    values
}

pub struct Installed<'a> {
    /// The release is in this cluster's namespace.
    home: &'a LiveCluster,
    pods: BTreeSet<String>,
    valkey: Option<Valkey>,
    pub gateways: Vec<Gateway>,
    /// One for each gateway, with the certificates that the release had at the start.
    pub calls: Vec<Call>,
}

impl<'a> Installed<'a> {
    pub async fn start(home: &'a LiveCluster) -> Self {
        let mut this = Self {
            home,
            pods: until_pods(home, REPLICAS).await,
            valkey: Valkey::start(&home.namespace).await,
            gateways: Vec::new(),
            calls: Vec::new(),
        };
        for _ in 0..REPLICAS {
            let gateway = this.start_gateway().await;
            this.calls.push(pod::call(&gateway, &home.namespace));
            this.gateways.push(gateway);
        }
        this
    }

    /// From the release's objects as they are now.
    pub async fn start_gateway(&self) -> Gateway {
        let namespace = &self.home.namespace;
        let api = &namespace.kubernetes.port;
        let process = on_any_ports(pod::prepare_with(namespace, api, self.valkey.as_ref()));
        self.with_mounted_account(process).start().await
    }

    /// Moves the service account's token, if the pod has one, from a kubeconfig to its place in a pod.
    fn with_mounted_account(&self, process: GatewayBuilder) -> GatewayBuilder {
        let Ok(kubeconfig) = fs::read(process.path("kubeconfig")) else {
            return process;
        };
        let kubeconfig: Value = serde_json::from_slice(&kubeconfig).unwrap();
        let (kubernetes, folder) = (&self.home.agones.kubernetes, Path::new(ACCOUNT_FOLDER));
        write(
            folder.join("token"),
            text(&kubeconfig["users"][0]["user"]["token"]),
        );
        write(folder.join("namespace"), self.home.name);
        fs::copy(kubernetes.certificate(), folder.join("ca.crt")).unwrap();
        process
            .env("KUBECONFIG", "")
            .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .env(
                "KUBERNETES_SERVICE_PORT",
                kubernetes.port.port().to_string(),
            )
    }

    /// The token with which the gateways call the API server.
    pub fn token(&self) -> String {
        fs::read_to_string(Path::new(ACCOUNT_FOLDER).join("token")).unwrap()
    }

    /// The generated certificate is valid for the Service's names, and not for loopback.
    pub async fn send(&self, call: Call) -> Reply {
        let service = format!("allocgate.{}.svc", self.home.name);
        let call = call.arguments(&["-authority", &service]);
        call.via(Via::Grpcurl).await
    }

    /// Runs `deploy`, which must leave the release [`with_autoscaling`], while the replicas are called
    /// in turn. Every call must get a server of `games`, and every Pod must stay.
    pub async fn assert_autoscales_unnoticed(
        &mut self,
        games: &LiveCluster,
        deploy: impl FnOnce(&Namespace) + Send + 'static,
    ) {
        let namespace = self.home.namespace.clone();
        let deploying = tokio::task::spawn_blocking(move || deploy(&namespace));
        for (sent, call) in self.calls.iter().cycle().enumerate() {
            if sent >= REPLICAS && deploying.is_finished() {
                break;
            }
            play_match(games, &self.send(call.clone()).await).await;
        }
        deploying.await.unwrap();

        // A Pod that was stopped, however briefly the number fell, returns under another name.
        let pods = until_pods(self.home, MIN_REPLICAS).await;
        let stopped = Vec::from_iter(self.pods.difference(&pods));
        assert!(stopped.is_empty(), "these Pods were stopped: {stopped:?}");
        self.pods = pods;
    }
}

/// Asserts that the reply names an Allocated server, and ends it, so that its Fleet never runs out.
pub async fn play_match(games: &LiveCluster, reply: &Reply) {
    let server = games.server(reply.server()).await.unwrap();
    assert_eq!(server["status"]["state"], "Allocated");
    games.delete("gameservers", reply.server()).await;
}

/// The names of the gateway's Pods, once the controllers have settled on this many.
async fn until_pods(home: &LiveCluster, count: usize) -> BTreeSet<String> {
    let what = format!("{count} Pods");
    home.until("deployments", "allocgate", &what, |deployment| {
        let status = &deployment["status"];
        status["observedGeneration"] == deployment["metadata"]["generation"]
            && deployment["spec"]["replicas"] == count
            && status["replicas"] == count
    })
    .await;
    let pods = home
        .namespace
        .get("pods -l app.kubernetes.io/name=allocgate");
    let pods = items(&pods["items"]).iter().map(|pod| &pod["metadata"]);
    let staying = pods.filter(|pod| pod["deletionTimestamp"].is_null());
    staying.map(|pod| text(&pod["name"]).to_owned()).collect()
}
