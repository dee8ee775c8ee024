//! A Kubernetes control plane on loopback: etcd and kube-apiserver, with RBAC and no nodes.
//!
//! Tests that run at the same time share one, each in namespaces of its own.

use std::{
    path::PathBuf,
    process::Command,
    sync::{Arc, Weak},
};

use futures_util::{StreamExt, stream};
use kube::config::Kubeconfig;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::Mutex;

use crate::{
    chart::helm,
    programs::{command, curl, read, run, until_served},
    support::{Process, ReservedPort, write},
};

pub struct Kubernetes {
    api_server: Option<Process>,
    _etcd: Process,
    etcd_port: ReservedPort,
    pub port: ReservedPort,
    pub admin_token: String,
    dir: TempDir,
}

impl Kubernetes {
    pub async fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<Kubernetes>> = Mutex::const_new(Weak::new());
        let mut running = RUNNING.lock().await;
        if let Some(kubernetes) = running.upgrade() {
            return kubernetes;
        }
        let started = Arc::new(Self::start().await);
        *running = Arc::downgrade(&started);
        started
    }

    pub async fn start() -> Self {
        let crds = ["policy", "game-server"]
            .map(|kind| read(&format!("tests/deploy/fixtures/{kind}-crd.yaml")));
        Self::start_with_crds(&crds.join("---\n")).await
    }

    pub async fn start_with_crds(crds: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let admin_token = format!("{:x}", fastrand::u128(..));
        let tokens = format!("{admin_token},admin,admin,system:masters\n");
        write(dir.path().join("tokens.csv"), tokens);
        let mut openssl = command("openssl");
        openssl.args(["genrsa", "-out", "accounts.key", "2048"]);
        run(openssl.current_dir(&dir), "").unwrap();

        let etcd_port = ReservedPort::default();
        let etcd_url = format!("http://{}", etcd_port.address);
        let mut etcd = command("etcd");
        etcd.current_dir(&dir)
            .args(["--listen-client-urls", &etcd_url])
            .args(["--advertise-client-urls", &etcd_url])
            .args(["--listen-peer-urls", "http://127.0.0.1:0"]);
        let mut this = Self {
            api_server: None,
            _etcd: Process::spawn(etcd),
            etcd_port,
            port: ReservedPort::default(),
            admin_token,
            dir,
        };
        this.api_server = Some(this.start_api_server(&this.port).await);
        let admin = this.kubeconfig(&this.port, &this.admin_token);
        write(this.admin_kubeconfig(), admin);
        let mut create = this.kubectl("default", "create --validate=false -f -");
        run(&mut create, crds).unwrap();
        let established = "wait crd --all --for condition=Established --timeout 180s";
        run(&mut this.kubectl("default", established), "").unwrap();
        this
    }

    /// One more API server on the same etcd, which a test may stop without disturbing the others.
    pub async fn start_api_server(&self, port: &ReservedPort) -> Process {
        self.start_api_server_with(port, None).await
    }

    /// `pair` names the files of a certificate and key to serve with.
    pub async fn start_api_server_with(
        &self,
        port: &ReservedPort,
        pair: Option<(&str, &str)>,
    ) -> Process {
        let mut command = command("kube-apiserver");
        command.current_dir(&self.dir).args([
            &format!("--etcd-servers=http://{}", self.etcd_port.address),
            &format!("--secure-port={}", port.port()),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            // As in a real cluster, discovery then names the keys on another host than the issuer.
            "--external-hostname=localhost",
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            &format!("--service-account-issuer=https://{}", self.port.address),
            "--service-cluster-ip-range=10.0.0.0/24",
        ]);
        if let Some((cert, key)) = pair {
            command.args(["--tls-cert-file", cert, "--tls-private-key-file", key]);
        }
        let server = Process::spawn(command);
        let mut ready = curl();
        ready.args(["--fail", "--oauth2-bearer", &self.admin_token, "--cacert"]);
        ready.arg(pair.map_or_else(|| self.certificate(), |(cert, _)| cert.into()));
        ready.arg(format!("https://{}/readyz", port.address));
        until_served(&server, "the API server", || run(&mut ready, "").ok()).await;
        server
    }

    /// The controllers that delete finished Jobs, and objects whose owner has gone.
    pub fn start_collectors(&self) -> Process {
        self.start_collectors_and(&[])
    }

    /// The same, and these further controllers.
    pub fn start_collectors_and(&self, others: &[&str]) -> Process {
        let collectors = [
            "garbage-collector-controller",
            "ttl-after-finished-controller",
        ];
        let mut command = command("kube-controller-manager");
        command.arg("--kubeconfig").arg(self.admin_kubeconfig());
        command.args([
            &format!("--controllers={}", [&collectors, others].concat().join(",")),
            "--horizontal-pod-autoscaler-sync-period=1s",
            "--leader-elect=false",
            "--secure-port=0",
        ]);
        Process::spawn(command)
    }

    /// `name` is STOP or CONT.
    #[allow(
        dead_code,
        reason = "only the live tests have a control plane to themselves"
    )]
    pub fn signal_api_server(&self, name: &str) {
        self.api_server.as_ref().unwrap().signal(name);
    }

    pub fn certificate(&self) -> PathBuf {
        self.dir.path().join("apiserver.crt")
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.dir.path().join("kubeconfig")
    }

    pub fn kubeconfig(&self, port: &ReservedPort, token: &str) -> String {
        let server = format!("https://{}", port.address);
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": self.certificate()}}],
            "users": [{"name": "test", "user": {"token": token}}],
        });
        config.to_string()
    }

    pub fn as_admin(&self, mut command: Command, namespace: &str) -> Command {
        command.env("KUBECONFIG", self.admin_kubeconfig());
        command
            .env("HOME", self.dir.path())
            .args(["--namespace", namespace]);
        command
    }

    fn kubectl(&self, namespace: &str, arguments: &str) -> Command {
        let mut kubectl = self.as_admin(command("kubectl"), namespace);
        kubectl.args(arguments.split(' '));
        kubectl
    }

    pub fn namespace(self: &Arc<Self>, name: &'static str) -> Namespace {
        let namespace = Namespace {
            kubernetes: self.clone(),
            name,
        };
        namespace.kubectl(&format!("create namespace {name}"));
        namespace
    }
}

#[derive(Clone)]
pub struct Namespace {
    pub kubernetes: Arc<Kubernetes>,
    pub name: &'static str,
}

impl Namespace {
    pub fn try_kubectl(&self, arguments: &str) -> Result<String, String> {
        run(&mut self.kubernetes.kubectl(self.name, arguments), "")
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments).unwrap()
    }

    /// `object` is written `kind/name`.
    #[track_caller]
    pub fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {object} -o json"))).unwrap()
    }

    #[track_caller]
    pub fn apply(&self, object: Value) {
        self.apply_with("--validate=false", object);
    }

    #[track_caller]
    pub fn apply_with(&self, flags: &str, object: Value) {
        let arguments = format!("apply {flags} -f -");
        let mut apply = self.kubernetes.kubectl(self.name, &arguments);
        run(&mut apply, &object.to_string()).unwrap();
    }

    /// For more objects than kubectl makes in good time.
    pub async fn create_all(
        &self,
        version: &str,
        plural: &str,
        objects: impl Iterator<Item = Value>,
    ) {
        let file = Kubeconfig::read_from(self.kubernetes.admin_kubeconfig()).unwrap();
        let client = kube::Client::try_from(file).unwrap();
        let path = format!("/apis/{version}/namespaces/{}/{plural}", self.name);
        let create = async |object: Value| {
            let request = http::Request::post(&path).header("content-type", "application/json");
            let request = request.body(object.to_string().into_bytes()).unwrap();
            client.request_text(request).await.unwrap();
        };
        stream::iter(objects).for_each_concurrent(16, &create).await;
    }

    /// Installs or upgrades a chart that has no hooks, and returns its notes.
    #[track_caller]
    pub fn install_chart(&self, chart: &str, values: Value) -> String {
        let mut helm = self.kubernetes.as_admin(helm("upgrade", chart), self.name);
        helm.args(["--install", "--reset-values"]);
        run(&mut helm, &values.to_string()).unwrap()
    }
}
