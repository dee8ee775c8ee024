//! Runs outside programs. A missing one fails the test, saying how to install it.

use std::{
    fs::{self, File},
    io::Write,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use socket2::{Domain, Socket, Type};

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap()
}

fn spawn(command: &mut Command) -> Child {
    command.spawn().unwrap_or_else(|error| {
        let program = command.get_program().to_string_lossy();
        let install = match &*program {
            "helm" => "micromamba install -c conda-forge kubernetes-helm",
            "kubectl" => "micromamba install -c conda-forge kubernetes-client",
            "kube-apiserver" => "micromamba install -c conda-forge kubernetes-server",
            "etcd" => "apt-get install etcd-server",
            "prometheus" | "promtool" => "apt-get install prometheus",
            package => &format!("apt-get install {package}"),
        };
        panic!("cannot run {program}: {error}; install it with `{install}`")
    })
}

/// What the program printed, or its complaint.
pub fn run(command: &mut Command, input: &str) -> Result<String, String> {
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = spawn(command.stdin(Stdio::piped()));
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

pub fn curl() -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "--max-time", "60"]);
    curl
}

/// Repeats `attempt` until it succeeds; the limit is for a heavily loaded machine.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + Duration::from_secs(180);
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) => assert!(Instant::now() < deadline, "gave up waiting: {last}"),
        }
        thread::sleep(Duration::from_millis(200));
    }
}

/// A running server, killed on drop. A failing test prints the end of its log.
pub struct Server {
    child: Child,
    log: PathBuf,
}

impl Server {
    pub fn start(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        command.stdin(Stdio::null());
        let child = spawn(command.stdout(file.try_clone().unwrap()).stderr(file));
        Self { child, log }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Like [`eventually`], but fails at once if the server exits.
    #[track_caller]
    pub fn until<T>(&mut self, mut attempt: impl FnMut() -> Result<T, String>) -> T {
        eventually(|| {
            assert_eq!(self.child.try_wait().unwrap(), None, "the server exited");
            attempt()
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(20)..].join("\n");
            eprintln!("--- {}\n{end}", self.log.display());
        }
    }
}

/// A loopback port that stays ours while its server is not running: it is bound but not listening.
pub struct Port {
    pub number: u16,
    _held: Socket,
}

impl Port {
    pub fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        let any = std::net::SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        socket.bind(&any.into()).unwrap();
        socket.set_reuse_address(true).unwrap();
        Self {
            number: socket.local_addr().unwrap().as_socket().unwrap().port(),
            _held: socket,
        }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address())
    }
}
