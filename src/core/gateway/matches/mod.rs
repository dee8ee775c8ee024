//! Lists the running matches of every cluster that a namespace's policies lead to.

mod query;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use allocgate_api::{Failure, Server, clip, v1};
use allocgate_config::{auth::Principal, policy::is_namespace};
use futures_util::{StreamExt, future::try_join_all, stream};
use http::HeaderMap;
use tokio::time::{Instant, timeout_at};

use self::query::{Cursor, Query};
use super::{Gateway, options::Options};
use crate::upstream::{Listed, Route};

/// These two bound the memory of all lists together, because an agent answers with about 1 MiB
/// at most.
pub const MAX_LISTS: usize = 8;
const CLUSTERS_AT_ONCE: usize = 8;
/// A page ends early once it is this large, which keeps it within what gRPC clients accept.
const PAGE_BYTES: usize = 2 << 20;
const CLUSTER_TIME: Duration = Duration::from_secs(5);

/// One page.
#[derive(Default)]
pub struct Matches {
    /// Each with its cluster's name.
    pub servers: Vec<(String, Server)>,
    pub unanswered: Vec<v1::list_response::Unanswered>,
    /// Where the next page begins. It is empty on the last.
    pub next: String,
}

/// By a cluster's name and the namespace there: a route for each set of endpoints.
type Places = BTreeMap<(String, String), Vec<Arc<Route>>>;

impl Gateway {
    /// The future may be dropped at any point.
    pub async fn list(
        &self,
        request: v1::ListRequest,
        principal: &Principal,
        headers: &HeaderMap,
    ) -> Result<Matches, Failure> {
        let deadline = Options::parse(headers, Instant::now(), self, false)?.deadline;
        let query = Query::read(request)?;
        let _permit = self.admission.admit_to(principal, Some(&query.namespace))?;
        let places = self.places_for(&query)?;
        let turn = timeout_at(deadline, self.lists.acquire()).await;
        let _turn = turn.map_err(|_| Failure::busy("too many lists are running"))?;
        let page = page(&query, places, deadline).await;
        self.admission.recheck(principal, Some(&query.namespace))?;
        Ok(page)
    }

    /// Drained clusters are among them, and those of weight 0.
    fn places_for(&self, query: &Query) -> Result<Places, Failure> {
        let (snapshot, namespace) = (self.snapshot(), &query.namespace);
        let local = snapshot.local_route().filter(|_| is_namespace(namespace));
        // A policy without endpoints means the local allocator, and is skipped where there is none.
        let policies = snapshot.policies.select(namespace, &[]).into_iter();
        let policies = policies
            .filter(|at| local.is_some() || !snapshot.policies.all()[*at].endpoints.is_empty());
        let mut routes = Vec::from_iter(policies.map(|at| snapshot.routes[at].clone()));
        if let Some(local) = local.map(|route| route.in_namespace(namespace)) {
            let is_same = |route: &Arc<Route>| {
                route.place.namespace == *namespace
                    && route.place.endpoints == local.place.endpoints
            };
            if !routes.iter().any(is_same) {
                routes.push(local);
            }
        }

        let mut places = Places::new();
        routes.retain(|route| {
            query
                .cluster
                .as_ref()
                .is_none_or(|name| *name == route.place.cluster)
        });
        // Of the routes that share an endpoint, only the first is asked.
        routes.sort_by_key(|route| (route.unusable().is_some(), !route.is_agent()));
        for route in routes {
            let place = (route.place.cluster.clone(), route.place.namespace.clone());
            let known = places.entry(place).or_default();
            let is_covered = |other: &Arc<Route>| {
                route.unusable().is_some() || other.place.shares_an_endpoint(&route.place)
            };
            if !known.iter().any(is_covered) {
                known.push(route);
            }
        }
        if places.is_empty() {
            let named = query
                .cluster
                .as_ref()
                .map(|name| format!(" with the clusterName {:?}", clip(name, 63)));
            return Err(Failure::NoCluster(format!(
                "namespace {:?} has no policy{}",
                clip(namespace, 63),
                named.unwrap_or_default()
            )));
        }
        Ok(places.split_off(&(query.from.cluster.clone(), query.from.namespace.clone())))
    }
}

async fn page(query: &Query, places: Places, deadline: Instant) -> Matches {
    let asked = stream::iter(places).map(|((cluster, namespace), routes)| {
        let is_resumed = (&cluster, &namespace) == (&query.from.cluster, &query.from.namespace);
        let after = if is_resumed {
            query.from.after.clone()
        } else {
            String::new()
        };
        let at = Cursor {
            cluster,
            namespace,
            after,
        };
        async move {
            let listed = timeout_at(
                deadline.min(Instant::now() + CLUSTER_TIME),
                ask(query, &at, &routes),
            )
            .await;
            (
                at,
                listed.unwrap_or_else(|_| Err("no answer in time".into())),
            )
        }
    });
    let mut answers = asked.buffered(CLUSTERS_AT_ONCE);
    let (mut page, mut bytes) = (Matches::default(), 0);
    while let Some((mut at, listed)) = answers.next().await {
        let has_begun = !page.servers.is_empty() || !page.unanswered.is_empty();
        let listed = match listed {
            Ok(listed) => listed,
            // The cluster may not have had its time, so it is left for the next page.
            Err(_) if has_begun && Instant::now() >= deadline => return page.ending_at(&at),
            Err(reason) => {
                let cluster = at.cluster;
                page.unanswered
                    .push(v1::list_response::Unanswered { cluster, reason });
                continue;
            }
        };
        for server in listed.servers {
            if page.servers.len() == query.limit || bytes >= PAGE_BYTES {
                return page.ending_at(&at);
            }
            bytes += server.message().len();
            at.after = server.name().into();
            page.servers.push((at.cluster.clone(), server));
        }
        if listed.has_more {
            return page.ending_at(&at);
        }
    }
    page
}

/// Policies with one name usually lead to one cluster, but need not. So each set of endpoints is
/// asked, and the answers are merged.
async fn ask(query: &Query, at: &Cursor, routes: &[Arc<Route>]) -> Result<Listed, String> {
    let request = v1::ServersRequest {
        namespace: at.namespace.clone(),
        selector: Some(query.selector.clone()),
        after: at.after.clone(),
        limit: query.limit as u32,
    };
    let answers = try_join_all(routes.iter().map(|route| route.list(&request))).await?;
    // Beyond the end of an answer that was cut short, the merged list would have gaps.
    let cut_short = answers.iter().filter(|listed| listed.has_more);
    let last = cut_short
        .filter_map(|listed| Some(listed.servers.last()?.name().to_owned()))
        .min();
    let mut servers = Vec::from_iter(answers.into_iter().flat_map(|listed| listed.servers));
    servers.retain(|server| last.as_deref().is_none_or(|last| server.name() <= last));
    servers.sort_by(|a, b| a.name().cmp(b.name()));
    servers.dedup_by(|a, b| a.name() == b.name());
    Ok(Listed {
        servers,
        has_more: last.is_some(),
    })
}

impl Matches {
    fn ending_at(self, cursor: &Cursor) -> Self {
        Self {
            next: cursor.to_text(),
            ..self
        }
    }
}
