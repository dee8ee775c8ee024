//! The rules, alerts and dashboard, against promtool and a real Prometheus.

use crate::{
    chart::{CHART, items, render, text},
    programs::{command, in_repository, read, run, until_served},
    prometheus::Prometheus,
    support::*,
};

const RULE_TESTS: &str = "tests/deploy/fixtures/rules-test.yaml";

fn rules_of(file: &Value) -> impl Iterator<Item = &Value> {
    items(&file["groups"])
        .iter()
        .flat_map(|group| items(&group["rules"]))
}

#[needs(prometheus)]
#[test]
fn promtool_passes_the_rule_tests() {
    let mut promtool = command("promtool");
    promtool
        .args(["test", "rules"])
        .arg(in_repository(RULE_TESTS));
    let report = run(&mut promtool, "").unwrap();
    assert!(report.contains("SUCCESS"), "{report}");
}

#[needs(helm)]
#[test]
fn every_alert_is_tested_and_has_a_runbook_entry() {
    let url = "https://example.com/runbook";
    let objects = render(json!({"prometheusRule": {"enabled": true, "runbookUrl": url}}));
    let tests: Value = serde_saphyr::from_str(&read(RULE_TESTS)).unwrap();
    let cases = items(&tests["tests"])
        .iter()
        .flat_map(|test| items(&test["alert_rule_test"]));
    let mut alerts = Vec::new();
    for rule in rules_of(objects.spec("PrometheusRule")) {
        let Some(alert) = rule["alert"].as_str() else {
            let series = text(&rule["record"]);
            assert!(
                read("docs/deploy.md").contains(series),
                "the docs lack {series}"
            );
            continue;
        };
        let link = format!("{url}#{}", alert.to_lowercase());
        assert_eq!(rule["annotations"]["runbook_url"], link);
        for quiet in [true, false] {
            let mut own = cases.clone().filter(|case| case["alertname"] == alert);
            let tested = own.any(|case| items(&case["exp_alerts"]).is_empty() == quiet);
            assert!(tested, "{alert} is not tested both quiet and firing");
        }
        alerts.push(alert);
    }
    let runbook = read("docs/runbook.md");
    let entries: Vec<_> = runbook
        .lines()
        .filter_map(|line| line.strip_prefix("## "))
        .collect();
    assert_eq!(alerts, entries);
}

#[needs(curl, helm, prometheus)]
#[tokio::test]
async fn prometheus_has_data_from_the_demo_for_every_query() {
    let demo = Process::spawn(allocgate([
        "demo",
        "--traffic",
        "--port=0",
        "--admin-port=0",
    ]));
    let admin = until_served(&demo, "the status page", || {
        let guide = demo.stdout();
        let (_, address) = guide.split_once("Status page: http://")?;
        Some(address.split_once('/')?.0.to_owned())
    })
    .await;
    let prometheus = Prometheus::scraping(&[admin]);

    let objects = render(json!({"grafanaDashboard": {"enabled": true}}));
    let dashboard = &objects.get("ConfigMap", "allocgate-dashboard")["data"]["allocgate.json"];
    let dashboard: Value = serde_json::from_str(text(dashboard)).unwrap();
    let targets = items(&dashboard["panels"])
        .iter()
        .flat_map(|panel| items(&panel["targets"]));
    let mut queries: Vec<_> = targets
        .map(|target| text(&target["expr"]).to_owned())
        .collect();
    assert!(!queries.is_empty());
    for variable in items(&dashboard["templating"]["list"]) {
        if let Some(arguments) = text(&variable["query"]).strip_prefix("label_values(") {
            let (series, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
            // Only series that have the label are left.
            queries.push(format!("{series} unless on ({label}) vector(1)"));
        }
    }
    let rules: Value = serde_saphyr::from_str(&read(&format!("{CHART}/files/rules.yaml"))).unwrap();
    queries.extend(rules_of(&rules).filter_map(|rule| Some(rule["record"].as_str()?.to_owned())));

    for query in queries {
        prometheus.query(&query).await;
    }
}
