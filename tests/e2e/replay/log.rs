//! The access log as the file.

use super::*;

#[tokio::test]
async fn a_real_log_counts_each_match_once() {
    let eu = Cluster::start("eu", 2);
    let gateway = Gateway::with(&[eu.policy()]).flag("--access-log");
    let gateway = gateway.start().await;
    let keyed = || gateway.call().header("idempotency-key", "k").grpc();
    let handle = handle_of(&keyed().await);
    assert!(keyed().await.is_allocated());
    assert!(
        gateway
            .call()
            .header(HANDLE, &handle)
            .grpc()
            .await
            .is_allocated()
    );
    assert!(
        find(gateway.call(), &handle, Via::Tonic)
            .await
            .is_allocated()
    );
    let second = handle_of(&gateway.call().grpc().await);
    for _ in 0..3 {
        assert!(!gateway.call().grpc().await.is_allocated());
    }
    release(gateway.call(), &second, Via::Tonic).await;
    gateway.call().field("namespace", "unknown").grpc().await;
    gateway.signal("TERM");
    assert!(gateway.exited().await.success());

    let both = gateway.logs() + &gateway.stdout();
    let prefix = "[pod/allocgate-0/gateway] 2026-03-02T09:14:07.120431Z";
    let log = String::from_iter(both.lines().map(|line| format!("{prefix} {line}\r\n")));
    let plain = report(&log, "").await;
    assert_eq!(plain["total"]["calls"], 2);
    let others = format!("{} lines: not written", gateway.logs().lines().count());
    for note in [
        &others,
        "1 line: replays",
        "1 line: joins",
        "1 line: invalid",
        "3 lines: got no server",
    ] {
        assert!(plain["notes"].to_string().contains(note), "{note}: {plain}");
    }
    assert_eq!(report(&log, "--count-unserved").await["total"]["calls"], 5);
    assert_eq!(report(&log, "--seats 4").await["total"]["calls"], 3);
    let by_cluster = report(&log, "--region-column cluster").await;
    assert_eq!(by_cluster["regions"][0]["region"], "eu");
}

fn line(time: &str, seconds: f64, server: &str) -> String {
    let call = json!({
        "timestamp": format!("2026-03-02T{time}Z"),
        "message": "call",
        "ending": "allocated",
        "seconds": seconds,
        "server": server,
    });
    format!("{call}\n")
}

#[tokio::test]
async fn a_call_arrives_before_its_line_and_a_server_can_be_used_again() {
    let log =
        line("09:00:10", 0.5, "a") + &line("09:00:30", 30.0, "b") + &line("10:00:00", 0.0, "a");
    let report = report(log, "").await;
    assert_eq!(
        figures(&report, ["total/calls", "spanSeconds"]),
        [3.0, 3600.0]
    );
}

#[tokio::test]
async fn a_line_cut_anywhere_is_left_out_with_a_note() {
    let (first, last) = (line("09:00:00", 0.1, "a"), line("09:10:00", 0.1, "b"));
    let in_text = &first[..first.len() - 4];
    let before_value = &first[..first.find("0.1").unwrap()];
    for rest in [
        format!("{in_text}\n{last}"),
        format!("{before_value}{first}{last}"),
        format!("{in_text}\r\n{last}"),
    ] {
        let report = report(format!("{first}{rest}"), "").await;
        assert_eq!(report["total"]["calls"], 2);
        let note = "1 line: cut short or garbled, first at line 2";
        assert!(report["notes"].to_string().contains(note), "{report}");
    }
    let notes = report(format!("{first}{in_text}"), "").await["notes"].to_string();
    assert!(notes.contains("1 line: cut short"), "{notes}");

    let stderr = run(first + &last.replace("seconds", "took"), "")
        .await
        .stderr;
    assert!(
        stderr.contains("line 2: the call cannot be read"),
        "{stderr}"
    );
}
