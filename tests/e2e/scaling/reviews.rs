//! The port itself: who is answered, and how a bad review is refused.

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::*;

/// 200 for an answered review, or the number in a refusal. After any HTTP status but 200, Agones
/// would print the token; after JSON without `response`, it would crash.
#[track_caller]
fn outcome(reply: &Reply) -> u16 {
    assert_eq!(reply.http, Some(200), "{reply:?}");
    if reply.json["response"].is_object() {
        return 200;
    }
    let text = String::from_utf8_lossy(&reply.bytes);
    let number = text.strip_prefix("refused (").expect(&text);
    number[..3].parse().unwrap()
}

#[needs(curl)]
#[tokio::test]
async fn a_review_is_answered_within_its_limits_and_shown() {
    let eu = Cluster::start("eu", 0);
    let gateway = start(&[
        eu.policy().name("named").annotation("region", "europe"),
        scaled(&eu),
    ])
    .await;
    let busy = review(
        &gateway,
        "eu",
        "max=300&buffer=4&startup=1m30s&labels=a%2Fb:c,d:",
    );
    let reply = busy
        .json(review_of("arena", 10, 1))
        .via(Via::CurlHttp1)
        .await;
    let answer = json!({"response": {"uid": "u-1", "scale": true, "replicas": 14}});
    assert_eq!((reply.http, reply.json), (Some(200), answer));
    let mut shown = fleets(&gateway).await.remove(0);
    assert!(shown["ageSeconds"].take().is_u64());
    let expected = json!({
        "cluster": "eu", "region": "europe", "namespace": "default", "fleet": "arena",
        "ready": 1, "starting": 0, "allocated": 10, "replicas": 11, "target": 14, "max": 300,
        "waiting": 0, "unmet": 0, "ageSeconds": null, "state": "scaling",
    });
    assert_eq!(shown, expected);
    let labels = "cluster=eu,fleet_namespace=default,fleet=arena";
    assert_eq!(gateway.metric("allocgate_fleet_target", labels).await, 14.0);
    assert_eq!(gateway.metric("allocgate_fleet_ready", labels).await, 1.0);

    for (fleet, query, allocated, ready, expected) in [
        ("idle", "max=9", 0, 0, 0),
        ("least", "max=9&min=3", 0, 0, 3),
        ("most", "max=9&buffer=4", 20, 0, 9),
        ("unknown-and-busy", "max=300", 60, 40, 100),
    ] {
        let review = review(&gateway, "eu", query).json(review_of(fleet, allocated, ready));
        assert_eq!(replicas(review).await, expected, "{fleet}");
    }

    gateway.set_policies(&[eu.policy()]).await;
    assert!(fleets(&gateway).await.is_empty());
    assert_eq!(
        gateway.find_metric("allocgate_fleet_target", "").await,
        None
    );
}

#[needs(curl)]
#[tokio::test]
async fn only_a_clusters_own_token_counts_and_it_can_be_rotated() {
    let [eu, us, asia] = ["eu", "us", "asia"].map(|name| Cluster::start(name, 0));
    let gateway = start(&[scaled(&eu), scaled(&us), asia.policy()]).await;
    let status = async |user: &str| {
        let call = unsigned(&gateway, ROOMY).json(review_of("arena", 0, 0));
        let call = match user {
            "" => call,
            user => call.arguments(&["--user", user]),
        };
        outcome(&call.via(Via::CurlHttp1).await)
    };
    let digest = format!("eu:{}", sha256(&token("eu")));
    for user in [
        "",
        "eu:",
        "eu:s3cret",
        "eu:s3cret-of-us",
        "asia:s3cret-of-eu",
        "s3cret-of-eu:eu",
        &digest,
    ] {
        assert_eq!(status(user).await, 401, "{user}");
    }
    assert!(fleets(&gateway).await.is_empty());

    let eu_with = |digests: &str| [eu.policy().annotation("scaling-token-sha256", digests)];
    let (old, new) = (sha256("s3cret-of-eu"), sha256("s3cret:next"));
    gateway
        .set_policies(&eu_with(&format!("{old}, {new}")))
        .await;
    assert_eq!(
        [
            status("eu:s3cret-of-eu").await,
            status("eu:s3cret:next").await
        ],
        [200, 200]
    );
    gateway.set_policies(&eu_with(&new)).await;
    assert_eq!(
        [
            status("eu:s3cret-of-eu").await,
            status("eu:s3cret:next").await
        ],
        [401, 200]
    );

    assert_eq!(
        gateway
            .metric("allocgate_scaling_reviews_total", "status=401")
            .await,
        8.0
    );
    // The log says whose token is wrong, and whose policy has none.
    for cluster in ["eu", "asia"] {
        let named = format!(r#""cluster":"{cluster}","status":401"#);
        assert_eq!(
            gateway.wait_for_log(&named).await["message"],
            "review refused"
        );
    }
    let mut shown = gateway.logs();
    for page in ["/", "/status", "/capacity", "/metrics"] {
        shown += &gateway.get(page).await.1;
    }
    assert!(!shown.contains("s3cret"));
}

#[needs(curl)]
#[tokio::test]
async fn a_bad_review_is_refused_with_its_cause_and_never_with_an_http_error() {
    let eu = Cluster::start("eu", 0);
    let gateway = start(&[scaled(&eu)]).await;
    let query = |query: &str| review(&gateway, "eu", query);
    let edited = |pointer: &str, value: Value| {
        let mut body = review_of("arena", 0, 0);
        *body.pointer_mut(pointer).unwrap() = value;
        query(ROOMY).json(body)
    };
    let large = || query(ROOMY).raw(vec![b' '; 3 << 20]);
    for (call, status, cause) in [
        (query("max=9&s3cret-of-eu"), 400, "unknown key \"***\""),
        (query(""), 400, "max is required"),
        (query("max=9&bufer=1"), 400, "did you mean buffer?"),
        (query("max=-1"), 400, "max: expected a whole number"),
        (query("max=3000000000"), 400, "max: expected a whole number"),
        (query("max=9&buffer=10%25"), 400, "buffer: expected"),
        (query("max=9&max=8"), 400, "max: given more than once"),
        (query("max=9&min=10"), 400, "min is above max"),
        (
            query("max=9&startup=30"),
            400,
            "startup: expected a duration",
        ),
        (query("max=9&startup=2h"), 400, "startup: the limit is 1h"),
        (query("max=9&at-once=99"), 400, "such as 0.99 for 99%"),
        (query("max=9&at-once=1"), 400, "at-once: expected a share"),
        (query("max=9&at-once=0.4"), 400, "from 0.5 to 0.9999"),
        (query("max=9&at-once=NaN"), 400, "at-once: expected a share"),
        (query("max=9&at_once=0.9"), 400, "did you mean at-once?"),
        (
            query("max=9&seats=0"),
            400,
            "seats: expected a whole number from 1",
        ),
        (query("max=9&seats=2.5"), 400, "seats: expected a whole"),
        (query("max=9&labels=a=b"), 400, "labels: expected key:value"),
        (query("max=9&labels=a:1,a:2"), 400, "more than once"),
        (
            query(&format!("max=9&labels=a:{}", "b".repeat(3000))),
            400,
            "longer than",
        ),
        (query(ROOMY).raw(""), 400, "not a FleetAutoscaleReview"),
        (
            query(ROOMY).raw("[".repeat(100_000)),
            400,
            "not a FleetAutoscaleReview",
        ),
        (
            edited("/request", json!(null)),
            400,
            "not a FleetAutoscaleReview",
        ),
        (edited("/request/status/replicas", json!(-1)), 400, "`-1`"),
        (edited("/request/uid", json!("u".repeat(999))), 400, "uid"),
        (edited("/request/name", json!("<b>\n")), 400, "request.name"),
        (
            edited("/request/namespace", json!("other")),
            403,
            "connectionInfo.namespace",
        ),
        (query(ROOMY).path("/scale"), 404, "/autoscale"),
        (query(ROOMY).arguments(&["-X", "PUT"]), 405, "POST"),
        (query(&"x".repeat(20_000)), 431, "URL and headers"),
        (query(&"x".repeat(80_000)), 431, "URL and headers"),
        (
            query(ROOMY).header("content-length", "many"),
            400,
            "not HTTP/1.1",
        ),
        (
            query(ROOMY).header("content-length", "9999"),
            408,
            "did not arrive",
        ),
        (large(), 413, "larger than"),
        (large().header("expect", ""), 413, "larger than"),
        (
            large().header("transfer-encoding", "chunked"),
            413,
            "larger than",
        ),
    ] {
        let reply = call.via(Via::CurlHttp1).await;
        let body = String::from_utf8_lossy(&reply.bytes);
        assert!(
            outcome(&reply) == status && body.contains(cause),
            "{cause}: {reply:?}"
        );
    }
    assert!(fleets(&gateway).await.is_empty());
    gateway.wait_for_log("unknown key").await;
    assert!(!gateway.logs().contains("s3cret"));
}

#[tokio::test]
async fn a_full_namespace_and_a_body_cut_short_are_refused_in_the_same_way() {
    let eu = Cluster::start("eu", 0);
    let setup = Gateway::with(&[scaled(&eu)]).flag(SCALING_PORT);
    let gateway = setup.flag("--disable-tls").start().await;
    let send = async |fleet: usize, missing_bytes: usize| {
        let body = review_of(&format!("fleet-{fleet}"), 0, 0).to_string();
        let user = BASE64_STANDARD.encode(format!("eu:{}", token("eu")));
        let length = body.len() + missing_bytes;
        let request = format!(
            "POST /autoscale?{ROOMY} HTTP/1.1\r\nauthorization: Basic {user}\r\n\
             content-length: {length}\r\n\r\n{body}"
        );
        let mut socket = TcpStream::connect(gateway.scaling.unwrap()).await.unwrap();
        socket.write_all(request.as_bytes()).await.unwrap();
        if missing_bytes > 0 {
            socket.shutdown().await.unwrap();
        }
        let mut answer = String::new();
        socket.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with("HTTP/1.1 200 "), "{answer}");
        answer.split_once("\r\n\r\n").unwrap().1.to_owned()
    };
    assert_eq!(send(0, 1).await, "refused (400): the body was cut short\n");
    for fleet in 0..256 {
        assert!(send(fleet, 0).await.starts_with(r#"{"response":"#));
    }
    assert!(send(256, 0).await.starts_with("refused (429): "));
}

#[needs(curl)]
#[tokio::test]
async fn the_port_follows_a_renewed_certificate_and_allocates_nothing() {
    let eu = Cluster::start("eu", 1);
    let gateway = start(&[scaled(&eu)]).await;
    let allocation = Call::to(None, gateway.scaling).via(Via::CurlHttp1).await;
    assert_eq!(outcome(&allocation), 404);
    let misdirected = gateway.call().path("/autoscale?max=9");
    assert_eq!(outcome(&misdirected.via(Via::CurlHttp1).await), 421);
    let to_admin = Call::to(None, gateway.admin)
        .plaintext()
        .path("/scale?max=9");
    assert_eq!(outcome(&to_admin.via(Via::CurlHttp1).await), 421);
    write_identity(gateway.path("certs/tls"), &PKI.allocator);
    eventually("the new certificate", async || {
        let review = review(&gateway, "eu", ROOMY).trust(&PKI.clusters.cert_pem());
        review.via(Via::CurlHttp1).await.http == Some(200)
    })
    .await;
}

#[needs(curl)]
#[tokio::test]
async fn a_caller_sees_the_capacity_of_its_own_namespaces() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 0));
    let clients = "clients: [{name: a, match: {commonName: matchmaker}, namespaces: [prod]}]";
    let gateway = Gateway::with(&[scaled(&eu).namespace("prod"), scaled(&us)])
        .file("clients.yaml", clients)
        .flag("--clients-file=clients.yaml")
        .flag("--optional-mtls");
    let gateway = gateway.flag(SCALING_PORT).start().await;
    for cluster in ["eu", "us"] {
        replicas(review(&gateway, cluster, ROOMY)).await;
    }
    let get = capacity_for_caller;
    for via in [Via::CurlHttp1, Via::CurlHttp2] {
        let fleets = get(&gateway).via(via).await.json["fleets"].take();
        assert_eq!(
            (&fleets[0]["cluster"], &fleets[1]),
            (&json!("eu"), &Value::Null)
        );
    }
    assert_eq!(get(&gateway).anonymous().rest().await.http, Some(401));
    assert_eq!(fleets(&gateway).await.len(), 2);

    let off = Gateway::start(&[scaled(&eu)]).await;
    assert_eq!(off.scaling, None);
    let nothing = json!({"fleets": [], "unmatched": []});
    assert_eq!(get(&off).rest().await.json, nothing);
    assert!(fleets(&off).await.is_empty());
}
