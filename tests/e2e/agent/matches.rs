//! `GET /matches`, and gRPC's `List`.

use super::*;

fn grpc_list(call: Call, request: Value) -> impl Future<Output = Reply> {
    let call = call.path("/allocgate.v1.Allocations/List").json(request);
    call.via(Via::Grpcurl)
}

fn allocated_names(clusters: &[&Cluster]) -> Vec<String> {
    let sorted = |cluster: &&Cluster| {
        let mut names = Vec::from_iter(cluster.allocated().into_iter().map(|it| it.name));
        names.sort();
        names
    };
    clusters.iter().flat_map(sorted).collect()
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn pages_of_any_size_hold_each_match_once() {
    let (eu, idle, us) = (
        with_agent("eu", 7),
        with_agent("idle", 0),
        with_agent("us", 6),
    );
    // Two policies lead to the first cluster.
    let policies = [
        eu.policy(),
        eu.policy().name("again"),
        idle.policy(),
        us.policy().weight(0),
    ];
    let gateway = start(Gateway::with(&policies)).await;
    gateway.call().burst(6).await;
    us.call().burst(6).await;
    let expected = allocated_names(&[&eu, &us]);
    assert_eq!(expected.len(), 12);

    for limit in [1, 5, 6, 12, 13] {
        let (mut names, mut next) = (Vec::new(), String::new());
        loop {
            let query = format!("limit={limit}&continue={next}");
            let page = list_matches(gateway.call(), &query).await.json;
            let twin = grpc_list(gateway.call(), json!({"limit": limit, "continue": next})).await;
            assert_eq!(match_names(&twin.json), match_names(&page));
            assert!(match_names(&page).len() <= limit, "{page}");
            assert!(!page.to_string().contains("allocgate.dev"), "{page}");
            names.extend(match_names(&page));
            next = page["continue"].as_str().unwrap().into();
            if next.is_empty() {
                break;
            }
        }
        assert_eq!(names, expected, "limit {limit}");
    }
}

#[needs(curl)]
#[tokio::test]
async fn a_cluster_that_cannot_answer_is_named_and_hides_no_other() {
    let (down, eu, old) = (
        with_agent("down", 1),
        with_agent("eu", 1),
        Cluster::start("old", 1),
    );
    down.refuse();
    let gateway = start(Gateway::with(&[down.policy(), eu.policy(), old.policy()])).await;
    eu.call().grpc().await;
    let page = list_matches(gateway.call(), "").await.json;
    assert_eq!(match_names(&page), allocated_names(&[&eu]));
    let [first, second] = &page["unanswered"].as_array().unwrap()[..] else {
        panic!("{page}");
    };
    assert_eq!(first["cluster"], "down");
    assert_eq!(
        *second,
        json!({"cluster": "old", "reason": "it has no agent"})
    );
}

#[needs(curl)]
#[tokio::test]
async fn a_query_narrows_the_list_or_is_refused_with_its_cause() {
    let eu = with_agent("eu", 3);
    let gateway = start(Gateway::with(&[eu.policy()])).await;
    let mut names = Vec::new();
    for (player, mode) in [("ana", "duel"), ("psn:bo & co", "raid")] {
        let call = (gateway
            .call()
            .field("metadata", json!({"labels": {"mode": mode}})))
        .field("lists", json!({"players": {"addValues": [player]}}));
        names.push(call.grpc().await.server().to_owned());
    }
    for (query, expected) in [
        ("contains=players:ana", &names[..1]),
        ("contains=players:psn:bo+%26+co", &names[1..]),
        ("contains=players:an", &[]),
        ("contains=guests:ana", &[]),
        ("labelSelector=mode%3Dduel", &names[..1]),
        ("labelSelector=mode!=duel,agones.dev/fleet", &names[1..]),
        ("labelSelector=mode+in+(raid,+ctf)&cluster=eu", &names[1..]),
        ("labelSelector=!mode", &[]),
        ("labelSelector=mode=raid&contains=players:ana", &[]),
    ] {
        let page = list_matches(gateway.call(), query).await.json;
        assert_eq!(match_names(&page), expected, "{query}");
    }
    let long = format!("contains=players:{}", "a".repeat(5000));
    for (query, cause) in [
        ("labelselector=mode", "is not one of"),
        ("cluster=eu&cluster=us", "more than once"),
        ("labelSelector=mode+in+duel", "labelSelector"),
        ("contains=ana", "LIST:VALUE"),
        ("limit=ten", "whole number"),
        ("limit=-1", "negative"),
        ("continue=guess", "earlier page"),
        ("cluster=us", "no policy with the clusterName"),
        ("namespace=other", "has no policy"),
        (&long, "4 KiB"),
    ] {
        let refused = list_matches(gateway.call(), query).await;
        assert_eq!(refused.assert_says(cause).http, Some(400), "{query}");
    }
}

#[needs(curl)]
#[tokio::test]
async fn a_list_keeps_to_the_callers_namespaces_and_rate() {
    let eu = with_agent("eu", 1);
    let clients =
        "clients: [{name: a, match: {}, namespaces: [default], requestsPerSecond: 0.01, burst: 2}]";
    let setup = Gateway::with(&[eu.policy(), eu.policy().namespace("prod")]);
    let gateway =
        start((setup.file("clients.yaml", clients)).flag("--clients-file=clients.yaml")).await;
    let list = async |query| list_matches(gateway.call(), query).await;
    (list("namespace=prod").await).assert_status(403, Code::PermissionDenied);
    assert_eq!([list("").await.http, list("").await.http], [Some(200); 2]);
    let refused = list("").await;
    refused.assert_status(503, Code::Unavailable);
    assert!(refused.header("retry-after").is_some());
    let series = "allocgate_handle_calls_total";
    gateway
        .wait_for_metric(series, "operation=list,code=OK", 2.0)
        .await;
}

#[needs(curl)]
#[tokio::test]
async fn a_policy_whose_endpoints_are_down_hides_no_agent_that_another_policy_names() {
    let (eu, dead) = (with_agent("eu", 1), ReservedPort::default());
    let dead = dead.address.to_string();
    let both = Policy::new("second", &[&dead, &eu.endpoint()]).connection("clusterName", "eu");
    let gateway = Gateway::start(&[Policy::new("eu", &[&dead]), both]).await;
    let running = eu.call().grpc().await;
    let is_listed =
        async || match_names(&list_matches(gateway.call(), "").await.json) == [running.server()];
    eventually("the match to be listed", is_listed).await;
}
