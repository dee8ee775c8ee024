//! Installs the chart as Helm and Argo CD do, and stands in for the controller that runs its Job.

use std::{
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use tempfile::NamedTempFile;

use crate::{
    api_server::Namespace,
    chart::{CHART, Objects, items, text},
    programs::{command, in_repository, run},
    support::*,
};

const AS_ARGO_CD: &str = "--validate=false --field-manager=argocd-controller";

/// The chart of release 0.1.0, which made its certificates while it was rendered.
pub fn released_chart() -> PathBuf {
    in_repository("tests/deploy/fixtures/allocgate-0.1.0.tgz")
}

pub fn decode(base64: &Value) -> String {
    String::from_utf8(STANDARD.decode(text(base64)).unwrap()).unwrap()
}

impl Namespace {
    /// Installs or upgrades the release `allocgate`, and returns its notes.
    #[track_caller]
    pub fn install(&self, values: Value) -> String {
        let chart = in_repository(CHART);
        self.upgrade(&chart, &["--reset-values"], values).unwrap()
    }

    pub fn upgrade(&self, chart: &Path, flags: &[&str], values: Value) -> Result<String, String> {
        let chart = chart.to_str().unwrap();
        let upgrade = ["upgrade", "allocgate", chart, "--install", "--values", "-"];
        self.helm(&[&upgrade, flags].concat(), &values.to_string())
    }

    /// Runs helm, and each Job that it waits for. An error ends with the failed Job's words.
    pub fn helm(&self, arguments: &[&str], input: &str) -> Result<String, String> {
        let mut helm = self.kubernetes.as_admin(command("helm"), self.name);
        helm.args(arguments);
        thread::scope(|scope| {
            let helm = scope.spawn(|| run(&mut helm, input));
            let mut complaints = String::new();
            while !helm.is_finished() {
                complaints.extend(self.run_jobs().err());
                thread::sleep(ms(300));
            }
            helm.join().unwrap().map_err(|error| error + &complaints)
        })
    }

    pub fn run_jobs(&self) -> Result<(), String> {
        let jobs = self.get("jobs");
        let is_new = |job: &&Value| job["status"]["startTime"].is_null();
        for job in items(&jobs["items"]).iter().filter(is_new) {
            let (mut process, _kubeconfig) = self.job_process(job);
            let result = run(&mut process, "");
            let time = &job["metadata"]["creationTimestamp"];
            let holds =
                |kind: &str| json!({"type": kind, "status": "True", "lastTransitionTime": time});
            let mut status = match result {
                Ok(_) => json!({
                    "succeeded": 1,
                    "completionTime": time,
                    "conditions": (["SuccessCriteriaMet", "Complete"].map(holds)),
                }),
                Err(_) => {
                    json!({"failed": 1, "conditions": (["FailureTarget", "Failed"].map(holds))})
                }
            };
            status["startTime"] = time.clone();
            let (name, patch) = (text(&job["metadata"]["name"]), json!({"status": status}));
            self.kubectl(&format!(
                "patch job {name} --subresource status --type merge -p {patch}"
            ));
            result?;
        }
        Ok(())
    }

    /// For a Job that kubectl made. The collectors must be running.
    pub async fn run_job_and_see_it_go(&self) {
        self.run_jobs().unwrap();
        eventually("the Job and its rights to go", async || {
            let kinds = "jobs,roles,rolebindings,serviceaccounts";
            let left = format!("get {kinds} -l app.kubernetes.io/instance=allocgate -o name");
            self.kubectl(&left) == "serviceaccount/allocgate\n"
        })
        .await;
    }

    pub fn job_process(&self, job: &Value) -> (Command, NamedTempFile) {
        let pod = &job["spec"]["template"]["spec"];
        assert_eq!(pod["automountServiceAccountToken"], true);
        self.pod_process(job, &self.kubernetes.port)
    }

    /// The process of a Job or Deployment, under its service account, and the file with that
    /// account's token.
    pub fn pod_process(&self, workload: &Value, api: &ReservedPort) -> (Command, NamedTempFile) {
        let pod = &workload["spec"]["template"]["spec"];
        let token = self.kubectl(&format!(
            "create token {}",
            text(&pod["serviceAccountName"])
        ));
        let kubeconfig = NamedTempFile::new().unwrap();
        let content = self.kubernetes.kubeconfig(api, token.trim());
        std::fs::write(&kubeconfig, content).unwrap();
        let mut process = allocgate(items(&pod["containers"][0]["args"]).iter().map(text));
        process.env("KUBECONFIG", kubeconfig.path());
        (process, kubeconfig)
    }

    /// What `helm template` makes of a chart for this namespace, with no cluster to ask.
    pub fn template(&self, chart: &Path, values: Value) -> Objects {
        let mut helm = command("helm");
        helm.args([
            "template",
            "allocgate",
            "--values",
            "-",
            "--namespace",
            self.name,
        ]);
        helm.arg(chart).env("KUBECONFIG", "/dev/null");
        let manifest = run(&mut helm, &values.to_string()).unwrap();
        Objects(serde_saphyr::from_multiple(&manifest).unwrap())
    }

    /// One sync with pruning, by Argo CD's documented rules: `pre-install` and `pre-upgrade` hooks
    /// in the order of their weights, then `kubectl apply`. Of `before`, the previous render, it
    /// prunes what has left, unless the live object has `Prune=false`.
    pub fn sync(&self, before: &Objects, now: &Objects) {
        let annotation = |object: &Value, name: &str| {
            let value = object["metadata"]["annotations"][name].as_str();
            value.unwrap_or_default().to_owned()
        };
        let is_hook = |object: &&Value| annotation(object, "helm.sh/hook").contains("pre-upgrade");
        let id = |object: &Value| {
            format!(
                "{}/{}",
                text(&object["kind"]),
                text(&object["metadata"]["name"])
            )
        };
        let list =
            |objects: &[&Value]| json!({"apiVersion": "v1", "kind": "List", "items": objects});

        let (mut hooks, others): (Vec<_>, Vec<_>) = now.0.iter().partition(is_hook);
        hooks.sort_by_key(|hook| {
            annotation(hook, "helm.sh/hook-weight")
                .parse::<i32>()
                .unwrap()
        });
        for hook in &hooks {
            self.apply_with(AS_ARGO_CD, (*hook).clone());
            if hook["kind"] == "Job" {
                self.run_jobs().unwrap();
            }
        }
        self.apply_with(AS_ARGO_CD, list(&others));
        let has_left = |old: &&Value| now.0.iter().all(|new| id(new) != id(old));
        let left = before.0.iter().filter(|old| !is_hook(old)).filter(has_left);
        let pruned = left.filter(|old| {
            !annotation(&self.get(&id(old)), "argocd.argoproj.io/sync-options")
                .contains("Prune=false")
        });
        let deleted = Vec::from_iter(pruned.chain(hooks).map(id)).join(" ");
        if !deleted.is_empty() {
            self.kubectl(&format!("delete --wait=false {deleted}"));
        }
    }
}
