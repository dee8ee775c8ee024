//! A real Prometheus that scrapes gateways each second, and has the chart's rules.

use tempfile::TempDir;

use crate::{
    chart::{CHART, items},
    programs::{command, curl, in_repository, run, until_served},
    support::*,
};

pub struct Prometheus {
    process: Process,
    port: ReservedPort,
    _folder: TempDir,
}

impl Prometheus {
    pub fn scraping(admin_ports: &[String]) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), ReservedPort::default());
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [in_repository(&format!("{CHART}/files/rules.yaml"))],
            "scrape_configs": [{"job_name": "allocgate", "static_configs": [{"targets": admin_ports}]}],
        });
        write(folder.path().join("prometheus.yml"), config.to_string());
        let mut prometheus = command("prometheus");
        prometheus.current_dir(&folder).args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            &format!("--web.listen-address={}", port.address),
        ]);
        Self {
            process: Process::spawn(prometheus),
            port,
            _folder: folder,
        }
    }

    /// Waits until a query has data, and returns each series' labels and value. The query may have
    /// the dashboard's variables.
    pub async fn query(&self, query: &str) -> Vec<(Value, f64)> {
        let query = query
            .replace("$job", "allocgate")
            .replace("$cluster", ".+")
            .replace("$__rate_interval", "1m");
        let mut ask = curl();
        ask.args(["--data-urlencode", &format!("query={query}")]);
        ask.arg(format!("http://{}/api/v1/query", self.port.address));
        until_served(&self.process, &format!("data for {query}"), || {
            let answer: Value = serde_json::from_str(&run(&mut ask, "").ok()?).ok()?;
            assert_eq!(answer["status"], "success", "{query}: {answer}");
            let series = items(&answer["data"]["result"])
                .iter()
                .filter_map(|series| {
                    let value: f64 = series["value"][1].as_str()?.parse().ok()?;
                    (!value.is_nan()).then(|| (series["metric"].clone(), value))
                });
            Some(Vec::from_iter(series)).filter(|series| !series.is_empty())
        })
        .await
    }
}
