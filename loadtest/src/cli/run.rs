//! `run`: load on a gateway that the user names. There is no default target.

use std::{
    io::{self, Write},
    num::{NonZeroU32, NonZeroU64},
    path::PathBuf,
    pin::pin,
    process::ExitCode,
    time::Duration,
};

use http::{HeaderName, HeaderValue, Uri, uri::Authority};
use rustls::pki_types::ServerName;
use tokio::time::{Instant, interval_at};

use super::{interruption, parse_duration};
use crate::{
    error::{Error, Result},
    generator::{Bound, Call, Generator, Plan, Protocol, Shape, Summary, Target},
    tls,
    wire::CALL_LABEL,
};

const DEFAULT_CALLS: u64 = 100;
const MAX_IN_FLIGHT: usize = 100_000;
const PROGRESS_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct RunArgs {
    /// The gateway: host:port or https://host:port, or http://host:port without TLS
    #[arg(value_parser = parse_address)]
    gateway: Address,
    #[arg(long, value_enum, ignore_case = true, default_value = "grpc")]
    protocol: Protocol,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    /// The gateway's CA, or its own certificate [default: the system's roots]
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    ca: Option<PathBuf>,
    /// The client certificate
    #[arg(long, value_name = "FILE", requires = "key", help_heading = "TLS")]
    cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", requires = "cert", help_heading = "TLS")]
    key: Option<PathBuf>,
    /// The name to verify in the gateway's certificate [default: its host]
    #[arg(long, value_name = "NAME", help_heading = "TLS")]
    server_name: Option<String>,

    /// Stop after this many calls [default: 100, unless --duration is given]
    #[arg(long, help_heading = "Load")]
    calls: Option<NonZeroU64>,
    /// Stop after this long
    #[arg(long, value_parser = parse_duration, help_heading = "Load")]
    duration: Option<Duration>,
    /// Calls a second, with latency counted from when each was due [default: a closed loop]
    #[arg(long, help_heading = "Load")]
    rate: Option<NonZeroU32>,
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..), help_heading = "Load")]
    connections: u16,
    /// Calls in flight on each connection [default: 4, or 100 with --rate]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..), help_heading = "Load")]
    streams: Option<u16>,

    #[arg(long, default_value = "default", help_heading = "Request")]
    namespace: String,
    /// Labels of the game servers to allocate [default: any Ready server]
    #[arg(long, value_name = "K=V,…", value_delimiter = ',', value_parser = parse_label, help_heading = "Request")]
    selector: Vec<(String, String)>,
    /// Labels of the policies to use [default: all in the namespace]
    #[arg(long, value_name = "K=V,…", value_delimiter = ',', value_parser = parse_label, help_heading = "Request")]
    policy_selector: Vec<(String, String)>,
    /// A header for every call, such as 'allocgate-regions: eu'; may be repeated
    #[arg(long, short = 'H', value_parser = parse_header, help_heading = "Request")]
    header: Vec<(HeaderName, HeaderValue)>,
    /// Give each call an idempotency-key of its own
    #[arg(long, help_heading = "Request")]
    idempotency_keys: bool,
    /// The deadline of each call
    #[arg(long, default_value = "10s", value_parser = parse_duration, help_heading = "Request")]
    timeout: Duration,
}

#[derive(Clone)]
struct Address {
    authority: Authority,
    tls: bool,
}

pub async fn run(args: RunArgs) -> Result<ExitCode> {
    let (target, plan, shape) = (args.target()?, args.plan(), args.shape()?);
    warn(&target, plan);
    let mut generator = Generator::connect(&target, &args.call(), shape).await?;
    let summary = watch(&mut generator, plan).await?;
    let mut stdout = io::stdout();
    if args.json {
        serde_json::to_writer_pretty(&stdout, &summary).map_err(io::Error::from)?;
        writeln!(stdout)?;
    } else {
        write!(stdout, "{summary}")?;
    }
    Ok(u8::from(summary.failed > 0).into())
}

fn warn(target: &Target, plan: Plan) {
    let calls = plan.most_calls().map(|calls| format!(" up to {calls}"));
    let time = plan.time_limit().map(|time| format!(" for {time:?}"));
    eprintln!(
        "warning: this allocates{} real game servers through {target}{}, and releases none.\n\
         To list them, in each cluster: kubectl get gameservers -A -l {CALL_LABEL}",
        calls.unwrap_or_default(),
        time.unwrap_or_default(),
    );
}

/// Prints progress until the run ends. One interrupt lets calls in flight finish.
async fn watch(generator: &mut Generator, plan: Plan) -> Result<Summary> {
    let mut interrupted = Box::pin(interruption()?);
    let mut stopping = false;
    let (progress, finished) = generator.start(plan);
    let mut finished = pin!(finished);
    let mut ticks = interval_at(Instant::now() + PROGRESS_EVERY, PROGRESS_EVERY);
    let mut earlier_calls = 0;
    loop {
        tokio::select! {
            summary = &mut finished => return Ok(summary),
            () = &mut interrupted => {
                if stopping {
                    return Ok(progress.summary());
                }
                stopping = true;
                progress.stop();
                interrupted = Box::pin(interruption()?);
                eprintln!("waiting for the calls in flight; interrupt again to leave them");
            }
            _ = ticks.tick() => {
                let now = progress.summary();
                let latency = now.latency_ms.unwrap_or_default();
                eprintln!(
                    "{:>5.0} s  {:>6} calls/s  {} allocated  {} failed  p50 {:.2} ms  p99 {:.2} ms",
                    now.seconds, now.calls - earlier_calls, now.allocated, now.failed,
                    latency.p50, latency.p99,
                );
                earlier_calls = now.calls;
            }
        }
    }
}

impl RunArgs {
    fn target(&self) -> Result<Target> {
        let Address { authority, tls } = self.gateway.clone();
        if !tls {
            if self.ca.is_some() || self.cert.is_some() {
                let problem = "an http:// address has no TLS, so --ca and --cert do not apply";
                return Err(Error::Usage(problem.into()));
            }
            return Ok(Target::new(authority, None));
        }
        let host = authority.host().trim_matches(['[', ']']);
        let name = self.server_name.as_deref().unwrap_or(host);
        let name = ServerName::try_from(name.to_owned())
            .map_err(|_| Error::Usage(format!("{name:?} is not a host name or an IP address")))?;
        let identity = self.cert.as_deref().zip(self.key.as_deref());
        let config = tls::client_config(self.ca.as_deref(), identity)?;
        Ok(Target::new(authority, Some((config, name))))
    }

    fn plan(&self) -> Plan {
        let bound = match (self.calls.map(u64::from), self.duration) {
            (Some(calls), Some(time)) => Bound::Either(calls, time),
            (None, Some(time)) => Bound::Time(time),
            (calls, None) => Bound::Calls(calls.unwrap_or(DEFAULT_CALLS)),
        };
        let rate = self.rate;
        Plan { bound, rate }
    }

    fn shape(&self) -> Result<Shape> {
        // A fixed rate needs spare streams: a real allocation takes up to half a second.
        let default_streams = if self.rate.is_some() { 100 } else { 4 };
        let shape = Shape {
            connections: self.connections.into(),
            streams: self.streams.unwrap_or(default_streams).into(),
        };
        if shape.connections * shape.streams > MAX_IN_FLIGHT {
            let problem = format!("--connections × --streams may be at most {MAX_IN_FLIGHT}");
            return Err(Error::Usage(problem));
        }
        Ok(shape)
    }

    fn call(&self) -> Call {
        Call {
            protocol: self.protocol,
            namespace: self.namespace.clone(),
            selector: self.selector.iter().cloned().collect(),
            policy_selector: self.policy_selector.iter().cloned().collect(),
            headers: self.header.iter().cloned().collect(),
            keyed: self.idempotency_keys,
            timeout: self.timeout,
        }
    }
}

fn parse_address(text: &str) -> Result<Address, &'static str> {
    const EXPECTED: &str = "expected host:port, https://host:port or http://host:port";
    let uri: Uri = text.parse().map_err(|_| EXPECTED)?;
    let (tls, default_port) = match uri.scheme_str() {
        None | Some("https") => (true, 443),
        Some("http") => (false, 80),
        Some(_) => return Err(EXPECTED),
    };
    let authority = uri.authority().ok_or(EXPECTED)?;
    let host = authority.host();
    // A mistyped port must not fall back to the default: that may be production.
    let port = match authority.as_str().strip_prefix(host).ok_or(EXPECTED)? {
        "" => default_port,
        _ => authority.port_u16().ok_or(EXPECTED)?,
    };
    if host.is_empty() || !["", "/", crate::wire::REST_PATH].contains(&uri.path()) {
        return Err(EXPECTED);
    }
    let authority = format!("{host}:{port}").parse().map_err(|_| EXPECTED)?;
    Ok(Address { authority, tls })
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected key=value")?;
    Ok((key.trim().into(), value.trim().into()))
}

fn parse_header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    text.split_once(':')
        .and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)))
        .ok_or("expected 'name: value'")
}
