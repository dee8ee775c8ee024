//! `allocgate replay`. Where a test needs exact figures, `--min` and `--max` leave the rule no choice.

mod files;
mod log;

use std::fs;

use crate::support::*;

async fn run(file: impl AsRef<[u8]>, flags: &str) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path().join("calls"), file);
    let mut command = allocgate(["replay", "calls"]);
    command.args(flags.split_whitespace()).current_dir(&folder);
    finish(command).await
}

async fn report(file: impl AsRef<[u8]>, flags: &str) -> Value {
    let finished = run(file, &format!("--json {flags}")).await;
    assert_eq!(finished.code, Some(0), "{}", finished.stderr);
    serde_json::from_str(&finished.stdout).unwrap()
}

/// The values at these paths, with hours turned into seconds.
fn figures<const N: usize>(row: &Value, paths: [&str; N]) -> [f64; N] {
    paths.map(|path| {
        let value = row.pointer(&format!("/{path}")).and_then(Value::as_f64);
        match value.expect(path) {
            hours if path.ends_with("Hours") => (hours * 3600.0).round(),
            value => value,
        }
    })
}

/// Six hours of random calls in two regions, whose rate rises tenfold and falls again.
fn a_wave() -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let mut file = "start,duration,region\n".to_owned();
    for second in 0..21_600 {
        let rate = 0.03 + 0.27 * (f64::from(second) / 21_600.0 * std::f64::consts::PI).sin();
        for (region, share) in [("eu", 1.0), ("us", 0.3)] {
            if random.f64() < rate * share {
                file += &format!("{second},{},{region}\n", random.u32(300..900));
            }
        }
    }
    file
}

#[tokio::test]
async fn a_fleet_of_two_gives_the_figures_worked_out_by_hand() {
    // The first match ends at 100, so the third call gets its replacement at 130. The second ends
    // at 210, and its replacement is idle until 1000. The third's is idle from 180.
    let file = "start,duration\n0,100\n10,200\n20,50\n1000,5\n";
    let flags = "--min 2 --max 2 --startup 30s";
    let total = &report(file, flags).await["total"];
    let idle = f64::from(10 + 30 + 790 + 820);
    assert_eq!(
        figures(
            &total["webhook"],
            [
                "atOnce",
                "waited",
                "longestWaitSeconds",
                "idleHours",
                "floorHours",
                "spareHours"
            ]
        ),
        [0.75, 1.0, 110.0, idle, 120.0, idle - 120.0]
    );
    assert_eq!(total["buffer"], total["webhook"]);

    for (wait, gave_up) in [("110s", 0), ("109s", 1), ("0", 1)] {
        let report = report(file, &format!("{flags} --wait {wait}")).await;
        assert_eq!(report["total"]["webhook"]["gaveUp"], gave_up, "{wait}");
    }
    let shared = &report(file, &format!("{flags} --seats 3")).await["total"]["webhook"];
    assert_eq!(figures(shared, ["atOnce", "matches"]), [1.0, 2.0]);
}

#[tokio::test]
async fn the_best_buffer_is_the_smallest_that_serves_as_many() {
    // With a server Ready for every call the rule misses none, and the buffer must hold the clump.
    let file = format!("start\n0\n{}9000\n", "5000\n".repeat(37));
    let total = &report(&file, "--buffer 39").await["total"];
    assert_eq!(
        figures(total, ["webhook/atOnce", "buffer/atOnce", "bufferSize"]),
        [1.0, 1.0, 37.0]
    );
    // The rule starts with nothing that it was not told to keep.
    let total = &report("start\n0\n", "").await["total"];
    assert_eq!(
        figures(total, ["webhook/atOnce", "webhook/waited", "bufferSize"]),
        [0.0, 1.0, 1.0]
    );
    assert_eq!(total["spareRatio"], Value::Null);
}

#[tokio::test]
async fn regions_are_fleets_of_their_own_and_a_run_repeats() {
    let file = a_wave();
    let all = report(&file, "--startup 90s").await;
    assert_eq!(all, report(&file, "--startup 90s").await);
    let us = report(&file, "--startup 90s --region US").await;
    assert_eq!(all["regions"][1], us["total"]);
    let paths = ["calls", "webhook/waited", "webhook/floorHours"];
    let [eu, us] = [0, 1].map(|index| figures(&all["regions"][index], paths));
    assert_eq!(
        figures(&all["total"], paths),
        [0, 1, 2].map(|i| eu[i] + us[i])
    );

    let [webhook, buffer, gave_up] = figures(
        &all["regions"][0],
        ["webhook/atOnce", "buffer/atOnce", "webhook/gaveUp"],
    );
    assert!(
        webhook > 0.9 && buffer >= webhook && gave_up == 0.0,
        "{all}"
    );
    let distributed = report(&file, "--startup 90s --scheduling distributed").await;
    assert_ne!(all["total"], distributed["total"]);
}

#[tokio::test]
async fn the_table_says_whose_wait_it_is_and_adds_up_no_buffers() {
    let file = "start,region\n0,eu\n5,us\n";
    let text = run(file, "").await.stdout;
    assert!(
        text.contains("Mean wait") && text.contains("if waited"),
        "{text}"
    );
    let buffer = |name| {
        let row = text.lines().find(|line| line.starts_with(name))?;
        row.split_whitespace().nth(6)
    };
    assert_eq!(
        ["eu", "Total"].map(buffer),
        [Some("1"), Some("-")],
        "{text}"
    );
    assert_eq!(report(file, "").await["total"]["bufferSize"], Value::Null);
}

#[tokio::test]
async fn it_names_the_regions_whose_calls_found_no_servers_at_all() {
    let rare = (1..6).map(|day| format!("{},600,af\n", day * 86_400));
    let file = a_wave() + &String::from_iter(rare);
    let text = run(&file, "").await.stdout;
    let note = "missed calls in af found the fleet at zero servers; --buffer 1 shows";
    assert!(text.contains(note), "{text}");
    let text = run(&file, "--buffer 1").await.stdout;
    assert!(
        text.contains("Total") && !text.contains("zero servers"),
        "{text}"
    );
}

#[tokio::test]
async fn from_and_to_pick_a_span() {
    let dated = "start\n2026-03-01 23:00\n2026-03-02 00:00\n2026-03-02 12:00\n2026-03-03 00:00\n";
    for (file, flags, expected) in [
        (dated, "--from 2026-03-02 --to 2026-03-03", [2.0, 43_200.0]),
        (dated, "--to 2026-03-02T13:00:01+01:00", [3.0, 46_800.0]),
        (dated, "--from 2h", [2.0, 43_200.0]),
        (
            "start\n50\n3600\n4000\n7200\n",
            "--from 1h --to 7200",
            [2.0, 400.0],
        ),
    ] {
        let report = report(file, flags).await;
        assert_eq!(
            figures(&report, ["total/calls", "spanSeconds"]),
            expected,
            "{flags}"
        );
    }
}

#[tokio::test]
async fn it_prints_the_query_and_refuses_one_that_the_webhook_would() {
    let flags = "--max 300 --buffer 4 --startup 1m30s --at-once 0.9 --seats 50";
    let text = run(a_wave(), flags).await.stdout;
    let query = "Query: max=300&buffer=4&startup=90s&at-once=0.9&seats=50\n";
    assert!(text.contains(query) && text.contains('█'), "{text}");

    let refused = run("", "--min 3 --max 2").await;
    assert_eq!(refused.code, Some(2));
    assert!(refused.stderr.contains("min is above max"), "{refused:?}");
}

#[tokio::test]
async fn it_reads_standard_input_and_a_regions_name_stays_text_in_the_chart() {
    let folder = tempfile::tempdir().unwrap();
    let (calls, chart) = (folder.path().join("calls"), folder.path().join("chart.svg"));
    write(&calls, "start,region\n0,<b>&\n600,<b>&\n");
    let mut command = allocgate(["replay", "-", "--svg"]);
    let output = command
        .arg(&chart)
        .stdin(fs::File::open(calls).unwrap())
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    let svg = fs::read_to_string(chart).unwrap();
    assert!(
        svg.contains("2 calls in &lt;b&gt;&amp; over 10 min"),
        "{svg}"
    );
    assert_eq!(svg.matches("<polyline").count(), 5);
    assert!(!svg.contains("NaN") && !svg.contains("<b>"), "{svg}");
}

#[tokio::test]
async fn a_long_file_shows_progress() {
    let rows = String::from_iter((0..200_000).map(|second| format!("{second}\n")));
    let finished = run(rows, "--to 100").await;
    assert!(finished.stderr.contains("Reading line"), "{finished:?}");
    assert!(finished.stdout.starts_with("100 calls"), "{finished:?}");
}
