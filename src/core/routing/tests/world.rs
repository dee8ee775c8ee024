//! Many call machines against simulated clusters, on a virtual clock in milliseconds.
//! [`Scenario::run`] checks the invariants on every run.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    task::Wake,
    time::{Duration, Instant},
};

use allocgate_api::{Failure, Server};
use allocgate_config::policy::Policy;
use fastrand::Rng;
use parking_lot::Mutex;

use super::{invariants, policy};
use crate::routing::*;

pub const RULES: Rules = Rules {
    connect_timeout: Duration::from_secs(2),
    attempt_timeout: Duration::from_secs(10),
    fail_on_unknown: false,
    stamped: true,
};
pub const BATCH: u64 = 500;

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Hang,
    /// Allocates, and never answers.
    LoseAnswer,
    /// Resets the stream at once, and allocates this much later.
    Reset(u64),
    /// Allocates and answers this much later, even if cancelled.
    Late(u64),
    Internal,
    Contention,
    Invalid,
    Refuse,
    Return,
    Crowd,
    NoConnection,
}

#[derive(Debug, Clone, Copy)]
pub enum Change {
    Add(usize),
    Drain(bool),
    Stand(Standing),
    Fail(Option<Fault>),
    FailNext(Fault),
    FailLookups(bool),
    ShutDown,
}

#[derive(Debug, Clone, Copy)]
pub enum Speed {
    /// Batches at this offset.
    Batched(u64),
    Steady(u64),
}

#[derive(Debug, Clone, Default)]
pub struct Caller {
    pub at: u64,
    pub deadline: u64,
    pub wait: Option<u64>,
    pub leaves_after: Option<u64>,
    /// `Some`: it has a key, and calls this many times more.
    pub retries: Option<u32>,
    /// Calls of one kind share their lines.
    pub kind: u64,
    pub placement: Placement,
}

pub struct Scenario {
    pub rules: Rules,
    /// One for each cluster.
    pub policies: Vec<Policy>,
    pub speeds: Vec<Speed>,
    pub callers: Vec<Caller>,
    /// When, and to which cluster.
    pub changes: Vec<(u64, usize, Change)>,
}

#[derive(Debug)]
pub struct Request {
    pub call: usize,
    pub cluster: usize,
    pub at: u64,
    pub fault: Option<Fault>,
    pub cancelled: bool,
    pub allocated: bool,
    pub lookups: usize,
    /// How often its server was handed over or given up.
    pub owners: usize,
    attempt: AttemptId,
}

#[derive(Debug)]
pub struct Call {
    pub caller: Caller,
    /// When, and with which request's server.
    pub reply: Option<(u64, Result<usize, Failure>)>,
    first_came: u64,
    /// What its key holds: requests in doubt, and one with a server.
    doubts: Vec<usize>,
    kept: Option<usize>,
}

pub struct Cluster {
    /// The free servers that a new call could get, at each change.
    pub history: Vec<(u64, usize)>,
    ready: usize,
    standing: Standing,
    fault: Option<Fault>,
    next_faults: VecDeque<Fault>,
    lookups_fail: bool,
    pace: Pace,
}

pub struct Run {
    pub calls: Vec<Call>,
    pub requests: Vec<Request>,
    pub clusters: Vec<Cluster>,
    policies: Vec<Policy>,
    shutting_down: bool,
}

enum Event {
    Change(usize, Change),
    Arrive(usize),
    Leave(usize),
    Timer(usize),
    /// The cluster acts on a request.
    Serve(usize),
    Ended(usize, Outcome),
    LookUp(usize, AttemptId, usize),
}

struct View<'r> {
    run: &'r RefCell<Run>,
    caller: Caller,
}

/// The cluster, and the request once it is made.
type Target = (usize, Option<usize>);

impl World for View<'_> {
    type Target = Target;

    fn plan(&mut self) -> Result<Arc<Plan>, Failure> {
        let placement = (self.caller.placement.clone()).waiting(ms(self.caller.wait.unwrap_or(0)));
        let plan = super::plan(&self.run.borrow().policies, &placement);
        let has_tiers = !plan.tiers.is_empty();
        has_tiers
            .then_some(plan)
            .ok_or(Failure::NoCluster(String::new()))
    }

    fn is_down(&self, choice: &Choice) -> bool {
        self.run.borrow().clusters[choice.policy].standing == Standing::Down
    }

    fn standing(&self, _: Instant, choice: &Choice) -> Standing {
        self.run.borrow().clusters[choice.policy].standing
    }

    fn pace(&self, now: Instant, choice: &Choice) -> Option<Duration> {
        self.run.borrow().clusters[choice.policy].pace.usual(now)
    }

    fn kind(&self, _: &Choice) -> u64 {
        self.caller.kind
    }

    fn target(&self, choice: &Choice) -> Target {
        (choice.policy, None)
    }

    fn has_part(&self, _: Instant, _: &Target, _: u8) -> bool {
        false
    }

    fn is_shutting_down(&self) -> bool {
        self.run.borrow().shutting_down
    }
}

struct Bell(usize, Arc<Mutex<VecDeque<usize>>>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.1.lock().push_back(self.0);
    }
}

struct Simulation<'r> {
    scenario: &'r Scenario,
    run: &'r RefCell<Run>,
    lines: &'r Mutex<Lines>,
    machines: BTreeMap<usize, Machine<'r, View<'r>>>,
    events: BTreeMap<(u64, u64), Event>,
    /// Each sleeping call's entry in `events`.
    timers: BTreeMap<usize, (u64, u64)>,
    woken: Arc<Mutex<VecDeque<usize>>>,
    scheduled: u64,
    start: Instant,
    now: u64,
    rng: Rng,
}

impl Scenario {
    /// Empty clusters, each in a tier of its own.
    pub fn new(speeds: &[Speed]) -> Self {
        Self {
            rules: RULES,
            policies: Vec::from_iter(
                (0..speeds.len()).map(|at| policy(&at.to_string(), at as u32, 1)),
            ),
            speeds: speeds.to_vec(),
            callers: Vec::new(),
            changes: Vec::new(),
        }
    }

    pub fn at(mut self, at: u64, cluster: usize, change: Change) -> Self {
        self.changes.push((at, cluster, change));
        self
    }

    /// One a millisecond, from the caller's own time on.
    pub fn call(mut self, count: u64, caller: Caller) -> Self {
        let nth = |nth| Caller {
            at: caller.at + nth,
            ..caller.clone()
        };
        self.callers.extend((0..count).map(nth));
        self
    }

    pub fn run(&self, seed: u64) -> Run {
        let start = Instant::now();
        let cluster = |speed: &Speed| {
            let pace = Pace::new(start);
            pace.answered(
                start,
                ms(if let Speed::Steady(takes) = *speed {
                    takes
                } else {
                    300
                }),
            );
            Cluster {
                history: Vec::new(),
                ready: 0,
                standing: Standing::Ready,
                fault: None,
                next_faults: VecDeque::new(),
                lookups_fail: false,
                pace,
            }
        };
        let call = |caller: &Caller| Call {
            caller: caller.clone(),
            reply: None,
            first_came: caller.at,
            doubts: Vec::new(),
            kept: None,
        };
        let run = RefCell::new(Run {
            calls: self.callers.iter().map(call).collect(),
            requests: Vec::new(),
            clusters: self.speeds.iter().map(cluster).collect(),
            policies: self.policies.clone(),
            shutting_down: false,
        });
        Simulation {
            scenario: self,
            run: &run,
            lines: &Mutex::default(),
            machines: BTreeMap::new(),
            events: BTreeMap::new(),
            timers: BTreeMap::new(),
            woken: Arc::default(),
            scheduled: 0,
            start,
            now: 0,
            rng: Rng::with_seed(seed),
        }
        .play();
        let run = run.into_inner();
        invariants::check(self, &run, seed);
        run
    }
}

impl Simulation<'_> {
    fn play(mut self) {
        for &(at, cluster, change) in &self.scenario.changes {
            self.schedule(at, Event::Change(cluster, change));
        }
        for (call, caller) in self.scenario.callers.iter().enumerate() {
            self.schedule(caller.at, Event::Arrive(call));
        }
        while let Some(((at, _), event)) = self.events.pop_first() {
            self.now = at;
            let called = self.happen(event);
            self.woken.lock().extend(called);
            for wakes in 0.. {
                assert!(wakes < 100_000, "calls keep waking each other");
                let Some(call) = self.woken.lock().pop_front() else {
                    break;
                };
                self.drive(call);
            }
        }
        assert!(self.machines.is_empty(), "a call never ended");
    }

    fn clock(&self, at: u64) -> Instant {
        self.start + ms(at)
    }

    fn millis(&self, at: Instant) -> u64 {
        (at - self.start).as_nanos().div_ceil(1_000_000) as u64
    }

    fn schedule(&mut self, at: u64, event: Event) -> (u64, u64) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
        (at, self.scheduled)
    }

    fn answer_time(&self, cluster: usize) -> u64 {
        match self.scenario.speeds[cluster] {
            Speed::Steady(takes) => self.now + takes,
            Speed::Batched(offset) => self.now + BATCH - (self.now + BATCH - offset) % BATCH,
        }
    }

    /// Returns the call that it concerns.
    fn happen(&mut self, event: Event) -> Option<usize> {
        let (now, mut run) = (self.clock(self.now), self.run.borrow_mut());
        match event {
            Event::Change(index, change) => {
                let cluster = &mut run.clusters[index];
                match change {
                    Change::Add(servers) => cluster.ready += servers,
                    Change::Stand(standing) => cluster.standing = standing,
                    Change::Fail(fault) => cluster.fault = fault,
                    Change::FailNext(fault) => cluster.next_faults.push_back(fault),
                    Change::FailLookups(fail) => cluster.lookups_fail = fail,
                    Change::Drain(drain) => run.policies[index].drain = drain,
                    Change::ShutDown => run.shutting_down = true,
                }
                run.note_free(index, self.now);
                None
            }
            Event::Arrive(call) => {
                drop(run);
                self.arrive(call);
                Some(call)
            }
            Event::Leave(call) => {
                self.machines.get_mut(&call)?.stop(Failure::CallerGone);
                Some(call)
            }
            Event::Timer(call) => Some(call),
            Event::Serve(index) => {
                let Request {
                    cluster,
                    fault,
                    cancelled,
                    ..
                } = run.requests[index];
                // As from Agones 1.57: a request that still waits for its batch is dropped.
                let allocates = run.clusters[cluster].ready > 0 && (!cancelled || fault.is_some());
                run.clusters[cluster].ready -= usize::from(allocates);
                run.requests[index].allocated = allocates;
                run.note_free(cluster, self.now);
                if matches!(fault, None | Some(Fault::Late(_))) {
                    let outcome = if allocates {
                        Outcome::Allocated(server())
                    } else {
                        Outcome::Empty
                    };
                    self.schedule(self.now, Event::Ended(index, outcome));
                }
                None
            }
            Event::Ended(index, outcome) => {
                let Request {
                    call,
                    cluster,
                    attempt,
                    at,
                    cancelled,
                    ..
                } = run.requests[index];
                if outcome.is_healthy() && !cancelled {
                    run.clusters[cluster].pace.answered(now, ms(self.now - at));
                }
                drop(run);
                self.machines.get_mut(&call)?.ended(now, attempt, outcome);
                Some(call)
            }
            Event::LookUp(call, attempt, index) => {
                let found = match &run.requests[index] {
                    request if run.clusters[request.cluster].lookups_fail => {
                        Found::Failed(String::new())
                    }
                    request if request.allocated => Found::Server(server()),
                    _ => Found::Miss,
                };
                self.machines.get_mut(&call)?.looked_up(now, attempt, found);
                Some(call)
            }
        }
    }

    fn arrive(&mut self, index: usize) {
        let (now, mut run) = (self.clock(self.now), self.run.borrow_mut());
        let call = &mut run.calls[index];
        let (caller, first_came) = (call.caller.clone(), self.clock(call.first_came));
        let view = View {
            run: self.run,
            caller: caller.clone(),
        };
        let mut machine = Machine::new(
            view,
            self.scenario.rules,
            now + ms(caller.deadline),
            self.rng.fork(),
        );
        machine.set_keyed(caller.retries.is_some());
        if let Some(wait) = caller.wait {
            machine.wait(Wait {
                lines: self.lines,
                waker: Arc::new(Bell(index, self.woken.clone())).into(),
                arrived: now,
                first_came,
                until: now + ms(wait.min(caller.deadline)),
                is_long: wait > 30_000,
            });
        }
        for doubt in std::mem::take(&mut call.doubts) {
            let Request { cluster, at, .. } = run.requests[doubt];
            let open_for = timing::LATEST_ALLOCATION.saturating_sub(ms(self.now - at));
            let named = Choice::cluster_named(&run.policies[cluster].cluster_name);
            machine.inherit(now, named, Some((cluster, Some(doubt))), open_for);
        }
        self.machines.insert(index, machine);
        if let Some(after) = caller.leaves_after {
            self.schedule(self.now + after, Event::Leave(index));
        }
    }

    fn drive(&mut self, call: usize) {
        let Some(mut machine) = self.machines.remove(&call) else {
            return;
        };
        let now = self.clock(self.now);
        for _ in 0..1000 {
            let step = machine.step(now);
            let mut run = self.run.borrow_mut();
            let mut request = |id| machine.attempt(id).target.1;
            match step {
                Step::Send {
                    attempt,
                    connect_by,
                } => {
                    drop(run);
                    self.send(call, &mut machine, attempt, self.millis(connect_by));
                }
                Step::LookUp(id) => {
                    let request = request(id).unwrap();
                    run.requests[request].lookups +=
                        usize::from(run.requests[request].call == call);
                    let at = self.answer_time(run.requests[request].cluster);
                    self.schedule(at, Event::LookUp(call, id, request));
                }
                Step::Overdue(_) => {}
                Step::Close(id) => run.requests[request(id).unwrap()].cancelled = true,
                Step::Reply(result) => {
                    let result = result.map(|(id, _)| request(id).unwrap());
                    if let Ok(request) = result {
                        run.requests[request].owners += 1;
                    }
                    assert!(run.calls[call].reply.replace((self.now, result)).is_none());
                }
                Step::Keep(id, _) => {
                    assert!(run.calls[call].kept.replace(request(id).unwrap()).is_none())
                }
                Step::GiveUp(id) => match (request(id).unwrap(), machine.attempt(id).is_cleared) {
                    (request, true) => run.requests[request].owners += 1,
                    (request, false) => run.calls[call].doubts.push(request),
                },
                Step::Sleep(until) => {
                    assert!(until > now, "a sleep that is already over would spin");
                    let timer = self.schedule(self.millis(until), Event::Timer(call));
                    if let Some(old) = self.timers.insert(call, timer) {
                        self.events.remove(&old);
                    }
                    self.machines.insert(call, machine);
                    return;
                }
                Step::Done => return self.retry_or_give_up(call, &mut run),
            }
        }
        panic!("call {call} keeps stepping at {}", self.now);
    }

    fn send(
        &mut self,
        call: usize,
        machine: &mut Machine<View>,
        attempt: AttemptId,
        connect_by: u64,
    ) {
        let (cluster, index) = (
            machine.attempt(attempt).target.0,
            self.run.borrow().requests.len(),
        );
        machine.attempt(attempt).target.1 = Some(index);
        let mut run = self.run.borrow_mut();
        let Cluster {
            fault, next_faults, ..
        } = &mut run.clusters[cluster];
        let fault = next_faults.pop_front().or(*fault);
        run.requests.push(Request {
            call,
            cluster,
            at: self.now,
            fault,
            cancelled: false,
            allocated: false,
            lookups: 0,
            owners: 0,
            attempt,
        });
        let (answered, text) = (self.answer_time(cluster), String::new());
        let (at, outcome) = match fault {
            Some(Fault::Crowd) => (connect_by, Outcome::Crowded),
            Some(Fault::NoConnection) => (connect_by, Outcome::Unreachable(text)),
            _ if !machine.sending(self.clock(self.now), attempt) => panic!("told to send too late"),
            Some(Fault::Hang) => return,
            None | Some(Fault::LoseAnswer | Fault::Late(_)) => {
                let late = if let Some(Fault::Late(by)) = fault {
                    by
                } else {
                    0
                };
                self.schedule(answered + late, Event::Serve(index));
                return;
            }
            Some(Fault::Reset(by)) => {
                self.schedule(answered + by, Event::Serve(index));
                (self.now + 1, Outcome::Unknown(Evidence::Silence, text))
            }
            Some(Fault::Internal) => (answered, Outcome::Unknown(Evidence::Error, text)),
            Some(Fault::Contention) => (
                answered,
                Outcome::Contention {
                    may_have_allocated: true,
                },
            ),
            Some(Fault::Invalid) => (answered, Outcome::Invalid(text)),
            Some(Fault::Refuse) => (answered, Outcome::Refused(text)),
            Some(Fault::Return) => (self.now + 1, Outcome::Returned(text)),
        };
        self.schedule(at, Event::Ended(index, outcome));
    }

    /// What a key's record and recovery do once a call is done.
    fn retry_or_give_up(&mut self, index: usize, run: &mut Run) {
        let call = &mut run.calls[index];
        let (doubts, kept) = (std::mem::take(&mut call.doubts), call.kept);
        if let (Some((_, Err(_))), None, Some(retries @ 1..)) =
            (&call.reply, kept, call.caller.retries)
        {
            let at = self.now + 50;
            let retry = Call {
                caller: Caller {
                    at,
                    retries: Some(retries - 1),
                    leaves_after: None,
                    ..call.caller.clone()
                },
                reply: None,
                first_came: call.first_came,
                doubts,
                kept: None,
            };
            run.calls.push(retry);
            self.schedule(at, Event::Arrive(run.calls.len() - 1));
        } else {
            (doubts.into_iter().chain(kept)).for_each(|request| run.requests[request].owners += 1);
        }
    }
}

impl Run {
    fn note_free(&mut self, index: usize, now: u64) {
        let cluster = &mut self.clusters[index];
        let is_usable = !self.policies[index].drain
            && cluster.standing != Standing::Down
            && cluster.fault.is_none();
        cluster
            .history
            .push((now, if is_usable { cluster.ready } else { 0 }));
    }

    /// When each call that got a server did, and from which cluster.
    pub fn served(&self) -> Vec<(u64, usize)> {
        let replies = self.calls.iter().flat_map(|call| &call.reply);
        let served = replies
            .filter_map(|(at, result)| Some((*at, self.requests[*result.as_ref().ok()?].cluster)));
        served.collect()
    }

    pub fn last_served(&self) -> u64 {
        assert_eq!(self.failures(), []);
        self.served().into_iter().max().unwrap().0
    }

    pub fn failures(&self) -> Vec<Failure> {
        let replies = self.calls.iter().flat_map(|call| &call.reply);
        replies
            .filter_map(|(_, result)| result.clone().err())
            .collect()
    }

    pub fn asked(&self, cluster: usize, during: std::ops::Range<u64>) -> usize {
        let requests = self.requests.iter();
        requests
            .filter(|request| request.cluster == cluster && during.contains(&request.at))
            .count()
    }
}

fn server() -> Server {
    Server::from_message(&[])
}
