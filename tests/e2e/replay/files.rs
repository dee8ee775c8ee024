//! CSVs as people export them.

use jiff::Timestamp;

use super::*;

/// The start and duration of each match, in seconds. They pass from the 12th into the 13th.
const MATCHES: [(i64, i64); 4] = [(0, 2412), (45, 600), (1500, 90), (50_000, 4000)];
const FIRST: i64 = 1_447_326_000;

/// A file with a row for each match. In `row`, `{start}` and `{end}` are times in this pattern.
fn file(header: &str, row: &str, pattern: &str) -> String {
    let time = |second| {
        let time = Timestamp::from_second(FIRST + second).unwrap();
        time.strftime(pattern).to_string()
    };
    let rows = MATCHES.map(|(start, lasts)| {
        let clock = format!("{}:{:02}:{:02}", lasts / 3600, lasts / 60 % 60, lasts % 60);
        row.replace("{start}", &time(start))
            .replace("{end}", &time(start + lasts))
            .replace("{offset}", &start.to_string())
            .replace("{seconds}", &lasts.to_string())
            .replace("{clock}", &clock)
    });
    format!("{header}\n{}\n", rows.join("\n"))
}

#[tokio::test]
async fn every_spelling_gives_the_same_figures() {
    const ISO: &str = "%F %T";
    let clean = file("start_s,duration_s,region", "{offset},{seconds},eu", "");
    let plain = |pattern| file("start,duration,region", "\"{start}\",{seconds},eu", pattern);
    let psql = file(
        " id | start | duration | region\n--+--+--+--",
        " 7 | {start} | {seconds} | eu",
        ISO,
    );
    let mut reversed = Vec::from_iter(clean.lines());
    reversed[1..].reverse();
    let texts = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r"),
        clean.replace(',', "\t"),
        clean.replace('\n', "\n\n,,\n"),
        clean.replace("600,eu", "600, EU "),
        format!("Matches, November\nDate,2015-11-14\n\n{clean}"),
        reversed.join("\n"),
        psql.clone() + "(4 rows)\n\nTime: 0.412 ms\n",
        psql + "(4 Zeilen)\n",
        file("", " {start} | {seconds} | eu", ISO) + "(4 rows)\n",
        file(
            "+--+\n| start | duration | region |\n+--+",
            "| {start} | {seconds} | eu |",
            ISO,
        ) + "+--+\n4 rows in set (0.00 sec)\n",
        format!("{clean}\n(4 rows affected)\n\nCompletion time: 2015-11-14T09:00:00Z\n"),
        format!("{clean}Total,7102,\n"),
        file(
            "sep=;\nSTARTTIME;Length;Region",
            "{offset},0;{seconds},00;eu",
            "",
        ),
        file(
            "id,Region,Match Duration (ms),createdAt",
            "7,eu,{seconds}000,{start}",
            "%s000",
        ),
        file(
            "Start (UTC),Duration (hh:mm:ss),Location",
            "{start},{clock},eu",
            ISO,
        ),
        file(
            "started_at|ended_at|region\n---+---+---",
            " {start} | {end} | eu",
            ISO,
        ),
        file(
            "Date,Time,Duration,Region",
            "{start},{seconds}s,eu",
            "%m/%d/%Y,%I:%M:%S %p",
        ),
        file("time,elapsed,zone", "{offset} s,0 days {clock},eu", ""),
        file("", "{start},{end},eu", "%s"),
        file("", "{start};PT{seconds}S;eu", "%d.%m.%Y %T"),
        file(
            "Start date,Start time,End date,End time,Region",
            "{start},{end},eu",
            "%F,%T",
        ),
        plain("%FT%TZ"),
        plain("%F %T.000000+00"),
        plain("%Y/%m/%d %T UTC"),
        plain("%d/%m/%y %T"),
        plain("%a, %d %b %Y %T GMT"),
        plain("%B %d, %Y, %I:%M:%S %P"),
    ];
    let expected = report(&clean, "").await["total"].take();
    for text in texts {
        assert_eq!(report(&text, "").await["total"], expected, "{text}");
    }
    let utf16 = format!("\u{feff}{clean}");
    let utf16 = Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(report(utf16, "").await["total"], expected);

    let foreign = file("Ort,Anfang,Dauer", "eu,{start},{seconds}", ISO);
    let flags = "--start-column anfang --duration-column Dauer --region-column 1";
    assert_eq!(report(foreign, flags).await["total"], expected);
}

#[tokio::test]
async fn zones_and_the_cures_for_ambiguity_take_effect() {
    for (rows, flags, seconds) in [
        ("2026-03-02 09:00+01:00\n2026-03-02 09:00 UTC", "", 3600.0),
        (
            "2 Mar 2026 9:00 AM -0530\n2 Mar 2026 12:30 PM PST",
            "",
            21_600.0,
        ),
        (
            "01/02/2026 09:00\n02/02/2026 09:00",
            "--date-order dmy",
            86_400.0,
        ),
        (
            "02/01/2026 09:00\n02/02/2026 09:00",
            "--date-order mdy",
            86_400.0,
        ),
        ("0\n\"1,500\"", "--decimal-mark point", 1500.0),
        ("0\n\"1,500\"", "--decimal-mark comma", 1.5),
        ("\"0,5\"\n1.500", "", 1499.5),
    ] {
        let report = report(format!("start\n{rows}\n"), flags).await;
        assert_eq!(report["spanSeconds"], seconds, "{rows} {flags}");
    }
}

#[tokio::test]
async fn a_missing_duration_is_that_of_the_flag() {
    let given = report("start,duration\n0,60\n9,420\n20,420\n900,1\n", "").await;
    let missing = report("start,duration\n0,60\n9,NULL\n20\n900,1\n", "--duration 7m").await;
    assert_eq!(missing["total"], given["total"]);
    assert!(
        missing["notes"]
            .to_string()
            .contains("2 rows took the 7 min")
    );
}

#[tokio::test]
async fn counts_for_each_interval_never_pass_silently_for_matches() {
    let (even, uneven) = ([0, 60, 120, 180, 300], [0, 7, 120, 420, 431]);
    let file = |header: &str, starts: [i64; 5]| {
        let rest = ",12".repeat(header.matches(',').count());
        let rows = starts.map(|start| format!("{}{rest}\n", FIRST + start));
        format!("{header}\n{}", rows.concat())
    };
    for (header, starts) in [
        ("Time,matches", even),
        ("Time,match_count", uneven),
        ("Time,region,count(*)", uneven),
        ("Time,eu-west", even),
        ("start,duration,calls per minute", even),
    ] {
        let finished = run(file(header, starts), "").await;
        assert_eq!(finished.code, Some(1), "{header}");
        let cause = "looks like a count for each interval";
        assert!(finished.stderr.contains(cause), "{finished:?}");
    }
    for (header, starts, is_in_doubt) in [
        ("Time,player_count,match_id,kills", uneven, false),
        ("Time,players,matchId", even, true),
        ("start,duration,count", uneven, true),
        (",", even, true),
    ] {
        let notes = report(file(header, starts), "").await["notes"].to_string();
        assert_eq!(notes.contains("read as one call"), is_in_doubt, "{header}");
    }
    report("Time,matches\n0,1\n7,1\n", "").await;
}

#[tokio::test]
async fn a_bad_file_gets_its_line_and_cause() {
    let years = String::from_iter((0..100).map(|step| format!("{}\n", FIRST + step * 2_000_000)));
    for (file, flags, expected) in [
        (
            "start\r\n1\r\n\r\n\r\nsoon\r\n",
            "",
            "line 5: the start \"soon\" is not a time",
        ),
        (
            "start,duration\n1,-5\n",
            "",
            "line 2: the duration \"-5\" is negative",
        ),
        (
            "start,duration\n1,40:12\n",
            "",
            "minutes and seconds, or hours and minutes",
        ),
        (
            "start,end\n9,5\n",
            "",
            "line 2: the end \"5\" is before the start",
        ),
        (
            "start,duration\n1,5\n2,5,60\n",
            "",
            "line 3: it has 3 cells, not 2",
        ),
        (
            "start,map\n1,\"dust\n2,a\n3,b\n",
            "",
            "line 2: a quote is opened and never closed",
        ),
        (
            "start\n01/02/2026 09:00\n",
            "",
            "the day or the month first; give --date-order",
        ),
        (
            "start\n2026-02-30 09:00\n",
            "",
            "2026 has no day 30 in month 2",
        ),
        ("start\n2026-03-02\n", "", "has no time of day"),
        ("start\n2026-03-02 09:00 IST\n", "", "unknown time zone"),
        (
            "start;duration\n1;2.023\n",
            "",
            "could be 2.023 or 2023; give --decimal-mark",
        ),
        ("start\n1.44731E+09\n", "", "has lost its last digits"),
        (
            "start\n46083.25\n46083.5\n",
            "",
            "a spreadsheet's day number",
        ),
        (
            "start\n1447326000\n0\n1447326009\n",
            "",
            "line 3: its time, 0 s, is 45.9 years before",
        ),
        (
            "Anfang,Dauer\n1,2\n",
            "",
            "--start-column: line 1 has \"Anfang\", \"Dauer\"",
        ),
        (
            "start,region\n1,eu\n",
            "--region us",
            "there is no region \"us\", only eu",
        ),
        (
            "start\n1\n5\n",
            "--from 1h",
            "the file runs from 1 s to 5 s",
        ),
        (&years, "--sync 1s", "give a longer --sync"),
        ("start,duration\n", "", "there is no call"),
        ("PK\u{3}\u{4}\0\0", "", "it is not text"),
        ("", "", "it is empty"),
    ] {
        let finished = run(file, flags).await;
        assert_eq!(finished.code, Some(1), "{file}");
        assert!(
            finished.stderr.contains(expected),
            "{file}: {}",
            finished.stderr
        );
    }
}
