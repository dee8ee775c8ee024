//! Which caller may have which server.

use crate::{
    harness::*,
    issuer::{Key, claims, jwks},
    support::*,
};

const ISSUER: &str = "https://accounts.example.com";

/// Makes a call from the caller of this name.
type Caller<'a> = &'a dyn Fn(&Gateway, &str) -> Call;

fn with_clients(cluster: &LiveCluster, file: &Value) -> GatewayBuilder {
    Gateway::with(&[cluster.policy()])
        .file("clients.yaml", file.to_string())
        .flag("--clients-file=clients.yaml")
        .flag("--optional-mtls")
}

fn bearing(gateway: &Gateway, token: &str) -> Call {
    let call = gateway.call().anonymous();
    call.header("authorization", format!("Bearer {token}"))
}

#[needs(agones)]
#[tokio::test]
async fn a_caller_cannot_find_or_release_anothers_server_by_its_key() {
    let (eu, key) = (LiveCluster::start("keys").await, Key::new("a", "ES256"));
    eu.add_fleet(fleet("arena", 5, json!({}))).await;
    let _reaper = eu.reap(&["--players=ignore", "--grace=1s"]).await;
    let by_certificate =
        |gateway: &Gateway, name: &str| gateway.call().identity(&PKI.callers.issue(name, &[]));
    let by_token = |gateway: &Gateway, name: &str| {
        let mut claims = claims(ISSUER);
        claims["sub"] = name.into();
        bearing(gateway, &key.sign(&claims))
    };
    let cases: [(Value, Caller); 3] = [
        (json!({}), &by_certificate),
        (json!({}), &by_token),
        (json!({"issuer": "cloud"}), &by_token),
    ];
    let mut kept = Vec::new();
    for (conditions, caller) in cases {
        let issuer = json!({
            "name": "cloud", "issuer": ISSUER, "audiences": ["allocgate"], "jwksFile": "keys.json",
        });
        let file = json!({"issuers": [issuer], "clients": [{"name": "all", "match": conditions}]});
        let gateway = with_clients(&eu, &file).file("keys.json", jwks(&[&key]));
        let gateway = gateway.start().await;
        // Each call shows a new certificate or token, as a caller does after a renewal.
        let from = |name| caller(&gateway, name).header("idempotency-key", "match-1");

        let reds = from("red").rest().await;
        for via in Via::BOTH {
            (find(from("blue"), "", via).await).assert_status(404, Code::NotFound);
            (release(from("blue"), "", via).await).assert_status(404, Code::NotFound);
        }
        let blues = from("blue").rest().await;
        assert_ne!(blues.server(), reds.server());

        // A release that had reached red's server would have had it deleted by now too.
        release(from("blue"), "", Via::CurlHttp2).await;
        eu.until_gone(blues.server()).await;
        let found = find(from("red"), "", Via::CurlHttp2).await;
        assert_eq!(found.server(), reds.server());
        kept.push(reds);
        eu.assert_allocated(&kept).await;
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_waiting_call_whose_token_is_removed_gets_no_server() {
    let eu = LiveCluster::start("revoked").await;
    eu.create(fleet("arena", 0, json!({}))).await;
    let [(old, olds), (new, news)] = [static_token("a").await, static_token("a").await];
    let both = json!({"name": "a", "match": [olds["match"], news["match"]]});
    let gateway = with_clients(&eu, &json!({"clients": [both]})).start().await;
    let mut waiting = Vec::new();
    for token in [old, new] {
        let call = bearing(&gateway, &token).header("allocgate-wait", "40s");
        waiting.push(tokio::spawn(call.rest()));
        (gateway.wait_for_metric("allocgate_waiting_calls", "", waiting.len() as f64)).await;
    }

    let only_new = json!({"clients": [news]});
    write(gateway.path("clients.yaml"), only_new.to_string());
    (gateway.wait_for_metric("allocgate_reloads_total", "kind=clients,result=ok", 2.0)).await;
    (eu.patch("fleets", "arena", json!({"spec": {"replicas": 2}}))).await;

    let [removed, kept] = waiting.try_into().unwrap();
    (removed.await.unwrap()).assert_status(401, Code::Unauthenticated);
    let kept = kept.await.unwrap();
    // The exit waits for every attempt, so no later one can take the other server.
    gateway.signal("TERM");
    gateway.exited().await;
    eu.until_ready("arena", 1).await;
    eu.assert_allocated([&kept]).await;
}
