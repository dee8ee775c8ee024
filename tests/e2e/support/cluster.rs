//! A simulated cluster with a name and certificates. It derefs to [`Simulator`],
//! which has the faults and the record of what happened.

use std::{net::TcpListener, ops::Deref, sync::Arc};

use allocgate_net::tls::{Identity, ServerTls, Trust};
use allocgate_simulator::Simulator;
use tokio::sync::watch;

use super::{Call, Fleet, Issued, PKI, Policy, SimulatorSettings};

pub struct Cluster {
    pub name: String,
    simulator: Simulator,
    tls: watch::Sender<Arc<ServerTls>>,
}

impl Cluster {
    /// One fleet, named as the cluster, of this many Ready servers in the
    /// default namespace. A server's name starts with its fleet's.
    pub fn start(name: &str, servers: usize) -> Self {
        Self::start_with(name, servers, |_| {})
    }

    pub fn start_with(
        name: &str,
        servers: usize,
        edit: impl FnOnce(&mut SimulatorSettings),
    ) -> Self {
        let mut settings = SimulatorSettings {
            fleets: vec![Fleet::new(name, servers)],
            record: true,
            ..SimulatorSettings::default()
        };
        settings.cluster.name = name.into();
        edit(&mut settings);
        let port = TcpListener::bind("127.0.0.1:0").unwrap();
        let tls = watch::Sender::new(server_tls(&PKI.allocator, &PKI.clusters.cert_pem()));
        Self {
            name: name.into(),
            simulator: Simulator::start(port, settings, tls.subscribe()).unwrap(),
            tls,
        }
    }

    /// `host:port`.
    pub fn endpoint(&self) -> String {
        self.address().to_string()
    }

    pub fn policy(&self) -> Policy {
        Policy::new(&self.name, &[&self.endpoint()])
    }

    /// What new connections are shown, and whom they may come from.
    pub fn set_tls(&self, identity: &Issued, client_ca_pem: &str) {
        self.tls.send_replace(server_tls(identity, client_ca_pem));
    }

    /// A call straight to the cluster, past any gateway.
    pub fn call(&self) -> Call {
        let address = Some(self.address());
        let call = Call::to(address, address).json(serde_json::json!({"namespace": "default"}));
        call.trust(&PKI.clusters.cert_pem()).identity(&PKI.secret)
    }
}

impl Deref for Cluster {
    type Target = Simulator;

    fn deref(&self) -> &Simulator {
        &self.simulator
    }
}

fn server_tls(identity: &Issued, client_ca_pem: &str) -> Arc<ServerTls> {
    let identity = Identity::from_pem(identity.cert_pem.as_bytes(), identity.key_pem.as_bytes());
    let mut callers = Trust::default();
    callers.add_pem("ca.crt", client_ca_pem.as_bytes()).unwrap();
    Arc::new(ServerTls::new(&identity.unwrap(), Some(Arc::new(callers))))
}
