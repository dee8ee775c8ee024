//! Real agents on tokio's paused clock, against an API server in memory whose watches lag and
//! whose requests get lost.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    ops::Range,
    time::SystemTime,
};

use allocgate_api::{
    ATTEMPT_LABEL, BEGAN_ANNOTATION, DatedStamp, Lookup, MATCH_LABEL, NO_SERVER_MESSAGE,
    RECEIPTS_ANNOTATION, Stamp, grpc,
};
use allocgate_model::{Counter, GameServer, List, State};
use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::*;
use crate::receipts::{Receipt, Receipts};

const NAMESPACE: &str = "games";

/// Every version of every server, in order. A version's number is its position plus one.
struct Etcd {
    log: Vec<Stored>,
    random: fastrand::Rng,
    /// The percentage of writes that are lost, land late, or land and lose their answer.
    faults: u8,
    /// The milliseconds that a request or an answer takes.
    travel: Range<u64>,
    /// Writes to this server are forbidden.
    protected: String,
    /// A watch that is asked to catch up gives nothing, and seems to be up to date.
    has_silent_watches: bool,
    lists_by_label: usize,
}

#[derive(Clone)]
struct Api {
    etcd: Arc<Mutex<Etcd>>,
    view: Arc<View>,
    /// How much of the log its watch has given.
    watched: Arc<Mutex<usize>>,
}

impl Etcd {
    fn new(seed: u64, servers: usize, seats: i64) -> Arc<Mutex<Self>> {
        let mut etcd = Self {
            log: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            faults: 0,
            travel: 1..6,
            protected: String::new(),
            has_silent_watches: false,
            lists_by_label: 0,
        };
        for number in 0..servers {
            let (values, capacity) = (Vec::new(), seats);
            let maps = List {
                values: vec!["dunes".into()],
                capacity: 1,
            };
            etcd.put(GameServer {
                namespace: NAMESPACE.into(),
                name: format!("server-{number:03}"),
                node_name: format!("node-{}", number % 3),
                state: State::Ready,
                lists: [
                    ("players".into(), List { values, capacity }),
                    ("maps".into(), maps),
                ]
                .into(),
                counters: [(
                    "rooms".into(),
                    Counter {
                        count: 0,
                        capacity: 1000,
                    },
                )]
                .into(),
                ..GameServer::default()
            });
        }
        Arc::new(Mutex::new(etcd))
    }

    fn put(&mut self, server: GameServer) -> Stored {
        let (uid, version) = (server.name.clone(), self.log.len() as u64 + 1);
        self.log.push(Stored {
            server,
            uid,
            version,
        });
        self.log[self.log.len() - 1].clone()
    }

    fn latest(&self) -> BTreeMap<String, Stored> {
        (self.log.iter().map(|it| (it.uid.clone(), it.clone()))).collect()
    }

    fn get(&self, name: &str) -> Option<&Stored> {
        self.log.iter().rfind(|stored| stored.uid == name)
    }

    fn write(&mut self, version: u64, after: GameServer) -> Result<Stored, WriteError> {
        match self
            .get(&after.name)
            .is_some_and(|stored| stored.version == version)
        {
            _ if after.name == self.protected => Err(WriteError::Forbidden("protected".into())),
            _ if after.annotations.contains_key("spoilt") => {
                Err(WriteError::Invalid("spoilt".into()))
            }
            true => Ok(self.put(after)),
            false => Err(WriteError::Conflict),
        }
    }
}

impl Api {
    /// An agent whose watch comes round this often.
    fn agent(etcd: &Arc<Mutex<Etcd>>, lag: Duration) -> Arc<Agent> {
        let api = Self {
            etcd: etcd.clone(),
            view: View::new([NAMESPACE.into()].into()),
            watched: Arc::default(),
        };
        api.view.begin_list(NAMESPACE);
        api.watch();
        api.view.set_current(NAMESPACE);
        let agent = Agent::new(api.view.clone(), api.clone(), 10_000, &Registry::new());
        let watched_for = Arc::downgrade(&agent);
        tokio::spawn(async move {
            while watched_for.strong_count() > 0 {
                sleep(lag).await;
                api.watch();
            }
        });
        agent
    }

    fn watch(&self) {
        let (etcd, mut watched) = (self.etcd.lock(), self.watched.lock());
        (etcd.log[*watched..].iter()).for_each(|stored| self.view.watched(stored.clone()));
        *watched = etcd.log.len();
    }

    async fn travel(&self) {
        let time = {
            let Etcd { random, travel, .. } = &mut *self.etcd.lock();
            random.u64(travel.clone())
        };
        sleep(ms(time)).await;
    }

    async fn ask<T>(&self, request: impl FnOnce(&mut Etcd) -> T) -> T {
        self.travel().await;
        let answer = request(&mut self.etcd.lock());
        self.travel().await;
        answer
    }
}

impl ApiServer for Api {
    fn write<'a>(
        &'a self,
        before: &'a Stored,
        after: &'a GameServer,
    ) -> BoxFuture<'a, Result<Stored, WriteError>> {
        let (version, after) = (before.version, after.clone());
        let (is_faulty, kind, delay) = {
            let Etcd { random, faults, .. } = &mut *self.etcd.lock();
            (
                random.u8(..100) < *faults,
                random.u8(..4),
                random.u64(..6000),
            )
        };
        let lost = Err(WriteError::Unanswered("lost".into()));
        Box::pin(async move {
            match (is_faulty, kind) {
                (false, _) => self.ask(|etcd| etcd.write(version, after)).await,
                (_, 0) => pending().await,
                (_, 1) => self.ask(|etcd| etcd.write(version, after)).await.and(lost),
                (_, 2) => Err(WriteError::Throttled("busy".into())),
                _ => {
                    let etcd = self.etcd.clone();
                    tokio::spawn(
                        sleep(ms(delay)).map(move |()| drop(etcd.lock().write(version, after))),
                    );
                    lost
                }
            }
        })
    }

    fn get<'a>(
        &'a self,
        _: &'a str,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Option<Stored>, String>> {
        self.ask(|etcd| Ok(etcd.get(name).cloned())).boxed()
    }

    fn in_matches<'a>(
        &'a self,
        _: &'a str,
        matches: &'a [&'a str],
    ) -> BoxFuture<'a, Result<Vec<Stored>, String>> {
        self.etcd.lock().lists_by_label += 1;
        let is_in_one =
            |it: &Stored| matches.contains(&it.server.label(MATCH_LABEL).unwrap_or_default());
        (self.ask(move |etcd| Ok(etcd.latest().into_values().filter(is_in_one).collect()))).boxed()
    }

    fn catch_up<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async {
            self.travel().await;
            if !self.etcd.lock().has_silent_watches {
                self.watch();
            }
            Ok(())
        })
    }

    fn record(&self, _: Event) -> BoxFuture<'_, Result<(), String>> {
        async { Ok(()) }.boxed()
    }
}

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

async fn send(agent: &Arc<Agent>, request: Value) -> Result<pb::AllocationResponse, Refusal> {
    send_within(agent, request, None).await
}

async fn send_within(
    agent: &Arc<Agent>,
    mut request: Value,
    time: Option<Duration>,
) -> Result<pb::AllocationResponse, Refusal> {
    request["namespace"] = NAMESPACE.into();
    let request = allocgate_api::json::read_request(request.to_string().as_bytes());
    agent.serve(&request.unwrap().message, time).await
}

/// A request that seats this player and counts a room, under a stamp of the player's name.
fn seat(player: &str, can_share: bool) -> Value {
    let open = json!({"gameServerState": "ALLOCATED", "lists": {"players": {"minAvailable": 1}}});
    json!({
        "gameServerSelectors": if can_share { json!([open, {}]) } else { json!([{}]) },
        "metadata": {"labels": {ATTEMPT_LABEL: player}},
        "lists": {"players": {"addValues": [player]}},
        "counters": {"rooms": {"action": "Increment", "amount": 1}},
    })
}

fn lookup(label: &str, stamp: &str) -> Value {
    json!({"gameServerSelectors": [{"gameServerState": "ALLOCATED", "matchLabels": {label: stamp}}]})
}

async fn look_up(
    agent: &Arc<Agent>,
    lookup: Lookup,
    stamp: Stamp,
    sent_at: Option<SystemTime>,
) -> Result<pb::AllocationResponse, Refusal> {
    let frame = lookup.frame(NAMESPACE, DatedStamp { stamp, sent_at });
    agent.serve(&frame[grpc::PREFIX_LEN..], None).await
}

fn is_no_server<T>(result: &Result<T, Refusal>) -> bool {
    (result.as_ref().err()).is_some_and(|refusal| refusal.status.message == NO_SERVER_MESSAGE)
}

#[tokio::test(start_paused = true)]
async fn whatever_is_lost_each_answer_is_true_and_each_attempt_happens_once() {
    let mut outcomes = BTreeMap::new();
    for seed in 0..90 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (seats, can_share) = (random.i64(1..12), random.bool());
        let etcd = Etcd::new(seed, random.usize(1..25), seats);
        etcd.lock().faults = [0, 20, 60][seed as usize % 3];
        let copies = [0; 3].map(|_| Api::agent(&etcd, ms(1 << random.u32(..12))));
        let spread = 1 << random.u32(..12);
        let calls = Vec::from_iter((0..60).map(|number| {
            let (agent, delay) = (&copies[random.usize(..3)], ms(random.u64(..spread)));
            // One caller in ten hangs up.
            let patience = ms(if number % 10 == 9 {
                random.u64(..30)
            } else {
                60_000
            });
            async move {
                sleep(delay).await;
                timeout(patience, send(agent, seat(&number.to_string(), can_share)))
                    .await
                    .ok()
            }
        }));
        let game = async {
            for _ in 0..20 {
                sleep(ms(spread / 10)).await;
                let mut etcd = etcd.lock();
                let mut server = random.choice(etcd.latest().into_values()).unwrap().server;
                server
                    .labels
                    .insert("tick".into(), etcd.log.len().to_string());
                etcd.put(server);
            }
        };
        let (results, ()) = tokio::join!(join_all(calls), game);
        sleep(LONGEST_CALL).await;

        let servers = Vec::from_iter(
            etcd.lock()
                .latest()
                .into_values()
                .map(|stored| stored.server),
        );
        let players = |server: &GameServer| server.lists["players"].values.clone();
        for server in &servers {
            assert_eq!(
                server.counters["rooms"].count as usize,
                players(server).len(),
                "seed {seed}"
            );
            assert!(can_share || players(server).len() <= 1, "seed {seed}");
        }
        let has_room = |it: &GameServer| {
            it.state == State::Ready || can_share && it.lists["players"].available() > 0
        };
        for (number, result) in results.iter().enumerate() {
            let (player, context) = (
                number.to_string(),
                format!("seed {seed}, call {number}: {result:?}"),
            );
            let seated = servers
                .iter()
                .filter(|server| players(server).contains(&player));
            let seated = Vec::from_iter(seated.map(|server| server.name.clone()));
            let code = match result {
                Some(Ok(answer)) => {
                    assert_eq!(
                        seated,
                        std::slice::from_ref(&answer.game_server_name),
                        "{context}"
                    );
                    "OK"
                }
                Some(Err(refusal)) => allocgate_api::CODE_NAMES[refusal.code as usize],
                None => "hung up",
            };
            match code {
                "OK" | "DeadlineExceeded" | "hung up" => assert!(seated.len() <= 1, "{context}"),
                "ResourceExhausted" => assert!(
                    seated.is_empty() && !servers.iter().any(has_room),
                    "{context}"
                ),
                _ => assert!(seated.is_empty() && seed % 3 != 0, "{context}"),
            }
            let found = send(&copies[number % 3], lookup(ATTEMPT_LABEL, &player)).await;
            assert_eq!(
                Vec::from_iter(found.map(|it| it.game_server_name)),
                seated,
                "{context}"
            );
            *outcomes.entry(code).or_insert(0) += 1;
        }
    }
    for code in [
        "OK",
        "ResourceExhausted",
        "DeadlineExceeded",
        "Aborted",
        "hung up",
    ] {
        assert!(outcomes.get(code) > Some(&10), "{outcomes:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_never_pauses_does_not_shut_the_other_out() {
    let etcd = Etcd::new(1, 1, 1000);
    // At an even pace, the other copy cannot win a race by luck.
    etcd.lock().travel = 3..4;
    let [busy, other] = [0; 2].map(|_| Api::agent(&etcd, ms(100)));
    let call = async |agent, delay, player: String| {
        sleep(ms(delay)).await;
        let began = Instant::now();
        send(agent, seat(&player, true)).await.unwrap();
        began.elapsed()
    };
    let stream = join_all((0..950).map(|number| call(&busy, 2 * number, format!("a{number}"))));
    let few = join_all((0..10).map(|number| call(&other, 100 * number, format!("b{number}"))));
    let (_, waits) = tokio::join!(stream, few);
    assert!(waits.iter().all(|wait| *wait < ms(400)), "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn calls_that_need_a_write_each_spread_rather_than_wait_for_long() {
    // Each case has the servers, whether calls have metadata of their own, and the servers used.
    for (servers, has_metadata, used) in [(8, false, 1..=1), (8, true, 2..=4), (1, true, 1..=1)] {
        for (seed, copies, gap) in [(1, 1, 0), (2, 1, 16), (3, 2, 0), (4, 2, 16)] {
            let etcd = Etcd::new(seed, servers, 100);
            etcd.lock().travel = 20..26;
            let agents = [0; 2].map(|_| Api::agent(&etcd, ms(40)));
            let call = async |number: u64| {
                sleep(ms(gap * number)).await;
                let mut request = seat(&number.to_string(), true);
                if has_metadata {
                    request["metadata"]["annotations"] = json!({"session": number.to_string()});
                }
                // A value that every server has does not tie a newcomer to one of them.
                if seed % 2 == 0 {
                    let open = &mut request["gameServerSelectors"][0];
                    open["lists"]["maps"] = json!({"containsValue": "dunes"});
                }
                let began = Instant::now();
                let answer = send(&agents[number as usize % copies], request).await;
                (answer.unwrap().game_server_name, began.elapsed())
            };
            let (names, waits): (BTreeSet<_>, BTreeSet<_>) =
                join_all((0..60).map(call)).await.into_iter().unzip();
            let context = format!("seed {seed}: {:?} on {names:?}", waits.last());
            assert!(used.contains(&names.len()), "{context}");
            assert!(servers == 1 || waits.last() < Some(&ms(1100)), "{context}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn players_who_return_together_wait_for_their_own_match_however_long_its_queue() {
    let etcd = Etcd::new(1, 4, 50);
    etcd.lock().travel = 20..26;
    let agent = Api::agent(&etcd, ms(40));
    let players = || (0..50).map(|number| number.to_string());
    join_all(players().map(|player| send(&agent, seat(&player, true)))).await;
    let come_back = async |player: String| {
        let mut request = seat(&player, true);
        let own = json!({"players": {"containsValue": player}});
        let own = json!({"gameServerState": "ALLOCATED", "lists": own});
        request["gameServerSelectors"] = json!([own, {}]);
        request["metadata"] = json!({"annotations": {"session": player}});
        send(&agent, request).await.unwrap().game_server_name
    };
    let names = BTreeSet::from_iter(join_all(players().map(come_back)).await);
    assert_eq!(names.len(), 1, "{names:?}");
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_write_cannot_begin_in_time_is_refused_then_and_takes_no_seat() {
    let etcd = Etcd::new(1, 1, 4);
    etcd.lock().travel = 400..401;
    let agent = Api::agent(&etcd, ms(1));
    let call = async |player: &str, within| {
        let (mut request, began) = (seat(player, true), Instant::now());
        request["metadata"]["annotations"] = json!({"session": player});
        let result = send_within(&agent, request, Some(ms(within))).await;
        (result.err().map(|it| it.code), began.elapsed())
    };
    let calls = [("a", 100), ("b", 100), ("c", 900), ("d", 900), ("e", 5000)];
    let results = join_all(calls.map(|(player, within)| call(player, within))).await;
    let aborted = |at| (Some(10), ms(at));
    let served = |at| (None, ms(at));
    assert_eq!(
        results,
        [
            served(800),
            aborted(100),
            served(1600),
            aborted(900),
            served(2400)
        ]
    );
    assert_eq!(
        etcd.lock().get("server-000").unwrap().server.lists["players"].values,
        ["a", "c", "e"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_lagging_view_finds_a_new_match_and_not_an_ended_one() {
    let etcd = Etcd::new(1, 1, 4);
    let [first, lagging] = [1, 60_000].map(|lag| Api::agent(&etcd, ms(lag)));
    let begin = json!({"metadata": {"labels": {MATCH_LABEL: "m", ATTEMPT_LABEL: "m"}}});
    let name = send(&first, begin).await.unwrap().game_server_name;
    let found = send(&lagging, lookup(MATCH_LABEL, "m")).await.unwrap();
    assert_eq!(found.game_server_name, name);

    let mut server = etcd.lock().get(&name).unwrap().server.clone();
    server.state = State::Ready;
    let version = etcd.lock().put(server).version;
    for label in [MATCH_LABEL, ATTEMPT_LABEL] {
        assert!(is_no_server(&send(&lagging, lookup(label, "m")).await));
    }
    assert_eq!(etcd.lock().log.len() as u64, version);
}

#[tokio::test(start_paused = true)]
async fn only_a_match_that_a_silent_watch_could_hide_costs_a_list() {
    let etcd = Etcd::new(1, 3, 4);
    let [first, silent] = [1, 60_000].map(|lag| Api::agent(&etcd, ms(lag)));
    etcd.lock().has_silent_watches = true;
    let now = SystemTime::now();
    let long_ago = Some(now - ms(11_000));
    assert!(is_no_server(
        &look_up(&silent, Lookup::FindMatch, Stamp::new(), long_ago).await
    ));
    assert_eq!(etcd.lock().lists_by_label, 0);

    // The second is from a gateway whose clock is behind, and the third from an older handle.
    for sent_at in [Some(now), Some(now - ms(5000)), None] {
        let stamp = Stamp::new();
        let begin = json!({"metadata": {"labels": {MATCH_LABEL: stamp}}});
        let begun = send(&first, begin).await.unwrap();
        let found = look_up(&silent, Lookup::FindMatch, stamp, sent_at).await;
        assert_eq!(found.unwrap().game_server_name, begun.game_server_name);
    }
}

#[tokio::test(start_paused = true)]
async fn a_share_label_counts_in_its_own_match_and_a_receipt_whenever_that_began() {
    let etcd = Etcd::new(1, 1, 4);
    let (by_label, by_receipt) = (Stamp::for_sharing(0), Stamp::for_sharing(1));
    let mut server = etcd.lock().log[0].server.clone();
    server.state = State::Allocated;
    (server.labels).insert("allocgate.dev/share-0".into(), by_label.into());
    (server.annotations).insert(BEGAN_ANNOTATION.into(), "2000".into());
    etcd.lock().put(server);
    let agent = Api::agent(&etcd, ms(1));
    for player in [by_receipt.into(), "later".to_owned()] {
        send(&agent, seat(&player, true)).await.unwrap();
    }
    let find = |stamp, at| {
        look_up(
            &agent,
            Lookup::FindShared,
            stamp,
            Some(SystemTime::UNIX_EPOCH + ms(at)),
        )
    };
    assert!(find(by_label, 2000).await.is_ok());
    assert!(is_no_server(&find(by_label, 1999).await));
    assert!(find(by_receipt, 1999).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_server_that_has_dropped_receipts_casts_doubt_only_on_attempts_of_that_time() {
    let etcd = Etcd::new(1, 1, 4);
    let mut server = etcd.lock().log[0].server.clone();
    let (mut receipts, now) = (Receipts::default(), SystemTime::now());
    (0..2000).for_each(|number| receipts.add(Receipt::of(&number.to_string()), now));
    server.state = State::Allocated;
    receipts.put_on(&mut server);
    etcd.lock().put(server);
    let agent = Api::agent(&etcd, ms(1));
    let find = |at| look_up(&agent, Lookup::FindShared, Stamp::for_sharing(0), Some(at));
    assert!(
        find(now)
            .await
            .unwrap_err()
            .status
            .message
            .contains("may have happened")
    );
    assert!(is_no_server(&find(now + ms(6000)).await));
}

#[tokio::test(start_paused = true)]
async fn a_refused_write_costs_only_the_call_or_the_server_that_caused_it() {
    let etcd = Etcd::new(1, 2, 20);
    etcd.lock().protected = "server-000".into();
    let agent = Api::agent(&etcd, ms(1));
    let calls = (0..10).map(|number| {
        let mut request = seat(&number.to_string(), true);
        if number == 5 {
            request["metadata"]["annotations"] = json!({"spoilt": ""});
        }
        send(&agent, request)
    });
    let results = join_all(calls).await;
    let served = results
        .iter()
        .flatten()
        .map(|it| it.game_server_name.as_str());
    assert_eq!(Vec::from_iter(served), ["server-001"; 9]);
    assert!(
        results[5]
            .as_ref()
            .unwrap_err()
            .status
            .message
            .ends_with("spoilt")
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_that_would_hold_up_the_others_is_refused() {
    let agent = Api::agent(&Etcd::new(1, 500, 4), ms(1));
    let hopeless =
        |count| json!({"gameServerSelectors": vec![json!({"lists": {"none": {}}}); count]});
    assert!(is_no_server(&send(&agent, hopeless(800)).await));
    for (count, why) in [(5000, "too many or too long"), (10_001, "10000 selectors")] {
        let refusal = send(&agent, hopeless(count)).await.unwrap_err();
        assert!(refusal.status.message.contains(why), "{refusal:?}");
    }
    let priorities = json!({"priorities": vec![json!({"key": "none"}); 5000]});
    let refusal = send(&agent, priorities).await.unwrap_err();
    assert!(refusal.status.message.contains("too many"), "{refusal:?}");
}

#[tokio::test(start_paused = true)]
async fn a_new_list_drops_the_servers_that_went_unseen() {
    let etcd = Etcd::new(1, 3, 4);
    let agent = Api::agent(&etcd, ms(60_000));
    agent.view.begin_list(NAMESPACE);
    let refusal = send(&agent, json!({})).await.unwrap_err();
    assert!(refusal.status.message.contains("stale"), "{refusal:?}");
    agent.view.listed(etcd.lock().log[2].clone());
    agent.view.end_list(NAMESPACE, 3);
    agent.view.set_current(NAMESPACE);
    let results = join_all([0; 2].map(|_| send(&agent, json!({})))).await;
    assert_eq!(results[0].as_ref().unwrap().game_server_name, "server-002");
    assert!(is_no_server(&results[1]));
}

#[tokio::test(start_paused = true)]
async fn a_selector_by_player_slots_is_honoured() {
    let etcd = Etcd::new(1, 0, 4);
    for slots in 0..4 {
        etcd.lock().put(GameServer {
            namespace: NAMESPACE.into(),
            name: format!("with-{slots}"),
            state: State::Ready,
            player_slots: Some(slots),
            ..GameServer::default()
        });
    }
    let agent = Api::agent(&etcd, ms(1));
    let request =
        json!({"gameServerSelectors": [{"players": {"minAvailable": 1, "maxAvailable": 2}}]});
    let results = join_all([0; 3].map(|_| send(&agent, request.clone()))).await;
    let names = BTreeSet::from_iter(results.into_iter().flatten().map(|it| it.game_server_name));
    assert_eq!(Vec::from_iter(names), ["with-1", "with-2"]);
}

#[test]
fn stored_receipts_stay_readable_and_count_only_in_their_match() {
    let mut server = GameServer {
        state: State::Allocated,
        labels: [(MATCH_LABEL.into(), "first".into())].into(),
        annotations: [(
            RECEIPTS_ANNOTATION.into(),
            "p5N7ZLjKpY+nk3tkuMqlj2s1++AWNnqstnpKAWs1++A".into(),
        )]
        .into(),
        ..GameServer::default()
    };
    let receipts = Vec::from_iter(Receipts::on(&server).all());
    assert_eq!(receipts, ["first", "second"].map(Receipt::of));
    server.labels.insert(MATCH_LABEL.into(), "another".into());
    assert_eq!(Receipts::on(&server).all().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_caller_cannot_forge_or_see_receipts() {
    let etcd = Etcd::new(1, 1, 4);
    let agent = Api::agent(&etcd, ms(1));
    let mut request = seat("ana", false);
    request["metadata"]["annotations"] = json!({RECEIPTS_ANNOTATION: "forged"});
    let answer = send(&agent, request).await.unwrap();
    assert!(
        !answer
            .metadata
            .unwrap()
            .annotations
            .contains_key(RECEIPTS_ANNOTATION)
    );
    assert!(Receipts::on(&etcd.lock().log[1].server).contains(Receipt::of("ana")));
    let page = v1::ServersRequest {
        namespace: NAMESPACE.into(),
        selector: Some(pb::GameServerSelector {
            game_server_state: 1,
            ..Default::default()
        }),
        ..Default::default()
    };
    let listed = agent.serve_list(&page.encode_to_vec()).await.unwrap();
    assert!(listed.servers.len() == 1 && !format!("{listed:?}").contains(RECEIPTS_ANNOTATION));
}

#[tokio::test(start_paused = true)]
async fn a_match_that_ends_before_its_write_is_answered_does_not_begin_again() {
    let mut unanswered_matches = 0;
    for seed in 0..40 {
        let etcd = Etcd::new(seed, 2, 4);
        etcd.lock().faults = 60;
        let agent = Api::agent(&etcd, ms(1));
        let is_allocated = |it: &Stored| it.server.state == State::Allocated;
        let game = async {
            loop {
                sleep(ms(15)).await;
                let mut etcd = etcd.lock();
                for Stored { mut server, .. } in etcd.latest().into_values().filter(is_allocated) {
                    server.state = State::Ready;
                    server.labels.clear();
                    etcd.put(server);
                }
            }
        };
        let begin = json!({"metadata": {"labels": {MATCH_LABEL: "m", ATTEMPT_LABEL: "m"}}});
        let result = tokio::select! {
            result = send(&agent, begin) => result,
            never = game => never,
        };
        let matches = etcd.lock().log.iter().filter(|it| is_allocated(it)).count();
        assert!(matches <= 1, "seed {seed}: {matches} matches");
        unanswered_matches += usize::from(matches == 1 && result.is_err());
    }
    assert!(unanswered_matches >= 5, "{unanswered_matches}");
}
