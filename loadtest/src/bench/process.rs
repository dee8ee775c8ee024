//! Child processes and their ports. No child outlives the tool, however the tool ends.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use tokio::net::{TcpSocket, TcpStream};

use crate::error::{Error, Result};

const START_LIMIT: Duration = Duration::from_secs(60);
const LOG_LINES: usize = 10;

/// A loopback port that stays ours. It is bound without listening, so it refuses
/// connections until a child listens on it, and again once that child is killed.
pub struct Port {
    pub address: SocketAddr,
    _held: TcpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        Ok(Self {
            address: socket.local_addr()?,
            _held: socket,
        })
    }
}

/// Killed on drop.
pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
}

impl Process {
    /// A command that runs on these cores. Its environment is empty, because allocgate
    /// reads settings from there. The kernel kills it when the starting thread ends.
    pub fn command(program: impl AsRef<OsStr>, cores: &[u32]) -> Result<Command> {
        let mut command = Command::new(find("setpriv", "util-linux")?);
        command.env_clear().args(["--pdeathsig", "KILL"]);
        command.arg(find("taskset", "util-linux")?);
        command.args(["-c", &core_list(cores)]).arg(program);
        Ok(command)
    }

    /// Returns when the process accepts connections on `port`.
    pub async fn start(name: &str, mut command: Command, dir: &Path, port: &Port) -> Result<Self> {
        let log = dir.join(format!("{}.log", port.address.port()));
        let file = File::create(&log).map_err(Error::in_file(&log))?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?);
        let mut process = Self {
            name: name.into(),
            child: command.stderr(file).spawn()?,
            log,
        };
        let started = Instant::now();
        while TcpStream::connect(port.address).await.is_err() {
            process.check_running()?;
            if started.elapsed() > START_LIMIT {
                return Err(process.failure("did not start listening"));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(process)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn check_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => Err(self.failure(&format!("ended ({status})"))),
            None => Ok(()),
        }
    }

    /// An error that carries the end of the process's log.
    pub fn failure(&self, problem: &str) -> Error {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n");
        Error::Process {
            name: self.name.clone(),
            problem: format!("{problem}\n{tail}"),
        }
    }

    /// SIGKILL: no drain and no GOAWAY.
    pub fn kill(&mut self) {
        // These fail only if the process is already gone.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Debian keeps servers in /usr/sbin, which is not on an ordinary user's PATH.
pub fn find(program: &'static str, package: &'static str) -> Result<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin".into()])
        .map(|dir| dir.join(program))
        .find(|path| path.is_file())
        .ok_or(Error::MissingProgram { program, package })
}

/// Runs a program to its end and returns all that it printed.
pub fn output(program: &Path, args: &[&str]) -> Result<String> {
    let output = Command::new(program).args(args).output();
    let output = output.map_err(Error::in_file(program))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if !output.status.success() {
        return Err(Error::Process {
            name: program.display().to_string(),
            problem: format!("failed ({})\n{text}", output.status),
        });
    }
    Ok(text)
}

pub fn pin_self(cores: &[u32]) -> Result<()> {
    let (cores, pid) = (core_list(cores), std::process::id().to_string());
    output(&find("taskset", "util-linux")?, &["-apc", &cores, &pid]).map(drop)
}

pub fn core_list(cores: &[u32]) -> String {
    let cores: Vec<_> = cores.iter().map(u32::to_string).collect();
    cores.join(",")
}
