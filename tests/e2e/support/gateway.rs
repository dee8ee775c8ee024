//! `allocgate serve`, in a temporary folder with the default layout:
//! `certs/{tls,client-ca,secrets/allocator-client}` and `policies/policies.yaml`.

use std::{
    net::SocketAddr,
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::Value;
use tempfile::TempDir;

use super::{
    Call, LIMIT, PKI, Policy, Process, allocgate, eventually, policy_file, write, write_identity,
};

const POLICY_FILE: &str = "policies/policies.yaml";
const DEFAULT_FLAGS: [(&str, &str); 4] = [
    ("--bind-address", "127.0.0.1"),
    ("--grpc-port", "0"),
    ("--http-port", "0"),
    ("--admin-port", "0"),
];

pub struct GatewayBuilder {
    folder: TempDir,
    flags: Vec<String>,
    env: Vec<(String, String)>,
}

impl GatewayBuilder {
    /// One argument, as `--name=value`. It replaces the harness's own of that name.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    pub fn env(mut self, name: &str, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Adds or replaces a file. Flags can name it by this relative path.
    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        write(self.path(path), content);
        self
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(relative)
    }

    /// The command, for a start that should fail: pass it to `finish`.
    pub fn command(&self) -> Command {
        let mut command = allocgate(["serve"]);
        for (name, value) in DEFAULT_FLAGS {
            let variable = name[2..].to_uppercase().replace('-', "_");
            let in_env = self.env.iter().any(|(set, _)| *set == variable);
            if !in_env && !self.flags.iter().any(|flag| flag.starts_with(name)) {
                command.args([name, value]);
            }
        }
        command
            .args(&self.flags)
            .envs(self.env.iter().cloned())
            .current_dir(&self.folder);
        command
    }

    /// Returns once the gateway listens.
    pub async fn start(self) -> Gateway {
        let process = Process::spawn(self.command());
        let line = process.wait_for_log(r#""message":"listening""#).await;
        let address = |name: &str| line[name].as_str()?.parse().ok();
        let mut call = Call::to(address("grpc"), address("http"));
        if self.flags.iter().any(|flag| flag == "--disable-tls") {
            call = call.plaintext();
        }
        Gateway {
            grpc: address("grpc"),
            http: address("http"),
            admin: address("admin"),
            scaling: address("scaling"),
            call,
            process,
            setup: self,
        }
    }
}

/// Derefs to its [`Process`], for logs and signals.
pub struct Gateway {
    pub grpc: Option<SocketAddr>,
    pub http: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
    pub scaling: Option<SocketAddr>,
    call: Call,
    process: Process,
    setup: GatewayBuilder,
}

impl Gateway {
    pub async fn start(policies: &[Policy]) -> Self {
        Self::with(policies).start().await
    }

    pub fn with(policies: &[Policy]) -> GatewayBuilder {
        let builder = GatewayBuilder {
            folder: TempDir::new().unwrap(),
            flags: Vec::new(),
            env: Vec::new(),
        };
        write_identity(builder.path("certs/tls"), &PKI.listener);
        write_identity(builder.path("certs/secrets/allocator-client"), &PKI.secret);
        builder
            .file("certs/client-ca/ca.crt", PKI.callers.cert_pem())
            .file(
                "certs/secrets/allocator-client/ca.crt",
                PKI.clusters.cert_pem(),
            )
            .file(POLICY_FILE, policy_file(policies))
    }

    /// Kills it, and starts another on the same files and flags.
    pub async fn restart(self) -> Self {
        drop(self.process);
        self.setup.start().await
    }

    /// A multi-cluster request for any server, from the trusted matchmaker.
    /// Its gRPC connection is shared with this gateway's other calls.
    pub fn call(&self) -> Call {
        self.call.clone()
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.setup.path(relative)
    }

    /// Replaces the policy file and returns at once.
    pub fn write_policies(&self, policies: &[Policy]) {
        write(self.path(POLICY_FILE), policy_file(policies));
    }

    /// Replaces the policy file with a different one, and waits until that has loaded.
    pub async fn set_policies(&self, policies: &[Policy]) {
        let loads = async || {
            self.metric("allocgate_reloads_total", "kind=policy,result=ok")
                .await
        };
        let before = loads().await;
        self.write_policies(policies);
        eventually("the policies to load", async || loads().await > before).await;
    }

    /// The status and body of a page on the admin port.
    pub async fn get(&self, path: &str) -> (u16, String) {
        http_get(&format!("http://{}{path}", self.admin.unwrap())).await
    }

    pub async fn status(&self) -> Value {
        serde_json::from_str(&self.get("/status").await.1).unwrap()
    }

    /// Returns once health checks have shown that some cluster has an agent.
    pub async fn until_agent_is_noticed(&self) {
        eventually("the gateway to notice the agent", async || {
            (self.status().await.to_string()).contains(r#""has_agent":true"#)
        })
        .await;
    }

    /// The sum of the series that have these labels (`"a=b,c=d"`, or `""`).
    /// Panics if there is none, so that a misspelling cannot pass for zero.
    pub async fn metric(&self, name: &str, labels: &str) -> f64 {
        let sum = self.find_metric(name, labels).await;
        sum.unwrap_or_else(|| panic!("no series {name}{{{labels}}}"))
    }

    pub async fn find_metric(&self, name: &str, labels: &str) -> Option<f64> {
        let pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
        let wanted: Vec<_> = pairs
            .map(|(key, value)| format!(",{key}=\"{value}\""))
            .collect();
        let (_, page) = self.get("/metrics").await;
        let values = page.lines().filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let (found, labels) = series.split_once('{').unwrap_or((series, ""));
            let matches = found == name
                && wanted
                    .iter()
                    .all(|pair| format!(",{labels}").contains(pair));
            matches.then(|| value.parse::<f64>().unwrap())
        });
        values.reduce(|sum, value| sum + value)
    }

    /// Waits until [`Self::metric`] is exactly this value.
    pub async fn wait_for_metric(&self, name: &str, labels: &str, value: f64) {
        let what = format!("{name}{{{labels}}} to be {value}");
        eventually(&what, async || {
            self.find_metric(name, labels).await == Some(value)
        })
        .await;
    }
}

impl Deref for Gateway {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

/// The status and body of a plain HTTP page.
pub async fn http_get(url: &str) -> (u16, String) {
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let response = tokio::time::timeout(LIMIT, client.get(url.parse().unwrap())).await;
    let (head, body) = response.expect(url).expect(url).into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    (head.status.as_u16(), String::from_utf8_lossy(&body).into())
}
