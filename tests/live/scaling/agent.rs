//! Matchmakers that send none of our headers, in front of an agent. It refuses a call at once, where
//! Agones's allocator takes up to half a second, so the webhook sees their retries at other times.

use tokio::time::timeout;

use super::*;

const STARTUP: u64 = 8;

/// An empty fleet behind an agent and three replicas. Agones's reviews all go to the first.
struct Setup {
    replicas: Vec<Gateway>,
    history: History,
    _running: (LiveAgent, LiveCluster, Redis),
}

impl Setup {
    async fn start(name: &'static str) -> Self {
        let (cluster, redis) = (LiveCluster::start(name).await, Redis::start().await);
        let agent = cluster.agent(&[]).await;
        let endpoints = vec![agent.address().to_string()];
        let policies = [(cluster.scaled_policy()).connection("allocationEndpoints", endpoints)];
        let replica = |_| {
            let setup = Gateway::with(&policies).flag("--scaling-port=0");
            setup.flag(redis.flag()).start()
        };
        let (replicas, history) = (join_all((0..3).map(replica)).await, cluster.history());
        let url = cluster.scaling_url(&replicas[0], &format!("max=300&startup={STARTUP}s"));
        cluster.create(slow_fleet("arena", STARTUP)).await;
        cluster.create(autoscaler("arena", webhook(&url))).await;
        for replica in &replicas {
            until_fleets_report(replica, 1).await;
        }
        Self {
            replicas,
            history,
            _running: (agent, cluster, redis),
        }
    }

    fn call(&self, number: usize) -> Call {
        self.replicas[number % self.replicas.len()].call()
    }

    /// The servers created for matches that begin together, and retry until they are served. Each
    /// try goes to the next replica.
    async fn created_for(&self, matches: usize, pause: Duration) -> usize {
        let one_match = async |first: usize| {
            for number in first.. {
                let reply = self.call(number).grpc().await;
                if reply.is_allocated() {
                    break;
                }
                reply.assert_says(NO_SERVER);
                sleep(pause).await;
            }
        };
        let all_matches = timeout(LIMIT, join_all((0..matches).map(one_match)));
        all_matches.await.expect("some matches got no server");
        after_reviews(&self.replicas[0], STARTUP as u32).await;
        let created = self.history.created();
        println!("{created} servers were created for {matches} matches");
        created
    }
}

#[needs(agones, redis)]
#[tokio::test]
async fn one_match_that_retries_each_second_starts_at_most_four_servers() {
    let eu = Setup::start("agent-retries-one").await;
    assert!((1..=4).contains(&eu.created_for(1, seconds(1)).await));
}

#[needs(agones, redis)]
#[tokio::test]
async fn fifteen_matches_that_retry_each_second_start_about_one_server_each() {
    let eu = Setup::start("agent-retries-fifteen").await;
    assert!((15..=20).contains(&eu.created_for(15, seconds(1)).await));
}

#[needs(agones, redis)]
#[tokio::test]
async fn one_match_that_retries_without_a_pause_does_not_start_a_server_for_each_try() {
    let eu = Setup::start("agent-retries-quick").await;
    // Each replica lets two tries through before it holds them, so they count as up to eight matches.
    assert!((1..=12).contains(&eu.created_for(1, Duration::ZERO).await));
}

#[needs(agones, redis)]
#[tokio::test]
async fn callers_that_never_retry_have_their_fleet_within_three_start_ups() {
    let eu = Setup::start("agent-never-retry").await;
    let call = async |number: u64| {
        sleep(ms(500 * number)).await;
        eu.call(number as usize).grpc().await.is_allocated()
    };
    let calls = join_all((0..10 * STARTUP).map(call)).await;
    let later = &calls[6 * STARTUP as usize..];
    let served = later.iter().filter(|is_served| **is_served).count();
    println!(
        "{served} of {} calls were served after three start-ups",
        later.len()
    );
    assert!(4 * served >= 3 * later.len(), "{calls:?}");
}
