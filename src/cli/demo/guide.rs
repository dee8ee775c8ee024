//! What the demo prints. Each command is one line that a POSIX shell takes as it is.

use std::{
    fmt::{self, Display},
    io::{self, Write},
    net::SocketAddr,
    path::Path,
};

use allocgate_api::{GRPC_PATH, REST_PATH};

use super::matchmaker::{REQUEST, WAIT};

const SEAT: &str = r#"{"gameServerSelectors":[{"gameServerState":"ALLOCATED"},{}],"lists":{"players":{"addValues":["ana"]}}}"#;

pub struct Guide<'a> {
    pub folder: &'a Path,
    pub gateway: SocketAddr,
    pub admin: SocketAddr,
    pub controls: SocketAddr,
    pub answer: &'a serde_json::Value,
}

/// Unlike `println!`, does not panic when the reader has gone.
pub fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

impl Display for Guide<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            gateway,
            admin,
            controls,
            answer,
            ..
        } = self;
        let [ca, cert, key] = ["ca.crt", "tls.crt", "tls.key"]
            .map(|file| shell_word(&self.folder.join("certs/client").join(file)));
        let (folder, method) = (self.folder.display(), &GRPC_PATH[1..]);
        write!(
            out,
            "\
allocgate is running on {gateway}, in front of three simulated clusters, each with its agent:
eu-1 and eu-2 share the calls. us-1, in the cloud, has no servers until those two are full or down.

The first allocation:
{answer}

Allocate another:
  curl --cacert {ca} --cert {cert} --key {key} -H 'allocgate-wait: {WAIT}' -d '{REQUEST}' https://{gateway}{REST_PATH}

  grpcurl -cacert {ca} -cert {cert} -key {key} -H 'allocgate-wait: {WAIT}' -d '{REQUEST}' {gateway} {method}

Put a player into a match that has a free seat, or else into a new one, and ask where that player is:
  curl --cacert {ca} --cert {cert} --key {key} -H 'allocgate-wait: {WAIT}' -d '{SEAT}' https://{gateway}{REST_PATH}

  curl --cacert {ca} --cert {cert} --key {key} 'https://{gateway}/matches?contains=players:ana'

Status page: http://{admin}/

Open it, start a rush of players, and watch us-1 grow from zero and, a minute later, shrink back:
  curl -X POST http://{controls}/traffic/rush

Or roll a new version out under traffic, watch its share grow, and take it back:
  curl -X POST http://{controls}/version/rollout
  curl -X POST http://{controls}/version/rollback

Or start steady traffic, and watch a failover:
  curl -X POST http://{controls}/traffic/start
  curl -X POST http://{controls}/eu-1/kill
  curl -X POST http://{controls}/eu-2/fill
  curl -X POST http://{controls}/eu-1/revive
  curl -X POST http://{controls}/eu-2/revive

Edits to these files take effect when saved:
  {folder}/policies/clusters.yaml
  {folder}/queues.yaml
  {folder}/fleets/eu-1/arena.yaml
  {folder}/fleets/eu-1/autoscaler.yaml

Ctrl-C stops the demo and removes its files."
        )
    }
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
    {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
