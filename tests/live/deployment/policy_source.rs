//! A release by Helm that reads Agones's own GameServerAllocationPolicy objects, under the chart's role.

use super::installed::{Installed, play_match, start_controllers, with_autoscaling};
use crate::{
    api_server::Namespace,
    harness::*,
    pod::cluster_secret,
    programs::{curl, run},
    support::*,
};

/// Calls each replica until it gives such a reply. Any server on the way must be a real one.
async fn until_all(
    release: &Installed<'_>,
    clusters: [&LiveCluster; 2],
    what: &str,
    holds: impl Fn(&Reply) -> bool,
) {
    for call in &release.calls {
        eventually(what, async || {
            let reply = release.send(call.clone()).await;
            if reply.is_allocated() {
                let cluster = clusters.iter().find(|it| it.name == reply.cluster());
                play_match(cluster.unwrap(), &reply).await;
            }
            holds(&reply)
        })
        .await;
    }
}

fn is_from(cluster: &LiveCluster) -> impl Fn(&Reply) -> bool {
    |reply| reply.is_allocated() && reply.cluster() == cluster.name
}

#[needs(agones, grpcurl, helm, kubernetes, redis_releases)]
#[tokio::test]
async fn a_release_follows_policies_and_their_secret_and_outlasts_autoscaling() {
    let eu = LiveCluster::start("watched-eu").await;
    let us = LiveCluster::start("watched-us").await;
    let (namespace, _controllers) = (&eu.namespace, start_controllers(&eu));
    let both = [&eu, &us];
    for cluster in both {
        cluster.add_fleet(fleet("arena", 10, json!({}))).await;
    }
    let store = |policy: Policy| {
        namespace.apply_with("--validate=strict", policy.namespace(eu.name).0);
    };
    namespace.apply(cluster_secret("allocator-client", &PKI.secret));
    store(eu.policy().priority(2));
    store(us.policy().priority(3));
    let values = json!({"policies": {"source": "kubernetes", "secretNames": ["allocator-client"]}});
    namespace.install(values.clone());
    let mut release = Installed::start(&eu).await;
    until_all(&release, both, "the first policy", is_from(&eu)).await;

    store(us.policy().priority(1));
    until_all(&release, both, "the edit", is_from(&us)).await;

    // Agones refuses a certificate from another CA, which shows that the old one is out of use.
    let stranger = Authority::new("stranger").issue("allocgate", &[]);
    namespace.apply(cluster_secret("allocator-client", &stranger));
    let is_refused = |reply: &Reply| reply.code == Code::Unavailable;
    until_all(&release, both, "a refusal", is_refused).await;
    let renewed = PKI.clusters.issue("allocgate", &[]);
    namespace.apply(cluster_secret("allocator-client", &renewed));
    until_all(&release, both, "the new certificate", is_from(&us)).await;

    // The second upgrade finds a number that the autoscaler has set.
    for _ in 0..2 {
        let values = with_autoscaling(values.clone());
        let deploy = move |namespace: &Namespace| drop(namespace.install(values));
        release.assert_autoscales_unnoticed(&us, deploy).await;
    }

    // Agones would accept this Secret's certificate, if the gateway could read it.
    namespace.apply(cluster_secret("unrelated", &PKI.secret));
    store(
        us.policy()
            .priority(1)
            .connection("secretName", "unrelated"),
    );
    for gateway in &release.gateways {
        let line = gateway
            .wait_for_log("grant list and watch")
            .await
            .to_string();
        assert!(line.contains("watched-eu/unrelated"), "{line}");
    }
    until_all(&release, both, "the policy to be left out", is_from(&eu)).await;

    let kubernetes = &namespace.kubernetes;
    let read_secrets = |ending: &str| {
        let (address, name) = (kubernetes.port.address, namespace.name);
        let mut curl = curl();
        curl.args(["--fail", "--oauth2-bearer", &release.token(), "--cacert"]);
        curl.arg(kubernetes.certificate());
        curl.arg(format!(
            "https://{address}/api/v1/namespaces/{name}/secrets{ending}"
        ));
        run(&mut curl, "")
    };
    read_secrets("?fieldSelector=metadata.name=allocator-client").unwrap();
    for ending in [
        "",
        "/unrelated",
        "?fieldSelector=metadata.name=unrelated",
        "?fieldSelector=metadata.name=allocgate-ca",
        "?watch=true",
    ] {
        let is_forbidden = read_secrets(ending).is_err_and(|refusal| refusal.contains("403"));
        assert!(is_forbidden, "secrets{ending}");
    }
}
