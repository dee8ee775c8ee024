//! Calls helm on the chart.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::programs::{command, in_repository, run};

pub const CHART: &str = "deploy/helm/allocgate";

/// For a release named after its chart, reading values from standard input.
pub fn helm(verb: &str, chart: &str) -> Command {
    let mut helm = command("helm");
    helm.args([verb, chart, "--values", "-"]);
    helm.arg(in_repository("deploy/helm").join(chart));
    helm
}

pub fn try_render(values: &Value) -> Result<Objects, String> {
    let mut helm = helm("template", "allocgate");
    let text = run(helm.env("KUBECONFIG", "/dev/null"), &values.to_string())?;
    Ok(Objects(serde_saphyr::from_multiple(&text).unwrap()))
}

pub fn render(values: Value) -> Objects {
    try_render(&values).unwrap()
}

/// A chart that depends on these charts under these aliases, fetched as a user would fetch them.
/// Each has the condition `ALIAS.enabled` and the tag `games`.
pub fn parent_chart(subcharts: &[(&Path, &str)]) -> TempDir {
    let dependencies = subcharts.iter().map(|(path, alias)| {
        let about = fs::read_to_string(path.join("Chart.yaml")).unwrap();
        let about: Value = serde_saphyr::from_str(&about).unwrap();
        json!({
            "name": about["name"],
            "version": about["version"],
            "repository": format!("file://{}", path.display()),
            "alias": alias,
            "condition": format!("{alias}.enabled"),
            "tags": ["games"],
        })
    });
    let dependencies = Vec::from_iter(dependencies);
    let chart = json!({"apiVersion": "v2", "name": "studio", "version": "1.0.0", "dependencies": dependencies});
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("Chart.yaml"), chart.to_string()).unwrap();
    let mut helm = command("helm");
    helm.args(["dependency", "update", "--skip-refresh"])
        .arg(folder.path());
    run(helm.env("HOME", folder.path().join(".home")), "").unwrap();
    folder
}

pub struct Objects(pub Vec<Value>);

impl Objects {
    /// All of them as one object, for kubectl.
    pub fn list(&self) -> Value {
        json!({"apiVersion": "v1", "kind": "List", "items": self.0})
    }

    pub fn names(&self, kind: &str) -> Vec<&str> {
        let of_kind = self.0.iter().filter(|object| object["kind"] == kind);
        of_kind
            .map(|object| text(&object["metadata"]["name"]))
            .collect()
    }

    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> &Value {
        let matches =
            |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == name;
        self.0.iter().find(matches).expect("no such object")
    }

    #[track_caller]
    pub fn spec(&self, kind: &str) -> &Value {
        &self.get(kind, "allocgate")["spec"]
    }

    /// The Deployments and Jobs whose pods have all these labels.
    pub fn selected(&self, labels: &Value) -> Vec<&str> {
        let matching = self.0.iter().filter(|object| {
            let present = &object["spec"]["template"]["metadata"]["labels"];
            let mut wanted = labels.as_object().unwrap().iter();
            wanted.all(|(key, value)| present[key] == *value)
        });
        Vec::from_iter(matching.map(|object| text(&object["metadata"]["name"])))
    }

    /// The setup Job, whose name ends in a hash.
    #[track_caller]
    pub fn job(&self) -> &Value {
        self.get("Job", self.names("Job")[0])
    }

    pub fn pod(&self) -> &Value {
        &self.spec("Deployment")["template"]["spec"]
    }

    pub fn container(&self) -> &Value {
        &self.pod()["containers"][0]
    }
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}

/// Nothing for an absent list.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The entry with this name in a list such as `env` or `volumes`, or null.
pub fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    let found = items(list).iter().find(|entry| entry["name"] == name);
    found.unwrap_or(&Value::Null)
}
