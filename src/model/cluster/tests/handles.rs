//! The gateway's own frames and the reaper's rule, through every way that a server can be reused.

use std::{collections::HashMap, time::Instant};

use allocgate_api::{Forward, Handle, Lookup, Origin, Request, Server, Stamp, Tenancy, grpc};
use allocgate_kubernetes::reap::rule::{History, Phase, Players, Rule, Sighting, Verdict};
use bytes::Bytes;

use super::*;

/// The truth about a server's present match.
#[derive(Default)]
struct Match {
    /// The handle that its first caller was given, if any.
    handle: Option<Handle>,
    /// It took over a Ready server and left an earlier match's handle on it.
    is_unmarked: bool,
    bypassed_the_gateway: bool,
    is_shared: bool,
    is_released: bool,
}

struct Story {
    cluster: Cluster,
    now: Duration,
    matches: HashMap<String, Match>,
    handles: Vec<Handle>,
}

impl Story {
    fn send(&mut self, frame: Bytes) -> Option<Server> {
        let request = pb::AllocationRequest::decode(grpc::unframe(frame, false, 0).unwrap());
        let answer = self
            .cluster
            .allocate(&request.unwrap(), &mut Taken::new(), self.now);
        Server::from_cluster(&answer.ok()?.encode_to_vec(), "here").unwrap()
    }

    fn forward(&mut self, request: &Request, stamp: Option<Stamp>) -> Option<String> {
        let to = Forward {
            namespace: "default",
            stamp,
            allocated_only: false,
            returning_only: false,
            now: std::time::SystemTime::now(),
            selectors: None,
        };
        self.send(request.forward(to))
            .map(|server| server.name().into())
    }

    fn allocate(&mut self, random: &mut fastrand::Rng) {
        let either = json!([{"gameServerState": "ALLOCATED"}, {"gameServerState": "READY"}]);
        let handle = Handle::new(Origin {
            namespace: "default",
            cluster: "eu",
            cluster_namespace: "default",
            endpoints: &[],
            key: None,
            now: std::time::SystemTime::now(),
        });
        let mut new = Match {
            is_unmarked: true,
            ..Match::default()
        };
        let name = match random.u8(..6) {
            0 => {
                new.bypassed_the_gateway = true;
                self.forward(&parsed(json!({})), None)
            }
            // A replica from before handles.
            1 => {
                let stamped =
                    request(json!({"metadata": {"labels": {ATTEMPT_LABEL: Stamp::new()}}}));
                let frame = grpc::frame_with(0, |out| stamped.encode(out).unwrap());
                self.send(frame).map(|server| server.name().into())
            }
            2 => self.forward(
                &parsed(json!({"gameServerSelectors": either})),
                Some(Stamp::new()),
            ),
            _ => {
                (new.handle, new.is_unmarked) = (Some(handle.clone()), false);
                self.handles.push(handle.clone());
                self.forward(&parsed(json!({})), Some(handle.stamp()))
            }
        };
        if let Some(name) = name {
            self.matches
                .entry(name)
                .and_modify(Match::share)
                .or_insert(new);
        }
    }

    /// Checks that a find or a join reached the handle's own match, as far as labels can tell.
    fn check_reach(&self, handle: &Handle, reached: Option<&str>) {
        let is_own = |game: &Match| game.handle.as_ref() == Some(handle) && !game.is_released;
        match self.matches.iter().find(|(_, game)| is_own(game)) {
            Some((name, _)) => assert_eq!(reached, Some(&**name)),
            None => assert!(reached.is_none_or(|name| self.matches[name].is_unmarked)),
        }
    }

    /// Returns whether a server was labelled.
    fn release(&mut self, handle: &Handle) -> bool {
        let Some(server) = self.send(Lookup::MarkOrphaned.frame("default", handle.dated_stamp()))
        else {
            let is_sole = |game: &Match| game.handle.as_ref() == Some(handle) && !game.is_shared;
            assert!(
                self.matches
                    .values()
                    .all(|game| !is_sole(game) || game.is_released)
            );
            return false;
        };
        let game = self.matches.get_mut(server.name()).unwrap();
        assert!(!game.is_shared);
        // Only the reaper can protect a match that no gateway knows of.
        if !game.bypassed_the_gateway {
            assert_eq!(game.handle.as_ref(), Some(handle));
            game.is_released = true;
        }
        true
    }
}

impl Match {
    /// A released server that a backfill takes is a new match.
    fn share(&mut self) {
        if self.is_released {
            *self = Self::default();
        }
        self.is_shared = true;
    }
}

fn parsed(json: Value) -> Request {
    Request::parse(request(json).encode_to_vec().into()).unwrap()
}

#[test]
fn a_release_ends_its_own_match_and_never_another() {
    let (rule, start) = (
        Rule {
            grace: seconds(2),
            unjoined_after: None,
        },
        Instant::now(),
    );
    let (mut reaped, mut refused, mut spared) = (0, 0, 0);
    for seed in 0..200 {
        println!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let mut story = Story {
            cluster: cluster(&[Fleet::new("game", 2)]),
            now: START,
            matches: HashMap::new(),
            handles: Vec::new(),
        };
        let mut histories = HashMap::new();
        for second in 0..80 {
            story.now = seconds(second);
            let handle = random.choice(story.handles.iter().rev().take(4)).cloned();
            match (random.u8(..9), handle) {
                (0 | 1, _) => {
                    let names = Vec::from_iter(
                        story
                            .cluster
                            .servers(story.now)
                            .map(|server| server.name.clone()),
                    );
                    let name = random.choice(names).unwrap();
                    story
                        .cluster
                        .edit(&name, |server| server.state = State::Ready, story.now);
                    story.matches.remove(&name);
                }
                (2, Some(handle)) => {
                    let found =
                        story.send(Lookup::FindMatch.frame("default", handle.dated_stamp()));
                    story.check_reach(&handle, found.as_ref().map(Server::name));
                    if let Some(found) = found.filter(|found| story.matches[found.name()].is_shared)
                    {
                        assert_eq!(found.tenancy, Tenancy::Shared);
                    }
                }
                (3, Some(handle)) => {
                    let joined =
                        story.forward(&parsed(json!({})).joining(&handle), Some(Stamp::new()));
                    story.check_reach(&handle, joined.as_deref());
                    joined
                        .and_then(|name| story.matches.get_mut(&name))
                        .map(Match::share);
                }
                (4 | 5, Some(handle)) => refused += usize::from(!story.release(&handle)),
                _ => story.allocate(&mut random),
            }

            let now = start + story.now;
            for server in Vec::from_iter(story.cluster.servers(story.now).cloned()) {
                let sighting = Sighting {
                    phase: if server.state == State::Allocated {
                        Phase::Allocated
                    } else {
                        Phase::Free
                    },
                    label: server.label(ATTEMPT_LABEL).unwrap_or_default().into(),
                    last_allocated: server.annotations.get("agones.dev/last-allocated").cloned(),
                    players: Some(Players::default()),
                    ..Sighting::default()
                };
                let history = History::after(histories.get(&server.name), sighting, now);
                let game = story.matches.get(&server.name);
                spared +=
                    usize::from(server.is_orphaned() && game.is_some_and(|game| !game.is_released));
                if matches!(rule.verdict(&history, true, start, now), Verdict::Delete(_)) {
                    assert!(story.matches.remove(&server.name).unwrap().is_released);
                    story.cluster.delete(&server.name, story.now);
                    reaped += 1;
                }
                histories.insert(server.name, history);
            }
        }
    }
    assert!(
        reaped > 50 && refused > 50 && spared > 50,
        "{reaped} {refused} {spared}"
    );
}
