//! What the calls on one connection share: who the caller is, and whether it is still welcome.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use allocgate_api::{Failure, Operation};
use allocgate_config::auth::{ClientCertificate, Principal};
use allocgate_core::gateway::Gateway;
use allocgate_net::tls::Peer;
use http::HeaderMap;

use super::{
    Edge, Serves,
    room::{Reservation, Share},
    upkeep::Upkeep,
};

pub struct Session {
    pub edge: Arc<Edge>,
    pub serves: Serves,
    address: SocketAddr,
    pub certificate: Arc<ClientCertificate>,
    /// The connection should end after the calls it has.
    closing: AtomicBool,
    share: Share,
    pub upkeep: Arc<Upkeep>,
}

impl Session {
    pub fn new(
        edge: Arc<Edge>,
        serves: Serves,
        from: SocketAddr,
        peer: Option<Peer>,
        upkeep: Arc<Upkeep>,
    ) -> Arc<Self> {
        Arc::new(Self {
            edge,
            serves,
            // A listener for both families sees IPv4 addresses in IPv6's form.
            address: SocketAddr::new(from.ip().to_canonical(), from.port()),
            certificate: ClientCertificate::new(peer),
            closing: AtomicBool::new(false),
            share: Share::default(),
            upkeep,
        })
    }

    pub fn reservation(&self) -> Reservation<'_> {
        Reservation::new(&self.share, &self.edge.room)
    }

    /// Who a request is from. Its body is for reading only if [`Principal::check`] passes.
    pub async fn identify(
        &self,
        gateway: &Gateway,
        headers: &HeaderMap,
        operation: Option<Operation>,
    ) -> Principal {
        gateway
            .identify(self.address, &self.certificate, headers, operation)
            .await
    }

    /// A caller may ignore GOAWAY, so each call checks this too.
    pub fn check_trust(&self) -> Result<(), Failure> {
        self.certificate.check_trust()
    }

    pub fn begin_closing(&self) {
        self.closing.store(true, Relaxed);
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(Relaxed)
    }
}
