//! The demo's remote control, behind the one-line commands that it prints.

use std::sync::Arc;

use allocgate_net::listener::{Page, line};
use http::{Method, StatusCode};
use tokio::sync::{Notify, watch};

use crate::cli::simulate::{Simulation, json_page};

const USAGE: &str = "POST /CLUSTER/{fill,kill,freeze,revive}, POST /traffic/{start,stop,rush}, \
    POST /version/{rollout,rollback} \
    or GET /CLUSTER/{gameservers,fleets}, where CLUSTER is eu-1, eu-2 or us-1";

pub struct Controls {
    pub clusters: Vec<(&'static str, Simulation)>,
    pub traffic: watch::Sender<bool>,
    pub rolls_out: watch::Sender<bool>,
    pub rush: Arc<Notify>,
}

impl Controls {
    pub fn act(&self, method: &Method, path: &str) -> Page {
        self.try_act(method, path)
            .unwrap_or_else(|| line(StatusCode::NOT_FOUND, USAGE))
    }

    fn try_act(&self, method: &Method, path: &str) -> Option<Page> {
        let (name, action) = path.strip_prefix('/')?.split_once('/')?;
        let cluster = self.clusters.iter().find(|(each, _)| *each == name);
        let cluster = cluster.map(|(_, cluster)| &cluster.simulator);
        let now = match (method, action) {
            (&Method::GET, "gameservers") => return Some(json_page(cluster?.listing())),
            (&Method::GET, "fleets") => return Some(json_page(cluster?.fleet_listing())),
            (&Method::POST, "rush") if name == "traffic" => {
                self.rush.notify_one();
                "is rushing in; us-1 starts servers as eu-1 and eu-2 near their maximum"
            }
            (&Method::POST, "start" | "stop") if name == "traffic" => {
                self.traffic.send_replace(action == "start");
                if action == "start" {
                    "is running"
                } else {
                    "has stopped"
                }
            }
            (&Method::POST, "rollout") if name == "version" => {
                self.traffic.send_replace(true);
                self.rolls_out.send_replace(true);
                "arena-next starts from zero, and gets 5%, 50% and then all of the calls, 20 s apart"
            }
            (&Method::POST, "rollback") if name == "version" => {
                self.rolls_out.send_replace(false);
                "arena gets all of the calls again, and arena-next returns to zero"
            }
            (&Method::POST, "fill") => {
                cluster?.pause();
                cluster?.fill();
                "is full until it is revived"
            }
            (&Method::POST, "kill") => {
                cluster?.refuse();
                "refuses connections until it is revived"
            }
            (&Method::POST, "freeze") => {
                cluster?.silence();
                "is silent until it is revived"
            }
            (&Method::POST, "revive") => {
                cluster?.heal();
                cluster?.end_matches(|_| true);
                "is back; its matches have ended and new servers are starting"
            }
            _ => return None,
        };
        Some(line(StatusCode::OK, &format!("{name} {now}")))
    }
}
