//! `allocgate agent`, for one live cluster.

use std::{net::SocketAddr, ops::Deref, path::PathBuf};

use tempfile::TempDir;

use super::{LiveCluster, Relay};
use crate::support::*;

/// Derefs to its [`Process`].
pub struct LiveAgent {
    process: Process,
    namespace: &'static str,
    port: ReservedPort,
    admin: String,
    kubeconfig: PathBuf,
    flags: Vec<String>,
    folder: TempDir,
}

impl LiveCluster {
    /// Returns once the agent is ready.
    pub async fn agent(&self, flags: &[&str]) -> LiveAgent {
        self.agent_at(&self.agones.kubernetes.port, flags).await
    }

    /// An agent that reaches the API server only through this relay.
    pub async fn agent_behind(&self, relay: &Relay, flags: &[&str]) -> LiveAgent {
        self.agent_at(&relay.port, flags).await
    }

    async fn agent_at(&self, api: &ReservedPort, flags: &[&str]) -> LiveAgent {
        let (folder, kubernetes) = (TempDir::new().unwrap(), &self.agones.kubernetes);
        write_identity(folder.path().join("certs/tls"), &PKI.allocator);
        write(
            folder.path().join("certs/client-ca/ca.crt"),
            PKI.clusters.cert_pem(),
        );
        let kubeconfig = folder.path().join("kubeconfig");
        write(
            &kubeconfig,
            kubernetes.kubeconfig(api, &kubernetes.admin_token),
        );
        let flags = flags.iter().map(ToString::to_string).collect();
        LiveAgent::start(
            self.name,
            ReservedPort::default(),
            kubeconfig,
            flags,
            folder,
        )
        .await
    }

    /// As [`Self::policy`], with these agents in place of the allocator.
    pub fn policy_for(&self, agents: &[&LiveAgent]) -> Policy {
        let endpoints = Vec::from_iter(agents.iter().map(|agent| agent.address().to_string()));
        self.policy().connection("allocationEndpoints", endpoints)
    }
}

impl LiveAgent {
    async fn start(
        namespace: &'static str,
        port: ReservedPort,
        kubeconfig: PathBuf,
        flags: Vec<String>,
        folder: TempDir,
    ) -> Self {
        let mut command = allocgate(["agent", "--bind-address=127.0.0.1", "--admin-port=0"]);
        command.args([
            "--namespaces",
            namespace,
            "--grpc-port",
            &port.port().to_string(),
        ]);
        command
            .args(&flags)
            .env("KUBECONFIG", &kubeconfig)
            .current_dir(&folder);
        let process = Process::spawn(command);
        let listening = process.wait_for_log("listening").await;
        let agent = Self {
            admin: listening["admin"].as_str().unwrap().into(),
            process,
            namespace,
            port,
            kubeconfig,
            flags,
            folder,
        };
        agent.until_ready(true).await;
        agent
    }

    /// Kills it, and starts another on the same port.
    pub async fn restart(self) -> Self {
        drop(self.process);
        Self::start(
            self.namespace,
            self.port,
            self.kubeconfig,
            self.flags,
            self.folder,
        )
        .await
    }

    pub fn trust(&self, ca_pem: &str) {
        write(self.folder.path().join("certs/client-ca/ca.crt"), ca_pem);
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address
    }

    /// A call for any Ready server, straight to the agent.
    pub fn call(&self) -> Call {
        let address = Some(self.address());
        let call = Call::to(address, address).json(json!({"namespace": self.namespace}));
        call.trust(&PKI.clusters.cert_pem()).identity(&PKI.secret)
    }

    /// The status and body of a page on the admin port.
    pub async fn get(&self, path: &str) -> (u16, String) {
        http_get(&format!("http://{}{path}", self.admin)).await
    }

    /// `series` is written as on the metrics page, with its labels.
    pub async fn metric(&self, series: &str) -> f64 {
        let page = self.get("/metrics").await.1;
        let value = page
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.expect(series).parse().unwrap()
    }

    pub async fn until_ready(&self, is_ready: bool) {
        eventually("the agent's readiness to change", async || {
            (self.get("/ready").await.0 == 200) == is_ready
        })
        .await;
    }
}

impl Deref for LiveAgent {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
