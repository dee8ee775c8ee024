//! Runs the outside programs, and reads the repository's files.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use crate::support::{LIMIT, Process, ms, program};

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap()
}

/// With an empty environment, so that nothing points it at the developer's own cluster.
pub fn command(name: &str) -> Command {
    let mut command = Command::new(program(name));
    command.env_clear();
    command
}

pub fn curl() -> Command {
    let mut curl = command("curl");
    curl.args(["-q", "-sS", "--max-time", "60"]);
    curl
}

/// What the program printed, or its complaint.
pub fn run(command: &mut Command, input: &str) -> Result<String, String> {
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    // A program that fails early does not read its input.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    if output.status.success() {
        Ok(printed)
    } else {
        Err(printed + &String::from_utf8_lossy(&output.stderr))
    }
}

/// Asks a server until it has the answer, slowly enough to leave it the processor.
pub async fn until_served<T>(
    server: &Process,
    what: &str,
    mut ask: impl FnMut() -> Option<T>,
) -> T {
    let started = Instant::now();
    loop {
        assert!(server.is_running(), "it exited before {what} was there");
        if let Some(answer) = ask() {
            return answer;
        }
        // An API server alone needs several seconds of processor time to start.
        assert!(started.elapsed() < 5 * LIMIT, "gave up waiting for {what}");
        tokio::time::sleep(ms(200)).await;
    }
}
