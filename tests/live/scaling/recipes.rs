//! The files in `deploy/scaling/` as they are written, with a gateway that has its default flags.

use std::{collections::BTreeSet, fs};

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::*;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/scaling");

/// The start-ups that the recipes state for each cluster. The games here take as long.
const METAL_STARTUP: u64 = 20;
const CLOUD_STARTUP: u64 = 60;
/// What the recipes' comments tell callers to send as `allocgate-wait`, in seconds.
const ADVISED_WAIT: u64 = 120;

static FILES_READ: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// The objects in a file, as `envsubst` leaves it.
fn filled_in(file: &str, variables: &[(&str, String)]) -> Vec<Value> {
    FILES_READ.lock().insert(file.into());
    let mut text = fs::read_to_string(format!("{FOLDER}/{file}")).unwrap();
    for (name, value) in variables {
        text = text.replace(&format!("${{{name}}}"), value);
    }
    assert!(!text.contains("${"), "a variable is left in {text}");
    serde_saphyr::from_multiple(&text).unwrap()
}

/// The two clusters of `policies.yaml`, and their gateway. Here they are two namespaces of one
/// Agones, so each one's name takes the place of the recipes' namespace `games`.
struct Studio {
    metal: LiveCluster,
    cloud: LiveCluster,
    gateway: Gateway,
}

impl Studio {
    async fn start(metal: &'static str, cloud: &'static str) -> Self {
        let (metal, cloud) = tokio::join!(LiveCluster::start(metal), LiveCluster::start(cloud));
        let sha256 = |of: &LiveCluster| hex::encode(digest(&SHA256, of.scaling_token().as_bytes()));
        let variables = [
            ("METAL_TOKEN_SHA256", sha256(&metal)),
            ("CLOUD_TOKEN_SHA256", sha256(&cloud)),
            ("METAL_ALLOCATOR", metal.allocator.endpoint()),
            ("CLOUD_ALLOCATOR", cloud.allocator.endpoint()),
        ];
        let policies = filled_in("policies.yaml", &variables).into_iter();
        let policies = (policies.zip([&metal, &cloud]))
            .map(|(policy, cluster)| Policy(policy).connection("namespace", cluster.name));
        let setup = Gateway::with(&Vec::from_iter(policies));
        let gateway = setup.flag("--scaling-port=0").start().await;
        Self {
            metal,
            cloud,
            gateway,
        }
    }

    async fn apply(&self, cluster: &LiveCluster, file: &str, more: &[(&str, String)]) {
        let variables = [
            ("METAL_TOKEN", self.metal.scaling_token()),
            ("CLOUD_TOKEN", self.cloud.scaling_token()),
            ("GATEWAY", self.gateway.scaling.unwrap().to_string()),
            ("CA_BUNDLE", BASE64_STANDARD.encode(PKI.callers.cert_pem())),
        ];
        for mut autoscaler in filled_in(file, &[&variables, more].concat()) {
            autoscaler["metadata"]["namespace"] = cluster.name.into();
            cluster.create(autoscaler).await;
        }
    }

    fn waiting_call(&self) -> Call {
        waiting(self.gateway.call(), ADVISED_WAIT)
    }
}

async fn from_zero() {
    let studio = Studio::start("zero-metal", "zero-cloud").await;
    let (cloud, history) = (&studio.cloud, studio.cloud.history());
    cloud.create(slow_fleet("arena", CLOUD_STARTUP)).await;
    studio.apply(cloud, "from-zero.yaml", &[]).await;
    after_reviews(&studio.gateway, 3).await;
    assert_eq!(history.created(), 0);
    for reply in studio.waiting_call().burst(3).await {
        assert_eq!(reply.cluster(), "cloud");
    }
}

async fn own_hardware() {
    let studio = Studio::start("own-metal", "own-cloud").await;
    let (metal, cloud, in_cloud) = (&studio.metal, &studio.cloud, studio.cloud.history());
    metal.create(slow_fleet("arena", METAL_STARTUP)).await;
    cloud.create(slow_fleet("arena", CLOUD_STARTUP)).await;
    studio.apply(metal, "own-hardware.yaml", &[]).await;
    studio.apply(cloud, "from-zero.yaml", &[]).await;
    metal.until_ready("arena", 10).await;
    assert_eq!(studio.gateway.call().grpc().await.cluster(), "metal");
    after_reviews(&studio.gateway, 6).await;
    assert_eq!(in_cloud.created(), 0);

    // One server is taken, so the machines' `max` of 200 leaves five of these calls to the cloud.
    let replies = studio.waiting_call().burst(204).await;
    let on_metal = replies.iter().filter(|reply| reply.cluster() == "metal");
    let on_metal = on_metal.count();
    assert!((100..200).contains(&on_metal), "{on_metal} are on metal");
    until_sized(metal, "arena", 200).await;
}

async fn chain() {
    let studio = Studio::start("chain-metal", "chain-cloud").await;
    let metal = &studio.metal;
    metal.create(slow_fleet("arena", METAL_STARTUP)).await;
    studio.apply(metal, "chain.yaml", &[]).await;
    metal.until_ready("arena", 10).await;
    assert_eq!(studio.gateway.call().grpc().await.cluster(), "metal");
    studio.gateway.signal("KILL");
    until_sized(metal, "arena", 31).await;
}

async fn rollout() {
    let studio = Studio::start("rollout-metal", "rollout-cloud").await;
    let cloud = &studio.cloud;
    for (name, version) in [("arena-1-4", "1.4"), ("arena-1-5", "1.5")] {
        let mut fleet = slow_fleet(name, CLOUD_STARTUP);
        fleet["spec"]["template"]["metadata"]["labels"] = json!({"version": version});
        cloud.create(fleet).await;
    }
    studio.apply(cloud, "rollout.yaml", &[]).await;
    until_fleets_report(&studio.gateway, 2).await;
    let new = json!([{"matchLabels": {"version": "1.5"}}]);
    let call = studio.waiting_call().field("gameServerSelectors", new);
    for reply in call.burst(3).await {
        assert!(reply.server().starts_with("arena-1-5"), "{reply:?}");
    }
    let old = cloud.get("fleets", "arena-1-4").await.unwrap();
    assert_eq!(old["status"]["replicas"], 0);
}

async fn launch() {
    let studio = Studio::start("launch-metal", "launch-cloud").await;
    let (metal, gateway) = (&studio.metal, &studio.gateway);
    metal.create(slow_fleet("arena", METAL_STARTUP)).await;
    let from_now = |count| format!("{:.0}", Timestamp::now() + seconds(count));
    let times = [("WARM_FROM", from_now(15)), ("WARM_UNTIL", from_now(90))];
    studio.apply(metal, "launch.yaml", &times).await;
    until_sized(metal, "arena", 10).await;

    metal.until_ready("arena", 100).await;
    // The players come without `allocgate-wait`, and are more than the ordinary buffer holds.
    assert_served(&gateway.call().burst(20).await);
    gateway
        .wait_for_metric("allocgate_fleet_allocated", "", 20.0)
        .await;
    until_sized(metal, "arena", 120).await;

    let is_ordinary = |it: &Value| it["status"]["lastAppliedPolicy"] == "Chain:ordinary:Webhook";
    (metal.until("fleetautoscalers", "arena", "the launch's end", is_ordinary)).await;
    let has_shrunk = |fleet: &Value| fleet["spec"]["replicas"].as_u64() < Some(120);
    (metal.until("fleets", "arena", "fewer servers", has_shrunk)).await;
}

/// They run side by side, because each waits for real start-ups.
#[needs(agones)]
#[tokio::test]
async fn every_recipe_works_as_it_is_written() {
    tokio::join!(from_zero(), chain(), rollout(), launch());
    // Its hundreds of servers would delay the others' start-ups on a small machine.
    own_hardware().await;
    let name = |file: std::io::Result<fs::DirEntry>| file.unwrap().file_name().into_string();
    let files = fs::read_dir(FOLDER).unwrap().flat_map(name);
    assert_eq!(*FILES_READ.lock(), BTreeSet::from_iter(files));
}
