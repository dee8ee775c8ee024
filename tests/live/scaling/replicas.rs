//! Replicas that cannot share their demand, behind one load balancer.

use std::net::SocketAddr;

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    operations::{short_matches, sizes_around_an_update},
    *,
};

const STARTUP: u64 = 8;
const MATCHES: usize = 5;

/// A TCP load balancer that gives each connection to the next replica.
struct Balancer {
    address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

impl Balancer {
    async fn start(replicas: Vec<SocketAddr>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            for replica in replicas.iter().cycle() {
                let (caller, _) = listener.accept().await.unwrap();
                relays.spawn(relay(caller, TcpStream::connect(replica).await.unwrap()));
            }
        });
        Self {
            address,
            _task: AbortOnDropHandle::new(task),
        }
    }
}

async fn relay(mut caller: TcpStream, mut replica: TcpStream) {
    copy_bidirectional(&mut caller, &mut replica).await.ok();
}

/// Three replicas that scale one fleet, and take calls and reviews in turn.
struct Balanced {
    replicas: Vec<Gateway>,
    calls: Balancer,
    _reviews: Balancer,
}

impl Balanced {
    async fn start(cluster: &LiveCluster, fleet: Value, redis: Option<&Redis>) -> Self {
        let replica = |_| {
            let setup = Gateway::with(&[cluster.scaled_policy()]).flag("--scaling-port=0");
            match redis {
                Some(redis) => setup.flag(redis.flag()).start(),
                None => setup.start(),
            }
        };
        let replicas = join_all((0..3).map(replica)).await;
        let ports = |port: fn(&Gateway) -> _| replicas.iter().filter_map(port).collect();
        let calls = Balancer::start(ports(|replica| replica.grpc)).await;
        let reviews = Balancer::start(ports(|replica| replica.scaling)).await;

        let url = cluster.scaling_url(&replicas[0], &format!("max=100&startup={STARTUP}s"));
        let first = replicas[0].scaling.unwrap().to_string();
        let url = url.replace(&first, &reviews.address.to_string());
        cluster.create(fleet).await;
        // Replicas that share nothing learn of each other's answers only from the next review. A busy
        // controller can need over a second to show them, so this is the sync that the manual gives.
        let mut autoscaler = autoscaler("arena", webhook(&url));
        autoscaler["spec"]["sync"]["fixedInterval"]["seconds"] = 2.into();
        cluster.create(autoscaler).await;
        let balanced = Self {
            replicas,
            calls,
            _reviews: reviews,
        };
        balanced.until_each_is_reviewed().await;
        balanced
    }

    async fn until_each_is_reviewed(&self) {
        join_all(self.replicas.iter().map(|it| after_reviews(it, 1))).await;
    }

    fn call(&self) -> Call {
        Call::to(Some(self.calls.address), None)
    }
}

/// With `redis`, the replicas share it at first, and it is killed before the calls come.
async fn five_matches_wait_on_three_replicas(name: &'static str, redis: Option<Redis>) {
    let eu = LiveCluster::start(name).await;
    let history = eu.history();
    let gateway = Balanced::start(&eu, slow_fleet("arena", STARTUP), redis.as_ref()).await;
    if let Some(mut redis) = redis {
        redis.kill();
        for replica in &gateway.replicas {
            (replica.wait_for_metric("allocgate_idempotency_store_up", "", 0.0)).await;
        }
    }

    let call = |_| waiting(gateway.call(), 50).grpc();
    let started = Instant::now();
    let replies = join_all((0..MATCHES).map(call)).await;
    let (deleted, waited) = (history.deleted_while_starting(), started.elapsed());
    gateway.until_each_is_reviewed().await;
    let created = history.created();
    println!("{created} created, {deleted} deleted while starting, the last waited {waited:.0?}");
    assert_served(&replies);
    assert_eq!(deleted, 0, "starting servers were deleted");
    assert!(created <= 3 * MATCHES, "{created} were created");
    for replica in &gateway.replicas {
        let served = replica.metric("allocgate_requests_total", "code=OK").await;
        assert!(served >= 1.0, "the calls did not go round the replicas");
    }
}

#[needs(agones)]
#[tokio::test]
async fn replicas_without_redis_leave_each_others_starting_servers_alone() {
    five_matches_wait_on_three_replicas("unshared", None).await;
}

#[needs(agones, redis)]
#[tokio::test]
async fn replicas_whose_redis_is_down_leave_each_others_starting_servers_alone() {
    five_matches_wait_on_three_replicas("redis-down", Some(Redis::start().await)).await;
}

#[needs(agones)]
#[tokio::test]
async fn replicas_without_redis_do_not_multiply_a_fleet_in_a_rolling_update() {
    let eu = LiveCluster::start("unshared-rolling").await;
    let gateway = Balanced::start(&eu, short_matches(STARTUP), None).await;
    let (before, during) = sizes_around_an_update(&eu, || gateway.call()).await;
    assert!(during <= 2 * before);
}
