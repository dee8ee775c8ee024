//! The benchmarks' processes. These tests assert no speed.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use needs::child_needs;
use serde_json::Value;
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_allocgate-loadtest");

fn command(arguments: &str, gateway: &Path, scratch: &TempDir) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(arguments.split(' '));
    command.arg("--gateway").arg(gateway);
    command.env("TMPDIR", scratch.path());
    command
}

fn wait_until(holds: impl Fn() -> bool, failure: &str) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60), "{failure}");
        sleep(Duration::from_millis(10));
    }
}

/// A failed call voids its part, and makes the tool exit with 1.
#[child_needs(haproxy, nginx, redis, util_linux)]
#[test]
fn the_peers_and_a_baseline_relay_every_call_and_leave_no_files() {
    let gateway = Path::new(PROGRAM).with_file_name("allocgate");
    assert!(
        gateway.exists(),
        "run this test with --workspace, which builds the gateway"
    );
    let scratch = TempDir::new().unwrap();
    let mut command = command(
        "compare --only cpu --duration 100ms --rounds 1",
        &gateway,
        &scratch,
    );
    let output = command.arg("--baseline").arg(&gateway).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    for expected in [
        "| HAProxy",
        "| nginx",
        "per gRPC call, beside",
        "key in memory, beside",
        "key in Redis, beside",
    ] {
        assert!(report.contains(expected), "{report}");
    }
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
}

#[child_needs(util_linux)]
#[test]
fn the_gateway_dies_when_the_tool_is_killed() {
    let scratch = TempDir::new().unwrap();
    let gateway = scratch.path().join("gateway");
    let script = "#!/bin/sh\n[ \"$1\" = serve ] || exit 0\necho $$ > \"$0.pid\"\nexec sleep 120\n";
    fs::write(&gateway, script).unwrap();
    fs::set_permissions(&gateway, fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = command("compare --only threads", &gateway, &scratch);
    let mut tool = command.stdout(Stdio::null()).spawn().unwrap();
    let running = || {
        let pid = fs::read_to_string(gateway.with_extension("pid")).unwrap_or_default();
        let stat = fs::read_to_string(format!("/proc/{}/stat", pid.trim()));
        stat.is_ok_and(|stat| stat.contains("(sleep) ") && !stat.contains("(sleep) Z"))
    };
    wait_until(running, "the gateway never started");
    tool.kill().unwrap();
    tool.wait().unwrap();
    wait_until(|| !running(), "the gateway lives on");
}

#[child_needs(util_linux)]
#[test]
fn a_gateway_that_does_not_start_is_an_error_with_its_log_and_no_figure() {
    let scratch = TempDir::new().unwrap();
    let path = scratch.path().join("report.json");
    // The tool stands in for the gateway: it has a `--version` and no `serve`.
    let mut command = command("compare --only threads", Path::new(PROGRAM), &scratch);
    let output = command.arg("--json").arg(&path).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let report: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let section = &report["sections"][0];
    let error = section["error"].as_str().unwrap();
    assert!(error.contains("'serve'"), "{error}");
    assert_eq!(section["table"], Value::Array(Vec::new()));
}
