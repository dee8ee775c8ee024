mod clients;
mod messages;
mod properties;
mod shapes;

use super::{Policy, Reading, combine, read_file};

const POLICY: &str = r#"apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: eu-1
  namespace: prod
  labels:
    cloud: metal
  annotations:
    allocgate.dev/region: eu
spec:
  priority: 1
  weight: 100
  connectionInfo:
    clusterName: eu-1
    namespace: games
    allocationEndpoints: ["eu-1.example.com"]
    secretName: allocator-client
"#;

fn edited(from: &str, to: &str) -> String {
    assert!(POLICY.contains(from), "{from}");
    POLICY.replacen(from, to, 1)
}

fn read(bytes: impl AsRef<[u8]>) -> Reading {
    combine([&read_file("p.yaml", bytes.as_ref())])
}

/// The policies of a valid file, without their origins.
#[track_caller]
fn policies(bytes: impl AsRef<[u8]>) -> Vec<Policy> {
    let reading = read(bytes);
    assert_eq!(reading.findings.errors.to_vec(), [""; 0]);
    reading
        .policies
        .into_iter()
        .map(|policy| Policy {
            origin: String::new(),
            ..policy
        })
        .collect()
}

#[track_caller]
fn assert_one_line(lines: &super::Lines, start: &str, part: &str) {
    let lines = lines.to_vec();
    assert!(
        lines.len() == 1 && lines[0].starts_with(start) && lines[0].contains(part),
        "wanted {start:?} with {part:?}, got {lines:#?}"
    );
}
