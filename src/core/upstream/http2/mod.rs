//! The real [`Allocator`]: gRPC over HTTP/2 and mTLS.
//!
//! A policy names endpoints, an endpoint resolves to addresses, and an address has links, which are
//! HTTP/2 connections.

mod address;
mod body;
mod endpoint;
mod exchange;
mod health;
mod link;
mod pool;

use std::sync::Arc;

use futures_util::{
    FutureExt,
    future::{BoxFuture, select_ok},
};
use tokio::time::Instant;

use self::{
    address::Address,
    body::{BodyError, read_body},
    endpoint::Endpoint,
};
pub use self::{health::probe, pool::Pool};
use super::{AddressHistory, AddressReport, Allocator, Health, Stream};

/// One policy's endpoints.
struct Endpoints {
    all: Vec<Arc<Endpoint>>,
    /// No stream is opened to these.
    ejected: Vec<Arc<AddressHistory>>,
}

impl Allocator for Endpoints {
    fn endpoints(&self) -> Vec<String> {
        Vec::from_iter(self.all.iter().map(|each| each.dialer.label.clone()))
    }

    fn without(&self, ejected: Vec<Arc<AddressHistory>>) -> Option<Arc<dyn Allocator>> {
        let others = Self {
            all: self.all.clone(),
            ejected,
        };
        // An address without a link may have died, and a call must not wait to find that out.
        let works = |address: &Arc<Address>| {
            let is_usable = !address.is_down() && !address.history.breaker.is_open();
            is_usable && !others.is_ejected(address) && !address.links().is_empty()
        };
        let has_one = (self.all.iter()).any(|each| each.addresses.load().iter().any(works));
        has_one.then(|| Arc::new(others) as _)
    }

    fn health(&self, now: Instant) -> Health {
        let each = self.all.iter().map(|endpoint| endpoint.health(now));
        each.min().unwrap_or(Health::Down)
    }

    fn is_connected(&self) -> bool {
        self.all.iter().any(|endpoint| endpoint.is_connected())
    }

    fn is_agent(&self) -> Option<bool> {
        let each = self.all.iter().filter_map(|endpoint| {
            let addresses = endpoint.addresses.load();
            let up = addresses
                .iter()
                .filter(|address| !address.is_down() && !self.is_ejected(address));
            up.filter_map(|address| *address.is_agent.lock()).min()
        });
        each.min()
    }

    fn report(&self) -> Vec<AddressReport> {
        Vec::from_iter(self.all.iter().flat_map(|endpoint| endpoint.report()))
    }

    fn open_stream(&self, now: Instant) -> Option<Stream> {
        self.stream_on_an_open_link(|address| address.history.breaker.admit(now))
    }

    fn connect(&self) -> BoxFuture<'_, Result<Stream, String>> {
        Box::pin(async {
            let works = |address: &Address| !address.history.breaker.is_open();
            let is_agent = |address: &Address| *address.is_agent.lock() == Some(true);
            // Only an agent can list, and its lookups write nothing.
            let open = self.stream_on_an_open_link(|address| works(address) && is_agent(address));
            match open.or_else(|| self.stream_on_an_open_link(works)) {
                Some(stream) => Ok(stream),
                None => self.race_addresses().await,
            }
        })
    }
}

impl Endpoints {
    fn is_ejected(&self, address: &Address) -> bool {
        (self.ejected.iter()).any(|ejected| Arc::ptr_eq(ejected, &address.history))
    }

    fn has_address(&self, wanted: impl Fn(&Address) -> bool) -> bool {
        (self.all.iter()).any(|each| each.has_address(|it| !self.is_ejected(it) && wanted(it)))
    }

    fn stream_on_an_open_link(&self, admits: impl Fn(&Address) -> bool) -> Option<Stream> {
        self.all.iter().for_each(Endpoint::touch);
        from_a_random_start(&self.all).find_map(|endpoint| {
            from_a_random_start(&endpoint.addresses.load())
                .filter(|address| {
                    !address.is_down() && !self.is_ejected(address) && admits(address)
                })
                .find_map(|address| Some(exchange::stream(address, address.reserve()?)))
        })
    }

    /// Connects to all of the best addresses at once, so that a silent one holds nothing up.
    async fn race_addresses(&self) -> Result<Stream, String> {
        let by_preference: [fn(&Address) -> bool; 2] = [
            |address| !address.is_down() && !address.history.breaker.is_open(),
            |address| !address.is_down(),
        ];
        let wanted = by_preference.into_iter().find(|it| self.has_address(it));
        let wanted =
            |address: &Address| !self.is_ejected(address) && wanted.is_none_or(|it| it(address));
        let to_address = async |address: &Arc<Address>| match address.connect().await {
            Ok(reserved) => Ok(exchange::stream(address, reserved)),
            Err(error) => Err(format!("{}: {error}", address.dialer.label)),
        };
        let to_endpoint = async |endpoint: &Arc<Endpoint>| {
            let addresses = endpoint.resolve().await?;
            let addresses = from_a_random_start(&addresses).filter(|address| wanted(address));
            first_to_connect(addresses.map(&to_address).collect()).await
        };
        first_to_connect(from_a_random_start(&self.all).map(to_endpoint).collect()).await
    }
}

/// Starting at random spreads the load, without a counter that every core would have to share.
fn from_a_random_start<T>(items: &[T]) -> impl Iterator<Item = &T> {
    let start = if items.len() > 1 {
        fastrand::usize(..items.len())
    } else {
        0
    };
    items[start..].iter().chain(&items[..start])
}

async fn first_to_connect(
    tries: Vec<impl Future<Output = Result<Stream, String>> + Send>,
) -> Result<Stream, String> {
    if tries.is_empty() {
        return Err("every address is down".into());
    }
    Ok(select_ok(tries.into_iter().map(FutureExt::boxed)).await?.0)
}
