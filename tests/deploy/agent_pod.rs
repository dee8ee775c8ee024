//! Stands in for the kubelet of the agent's chart, with the Deployment's arguments, mounts and account.
//!
//! The only departures are that mounts lie under a temporary folder, and that the service account's
//! token arrives in a kubeconfig.

use std::{fs, os::unix::fs::symlink, path::Path};

use tempfile::{NamedTempFile, TempDir};

use crate::{
    api_server::Namespace,
    chart::{items, named, text},
    pod::fill,
    support::*,
};

pub struct AgentPod {
    pub process: Process,
    pub port: ReservedPort,
    admin: ReservedPort,
    home: Namespace,
    spec: Value,
    root: TempDir,
    _kubeconfig: NamedTempFile,
}

impl AgentPod {
    /// Installs the chart in `home` with free ports on loopback, and returns once one pod is ready.
    pub async fn install(home: &Namespace, mut values: Value) -> Self {
        let [port, admin]: [ReservedPort; 2] = Default::default();
        values["service"]["grpc"]["targetPort"] = port.port().into();
        values["adminPort"] = admin.port().into();
        values["bindAddress"] = "127.0.0.1".into();
        home.install_chart("allocgate-agent", values);

        let mut deployment = home.get("deployment/allocgate-agent");
        let (spec, root) = (
            &mut deployment["spec"]["template"]["spec"],
            TempDir::new().unwrap(),
        );
        mount(home, spec, root.path());
        for argument in spec["containers"][0]["args"].as_array_mut().unwrap() {
            let under_root = format!("={}/", root.path().display());
            *argument = text(argument).replacen("=/", &under_root, 1).into();
        }
        let spec = spec.clone();
        let (command, kubeconfig) = home.pod_process(&deployment, &home.kubernetes.port);
        let pod = Self {
            process: Process::spawn(command),
            port,
            admin,
            home: home.clone(),
            spec,
            root,
            _kubeconfig: kubeconfig,
        };
        pod.process.wait_for_log("listening").await;
        eventually("readiness", async || {
            pod.probe("readinessProbe").await == 200
        })
        .await;
        assert_eq!(pod.probe("livenessProbe").await, 200);
        pod
    }

    /// Brings the mounts up to date with their Secrets.
    pub fn sync(&self) {
        mount(&self.home, &self.spec, self.root.path());
    }

    /// The status that the container's probe of this name gets.
    pub async fn probe(&self, name: &str) -> u16 {
        let container = &self.spec["containers"][0];
        let request = &container[name]["httpGet"];
        let port = named(&container["ports"], text(&request["port"]));
        assert_eq!(port["containerPort"], self.admin.port());
        self.get(text(&request["path"])).await.0
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        http_get(&format!("http://{}{path}", self.admin.address)).await
    }
}

/// As the kubelet does, this writes each version to a new folder and then turns one link to it.
fn mount(home: &Namespace, spec: &Value, root: &Path) {
    for mount in items(&spec["containers"][0]["volumeMounts"]) {
        assert!(mount["subPath"].is_null(), "such a mount is never updated");
        let folder = root.join(text(&mount["mountPath"]).trim_start_matches('/'));
        let version = format!("..{}", fastrand::u64(..));
        let volume = named(&spec["volumes"], text(&mount["name"]));
        fill(home, volume, &folder.join(&version));
        symlink(&version, folder.join("..data_tmp")).unwrap();
        fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
        for file in fs::read_dir(folder.join(version)).unwrap() {
            let name = file.unwrap().file_name();
            if !folder.join(&name).is_symlink() {
                symlink(Path::new("..data").join(&name), folder.join(name)).unwrap();
            }
        }
    }
}
