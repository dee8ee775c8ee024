//! Matchmakers that were written for Agones's own allocator, and send none of the gateway's headers.

use super::*;

const STARTUP: u64 = 8;

async fn from_zero(name: &'static str) -> Scaled {
    let query = format!("max=300&startup={STARTUP}s");
    Scaled::start(name, slow_fleet("arena", STARTUP), &query).await
}

/// The number of servers created for matches that begin together, and retry until they are served.
async fn created_for_retrying(name: &'static str, matches: usize) -> usize {
    let eu = from_zero(name).await;
    let one_match = |_| retry_each_second(eu.gateway.call(), LIMIT);
    let ends = join_all((0..matches).map(one_match)).await;
    assert_served(ends.iter().map(|(reply, _)| reply));
    assert!(ends.iter().all(|(_, retries)| *retries >= 2), "{ends:?}");
    // The refusals and the allocations could still raise the fleet once the calls have ended.
    after_reviews(&eu.gateway, STARTUP as u32).await;
    let created = eu.history.created();
    println!("{created} servers were created for {matches} matches");
    created
}

#[needs(agones)]
#[tokio::test]
async fn one_match_that_retries_each_second_starts_at_most_four_servers() {
    let created = created_for_retrying("retries-one", 1).await;
    assert!((1..=4).contains(&created), "{created} were created");
}

#[needs(agones)]
#[tokio::test]
async fn fifteen_matches_that_retry_each_second_start_about_one_server_each() {
    let created = created_for_retrying("retries-fifteen", 15).await;
    assert!((15..=25).contains(&created), "{created} were created");
}

#[needs(agones)]
#[tokio::test]
async fn matches_that_retry_slowly_and_out_of_step_start_about_one_server_each() {
    let (matches, startup, pause) = (12, 30, seconds(5));
    let query = format!("max=300&startup={startup}s");
    let eu = Scaled::start("retries-slow", slow_fleet("arena", startup), &query).await;
    // Evenly spaced retries would look exactly like callers that never retry.
    let mut random = fastrand::Rng::with_seed(3);
    let begins = Vec::from_iter((0..matches).map(|_| pause.mul_f64(random.f64())));
    let one_match = async |begins: Duration| {
        sleep(begins).await;
        retry_after(pause, eu.gateway.call(), seconds(4 * startup)).await
    };
    let ends = join_all(begins.into_iter().map(one_match)).await;
    assert_served(ends.iter().map(|(reply, _)| reply));
    after_reviews(&eu.gateway, STARTUP as u32).await;
    let created = eu.history.created();
    println!("{created} servers were created for {matches} matches");
    assert!(created <= 2 * matches, "{created} were created");
}

#[needs(agones)]
#[tokio::test]
async fn a_matchmaker_that_calls_in_batches_finds_its_servers_ready() {
    let (batch, tick, ticks) = (8, 7, 14);
    let mut fleet = slow_fleet("arena", STARTUP - 1);
    annotate(&mut fleet, MATCH_SECONDS, 5);
    let eu = Scaled::start("batches", fleet, &format!("max=60&startup={STARTUP}s")).await;
    let call = async |number: usize| {
        sleep(seconds((number / batch) as u64 * tick)).await;
        let call = (eu.gateway.call()).header("idempotency-key", format!("match-{number}"));
        call.grpc().await.is_allocated()
    };
    let calls = join_all((0..ticks * batch).map(call)).await;
    let served = |calls: &[bool]| calls.iter().filter(|is_served| **is_served).count();
    let served = Vec::from_iter(calls.chunks(batch).map(served));
    let summary = format!("{served:?} of each {batch} were served");
    println!("{summary}");
    let later: usize = served[ticks / 2..].iter().sum();
    assert!(4 * later >= 3 * batch * ticks / 2, "{summary}");
}

#[needs(agones)]
#[tokio::test]
async fn steady_calls_find_servers_ready_although_those_take_far_longer_than_startup_says() {
    let (real_startup, length) = (12, 120);
    let eu = Scaled::start(
        "late",
        slow_fleet("arena", real_startup),
        "max=200&startup=5s",
    )
    .await;
    let call = async |number: u64| {
        sleep(seconds(number)).await;
        let call = (eu.gateway.call()).header("idempotency-key", format!("match-{number}"));
        call.grpc().await.is_allocated()
    };
    let calls = join_all((0..length).map(call)).await;
    let later = &calls[calls.len() / 2..];
    let served = later.iter().filter(|is_served| **is_served).count();
    println!("{served} of the last {} calls were served", later.len());
    assert!(10 * served >= 9 * later.len(), "{calls:?}");
}

#[needs(agones)]
#[tokio::test]
async fn callers_that_never_retry_have_their_fleet_within_three_start_ups() {
    let eu = from_zero("never-retry").await;
    let per_startup = 2 * STARTUP;
    let call = async |number: u64| {
        sleep(ms(500 * number)).await;
        eu.gateway.call().grpc().await.is_allocated()
    };
    let calls = join_all((0..5 * per_startup).map(call)).await;
    let served = |calls: &[bool]| calls.iter().filter(|is_served| **is_served).count();
    let served = Vec::from_iter(calls.chunks(per_startup as usize).map(served));
    let summary = format!("of {per_startup} calls in each start-up, {served:?} were served");
    println!(
        "{summary}, and {} servers were created",
        eu.history.created()
    );
    assert_eq!(served[0], 0, "{summary}");
    let is_most = |served: &usize| 4 * *served as u64 >= 3 * per_startup;
    assert!(served[3..].iter().all(is_most), "{summary}");
}
