//! `--redis-durable`: a restart leaks nothing, and older data still gets no live match labelled.

use std::{fs, path::Path};

use tempfile::TempDir;

use super::*;

const ABANDONED: &str = "cluster=eu,result=abandoned";

/// A Valkey that writes as the chart's does.
struct Rig {
    eu: Cluster,
    valkey: Redis,
    volume: TempDir,
}

impl Rig {
    async fn start() -> Self {
        let mut rig = Self {
            eu: Cluster::start("eu", 10),
            valkey: Redis::stopped(),
            volume: TempDir::new().unwrap(),
        };
        rig.restart().await;
        rig
    }

    /// Kills it with SIGKILL, and starts it on `volume`.
    async fn restart(&mut self) {
        self.valkey.kill();
        let volume = self.volume.path().to_str().unwrap();
        let mut arguments = vec!["--dir", volume];
        arguments.extend(["--appendonly", "yes", "--appendfsync", "always"]);
        self.valkey.run_as("valkey-9", &arguments).await;
    }

    fn snapshot(&self) -> TempDir {
        let copy = TempDir::new().unwrap();
        let [from, to] = [&self.volume, &copy].map(|volume| volume.path().join("appendonlydir"));
        copy_files(&from, &to);
        copy
    }

    async fn replica(&self) -> Gateway {
        let gateway = Gateway::with(&[self.eu.policy()])
            .flag(self.valkey.flag())
            .flag("--redis-durable")
            .start()
            .await;
        gateway.wait_for_metric(STORE_UP, "", 1.0).await;
        gateway
    }

    /// Leaves the key with a server that its caller never got, and returns that server's name.
    async fn leave_unclaimed(&self, gateway: &Gateway, key: &str) -> String {
        let names = || Vec::from_iter(self.eu.allocated().into_iter().map(|server| server.name));
        let before = names();
        hang_up(
            gateway,
            &self.eu,
            gateway.call().header(KEY, key),
            Via::Tonic,
        )
        .await;
        self.eu.release();
        self.wait_for_calls_to_end().await;
        names().into_iter().find(|it| !before.contains(it)).unwrap()
    }

    async fn wait_for_calls_to_end(&self) {
        eventually("the keys to have no owner", async || {
            for record in self.valkey.keys("allocgate:key:*").await {
                let body = self.valkey.cli(&["HGET", &record, "body"]).await;
                if !body.contains(r#""owner":null"#) {
                    return false;
                }
            }
            true
        })
        .await;
    }

    /// Stands in for the passing of their time.
    async fn expire_keys(&self) {
        for record in self.valkey.keys("allocgate:key:*").await {
            let id = &record["allocgate:key:".len()..];
            let index = ["ZADD", "allocgate:key-due", "0", id];
            self.valkey.cli(&["HSET", &record, "due", "0"]).await;
            self.valkey.cli(&index).await;
        }
    }

    /// Takes a snapshot with an unclaimed server, and then hands that server over.
    async fn snapshot_before_a_hand_over(&self, gateway: &Gateway) -> TempDir {
        let server = self.leave_unclaimed(gateway, "k").await;
        let snapshot = self.snapshot();
        let retry = gateway.call().header(KEY, "k").grpc().await;
        assert_eq!(retry.server(), server);
        self.wait_for_calls_to_end().await;
        snapshot
    }

    async fn assert_abandoned_not_labelled(&self, gateways: &[&Gateway]) {
        self.expire_keys().await;
        eventually("the server to count as abandoned", async || {
            let mut count = 0.0;
            for gateway in gateways {
                count += gateway.find_metric(UNKNOWN, ABANDONED).await.unwrap_or(0.0);
            }
            count == 1.0
        })
        .await;
        for gateway in gateways {
            stop(gateway).await;
        }
        assert!(orphans(&self.eu).is_empty());
    }
}

fn copy_files(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}

#[needs(curl, redis, redis_releases)]
#[tokio::test]
async fn unclaimed_servers_are_labelled_after_any_number_of_restarts() {
    let mut rig = Rig::start().await;
    let gateway = rig.replica().await;
    let handed = gateway.call().header(KEY, "handed");
    let live = handed.clone().grpc().await;
    let mut unclaimed = Vec::new();
    for key in ["first", "second"] {
        unclaimed.push(rig.leave_unclaimed(&gateway, key).await);
        rig.restart().await;
        assert_eq!(handed.clone().grpc().await.server(), live.server());
    }
    // A full Valkey must still be able to record that it has restarted.
    gateway.signal("STOP");
    rig.restart().await;
    rig.expire_keys().await;
    rig.valkey.cli(&["CONFIG", "SET", "maxmemory", "1"]).await;
    gateway.signal("CONT");

    wait_for_orphans(&rig.eu, 2).await;
    let abandoned = gateway.find_metric(UNKNOWN, ABANDONED).await;
    assert_eq!(abandoned.unwrap_or(0.0), 0.0);
    stop(&gateway).await;
    let mut orphans = orphans(&rig.eu);
    orphans.sort();
    unclaimed.sort();
    assert_eq!(orphans, unclaimed);
}

#[needs(curl, redis, redis_releases)]
#[tokio::test]
async fn a_call_that_is_under_way_at_the_restart_gets_its_server() {
    let mut rig = Rig::start().await;
    let (owner, other) = (rig.replica().await, rig.replica().await);
    rig.eu.fail_next(1, Fault::HoldAnswer);
    let call = tokio::spawn(owner.call().header(KEY, "k").grpc());
    wait_for_requests(&rig.eu, 1).await;
    rig.restart().await;
    // The call has its server before it is frozen, because one that is still searching gives up
    // once its lease is in doubt. Its hand-over waits while Redis hears from the replicas.
    rig.eu.release();
    owner
        .wait_for_metric("allocgate_attempts_total", "outcome=allocated", 1.0)
        .await;
    tokio::time::sleep(ms(500)).await;
    owner.signal("STOP");
    rig.expire_keys().await;
    // The other replica is back first, and has time to sweep the lease that has run out.
    assert!(
        other
            .call()
            .header(KEY, "other")
            .grpc()
            .await
            .is_allocated()
    );
    tokio::time::sleep(ms(600)).await;
    owner.signal("CONT");
    assert!(call.await.unwrap().is_allocated());
    assert_eq!(rig.eu.allocated().len(), 2);
}

#[needs(curl, redis, redis_releases)]
#[tokio::test]
async fn a_call_that_is_waiting_at_the_restart_gets_one_server_even_if_it_must_retry() {
    let mut rig = Rig::start().await;
    let gateway = rig.replica().await;
    let call = (gateway.call().header(KEY, "k")).header("allocgate-wait", "20s");
    let call = call.field(
        "gameServerSelectors",
        json!([{"matchLabels": {"map": "dunes"}}]),
    );
    let waiting = tokio::spawn(call.clone().grpc());
    wait_for_requests(&rig.eu, 2).await;
    rig.restart().await;
    // A call with a key is served only once Redis has heard from the replicas.
    let other = gateway.call().header(KEY, "other").grpc().await;
    assert!(other.is_allocated());
    let wanted = rig.eu.servers(State::Ready).remove(0).name;
    rig.eu.edit_server(&wanted, |server| {
        server.labels.insert("map".into(), "dunes".into());
    });
    let mut reply = waiting.await.unwrap();
    if !reply.is_allocated() {
        reply.assert_status(503, Code::Unavailable);
        reply = call.grpc().await;
    }
    assert_eq!(reply.server(), wanted);
    assert_eq!(rig.eu.allocated().len(), 2);
}

#[needs(curl, redis, redis_releases)]
#[tokio::test]
async fn an_older_volume_is_noticed_though_the_first_replica_back_saw_no_later_write() {
    let mut rig = Rig::start().await;
    let (behind, ahead) = (rig.replica().await, rig.replica().await);
    behind.signal("STOP");
    let older = rig.snapshot_before_a_hand_over(&ahead).await;
    ahead.signal("STOP");
    rig.volume = older;
    rig.restart().await;
    rig.expire_keys().await;

    behind.signal("CONT");
    eventually("the first replica's word", async || {
        let history = ["HGET", "allocgate:history", "history"];
        rig.valkey.cli(&history).await.contains("confirmed")
    })
    .await;
    // A call that finds its key expired gives up the key's server at once.
    let call = tokio::spawn(behind.call().header(KEY, "k").grpc());
    tokio::time::sleep(ms(300)).await;
    ahead.signal("CONT");
    assert!(call.await.unwrap().is_allocated());
    rig.wait_for_calls_to_end().await;
    rig.assert_abandoned_not_labelled(&[&behind, &ahead]).await;
}

#[needs(curl, redis, redis_releases)]
#[tokio::test]
async fn an_older_volume_is_not_trusted_by_replicas_that_started_later() {
    let mut rig = Rig::start().await;
    let first = rig.replica().await;
    let older = rig.snapshot_before_a_hand_over(&first).await;
    stop(&first).await;
    rig.volume = older;
    rig.restart().await;
    let later = rig.replica().await;
    rig.assert_abandoned_not_labelled(&[&later]).await;
}

#[needs(curl, redis, redis_releases)]
#[tokio::test]
async fn an_older_volume_stays_distrusted_after_a_restart_that_lost_nothing() {
    let mut rig = Rig::start().await;
    let gateway = rig.replica().await;
    rig.volume = rig.snapshot_before_a_hand_over(&gateway).await;
    let other = gateway.call().header(KEY, "other");
    for _ in 0..2 {
        rig.restart().await;
        assert!(other.clone().grpc().await.is_allocated());
        rig.wait_for_calls_to_end().await;
    }
    rig.assert_abandoned_not_labelled(&[&gateway]).await;
}

#[needs(curl, redis, redis_releases)]
#[tokio::test]
async fn an_empty_volume_gets_no_live_match_labelled_and_later_keys_leak_nothing() {
    let mut rig = Rig::start().await;
    let gateway = rig.replica().await;
    let live = gateway.call().header(KEY, "handed").grpc().await;
    assert!(live.is_allocated());
    rig.wait_for_calls_to_end().await;
    rig.volume = TempDir::new().unwrap();
    rig.restart().await;
    let unclaimed = rig.leave_unclaimed(&gateway, "later").await;
    rig.restart().await;
    rig.expire_keys().await;
    wait_for_orphans(&rig.eu, 1).await;
    stop(&gateway).await;
    assert_eq!(orphans(&rig.eu), [unclaimed]);
}

#[needs(curl, redis, redis_releases)]
#[tokio::test]
async fn it_works_in_cluster_mode() {
    let (eu, mut redis) = (Cluster::start("eu", 10), Redis::stopped());
    let bus = ReservedPort::default();
    let port = bus.port().to_string();
    let arguments = ["--cluster-enabled", "yes", "--cluster-port", &port];
    redis.run_as("valkey-9", &arguments).await;
    redis.cli(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]).await;
    eventually("the cluster", async || {
        let info = redis.cli(&["CLUSTER", "INFO"]).await;
        info.contains("cluster_state:ok")
    })
    .await;
    assert_replays(&eu, &redis).await;
}

#[needs(curl, redis, redis_releases)]
#[tokio::test]
async fn it_works_on_other_releases_with_the_documented_rights() {
    let rights = "ACL SETUSER default resetkeys ~allocgate:* -@all +evalsha +script|load +select \
        +info +time +hmget +hset +del +zadd +zrem +zcard +zrangebyscore";
    for server in ["redis-6", "redis-8"] {
        let (eu, mut redis) = (Cluster::start("eu", 10), Redis::stopped());
        redis.run_as(server, &[]).await;
        redis.cli(&Vec::from_iter(rights.split(' '))).await;
        assert_replays(&eu, &redis).await;
    }
}

async fn assert_replays(eu: &Cluster, redis: &Redis) {
    let gateway = Gateway::with(&[eu.policy()])
        .flag(redis.flag())
        .flag("--redis-durable")
        .start()
        .await;
    let call = gateway.call().header(KEY, "k");
    let first = call.clone().grpc().await;
    assert_eq!(call.grpc().await.server(), first.server());
}
