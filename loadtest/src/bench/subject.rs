//! What stands between the generator and the backend, and one measured run through it.
//!
//! Every round gets fresh processes, so nothing carries over from the round before it.

use std::{path::PathBuf, time::Duration};

use super::{
    feature::Feature,
    gateway::{Gateway, Policy},
    peers::Peer,
    process::{Port, Process},
    procfs::{self, Cpu},
    redis::Redis,
    rig::{self, Backend, Rig, flawless},
};
use crate::{
    backend::Behavior,
    error::Result,
    generator::{Bound, Call, Generator, Plan, Protocol, Shape, Summary, Target},
};

const WARM_UP: Duration = Duration::from_millis(400);

#[derive(Clone)]
pub struct Subject {
    pub name: String,
    pub protocol: Protocol,
    pub proxy: Proxy,
    /// Whether callers need a certificate.
    pub mtls: bool,
    pub feature: Option<Feature>,
}

#[derive(Clone)]
pub enum Proxy {
    /// The generator calls the backend itself.
    None,
    Peer(Peer),
    Allocgate {
        program: PathBuf,
        cores: Vec<u32>,
        policies: usize,
        /// How many of the policies the calls' selector matches.
        selected: usize,
    },
}

pub struct Running {
    name: String,
    call: Call,
    pub target: Target,
    proxy: Option<(Process, Port)>,
    pub backend: Backend,
    pub redis: Option<Redis>,
}

pub struct Measured {
    pub summary: Summary,
    pub usage: Usage,
}

/// The proxy's CPU for some calls, and how long their load lasted.
#[derive(Default)]
pub struct Usage {
    pub calls: u64,
    pub seconds: f64,
    pub cpu: Cpu,
}

impl Subject {
    /// With three policies, on the proxy's core.
    pub fn allocgate(rig: &Rig, protocol: Protocol) -> Self {
        let name = match protocol {
            Protocol::Grpc => "allocgate gRPC",
            Protocol::Rest => "allocgate REST",
            Protocol::RestHttp1 => "allocgate REST, HTTP/1.1",
        };
        let proxy = Proxy::Allocgate {
            program: rig.gateway.clone(),
            cores: rig.proxy_cores.clone(),
            policies: 3,
            selected: 3,
        };
        Self {
            protocol,
            ..Self::grpc(name, proxy)
        }
    }

    pub fn peer(peer: Peer) -> Self {
        Self::grpc(peer.name(), Proxy::Peer(peer))
    }

    pub fn grpc(name: &str, proxy: Proxy) -> Self {
        Self {
            name: name.into(),
            protocol: Protocol::Grpc,
            proxy,
            mtls: true,
            feature: None,
        }
    }

    /// allocgate, HAProxy and nginx.
    pub fn grpc_proxies(rig: &Rig) -> Vec<Self> {
        let mut subjects = vec![Self::allocgate(rig, Protocol::Grpc)];
        subjects.extend(Peer::ALL.map(Self::peer));
        subjects
    }

    pub async fn start(&self, rig: &Rig) -> Result<Running> {
        self.start_over(rig, Behavior::default()).await
    }

    pub async fn start_over(&self, rig: &Rig, behavior: Behavior) -> Result<Running> {
        let backend = rig.backend(behavior).await?;
        let (mut call, mut redis) = (rig::call(self.protocol), None);
        let proxy = match &self.proxy {
            Proxy::None => None,
            Proxy::Peer(peer) => Some(peer.start(rig, &backend.port, self.mtls).await?),
            Proxy::Allocgate {
                program,
                cores,
                policies,
                selected,
            } => {
                let mut policies = Policy::series(*policies, &backend.port);
                for (index, policy) in policies.iter_mut().enumerate().skip(*selected) {
                    policy.game = format!("other-{index}");
                }
                let mut flags = vec![format!("--disable-mtls={}", !self.mtls)];
                if let Some(feature) = self.feature {
                    redis = feature.prepare(rig, &mut call, &mut flags).await?;
                }
                let gateway = Gateway::start_with(rig, program, cores, &policies, &flags).await?;
                Some((gateway.process, gateway.port))
            }
        };
        Ok(Running {
            name: self.name.clone(),
            call,
            redis,
            target: rig.target(proxy.as_ref().map_or(&backend.port, |(_, port)| port)),
            proxy,
            backend,
        })
    }
}

impl Running {
    /// The proxy, or the backend where there is none.
    pub fn pid(&self) -> u32 {
        let proxy = self.proxy.as_ref().map(|(process, _)| process);
        proxy.unwrap_or(&self.backend.process).pid()
    }

    pub async fn connect(&self, shape: Shape) -> Result<Generator> {
        Generator::connect(&self.target, &self.call, shape).await
    }

    /// Connections that have carried load, so that pools, tables and heaps have grown.
    pub async fn warmed_up(&self, shape: Shape) -> Result<Generator> {
        let mut generator = self.connect(shape).await?;
        let plan = Plan::closed_loop(Bound::Time(WARM_UP));
        self.measure(&mut generator, plan).await?;
        Ok(generator)
    }

    pub async fn measure(&self, generator: &mut Generator, plan: Plan) -> Result<Measured> {
        let before = procfs::cpu(self.pid())?;
        let summary = flawless(&self.name, generator.run(plan).await)?;
        let usage = Usage {
            calls: summary.calls,
            seconds: summary.seconds,
            cpu: procfs::cpu(self.pid())? - before,
        };
        Ok(Measured { summary, usage })
    }
}

impl Usage {
    pub fn calls_per_second(&self) -> f64 {
        self.calls as f64 / self.seconds
    }

    pub fn microseconds_per_call(&self) -> f64 {
        self.cpu.total() * 1e6 / self.calls as f64
    }

    /// Of one core.
    pub fn busy_percent(&self) -> f64 {
        100.0 * self.cpu.total() / self.seconds
    }
}
