//! Child processes: found, watched, signalled, and killed when dropped.

use std::{
    ffi::OsStr,
    io::{BufRead, BufReader, Read},
    net::SocketAddr,
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::TcpSocket;

use super::{LIMIT, eventually, eventually_some};

/// The binary under test, with an empty environment: every flag is a variable too.
pub fn allocgate<S: AsRef<OsStr>>(args: impl IntoIterator<Item = S>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allocgate"));
    command.args(args).env_clear();
    command
}

#[derive(Debug)]
pub struct Finished {
    /// `None`: killed by a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end. Dropping the future kills it.
pub async fn finish(mut command: Command) -> Finished {
    command.stdin(Stdio::null());
    let mut command = tokio::process::Command::from(command);
    let output = tokio::time::timeout(LIMIT, command.kill_on_drop(true).output()).await;
    let output = output
        .unwrap_or_else(|_| panic!("{command:?} did not end"))
        .unwrap();
    Finished {
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

/// A token from `allocgate token`, and its entry.
pub async fn static_token(name: &str) -> (String, Value) {
    let made = finish(allocgate(["token", name])).await;
    let file: Value = serde_saphyr::from_str(&made.stderr).unwrap();
    (made.stdout.trim().into(), file["clients"][0].clone())
}

pub fn send_signal(pid: u32, name: &str) {
    let mut kill = Command::new("sh");
    kill.args(["-c", &format!("kill -{name} {pid}")]);
    assert!(kill.status().unwrap().success());
}

/// A running program. A failing test prints what it wrote.
pub struct Process {
    child: Mutex<Child>,
    stdout: Capture,
    stderr: Capture,
}

struct Capture {
    text: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn start(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::new(Mutex::new(String::new()));
        let sink = text.clone();
        let reader = thread::spawn(move || {
            for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
                sink.lock().extend([&*String::from_utf8_lossy(&line), "\n"]);
            }
        });
        Self { text, reader }
    }
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self {
            stdout: Capture::start(child.stdout.take().unwrap()),
            stderr: Capture::start(child.stderr.take().unwrap()),
            child: Mutex::new(child),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    pub fn stdout(&self) -> String {
        self.stdout.text.lock().clone()
    }

    /// Standard error so far.
    pub fn logs(&self) -> String {
        self.stderr.text.lock().clone()
    }

    /// The JSON log lines that contain this text.
    pub fn logged(&self, text: &str) -> Vec<Value> {
        let logs = self.logs();
        let lines = logs.lines().filter(|line| line.contains(text));
        lines
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }

    /// The first JSON log line that contains this text, once there is one.
    pub async fn wait_for_log(&self, text: &str) -> Value {
        eventually_some(&format!("a log line with {text:?}"), async || {
            let ended = self.stderr.reader.is_finished();
            let line = self.logged(text).into_iter().next();
            assert!(
                line.is_some() || !ended,
                "it ended without logging {text:?}"
            );
            line
        })
        .await
    }

    pub fn is_running(&self) -> bool {
        self.child.lock().try_wait().unwrap().is_none()
    }

    /// `name` is as for `kill`: TERM, INT, HUP, KILL, STOP, CONT.
    pub fn signal(&self, name: &str) {
        assert!(
            self.is_running(),
            "it has ended, and its pid may be another's"
        );
        send_signal(self.pid(), name);
    }

    /// Waits for the exit, and for the last of its output.
    pub async fn exited(&self) -> ExitStatus {
        let read = async || self.stdout.reader.is_finished() && self.stderr.reader.is_finished();
        eventually("the output to end", read).await;
        eventually_some("the exit", async || self.child.lock().try_wait().unwrap()).await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        child.kill().ok();
        child.wait().ok();
        if thread::panicking() {
            eprintln!(
                "--- process {} wrote:\n{}{}",
                self.pid(),
                self.stdout(),
                self.logs()
            );
        }
    }
}

/// A loopback port that refuses connections and that no other test is given.
/// A server that sets SO_REUSEADDR can still listen on it, again and again.
pub struct ReservedPort {
    pub address: SocketAddr,
    _holder: Option<TcpSocket>,
}

impl Default for ReservedPort {
    fn default() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self {
            address: socket.local_addr().unwrap(),
            // Elsewhere a holder would keep the server out too.
            _holder: cfg!(target_os = "linux").then_some(socket),
        }
    }
}

impl ReservedPort {
    pub fn port(&self) -> u16 {
        self.address.port()
    }
}
