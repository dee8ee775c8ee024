//! What the policies say of each pool: who may report for it, who may see it, whether it is open.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use allocgate_config::policy::Policy;
use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
use http::HeaderValue;

use super::{Reachable, fleet::Access, kind::Pool};

/// The pools that have a scaling token.
#[derive(Default)]
pub struct Sites {
    pools: BTreeMap<Pool, Site>,
    /// Maps a token's digest to the pools that it may report for.
    tokens: BTreeMap<[u8; 32], Vec<Pool>>,
    /// Every policy's `clusterName`, with or without a token.
    clusters: BTreeSet<String>,
}

#[derive(Default)]
pub struct Site {
    pub region: String,
    /// The namespaces of the policies that lead to this pool. Callers' rights go by these.
    pub namespaces: Arc<Vec<String>>,
    /// The routes to this pool that new matches may take.
    routes: Vec<Arc<dyn Reachable>>,
}

/// The user name and password of a webhook's URL.
pub struct Credentials {
    pub cluster: String,
    pub token: String,
}

/// A cluster that has shown its token.
pub struct Reporter {
    pub cluster: String,
    pub pools: Vec<Pool>,
}

impl Credentials {
    pub fn read(authorization: &HeaderValue) -> Option<Self> {
        let (scheme, encoded) = authorization.to_str().ok()?.split_once(' ')?;
        let decoded = STANDARD_PAD_INDIFFERENT.decode(encoded.trim()).ok()?;
        let (cluster, token) = str::from_utf8(&decoded).ok()?.split_once(':')?;
        (scheme.eq_ignore_ascii_case("basic") && !token.is_empty()).then(|| Self {
            cluster: cluster.into(),
            token: token.into(),
        })
    }
}

impl Sites {
    /// `routes` is parallel to `policies`.
    pub fn new(policies: &[Policy], routes: &[Arc<impl Reachable>]) -> Self {
        let mut sites = Self::default();
        for policy in policies {
            sites.clusters.insert(policy.cluster_name.clone());
            for token in &policy.scaling_tokens {
                let pool = Pool::of(policy);
                sites.tokens.entry(*token).or_default().push(pool.clone());
                sites.pools.entry(pool).or_default();
            }
        }
        for (policy, route) in policies.iter().zip(routes) {
            if let Some(site) = sites.pools.get_mut(&Pool::of(policy)) {
                // A policy without the region annotation has its cluster's name as its region, so
                // prefer another's.
                if site.region.is_empty() || site.region == policy.cluster_name {
                    site.region.clone_from(&policy.region);
                }
                Arc::make_mut(&mut site.namespaces).push(policy.namespace.clone());
                if !policy.drain && policy.weight > 0 {
                    site.routes.push(route.clone());
                }
            }
        }
        sites
    }

    pub fn get(&self, pool: &Pool) -> Option<&Site> {
        self.pools.get(pool)
    }

    pub fn access(&self, pool: &Pool) -> Access {
        match self.get(pool).map_or(&[][..], |site| &site.routes) {
            [] => Access::Drained,
            routes if routes.iter().any(|route| route.is_up()) => Access::Open,
            _ => Access::Down,
        }
    }

    pub fn has_cluster(&self, name: &str) -> bool {
        self.clusters.contains(name)
    }

    /// Only digests are compared, so the time that this takes tells nothing of a token.
    pub fn authenticate(&self, Credentials { cluster, token }: &Credentials) -> Option<Reporter> {
        let pools = self
            .tokens
            .get(digest(&SHA256, token.as_bytes()).as_ref())?;
        let pools = Vec::from_iter(pools.iter().filter(|p| p.cluster == *cluster).cloned());
        (!pools.is_empty()).then(|| Reporter {
            cluster: cluster.clone(),
            pools,
        })
    }
}
