//! Calls through curl and grpcurl.

use std::{collections::BTreeMap, fs, process::Command};

use serde_json::Value;
use tempfile::TempDir;
use tonic::Code;

use super::{Call, Reply, finish, grpc::ALLOCATE, program, write, write_identity};

/// The program with the call's certificates and headers, in a folder that also
/// holds the request. Both programs read their options' long names alike.
fn prepare(name: &str, call: &Call) -> (Command, TempDir) {
    let folder = TempDir::new().unwrap();
    let mut command = Command::new(program(name));
    // No proxy variable or configuration file of the developer's may interfere.
    command
        .env_clear()
        .env("CURL_HOME", folder.path())
        .current_dir(&folder);
    write(folder.path().join(".curlrc"), "");
    let request = call
        .raw
        .clone()
        .unwrap_or_else(|| call.json.to_string().into());
    write(folder.path().join("request"), request);
    if let Some(ca_pem) = &call.ca_pem {
        write(folder.path().join("ca.crt"), ca_pem);
        command.args(["--cacert", "ca.crt"]);
        if let Some(identity) = &call.identity {
            write_identity(&folder, identity);
            command.args(["--cert", "tls.crt", "--key", "tls.key"]);
        }
    }
    if let Some(timeout) = call.timeout {
        command.args(["--max-time", &timeout.as_secs_f64().to_string()]);
    }
    let header_option = if name == "curl" {
        "--header"
    } else {
        "--rpc-header"
    };
    for (name, value) in &call.headers {
        command.args([header_option, &format!("{name}: {value}")]);
    }
    command.args(&call.arguments);
    (command, folder)
}

pub async fn curl(call: Call, version: &str) -> Reply {
    let (mut command, folder) = prepare("curl", &call);
    let origin = call.origin(call.http_address.expect("REST is off"));
    let path = call.path.as_deref().unwrap_or("/gameserverallocation");
    command.args([
        "-sS",
        version,
        "--data-binary",
        "@request",
        "--dump-header",
        "head",
    ]);
    command.arg(origin + path);
    let output = finish(command).await;
    let head = fs::read_to_string(folder.path().join("head")).unwrap_or_default();
    let status_line = head.lines().rfind(|line| line.starts_with("HTTP/"));
    let Some(status_line) = status_line.filter(|_| output.code == Some(0)) else {
        return Reply::unanswered(&output.stderr);
    };
    assert_eq!(
        status_line.starts_with("HTTP/2"),
        version.contains('2'),
        "{head}"
    );
    let http = status_line.split(' ').nth(1).unwrap().parse().unwrap();
    let json: Value = serde_json::from_str(&output.stdout).unwrap_or_default();
    let code = match json["code"].as_i64() {
        Some(code) => Code::from(code as i32),
        None if http == 200 => Code::Ok,
        None => Code::Unknown,
    };
    let reply = Reply::new(code, json["message"].as_str().unwrap_or_default());
    Reply {
        http: Some(http),
        headers: fields(&head),
        json,
        bytes: output.stdout.into(),
        ..reply
    }
}

/// grpcurl learns the schema by reflection, as it does for a user.
pub async fn grpcurl(call: Call) -> Reply {
    let (mut command, folder) = prepare("grpcurl", &call);
    if call.ca_pem.is_none() {
        command.arg("-plaintext");
    }
    let request = fs::read_to_string(folder.path().join("request")).unwrap();
    command.args(["-v", "-emit-defaults", "-d", &request]);
    command.arg(call.grpc_address.expect("gRPC is off").to_string());
    command.arg(&call.path.as_deref().unwrap_or(ALLOCATE)[1..]);
    let output = finish(command).await;
    // For a status from the server, grpcurl exits with 64 plus its code.
    let code = match output.code {
        Some(0) => Code::Ok,
        Some(exit @ 65..) => Code::from(exit - 64),
        _ => return Reply::unanswered(&output.stderr),
    };
    let section = |title: &str| {
        let rest = output.stdout.split_once(title).map_or("", |(_, rest)| rest);
        rest.split("\n\n").next().unwrap_or_default()
    };
    let mut headers = fields(section("Response headers received:\n"));
    headers.extend(fields(section("Response trailers received:\n")));
    let mut lines = output.stderr.lines();
    let message = lines.find_map(|line| line.strip_prefix("  Message: "));
    Reply {
        headers,
        json: serde_json::from_str(section("Response contents:\n")).unwrap_or_default(),
        bytes: format!("{}{}", output.stdout, output.stderr).into(),
        ..Reply::new(code, message.unwrap_or_default())
    }
}

fn fields(head: &str) -> BTreeMap<String, String> {
    let pairs = head.lines().filter_map(|line| line.split_once(": "));
    pairs
        .map(|(name, value)| (name.to_lowercase(), value.into()))
        .collect()
}
