//! A Kubernetes control plane on loopback: etcd and kube-apiserver, with RBAC and no nodes.
//!
//! Tests that run at the same time share one, each in namespaces of its own.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    chart::helm,
    programs::{Port, Server, curl, read, run},
};

pub struct Kubernetes {
    api_server: Option<Server>,
    _etcd: Server,
    etcd_port: Port,
    pub port: Port,
    admin_token: String,
    dir: TempDir,
}

impl Kubernetes {
    pub fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<Kubernetes>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock();
        running.upgrade().unwrap_or_else(|| {
            let started = Arc::new(Self::start());
            *running = Arc::downgrade(&started);
            started
        })
    }

    fn start() -> Self {
        let dir = TempDir::new().unwrap();
        let admin_token = format!("{:x}", fastrand::u128(..));
        let tokens = format!("{admin_token},admin,admin,system:masters\n");
        fs::write(dir.path().join("tokens.csv"), tokens).unwrap();
        let mut openssl = Command::new("openssl");
        openssl.args(["genrsa", "-out", "accounts.key", "2048"]);
        run(openssl.current_dir(&dir), "").unwrap();

        let etcd_port = Port::reserve();
        let mut etcd = Command::new("etcd");
        etcd.current_dir(&dir)
            .args(["--listen-client-urls", &etcd_port.url("")])
            .args(["--advertise-client-urls", &etcd_port.url("")])
            .args(["--listen-peer-urls", "http://127.0.0.1:0"]);
        let mut this = Self {
            api_server: None,
            _etcd: Server::start(&mut etcd, dir.path().join("etcd.log")),
            etcd_port,
            port: Port::reserve(),
            admin_token,
            dir,
        };
        this.api_server = Some(this.start_api_server(&this.port));
        let admin = this.kubeconfig(&this.port, &this.admin_token);
        fs::write(this.admin_kubeconfig(), admin).unwrap();
        let crd = read("tests/deploy/fixtures/policy-crd.yaml");
        run(&mut this.kubectl("default", "create -f -"), &crd).unwrap();
        let established = "wait crd --all --for condition=Established --timeout 180s";
        run(&mut this.kubectl("default", established), "").unwrap();
        this
    }

    /// One more API server on the same etcd, which a test may stop without disturbing the others.
    pub fn start_api_server(&self, port: &Port) -> Server {
        let mut command = Command::new("kube-apiserver");
        command.current_dir(&self.dir).args([
            &format!("--etcd-servers={}", self.etcd_port.url("")),
            &format!("--secure-port={}", port.number),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.0.0.0/24",
        ]);
        let log = self.dir.path().join(format!("api-{}.log", port.number));
        let mut server = Server::start(&mut command, log);
        let mut ready = curl();
        ready.args(["--fail", "--oauth2-bearer", &self.admin_token, "--cacert"]);
        ready.arg(self.certificate());
        ready.arg(format!("https://{}/readyz", port.address()));
        server.until(|| run(&mut ready, ""));
        server
    }

    fn certificate(&self) -> PathBuf {
        self.dir.path().join("apiserver.crt")
    }

    fn admin_kubeconfig(&self) -> PathBuf {
        self.dir.path().join("kubeconfig")
    }

    pub fn kubeconfig(&self, port: &Port, token: &str) -> String {
        let server = format!("https://{}", port.address());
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

    fn as_admin(&self, mut command: Command, namespace: &str) -> Command {
        let home: &Path = self.dir.path();
        command.env("KUBECONFIG", self.admin_kubeconfig());
        command.env("HOME", home).args(["--namespace", namespace]);
        command
    }

    fn kubectl(&self, namespace: &str, arguments: &str) -> Command {
        let mut kubectl = self.as_admin(Command::new("kubectl"), namespace);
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
        let mut apply = self
            .kubernetes
            .kubectl(self.name, "apply --validate=false -f -");
        run(&mut apply, &object.to_string()).unwrap();
    }

    /// Installs or upgrades the release `allocgate`, and returns its notes.
    #[track_caller]
    pub fn install(&self, values: Value) -> String {
        let mut helm = self.kubernetes.as_admin(helm("upgrade"), self.name);
        helm.args(["--install", "--reset-values"]);
        run(&mut helm, &values.to_string()).unwrap()
    }
}
