//! The stores that a release can use: the chart's own Valkey, and a Redis behind a private CA.

use std::{path::Path, process::Command};

use tempfile::TempDir;

use crate::{
    api_server::Namespace,
    chart::{items, named, text},
    pod::{environment, expand},
    programs::run,
    support::*,
};

/// Departs from the pod in its port, its address and the folder behind its volume.
pub struct Valkey {
    container: Value,
    pub environment: Vec<(String, String)>,
    pub port: ReservedPort,
    volume: TempDir,
    process: Option<Process>,
}

impl Valkey {
    /// `None` if the release has no Valkey.
    pub async fn start(namespace: &Namespace) -> Option<Self> {
        namespace.try_kubectl("get service/allocgate-valkey").ok()?;
        let deployment = namespace.get("deployment/allocgate-valkey");
        let container = deployment["spec"]["template"]["spec"]["containers"][0].clone();
        let mut valkey = Self {
            environment: environment(namespace, &container),
            container,
            port: ReservedPort::default(),
            volume: TempDir::new().unwrap(),
            process: None,
        };
        valkey.restart().await;
        Some(valkey)
    }

    /// Kills it, starts it on the same volume, and waits for its readiness probe.
    pub async fn restart(&mut self) {
        self.process = None;
        let probe = items(&self.container["readinessProbe"]["exec"]["command"]);
        assert!(
            run(&mut self.command(probe), "").is_err(),
            "ready while it is down"
        );
        let line = ["command", "args"].map(|field| items(&self.container[field]));
        let mut server = self.command(&line.concat());
        server.args(["--bind", "127.0.0.1"]);
        self.process = Some(Process::spawn(server));
        let is_ready = async || run(&mut self.command(probe), "").is_ok();
        eventually("Valkey's readiness probe", is_ready).await;
    }

    fn command(&self, line: &[Value]) -> Command {
        let installed = program("valkey-9").canonicalize().unwrap();
        let mut command = Command::new(installed.with_file_name(text(&line[0])));
        command.env_clear().envs(self.environment.clone());
        let port = named(&self.container["ports"], "valkey")["containerPort"].to_string();
        let mount = Path::new(text(&self.container["volumeMounts"][0]["mountPath"]));
        for argument in line[1..].iter().map(text) {
            match argument {
                _ if argument == port => command.arg(self.port.port().to_string()),
                _ if Path::new(argument) == mount => command.arg(self.volume.path()),
                _ => command.arg(expand(argument, &self.environment)),
            };
        }
        command
    }

    pub fn cli(&self, words: &str) -> Command {
        let line = format!("valkey-cli -e -p 6379 {words}");
        self.command(&Vec::from_iter(line.split(' ').map(Value::from)))
    }
}

/// A Redis with a TLS port, whose certificate comes from a CA that no system trusts.
pub struct PrivateRedis {
    pub redis: Redis,
    _tls_port: ReservedPort,
}

impl PrivateRedis {
    /// Also stores its `rediss://` URL and its CA in the namespace, where [`Self::values`] has them.
    pub async fn start(namespace: &Namespace) -> Self {
        let (private, folder) = (Authority::new("private"), TempDir::new().unwrap());
        write_identity(&folder, &private.issue("redis", LOOPBACK));
        let (mut redis, port) = (Redis::stopped(), ReservedPort::default());
        let (files, number) = (folder.path().display(), port.port());
        let tls = format!(
            "--tls-port {number} --tls-auth-clients no \
             --tls-cert-file {files}/tls.crt --tls-key-file {files}/tls.key"
        );
        redis.run(&Vec::from_iter(tls.split(' '))).await;
        let url = redis.url().replace("redis://", "rediss://");
        let url = url.replace(&redis.address().to_string(), &port.address.to_string());

        namespace.kubectl(&format!(
            "create secret generic store --from-literal url={url}"
        ));
        namespace.apply(json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "private-ca"},
            "data": {"ca.crt": private.cert_pem()},
        }));
        Self {
            redis,
            _tls_port: port,
        }
    }

    pub fn values() -> Value {
        json!({
            "idempotency": {"redis": {"existingSecret": "store", "caFile": "/etc/private-ca/ca.crt"}},
            "extraVolumes": [{"name": "private-ca", "configMap": {"name": "private-ca"}}],
            "extraVolumeMounts": [{"name": "private-ca", "mountPath": "/etc/private-ca"}],
        })
    }
}
