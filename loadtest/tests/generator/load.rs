//! Bounds and pacing. Times are asserted only from below, where a slow machine cannot fail.

use std::time::Duration;

use serde_json::json;

use crate::support::{Answer, PATIENCE, Run, Scripted, command, run, server_in};

fn at_once(_: usize, id: &str) -> Answer {
    server_in("eu", id)
}

fn figure(run: &Run, pointer: &str) -> f64 {
    run.result.pointer(pointer).unwrap().as_f64().unwrap()
}

#[tokio::test]
async fn exactly_the_stated_number_of_calls_is_sent() {
    for (flags, calls) in [
        ("", 100),
        ("--calls 1", 1),
        ("--calls 37 --connections 3 --streams 50", 37),
        ("--calls 37 --rate 1000", 37),
        ("--calls 37 --duration 1h", 37),
    ] {
        let server = Scripted::start("grpc", at_once).await;
        let run = server.run(flags).await;
        assert_eq!(server.received(), calls, "{flags}");
        assert_eq!(run.result["allocated"], calls, "{flags}");
        let warning = format!("allocates up to {calls} real game servers");
        assert!(run.stderr.contains(&warning), "{}", run.stderr);
        assert_eq!(run.code, Some(0));
    }
}

#[tokio::test]
async fn a_run_bounded_in_time_ends_and_shows_progress() {
    let server = Scripted::start("grpc", at_once).await;
    let run = server.run("--duration 2s --streams 1").await;
    assert!(figure(&run, "/seconds") >= 2.0);
    assert_eq!(run.result["calls"], server.received());
    assert!(run.stderr.contains("calls/s"), "{}", run.stderr);
}

#[tokio::test]
async fn the_shortest_run_makes_one_call() {
    let server = Scripted::start("grpc", at_once).await;
    assert_eq!(server.run("--duration 1ns").await.result["allocated"], 1);
}

#[tokio::test]
async fn a_fixed_rate_is_not_exceeded() {
    let server = Scripted::start("grpc", at_once).await;
    let run = server.run("--rate 50 --calls 26").await;
    assert!(figure(&run, "/seconds") >= 0.5);
    let run = server.run("--rate 50 --duration 500ms").await;
    assert!(figure(&run, "/calls") <= 25.0);
}

#[tokio::test]
async fn latency_counts_from_the_intended_send_time() {
    // All 21 calls are due within 20 ms, and the only stream is held up for a second.
    let server = Scripted::start("grpc", |call, id| match call {
        0 => Answer::After(Duration::from_secs(1), server_in("eu", id).into()),
        _ => server_in("eu", id),
    })
    .await;
    let flags = "--rate 1000 --calls 21 --connections 1 --streams 1";
    let run = server.run(flags).await;
    assert_eq!(run.result["allocated"], 21);
    assert!(figure(&run, "/latency_ms/min") >= 979.0, "{}", run.result);
}

#[tokio::test]
async fn a_silent_server_ends_the_run_with_its_backlog_reported() {
    let never = |_, _: &str| Answer::After(PATIENCE, Answer::Garbage.into());
    let server = Scripted::start("grpc", never).await;
    let flags = "--rate 100 --duration 500ms --timeout 2s --connections 1 --streams 1";
    let run = server.run(flags).await;
    assert_eq!(run.result["by_status"], json!({"NoAnswer": 1}));
    assert_eq!(run.result["not_sent"], 49);
    assert!(run.result["latency_ms"].is_null());
}

#[tokio::test]
async fn an_interrupt_ends_the_run_with_its_result() {
    let server = Scripted::start("grpc", at_once).await;
    let arguments = format!("{} --rate 100 --duration 10m", server.url);
    let child = command(&arguments).spawn().unwrap();
    let interrupt = async {
        while server.received() == 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let kill = format!("kill -INT {}", child.id().unwrap());
        let killed = std::process::Command::new("sh")
            .args(["-c", &kill])
            .status();
        assert!(killed.unwrap().success());
        child.wait_with_output().await.unwrap()
    };
    let run = Run::from(tokio::time::timeout(PATIENCE, interrupt).await.unwrap());
    assert_eq!(run.result["allocated"], server.received());
}

#[tokio::test]
async fn bad_arguments_are_refused_before_any_call() {
    let server = Scripted::start("grpc", at_once).await;
    for (flags, cause) in [
        ("--calls 0", "--calls"),
        ("--rate 0", "--rate"),
        ("--duration 0s", "above zero"),
        ("--duration 30", "such as"),
        ("--streams 0", "--streams"),
        ("--connections 1000 --streams 1000", "at most 100000"),
        ("--selector duel", "key=value"),
        ("--ca ca.crt", "no TLS"),
    ] {
        let run = server.run(flags).await;
        assert!(run.stderr.contains(cause), "{flags}: {}", run.stderr);
        assert_ne!(run.code, Some(0));
    }
    let run = run(&format!("{}/other", server.url)).await;
    assert!(run.stderr.contains("expected host:port"), "{}", run.stderr);
    assert_eq!(server.received(), 0);
}
