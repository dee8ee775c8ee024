//! allocgate as a process. It gets folders and ports, and defaults for everything else.

use std::{
    env, fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Stdio,
};

use super::{
    process::{Port, Process},
    rig::Rig,
};
use crate::{
    error::{Error, Result},
    pki::SECRET_NAME,
};

/// The value of the `game` label that the benchmarks' calls select.
pub const SELECTED_GAME: &str = "arena";

#[derive(Clone)]
pub struct Policy {
    pub namespace: &'static str,
    pub cluster: String,
    pub game: String,
    pub priority: usize,
    pub weight: usize,
    pub endpoint: SocketAddr,
    /// In YAML's flow style, without the braces.
    pub annotations: String,
}

impl Policy {
    pub fn new(cluster: &str, priority: usize, port: &Port) -> Self {
        Self {
            namespace: "default",
            cluster: cluster.into(),
            game: SELECTED_GAME.into(),
            priority,
            weight: 100,
            endpoint: port.address,
            annotations: String::new(),
        }
    }

    /// Each policy is a cluster of its own. The first is alone in the best priority, so
    /// calls go to one cluster, as they do through the other proxies.
    pub fn series(count: usize, port: &Port) -> Vec<Self> {
        let policy = |index: usize| {
            let priority = if index == 0 { 1 } else { 2 + index % 8 };
            Self::new(&format!("cluster-{index}"), priority, port)
        };
        (0..count).map(policy).collect()
    }

    fn yaml(&self, index: usize) -> String {
        let Self {
            namespace,
            cluster,
            game,
            priority,
            weight,
            endpoint,
            annotations,
        } = self;
        format!(
            "---
apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: policy-{index}
  namespace: {namespace}
  annotations: {{{annotations}}}
  labels:
    game: {game}
spec:
  priority: {priority}
  weight: {weight}
  connectionInfo:
    clusterName: {cluster}
    namespace: games
    allocationEndpoints:
      - {endpoint}
    secretName: {SECRET_NAME}
"
        )
    }
}

pub fn policy_file(policies: &[Policy]) -> String {
    let documents = policies.iter().enumerate();
    documents
        .map(|(index, policy)| policy.yaml(index))
        .collect()
}

pub struct Gateway {
    pub process: Process,
    pub port: Port,
    policy_dir: PathBuf,
}

impl Gateway {
    /// On the proxy's core.
    pub async fn start(rig: &Rig, policies: &[Policy]) -> Result<Self> {
        Self::start_with(rig, &rig.gateway, &rig.proxy_cores, policies, &[]).await
    }

    pub async fn start_with(
        rig: &Rig,
        program: &Path,
        cores: &[u32],
        policies: &[Policy],
        flags: &[String],
    ) -> Result<Self> {
        let port = Port::reserve()?;
        let number = port.address.port();
        let policy_dir = rig.dir().join(format!("policies-{number}"));
        replace(&policy_dir, &policy_file(policies))?;
        let mut command = Process::command(program, cores)?;
        command.args(["serve", "--bind-address=127.0.0.1"]);
        if !flags.iter().any(|flag| flag.starts_with("--admin-port")) {
            command.arg("--admin-port=0");
        }
        command.arg(format!("--grpc-port={number}"));
        command.arg(format!("--http-port={number}"));
        command.arg("--policy-dir").arg(&policy_dir).args(flags);
        for folder in ["tls", "client-ca", "secrets"] {
            command.arg(format!("--{folder}-dir"));
            command.arg(rig.pki.dir().join(folder));
        }
        Ok(Self {
            process: Process::start("allocgate", command, rig.dir(), &port).await?,
            port,
            policy_dir,
        })
    }

    /// Swaps the policy file in one step.
    pub fn replace_policies(&self, text: &str) -> Result<()> {
        replace(&self.policy_dir, text)
    }
}

fn replace(dir: &Path, text: &str) -> Result<()> {
    let draft = dir.with_extension("draft");
    fs::create_dir_all(dir)
        .and_then(|()| fs::write(&draft, text))
        .and_then(|()| fs::rename(&draft, dir.join("policies.yaml")))
        .map_err(Error::in_file(dir))
}

/// Builds the release gateway of this workspace, and returns where cargo put it.
pub async fn build() -> Result<PathBuf> {
    let failed = |problem: String| Error::Process {
        name: "cargo build".into(),
        problem: format!("{problem}; name a built gateway with --gateway"),
    };
    let output = tokio::process::Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(["build", "--release", "--bin", "allocgate"])
        .arg("--message-format=json-render-diagnostics")
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| failed(format!("did not start: {error}")))?
        .wait_with_output()
        .await?;
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<serde_json::Value>()
        .map_while(Result::ok)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .filter(|_| output.status.success())
        .ok_or_else(|| failed("failed".into()))
}
