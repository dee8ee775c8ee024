//! A plain render, given to kubectl and to Argo CD's rules. Only the policy is not a default value.

use futures_util::future::join_all;

use super::installed::{Installed, policy_values, start_controllers, with_autoscaling};
use crate::{
    api_server::Namespace, chart::CHART, harness::*, pod::Caller, programs::in_repository,
    support::*,
};

fn apply(namespace: &Namespace, values: &Value) {
    let objects = namespace.template(&in_repository(CHART), values.clone());
    namespace.apply_with("--validate=strict", objects.list());
}

#[needs(agones, grpcurl, helm, kubernetes, redis_releases)]
#[tokio::test]
async fn a_plain_render_gives_a_key_one_server_and_outlasts_syncs_and_autoscaling() {
    let eu = LiveCluster::start("applied").await;
    let (namespace, _controllers) = (&eu.namespace, start_controllers(&eu));
    eu.add_fleet(fleet("arena", 10, json!({}))).await;
    let values = json!({"policies": policy_values(&eu, namespace)});
    apply(namespace, &values);
    namespace.run_job_and_see_it_go().await;
    let mut release = Installed::start(&eu).await;

    // All three replicas get the key at once, and then each gets it again.
    let keyed = |call: &Call| release.send(call.clone().header("idempotency-key", "match-1"));
    let mut replies = join_all(release.calls.iter().map(keyed)).await;
    for call in &release.calls {
        replies.push(keyed(call).await);
    }
    eu.assert_allocated(&replies).await;
    assert_eq!(eu.allocated().await.len(), 1);

    // The objects are compared whole, so a write that changed no data would show too.
    let secrets =
        || namespace.get("secrets allocgate-ca allocgate-tls allocgate-client allocgate-valkey");
    let (before, old_caller) = (secrets(), Caller::generated(namespace));
    let render = || namespace.template(&in_repository(CHART), values.clone());
    namespace.sync(&render(), &render());
    assert!(secrets() == before, "a sync changed a Secret");
    apply(namespace, &values);
    namespace.run_job_and_see_it_go().await;
    assert!(secrets() == before, "a second apply changed a Secret");

    // A new pod mounts what the syncs have left, while the caller and Valkey have what they had.
    let newcomer = release.start_gateway().await;
    let call = old_caller.call(&newcomer, namespace);
    assert_eq!(keyed(&call).await.server(), replies[0].server());
    let another = release.send(call).await;
    eu.assert_allocated([&replies[0], &another]).await;
    assert_eq!(eu.allocated().await.len(), 2);

    // The second apply finds a number that the autoscaler has set.
    for _ in 0..2 {
        let values = with_autoscaling(values.clone());
        let deploy = move |namespace: &Namespace| apply(namespace, &values);
        release.assert_autoscales_unnoticed(&eu, deploy).await;
        namespace.run_job_and_see_it_go().await;
    }
}
