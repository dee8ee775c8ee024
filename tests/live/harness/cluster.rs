//! One game cluster as the gateway sees it: a namespace, and a real allocator in front of it.

use std::{
    collections::BTreeSet, net::TcpStream, ops::Deref, process::Command, sync::Arc, thread,
    time::Instant,
};

use futures_util::future::join_all;
use http::Method;

use super::{Agones, Api, api::collection};
use crate::{api_server::Namespace, programs::until_served, support::*};

pub struct LiveCluster {
    /// Also the namespace's name.
    pub name: &'static str,
    pub agones: &'static Agones,
    pub api: Api,
    /// For kubectl and helm.
    pub namespace: Namespace,
    pub allocator: Arc<LiveAllocator>,
}

pub struct LiveAllocator {
    pub process: Process,
    port: ReservedPort,
}

/// `allocgate reap`. Derefs to its [`Process`].
pub struct Reaper {
    process: Process,
    admin: String,
}

/// A Fleet whose servers have one port. `server_spec` adds fields such as `lists` and `counters`.
pub fn fleet(name: &str, replicas: usize, mut server_spec: Value) -> Value {
    server_spec["ports"] = json!([{"name": "default", "containerPort": 7654}]);
    // No game pings the SDK server, which would otherwise mark the server Unhealthy.
    server_spec["health"] = json!({"disabled": true});
    let container = json!({"name": "game", "image": "example.com/game:1"});
    server_spec["template"] = json!({"spec": {"containers": [container]}});
    json!({
        "apiVersion": "agones.dev/v1",
        "kind": "Fleet",
        "metadata": {"name": name},
        "spec": {"replicas": replicas, "template": {"spec": server_spec}},
    })
}

pub fn is_orphaned(server: &Value) -> bool {
    server["metadata"]["labels"]["allocgate.dev/attempt"] == "orphaned"
}

impl LiveAllocator {
    /// With Agones's defaults but for these flags, such as `--allocation-batch-wait-time=10ms`.
    pub async fn start(flags: &[&str]) -> Self {
        let mut command = Agones::shared().await.program("allocator");
        let port = ReservedPort::default();
        command.args(["grpc", "http"].map(|name| format!("--{name}-port={}", port.port())));
        command.args(flags);
        let process = Process::spawn(command);
        until_served(&process, "the allocator", || {
            TcpStream::connect(port.address).ok()
        })
        .await;
        Self { process, port }
    }

    /// `host:port`.
    pub fn endpoint(&self) -> String {
        self.port.address.to_string()
    }
}

impl LiveCluster {
    pub async fn start(name: &'static str) -> Self {
        Self::start_with(name, &[]).await
    }

    /// `allocator_flags` are as for [`LiveAllocator::start`].
    pub async fn start_with(name: &'static str, allocator_flags: &[&str]) -> Self {
        Self::behind(Arc::new(LiveAllocator::start(allocator_flags).await), name).await
    }

    /// Clusters can share an allocator where a process for each would be too many.
    pub async fn behind(allocator: Arc<LiveAllocator>, name: &'static str) -> Self {
        let agones = Agones::shared().await;
        let kubernetes = agones.kubernetes.clone();
        let namespace = match name {
            "default" => Namespace { kubernetes, name },
            _ => kubernetes.namespace(name),
        };
        let cluster = Self {
            name,
            agones,
            api: Api::new(&agones.kubernetes),
            namespace,
            allocator,
        };
        let metadata = json!({"name": "agones-sdk"});
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata});
        cluster.create(account).await;
        cluster
    }

    /// It serves the gateway's default namespace from this cluster's own.
    pub fn policy(&self) -> Policy {
        Policy::new(self.name, &[&self.allocator.endpoint()]).connection("namespace", self.name)
    }

    /// Three gateways for this cluster, which share a Redis.
    pub async fn replicas(&self, redis: &Redis) -> Vec<Gateway> {
        let replica = |_| Gateway::with(&[self.policy()]).flag(redis.flag()).start();
        join_all((0..3).map(replica)).await
    }

    /// A call for any Ready server, straight to the allocator.
    pub fn call(&self) -> Call {
        let address = Some(self.allocator.port.address);
        let call = Call::to(address, address).json(json!({"namespace": self.name}));
        call.trust(&PKI.clusters.cert_pem()).identity(&PKI.secret)
    }

    /// `allocgate reap` for this namespace, once it is ready.
    pub async fn reap(&self, flags: &[&str]) -> Reaper {
        let process = Process::spawn(self.reap_command(flags));
        let listening = process.wait_for_log("listening").await;
        let admin = listening["admin"].as_str().unwrap().into();
        let reaper = Reaper { process, admin };
        eventually("the reaper", async || reaper.get("/ready").await.0 == 200).await;
        reaper
    }

    /// The command, for a start that should fail: pass it to `finish`.
    pub fn reap_command(&self, flags: &[&str]) -> Command {
        let mut command = allocgate(["reap", "--bind-address=127.0.0.1", "--admin-port=0"]);
        command.args(["--namespaces", self.name]).args(flags);
        command.env("KUBECONFIG", self.agones.kubernetes.admin_kubeconfig());
        command
    }
}

/// The namespace's objects. `plural` is `gameservers`, `fleets`, `fleetautoscalers` and so on.
impl LiveCluster {
    pub fn path(&self, plural: &str) -> String {
        let version = match plural {
            "events" | "pods" => "v1",
            "deployments" => "apps/v1",
            "fleetautoscalers" => "autoscaling.agones.dev/v1",
            _ => "agones.dev/v1",
        };
        collection(version, Some(self.name), plural)
    }

    pub async fn create(&self, object: Value) -> Value {
        self.api.create(Some(self.name), object).await
    }

    pub async fn get(&self, plural: &str, name: &str) -> Option<Value> {
        self.api.get(&format!("{}/{name}", self.path(plural))).await
    }

    /// Sorted by name.
    pub async fn list(&self, plural: &str) -> Vec<Value> {
        let mut list = self.api.get(&self.path(plural)).await.unwrap();
        serde_json::from_value(list["items"].take()).unwrap()
    }

    /// A JSON merge patch. It can write a GameServer's `status`, as the SDK server does.
    pub async fn patch(&self, plural: &str, name: &str, patch: Value) -> Value {
        let path = format!("{}/{name}", self.path(plural));
        self.api.send(Method::PATCH, &path, &patch).await.unwrap()
    }

    /// A server-side apply.
    pub async fn apply(&self, plural: &str, name: &str, object: Value) -> Value {
        let path = format!("{}/{name}?fieldManager=applier", self.path(plural));
        let request =
            http::Request::patch(path).header("content-type", "application/apply-patch+yaml");
        let request = request.body(object.to_string().into()).unwrap();
        self.api.0.request(request).await.unwrap()
    }

    /// Soon after this, the API server answers 500 to the writes to servers that meet this CEL condition.
    pub async fn fail_writes(&self, condition: &str) {
        let nobody = ReservedPort::default();
        let webhook = json!({
            "name": "broken.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": format!("https://{}", nobody.address)},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.name}},
            "matchConditions": [{"name": "chosen", "expression": condition}],
            "rules": [{
                "apiGroups": ["agones.dev"],
                "apiVersions": ["v1"],
                "operations": ["UPDATE"],
                "resources": ["gameservers"],
            }],
        });
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": self.name},
            "webhooks": [webhook],
        });
        self.api.create(None, configuration).await;
    }

    pub async fn allow_writes(&self) {
        let all = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
        let path = format!("{all}/{}", self.name);
        self.api
            .send(Method::DELETE, &path, &json!({}))
            .await
            .unwrap();
    }

    /// There is no garbage collector, so a deleted Fleet leaves its servers.
    pub async fn delete(&self, plural: &str, name: &str) {
        let path = format!("{}/{name}", self.path(plural));
        let deleted = self.api.send(Method::DELETE, &path, &Value::Null).await;
        deleted.unwrap();
    }

    /// Creates a Fleet, and waits until all its servers are Ready.
    pub async fn add_fleet(&self, fleet: Value) {
        let fleet = self.create(fleet).await;
        let name = fleet["metadata"]["name"].as_str().unwrap();
        let replicas = fleet["spec"]["replicas"].as_u64().unwrap();
        self.until_ready(name, replicas).await;
    }

    /// Waits until exactly this many of a Fleet's servers are Ready.
    pub async fn until_ready(&self, fleet: &str, ready: u64) {
        let what = format!("{ready} Ready");
        self.until("fleets", fleet, &what, |fleet| {
            fleet["status"]["readyReplicas"] == ready
        })
        .await;
    }

    /// The object, once `holds`. One that does not exist is null.
    pub async fn until(
        &self,
        plural: &str,
        name: &str,
        what: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Value {
        let started = Instant::now();
        loop {
            let object = self.get(plural, name).await.unwrap_or_default();
            if holds(&object) {
                return object;
            }
            assert!(
                started.elapsed() < 2 * LIMIT,
                "gave up waiting for {what} in {plural}/{name}: {object:#}"
            );
            tokio::time::sleep(ms(100)).await;
        }
    }

    /// `None` once the server is gone or is being deleted.
    pub async fn server(&self, name: &str) -> Option<Value> {
        let server = self.get("gameservers", name).await;
        server.filter(|server| server["metadata"]["deletionTimestamp"].is_null())
    }

    /// The servers in a state such as `Allocated`, without those that are being deleted.
    pub async fn servers(&self, state: &str) -> Vec<Value> {
        let mut servers = self.list("gameservers").await;
        servers.retain(|server| {
            server["status"]["state"] == state && server["metadata"]["deletionTimestamp"].is_null()
        });
        servers
    }

    /// The names of the Allocated servers.
    pub async fn allocated(&self) -> BTreeSet<String> {
        let name = |server: &Value| server["metadata"]["name"].as_str().unwrap().into();
        self.servers("Allocated").await.iter().map(name).collect()
    }

    /// Asserts that each of these replies has a server, and that no other server is Allocated.
    pub async fn assert_allocated(&self, replies: impl IntoIterator<Item = &Reply>) {
        let handed_over = replies.into_iter().map(|reply| reply.server().to_owned());
        assert_eq!(self.allocated().await, BTreeSet::from_iter(handed_over));
    }

    pub async fn until_server(
        &self,
        name: &str,
        what: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Value {
        self.until("gameservers", name, what, holds).await
    }

    pub async fn until_gone(&self, server: &str) {
        self.until_server(server, "its end", Value::is_null).await;
    }

    /// Each event about the object of this name, as `reason: message`.
    pub async fn events(&self, name: &str) -> Vec<String> {
        let events = self.list("events").await.into_iter();
        let events = events.filter(|event| event["involvedObject"]["name"] == name);
        let text = |event: Value| {
            let field = |key: &str| event[key].as_str().unwrap_or_default().to_owned();
            format!("{}: {}", field("reason"), field("message"))
        };
        events.map(text).collect()
    }
}

impl Drop for LiveCluster {
    /// Idle servers cost later tests nothing, but autoscalers would keep the controller busy.
    fn drop(&mut self) {
        let delete = "delete fleetautoscalers --all --wait=false";
        self.namespace.try_kubectl(delete).ok();
        if thread::panicking() {
            let lines = (self.agones.controller).logged(&format!(r#""namespace":"{}""#, self.name));
            let errors = lines.iter().filter_map(|line| line["error"].as_str());
            for error in errors.rev().take(5) {
                eprintln!("--- the controller logged: {error}");
            }
        }
    }
}

impl Reaper {
    /// The status and body of a page on the admin port.
    pub async fn get(&self, path: &str) -> (u16, String) {
        http_get(&format!("http://{}{path}", self.admin)).await
    }
}

impl Deref for Reaper {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
