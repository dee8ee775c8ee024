//! Seeded fleets and requests. Names and numbers come from small sets, so that selectors often
//! match, bounds are often met exactly, and actions often overflow.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::harness::fleet;

const LABELS: &[&str] = &["mode", "map", "example.com/tier"];
const WORDS: &[&str] = &["a", "b", "c", ""];
const ANNOTATIONS: &[&str] = &["note", "Example.com/Party", "agones.dev/last-allocated"];
const TEXTS: &[&str] = &["", "x", "{\"players\": [\"é 🎮\"]}\n"];
const COUNTERS: &[&str] = &["rooms", "seats"];
const LISTS: &[&str] = &["players", "guests"];
const PLAYERS: &[&str] = &["ana", "bo", "cy", "di", "ed", "Ana", ""];

pub struct Generator(Rng);

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    /// A fleet of one server. Agones lets its counters and lists start above their capacity.
    pub fn fleet(&mut self, name: &str) -> Value {
        let counters = self.map(COUNTERS, 75, |this| {
            let capacity = this.0.i64(0..6);
            json!({"count": this.0.i64(0..=capacity + 1), "capacity": capacity})
        });
        let lists = self.map(LISTS, 75, |this| {
            let capacity = this.0.usize(0..6);
            json!({"values": PLAYERS[..this.0.usize(0..=capacity + 1)], "capacity": capacity})
        });
        let mut fleet = fleet(name, 1, json!({"counters": counters, "lists": lists}));
        fleet["spec"]["template"]["metadata"] = json!({
            "labels": self.map(LABELS, 70, |this| this.pick(WORDS)),
            "annotations": self.map(&ANNOTATIONS[..2], 30, |this| this.pick(TEXTS)),
        });
        fleet
    }

    pub fn request(&mut self) -> Value {
        let mut request = json!({
            "counters": self.map(COUNTERS, 40, Self::counter_action),
            "lists": self.map(LISTS, 50, Self::list_action),
            "priorities": self.some(0, 2, Self::priority),
        });
        if self.chance(85) {
            request["gameServerSelectors"] = self.some(1, 2, Self::selector);
        }
        if request["gameServerSelectors"].is_null() || self.chance(15) {
            request["preferredGameServerSelectors"] = self.some(0, 2, Self::selector);
            request["requiredGameServerSelector"] = self.selector();
        }
        for (field, percent) in [("metadata", 50), ("metaPatch", 20)] {
            if self.chance(percent) {
                request[field] = json!({
                    "labels": self.map(LABELS, 20, |this| this.pick(WORDS)),
                    "annotations": self.map(ANNOTATIONS, 30, |this| this.pick(TEXTS)),
                });
            }
        }
        // Without priorities, `Distributed` takes a server at random.
        if request["priorities"] != json!([]) && self.chance(30) {
            request["scheduling"] = "Distributed".into();
        }
        if self.chance(25) {
            let (field, value) = self.oddity();
            request[field] = value;
        }
        request
    }

    fn selector(&mut self) -> Value {
        // Allocated servers can be taken again and again, and Ready ones only once.
        let state = if self.chance(90) {
            "ALLOCATED"
        } else {
            "READY"
        };
        let expressions = usize::from(self.chance(40)) * 2;
        json!({
            "gameServerState": state,
            "matchLabels": self.map(LABELS, 12, |this| this.pick(WORDS)),
            "matchExpressions": self.some(0, expressions, Self::expression),
            "counters": self.map(COUNTERS, 20, |this| this.bounds(&["Count", "Available"])),
            "lists": self.map(LISTS, 30, |this| {
                let mut wanted = this.bounds(&["Available"]);
                if this.chance(40) {
                    wanted["containsValue"] = this.pick(PLAYERS);
                }
                wanted
            }),
        })
    }

    fn expression(&mut self) -> Value {
        let operator = self.pick(&["In", "NotIn", "Exists", "DoesNotExist"]);
        let values = usize::from(operator == "In" || operator == "NotIn");
        let values = self.some(values, 3 * values, |this| this.pick(WORDS));
        json!({"key": self.pick(LABELS), "operator": operator, "values": values})
    }

    fn bounds(&mut self, quantities: &[&str]) -> Value {
        let mut bounds = json!({});
        for quantity in quantities {
            let min = self.0.i64(-2..4).max(0);
            bounds[format!("min{quantity}")] = min.into();
            if self.chance(40) {
                bounds[format!("max{quantity}")] = self.0.i64(min..min + 3).into();
            }
        }
        bounds
    }

    fn counter_action(&mut self) -> Value {
        let mut action = json!({});
        if self.chance(85) {
            action["action"] = self.pick(&["Increment", "Decrement"]);
            action["amount"] = self.0.i64(0..5).into();
        }
        if self.chance(25) {
            action["capacity"] = self.0.i64(0..8).into();
        }
        action
    }

    fn list_action(&mut self) -> Value {
        let mut action = json!({
            "addValues": self.some(0, 4, |this| this.pick(PLAYERS)),
            "deleteValues": self.some(0, 2, |this| this.pick(PLAYERS)),
        });
        if self.chance(25) {
            action["capacity"] = self.0.i64(0..8).into();
        }
        action
    }

    fn priority(&mut self) -> Value {
        let (kind, keys) = [("Counter", COUNTERS), ("List", LISTS)][self.0.usize(..2)];
        let order = self.pick(&["Ascending", "Descending"]);
        json!({"type": kind, "key": self.pick(keys), "order": order})
    }

    /// A field that is invalid, or that only looks so.
    fn oddity(&mut self) -> (&'static str, Value) {
        let selector = |selector: Value| ("gameServerSelectors", json!([selector]));
        let expression = |it: Value| selector(json!({"matchExpressions": [it]}));
        let counter = |action: Value| ("counters", json!({"rooms": action}));
        let label = |key: &str, value: &str| ("metadata", json!({"labels": {key: value}}));
        let bad_selector = json!({"matchLabels": {"a b": "c"}});
        let (most, long) = (i64::MAX.to_string(), "x".repeat(63));
        let oddities = [
            selector(bad_selector.clone()),
            selector(json!({"matchLabels": {"mode": "-a"}})),
            selector(json!({"counters": {"rooms": {"minCount": -1}}})),
            selector(json!({"counters": {"rooms": {"minCount": 3, "maxCount": 2}}})),
            selector(json!({"lists": {"players": {"minAvailable": 3, "maxAvailable": 2}}})),
            selector(json!({"lists": {"players": {"maxAvailable": -1}}})),
            expression(json!({"key": "mode", "operator": "In"})),
            expression(json!({"key": "mode", "operator": "Exists", "values": ["a"]})),
            expression(json!({"key": "", "operator": "Exists"})),
            expression(json!({"key": "mode", "operator": "NotIn", "values": ["a b"]})),
            ("requiredGameServerSelector", bad_selector.clone()),
            ("preferredGameServerSelectors", json!([bad_selector])),
            counter(json!({"action": "Increment"})),
            counter(json!({"amount": 1})),
            counter(json!({"action": "Increment", "amount": -1})),
            counter(json!({"action": "increment", "amount": 1})),
            counter(json!({"action": "", "amount": 1, "capacity": 3})),
            counter(json!({"action": "Increment", "amount": most})),
            counter(json!({"action": "Decrement", "amount": most})),
            counter(json!({"capacity": -1})),
            ("counters", json!({"absent": {"capacity": 1}})),
            ("lists", json!({"absent": {"addValues": ["ana"]}})),
            ("lists", json!({"players": {"capacity": -1}})),
            ("lists", json!({"players": {"capacity": 1000}})),
            (
                "lists",
                json!({"players": {"capacity": 1001, "addValues": PLAYERS}}),
            ),
            ("priorities", json!([{"type": "List"}])),
            ("priorities", json!([{"key": "absent"}])),
            label("mode", &long),
            label("mode", &format!("{long}x")),
            label("Upper.example/a", "x"),
            label("/a", "x"),
            label("mode", "é"),
            ("metadata", json!({"annotations": {"a/b/c": "x"}})),
            ("metaPatch", json!({"labels": {"a b": "x"}})),
        ];
        self.0.choice(oddities).unwrap()
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.0.u8(..100) < percent
    }

    fn pick(&mut self, texts: &[&str]) -> Value {
        texts[self.0.usize(..texts.len())].into()
    }

    fn some(&mut self, min: usize, max: usize, item: impl Fn(&mut Self) -> Value) -> Value {
        (0..self.0.usize(min..=max)).map(|_| item(self)).collect()
    }

    /// Each key is in it with this chance.
    fn map(&mut self, keys: &[&str], percent: u8, value: impl Fn(&mut Self) -> Value) -> Value {
        let mut map = Map::new();
        for key in keys {
            if self.chance(percent) {
                map.insert(key.to_string(), value(self));
            }
        }
        map.into()
    }
}
