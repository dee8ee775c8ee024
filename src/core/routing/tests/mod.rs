mod memory;
mod ordering;

use std::sync::Arc;

use allocgate_config::policy::Policy;

use super::{Placement, Plan};

fn policy(cluster: &str, priority: u32, weight: u32) -> Policy {
    Policy {
        cluster_name: cluster.into(),
        region: cluster.into(),
        priority,
        weight,
        ..Default::default()
    }
}

fn plan(policies: &[Policy], placement: &Placement) -> Arc<Plan> {
    Arc::new(Plan::new(
        policies,
        &Vec::from_iter(0..policies.len()),
        placement,
        false,
    ))
}
