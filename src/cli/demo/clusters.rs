//! The demo's three clusters and their files.

use std::{
    fs, io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
    time::Duration,
};

use allocgate_model::ClusterSettings;
use allocgate_simulator::SimulatorSettings;
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use include_dir::{Dir, DirEntry, include_dir};

use crate::cli::{Error, simulate::Simulation};

static POLICIES: Dir = include_dir!("$CARGO_MANIFEST_DIR/policies");
static FLEETS: Dir = include_dir!("$CARGO_MANIFEST_DIR/fleets");

const STARTUP: Duration = Duration::from_secs(2);

/// Each cluster, the endpoint that the example policies give it, and its buffer and maximum.
const CLUSTERS: [(&str, &str, u32, u32); 3] = [
    ("eu-1", "127.0.0.1:9441", 20, 100),
    ("eu-2", "127.0.0.1:9442", 20, 100),
    ("us-1", "127.0.0.1:9443", 0, 500),
];

/// Clusters that have their ports and policies. They start once the gateway has, because
/// their autoscalers need its address.
pub struct Planned {
    ports: Vec<TcpListener>,
    token: String,
}

impl Planned {
    pub fn write_policies(folder: &Path) -> io::Result<Self> {
        let token = format!("{:032x}", fastrand::u128(..));
        let sha256 = hex::encode(digest(&SHA256, token.as_bytes()));
        let annotations =
            format!("  annotations:\n    allocgate.dev/scaling-token-sha256: \"{sha256}\"\n");
        let (mut ports, mut edits) = (Vec::new(), vec![("  annotations:\n", annotations)]);
        for (_, example_endpoint, ..) in CLUSTERS {
            let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            edits.push((example_endpoint, port.local_addr()?.to_string()));
            ports.push(port);
        }
        copy(&POLICIES, &folder.join("policies"), &edits)?;
        Ok(Self { ports, token })
    }

    pub fn start(
        self,
        folder: &Path,
        webhook: SocketAddr,
    ) -> Result<Vec<(&'static str, Simulation)>, Error> {
        let ca = BASE64_STANDARD.encode(fs::read(folder.join("certs/client/ca.crt"))?);
        let (token, mut clusters) = (self.token, Vec::new());
        for ((name, _, buffer, max), port) in CLUSTERS.into_iter().zip(self.ports) {
            let fleets = folder.join("fleets").join(name);
            copy(
                &FLEETS,
                &fleets,
                &[("replicas: 200", format!("replicas: {buffer}"))],
            )?;
            let next = fs::read_to_string(fleets.join("arena.yaml"))?
                .replacen("name: arena", "name: arena-next", 1)
                .replace(&format!("replicas: {buffer}"), "replicas: 0")
                .replace("1.0", "1.1");
            fs::write(fleets.join("arena-next.yaml"), next)?;
            let autoscalers = [("arena", buffer), ("arena-next", 0)].map(|(fleet, buffer)| {
                let query = format!("max={max}&buffer={buffer}&startup={STARTUP:?}");
                let url = format!("https://{name}:{token}@{webhook}/autoscale?{query}");
                autoscaler(fleet, &url, &ca)
            });
            fs::write(fleets.join("autoscaler.yaml"), autoscalers.join("---\n"))?;
            let settings = SimulatorSettings {
                agent: true,
                cluster: ClusterSettings {
                    name: name.into(),
                    startup_delay: STARTUP,
                    match_length: Some(Duration::from_secs(30)),
                    orphan_grace: Some(Duration::from_secs(5)),
                    ..ClusterSettings::default()
                },
                ..SimulatorSettings::default()
            };
            let [tls, client_ca] =
                ["tls", "client-ca"].map(|each| folder.join("certs/cluster").join(each));
            clusters.push((
                name,
                Simulation::start(port, settings, &fleets, &tls, &client_ca)?,
            ));
        }
        Ok(clusters)
    }
}

fn autoscaler(fleet: &str, url: &str, ca: &str) -> String {
    format!(
        "\
# Every second, the cluster asks the gateway how many servers its fleet should have.
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata:
  name: {fleet}
  namespace: games
spec:
  fleetName: {fleet}
  sync:
    type: FixedInterval
    fixedInterval:
      seconds: 1
  policy:
    type: Webhook
    webhook:
      url: {url}
      caBundle: {ca}
"
    )
}

/// Writes embedded files out, with each `(old, new)` text replaced.
fn copy(from: &Dir, to: &Path, replacements: &[(&str, String)]) -> io::Result<()> {
    fs::create_dir_all(to.join(from.path()))?;
    from.entries().iter().try_for_each(|entry| match entry {
        DirEntry::Dir(folder) => copy(folder, to, replacements),
        DirEntry::File(file) => {
            let text = String::from_utf8_lossy(file.contents()).into_owned();
            let text = replacements
                .iter()
                .fold(text, |text, (old, new)| text.replace(old, new));
            fs::write(to.join(file.path()), text)
        }
    })
}
