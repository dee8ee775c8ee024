//! A crowd of calls that cannot be served costs the other calls nothing, and leaks no server.

use allocgate_api::{Handle, Origin};
use futures_util::future::join_all;
use tokio::task::JoinHandle;

use super::*;

const WAIT: &str = "allocgate-wait";
const WAITING: &str = "allocgate_waiting_calls";

/// A cluster that answers in batches, at Agones's pace.
fn agones(servers: usize) -> Cluster {
    Cluster::start_with("eu", servers, |settings| settings.batch_delay = ms(500))
}

fn for_fleet(call: Call, fleet: &str) -> Call {
    let selector = json!({"matchLabels": {"agones.dev/fleet": fleet}});
    call.field("gameServerSelectors", json!([selector]))
}

/// Each hundred calls get a connection, so that none waits for a stream.
fn crowd<F>(
    gateway: &Gateway,
    size: usize,
    send: impl Fn(Call, usize) -> F,
) -> Vec<JoinHandle<Reply>>
where
    F: Future<Output = Reply> + Send + 'static,
{
    let connections = Vec::from_iter((0..=size / 100).map(|_| gateway.call().new_connection()));
    Vec::from_iter((0..size).map(|n| tokio::spawn(send(connections[n / 100].clone(), n))))
}

async fn replies(crowd: Vec<JoinHandle<Reply>>) -> Vec<Reply> {
    Vec::from_iter(join_all(crowd).await.into_iter().map(Result::unwrap))
}

/// No server has its stamp, so it is as good as the handle of a match that has ended.
fn ended_match(cluster: &Cluster) -> String {
    let origin = Origin {
        namespace: "default",
        cluster: &cluster.name,
        cluster_namespace: "default",
        endpoints: &[cluster.endpoint()],
        key: None,
        now: std::time::SystemTime::now(),
    };
    Handle::new(origin).as_str().into()
}

#[needs(redis)]
#[tokio::test]
async fn waiting_calls_whose_keys_redis_lost_do_not_hold_up_the_line() {
    let (eu, redis) = (agones(0), Redis::start().await);
    let gateway = Gateway::with(&[eu.policy()]).flag(redis.flag());
    let gateway = gateway.flag("--max-wait=2m").start().await;
    let keyed = crowd(&gateway, 150, |call, n| {
        call.header(KEY, n.to_string()).header(WAIT, "2m").grpc()
    });
    wait_for_requests(&eu, 150).await;
    let behind = tokio::spawn(gateway.call().header(WAIT, "2m").grpc());
    gateway.wait_for_metric(WAITING, "", 151.0).await;

    redis.cli(&["FLUSHALL"]).await;
    // If each call learnt of the loss only at its turn, the last would need 30 s.
    let told = tokio::time::timeout(ms(15_000), replies(keyed)).await;
    for reply in told.expect("calls are still waiting for their turn") {
        reply.assert_status(503, Code::Unavailable);
    }
    eu.set_fleets(vec![Fleet::new("eu", 5)]);
    behind.await.unwrap().server();
    assert_eq!(eu.allocated().len(), 1);
}

#[tokio::test]
async fn a_waiting_call_is_not_polled_for_behind_every_selector_that_matches_nothing() {
    const HOPELESS: usize = 600;
    let eu = agones(0);
    let gateway = Gateway::with(&[eu.policy()]).flag("--max-wait=2m");
    let gateway = gateway.start().await;
    let _hopeless = crowd(&gateway, HOPELESS, |call, n| {
        let call = for_fleet(call, &format!("none-{n}"));
        call.header(WAIT, "2m").grpc()
    });
    // Each has had its first answer by the time that so many polls have followed.
    wait_for_requests(&eu, HOPELESS + 50).await;
    let ordinary = for_fleet(gateway.call(), "eu");
    let ordinary = tokio::spawn(ordinary.header(WAIT, "2m").grpc());
    gateway
        .wait_for_metric(WAITING, "", HOPELESS as f64 + 1.0)
        .await;
    wait_for_requests(&eu, eu.requests().len() + 75).await;

    eu.set_fleets(vec![Fleet::new("eu", 1)]);
    let before = eu.requests().len();
    ordinary.await.unwrap().server();
    let polls = &eu.requests()[before..];
    let ahead = polls
        .iter()
        .take_while(|poll| poll.server.is_none())
        .count();
    assert!(ahead < HOPELESS / 2, "{ahead} polls went first");
}

#[tokio::test]
async fn duplicates_and_finds_behind_a_waiting_call_leave_room_for_a_free_fleet() {
    for are_finds in [false, true] {
        let eu = agones(5);
        let gateway = Gateway::with(&[eu.policy()]).flag("--max-in-flight=40");
        let gateway = gateway.start().await;
        let stuck = |call| for_fleet(call, "none").header(KEY, "stuck");
        let _first = tokio::spawn(stuck(gateway.call()).header(WAIT, "30s").grpc());
        wait_for_requests(&eu, 1).await;
        let behind = crowd(&gateway, 60, |call, _| {
            let call = stuck(call);
            async move {
                match are_finds {
                    true => find(call, "", Via::Tonic).await,
                    false => call.header(WAIT, "30s").grpc().await,
                }
            }
        });
        // Twenty calls may wait, and the first call is one of them.
        let has_ended = |call: &&JoinHandle<Reply>| call.is_finished();
        let refused = async || behind.iter().filter(has_ended).count() >= 41;
        eventually("the calls past the limit to be refused", refused).await;
        assert_eq!(gateway.metric(WAITING, "").await, 20.0);
        for reply in gateway.call().burst(5).await {
            reply.server();
        }
    }
}

#[tokio::test]
async fn finds_of_ended_matches_keep_to_max_in_flight_and_leave_room_for_allocations() {
    let eu = agones(5);
    let gateway = Gateway::start(&[eu.policy().annotation("max-in-flight", "20")]).await;
    eu.fail_lookups(Fault::HoldInQueue);
    let _finds = crowd(&gateway, 200, |call, _| {
        let handle = ended_match(&eu);
        async move { find(call, &handle, Via::Tonic).await }
    });
    eventually("lookups", async || eu.lookups().len() >= 10).await;
    for reply in gateway.call().burst(5).await {
        reply.server();
    }
    // None is answered, so each is in flight until it times out after 3 s.
    let lookups = eu.lookups();
    let together = (lookups.iter()).filter(|lookup| lookup.at < lookups[0].at + ms(1500));
    assert!(together.count() <= 20, "{} lookups", lookups.len());
}

#[tokio::test]
async fn releases_of_ended_matches_do_not_delay_the_label_of_a_real_orphan() {
    const RELEASES: usize = 400;
    let eu = agones(1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    // Such a deadline is too short to see that a match has ended, so recovery gets them all.
    let releases = crowd(&gateway, RELEASES, |call, _| {
        let handle = ended_match(&eu);
        async move { release(call.deadline(ms(1000)), &handle, Via::Tonic).await }
    });
    replies(releases).await;
    assert_eq!(gateway.metric(PENDING, "").await, RELEASES as f64);

    eu.fail_next(1, Fault::HoldAnswer);
    let caller = tokio::spawn(gateway.call().grpc());
    eventually("the server", async || !eu.allocated().is_empty()).await;
    caller.abort();
    let before = eu.lookups().len();
    wait_for_orphans(&eu, 1).await;
    let lookups = &eu.lookups()[before..];
    let ahead = lookups.iter().take_while(|it| it.server.is_none()).count();
    assert!(ahead < RELEASES, "{ahead} lookups went first");
}

#[tokio::test]
async fn shutdown_labels_every_server_that_keys_in_memory_never_handed_over() {
    const SERVERS: usize = 400;
    let eu = agones(SERVERS + 1);
    let gateway = Gateway::with(&[eu.policy()]).flag("--remote-allocation-timeout=30s");
    let gateway = gateway.start().await;
    let delivered = gateway.call().header(KEY, "delivered").grpc().await;
    eu.fail(Fault::HoldAnswer);
    let callers = crowd(&gateway, SERVERS, |call, n| {
        call.header(KEY, n.to_string()).grpc()
    });
    eventually("the servers", async || eu.allocated().len() > SERVERS).await;
    callers.iter().for_each(JoinHandle::abort);
    (gateway.wait_for_metric("allocgate_requests_total", "code=Canceled", SERVERS as f64)).await;
    eu.heal();

    stop(&gateway).await;
    let orphans = orphans(&eu);
    assert_eq!(orphans.len(), SERVERS);
    assert!(!orphans.iter().any(|name| name == delivered.server()));
}
