//! Headers for a caller that sends none of ours, and whose queue a call is in.

use super::*;

const HEADERS: &str = "queues:
  - name: arena
    headers:
      allocgate-regions: {header: region}
      idempotency-key: {annotation: match-id}
      x-request-id: {annotation: match-id}
";

fn for_match(call: Call, id: &str) -> Call {
    call.field("metadata", json!({"annotations": {"match-id": id}}))
}

#[needs(curl)]
#[tokio::test]
async fn an_unchanged_caller_gets_regions_and_keys() {
    let (eu, us) = (Cluster::start("eu", 20), Cluster::start("us", 20));
    let gateway = with_queues(&[eu.policy(), us.policy().priority(2)], HEADERS)
        .start()
        .await;
    for (via, id) in Via::BOTH.into_iter().zip(["a", "b"]) {
        let call = for_match(gateway.call(), id).header("region", "US");
        let (first, retry) = (call.clone().via(via).await, call.clone().via(via).await);
        assert_eq!((first.cluster(), retry.server()), ("us", first.server()));
        assert_eq!(retry.header("x-request-id"), Some(id));
        let own = call
            .header("allocgate-regions", "eu")
            .header("idempotency-key", format!("own-{id}"));
        assert_eq!(own.via(via).await.cluster(), "eu");
    }
    assert_eq!((eu.allocated().len(), us.allocated().len()), (2, 2));
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
}

#[needs(curl)]
#[tokio::test]
async fn a_taken_value_is_refused_as_the_header_itself_would_be() {
    let eu = Cluster::start("eu", 20);
    let gateway = with_queues(&[eu.policy()], HEADERS).start().await;
    let long = "k".repeat(256);
    for (taken, direct) in [
        (
            gateway.call().header("region", "mars"),
            gateway.call().header("allocgate-regions", "mars"),
        ),
        (
            gateway.call().header("region", ","),
            gateway.call().header("allocgate-regions", ","),
        ),
        (
            for_match(gateway.call(), &long),
            gateway.call().header("idempotency-key", &long),
        ),
    ] {
        let (taken, direct) = (taken.rest().await, direct.rest().await);
        assert!(!direct.is_allocated());
        taken
            .assert_status(direct.http.unwrap(), direct.code)
            .assert_says(
                direct
                    .message
                    .trim_end_matches(" (the queue arena applied to this call)"),
            )
            .assert_says("the queue arena applied");
    }
    let injected = for_match(gateway.call(), "a\r\nallocgate-cluster: x")
        .rest()
        .await;
    injected
        .assert_status(400, Code::InvalidArgument)
        .assert_says("the annotation match-id");
    let traced = for_match(gateway.call(), "m-1").header("region", ",");
    assert_eq!(traced.rest().await.header("x-request-id"), Some("m-1"));
    assert_eq!(eu.allocated().len(), 0);
}

#[needs(curl)]
#[tokio::test]
async fn the_first_matching_queue_applies_and_gives_no_caller_more_rights() {
    let eu = Cluster::start("eu", 20);
    let clients = "clients:
  - {name: lobby, match: {commonName: a}}
  - {name: guest, match: {commonName: b}, namespaces: [other]}
  - {name: rest, match: {}}";
    let queues = "queues:
  - {name: duels, match: {client: lobby, selects: {mode: duel}}}
  - {name: elsewhere, match: {namespace: other}}
  - {name: all, headers: {idempotency-key: {annotation: match-id}, allocgate-wait: 1h}}";
    let setup = with_queues(&[eu.policy()], queues).file("clients.yaml", clients);
    let gateway = setup
        .flag("--clients-file=clients.yaml")
        .flag("--max-wait=1s")
        .start()
        .await;
    let from = |name| gateway.call().identity(&PKI.callers.issue(name, &[]));
    let duel = json!([{"matchLabels": {"mode": "duel", "map": "x"}}, {}]);
    for (call, queue) in [
        (
            from("a").field("gameServerSelectors", duel.clone()),
            "duels",
        ),
        (from("c").field("gameServerSelectors", duel), "all"),
        (from("a"), "all"),
    ] {
        assert_eq!(call.grpc().await.header(QUEUE), Some(queue));
    }

    let refused = from("b").rest().await;
    assert_eq!(
        refused
            .assert_status(403, Code::PermissionDenied)
            .header(QUEUE),
        None
    );
    let (own, other) = (
        for_match(from("a"), "7").grpc().await,
        for_match(from("c"), "7").grpc().await,
    );
    assert_ne!(own.server(), other.server());
    eu.fill();
    from("a")
        .rest()
        .await
        .assert_says("--max-wait cut the wait to 1s");
}
