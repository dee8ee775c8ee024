//! The simulator against Agones: the same objects and requests go to both, and the answers must
//! agree. A difference that is mended also gets a test under `src/model`, which needs no Agones.

mod agent;
mod examples;
mod generated;
mod requests;

use std::time::Instant;

use crate::{harness::*, support::*};

/// A real namespace and a simulated cluster that hold the same objects.
struct Twins {
    real: LiveCluster,
    simulated: Simulate,
    objects: Vec<Value>,
}

impl Twins {
    async fn start(namespace: &'static str, mut objects: Vec<Value>) -> Self {
        let real = LiveCluster::start_with(namespace, &["--allocation-batch-wait-time=5ms"]).await;
        for object in &mut objects {
            object["metadata"]["namespace"] = namespace.into();
            // Some policies settle on another size if they first see a fleet that is half made.
            if let Some(fleet) = object["spec"]["fleetName"].as_str() {
                let is_made = |it: &Value| it["status"]["replicas"] == it["spec"]["replicas"];
                real.until("fleets", fleet, "its servers", is_made).await;
            }
            real.create(object.clone()).await;
        }
        // Agones's choice depends on how full each node is, and the live cluster has one.
        let one_node = ["--nodes=1", "--servers-per-node=1000"];
        let simulated = Simulate::start(&documents(&objects), &one_node).await;
        let twins = Self {
            real,
            simulated,
            objects,
        };
        twins.until_fleets_agree().await;
        twins
    }

    /// Sends one request to both, and returns Agones's reply if they agree.
    async fn send(&self, via: Via, request: impl Fn(Call) -> Call) -> Result<Reply, String> {
        let body = json!({"namespace": self.real.name});
        let (real, simulated) = tokio::join!(
            request(self.real.call()).via(via),
            request(self.simulated.call().json(body)).via(via)
        );
        let (expected, found) = (comparable(&real), comparable(&simulated));
        if expected != found {
            return Err(format!("   Agones: {expected}\nsimulator: {found}"));
        }
        Ok(real)
    }

    async fn edit_fleet(&mut self, name: &str, edit: impl FnOnce(&mut Value)) {
        let is_it = |each: &&mut Value| each["kind"] == "Fleet" && each["metadata"]["name"] == name;
        let spec = &mut self.objects.iter_mut().find(is_it).unwrap()["spec"];
        edit(spec);
        self.real.patch("fleets", name, json!({"spec": spec})).await;
        self.simulated.apply(&documents(&self.objects)).await;
    }

    /// Waits until every fleet has the same size and status in both, and has had them for longer
    /// than an autoscaler's sync. Returns them.
    async fn until_fleets_agree(&self) -> Vec<Value> {
        let (started, mut since, mut last) = (Instant::now(), Instant::now(), Vec::new());
        loop {
            let page = http_get(&format!("{}/fleets", self.simulated.admin)).await;
            let page: Value = serde_json::from_str(&page.1).unwrap();
            let simulated = sizes(page["items"].as_array().unwrap());
            let real = sizes(&self.real.list("fleets").await);
            if real != simulated || real != last {
                since = Instant::now();
            } else if since.elapsed() > ms(2500) {
                return real;
            }
            let differences = real.iter().zip(&simulated).filter(|(a, b)| a != b);
            let differences = differences.map(|(a, b)| format!("\n   Agones: {a}\nsimulator: {b}"));
            assert!(
                started.elapsed() < 2 * LIMIT,
                "the fleets do not settle on the same sizes:{}",
                String::from_iter(differences)
            );
            last = real;
            tokio::time::sleep(ms(500)).await;
        }
    }
}

fn documents(objects: &[Value]) -> String {
    let documents = objects.iter().map(|object| format!("---\n{object:#}\n"));
    documents.collect()
}

fn sizes(fleets: &[Value]) -> Vec<Value> {
    let size = |fleet: &Value| {
        let mut status = fleet["status"].as_object().cloned().unwrap_or_default();
        // Agones leaves out an empty map, and writes null for player tracking.
        status.retain(|_, value| !value.is_null() && *value != json!({}));
        json!({"name": fleet["metadata"]["name"], "replicas": fleet["spec"]["replicas"], "status": status})
    };
    let mut sizes = Vec::from_iter(fleets.iter().map(size));
    sizes.sort_by_key(|size| size["name"].to_string());
    sizes
}

/// A reply without what each cluster makes up for itself: names, addresses, ports and times. Those
/// are replaced only if they have the right form.
fn comparable(reply: &Reply) -> Value {
    assert!(reply.answered, "{reply:?}");
    if !reply.is_allocated() {
        // The wording of other errors is not modelled, but the gateway reads this one's.
        let is_empty = reply.message == NO_SERVER;
        let rest = (reply.http, &reply.json["code"], &reply.json["details"]);
        return json!({"code": reply.code as i32, "rest": rest, "no server": is_empty});
    }
    let mut answer = reply.json.clone();
    let labels = &answer["metadata"]["labels"];
    let prefix = |label: &str| format!("{}-", labels[label].as_str().unwrap());
    let (fleet, set) = (
        prefix("agones.dev/fleet"),
        prefix("agones.dev/gameserverset"),
    );
    let mask = |value: &mut Value, is_right: &dyn Fn(&str) -> bool| {
        if value.as_str().is_some_and(is_right) {
            *value = "*".into();
        }
    };
    let is_address = |text: &str| text.parse::<std::net::IpAddr>().is_ok();
    mask(&mut answer["gameServerName"], &|it| it.starts_with(&set));
    mask(&mut answer["nodeName"], &|it| !it.is_empty());
    mask(&mut answer["address"], &is_address);
    for each in answer["addresses"].as_array_mut().unwrap() {
        mask(&mut each["address"], &is_address);
    }
    for each in answer["ports"].as_array_mut().into_iter().flatten() {
        if (7000..=17000).contains(&each["port"].as_u64().unwrap()) {
            each["port"] = "*".into();
        }
    }
    let set = &mut answer["metadata"]["labels"]["agones.dev/gameserverset"];
    mask(set, &|it| it.starts_with(&fleet));
    let annotations = &mut answer["metadata"]["annotations"];
    mask(&mut annotations["agones.dev/sdk-version"], &|_| true);
    mask(&mut annotations["agones.dev/last-allocated"], &|it| {
        let time = it.parse::<jiff::Timestamp>();
        time.is_ok_and(|time| time.duration_until(jiff::Timestamp::now()).as_mins() == 0)
    });
    answer
}
