//! Callers with bearer tokens. Real service-account tokens are in `tests/deploy`.

mod balancer;
mod fetching;
mod issuer;
mod listed;
mod proxy;
mod published;
mod revoked;
mod scopes;
mod signed;

use issuer::{Key, Provider, claims, jwks, now};

use crate::support::*;

const ISSUER: &str = "https://accounts.example.com";
const KEY: &str = "idempotency-key";

/// `clients.yaml` is in a folder of its own, so that a path in it cannot pass for the process's.
fn setup(cluster: &Cluster, file: &Value) -> GatewayBuilder {
    Gateway::with(&[cluster.policy(), cluster.policy().namespace("prod")])
        .file("auth/clients.yaml", file.to_string())
        .flag("--clients-file=auth/clients.yaml")
        .flag("--optional-mtls")
}

/// The issuer `cloud`, whose subject `director` is a client.
fn with_issuer(issuer: &str, mut source: Value) -> Value {
    source["name"] = "cloud".into();
    source["issuer"] = issuer.into();
    source["audiences"] = json!(["allocgate"]);
    let director = json!({"issuer": "cloud", "subject": "director"});
    json!({"issuers": [source], "clients": [{"name": "director", "match": director}]})
}

fn with_key_file(cluster: &Cluster, keys: &[&Key]) -> GatewayBuilder {
    let file = with_issuer(ISSUER, json!({"jwksFile": "keys.json"}));
    setup(cluster, &file).file("auth/keys.json", jwks(keys))
}

fn trusting(cluster: &Cluster, provider: &Provider, mut source: Value) -> GatewayBuilder {
    source["caFile"] = "ca.crt".into();
    let mut file = with_issuer(&provider.url, source);
    let by_certificate = json!({"name": "matchmaker", "match": {"commonName": "matchmaker"}});
    file["clients"].as_array_mut().unwrap().push(by_certificate);
    setup(cluster, &file).file("auth/ca.crt", &provider.ca_pem)
}

async fn until_up(gateway: &Gateway, is_up: bool) {
    gateway
        .wait_for_metric("allocgate_issuer_up", "issuer=cloud", is_up.into())
        .await;
}

/// Sets a member, or removes it for null.
fn with(mut object: Value, key: &str, value: Value) -> Value {
    object[key] = value;
    object
        .as_object_mut()
        .unwrap()
        .retain(|_, value| !value.is_null());
    object
}

/// `method` is `Get` or `Release`, of the server that the call's headers name.
async fn by_key(call: Call, method: &str) -> Reply {
    let path = format!("/allocgate.v1.Allocations/{method}");
    call.path(&path).raw("").grpc().await
}

fn bearing(gateway: &Gateway, token: &str) -> Call {
    let call = gateway.call().anonymous();
    call.header("authorization", format!("Bearer {token}"))
}

async fn assert_unproven(call: Call, why: &str) {
    let reply = call.grpc().await;
    reply
        .assert_status(401, Code::Unauthenticated)
        .assert_says(why);
}

/// Replaces a file of the clients' configuration, and waits until that has loaded.
async fn reload(gateway: &Gateway, file: &str, content: String) {
    let loads = async || {
        let labels = "kind=clients,result=ok";
        gateway.metric("allocgate_reloads_total", labels).await
    };
    let before = loads().await;
    write(gateway.path("auth").join(file), content);
    eventually("the file to load", async || loads().await > before).await;
}
