//! Stands in for the kubelet: runs the binary as the installed Deployment says to.
//!
//! The only departures are that mounts lie under a temporary folder, that the process listens on
//! loopback, and that the service account's token arrives in a kubeconfig.

use std::{fs, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::{
    api_server::Namespace,
    chart::{items, named, text},
    support::*,
};

pub struct Pod {
    pub gateway: Gateway,
    _ports: [ReservedPort; 3],
}

impl Pod {
    pub async fn install(namespace: &Namespace, values: Value) -> Self {
        Self::install_on(namespace, values, &namespace.kubernetes.port).await
    }

    /// Installs the chart with free ports, and starts one pod that knows this API server.
    pub async fn install_on(namespace: &Namespace, mut values: Value, api: &ReservedPort) -> Self {
        let ports: [ReservedPort; 3] = Default::default();
        values["service"]["http"]["targetPort"] = ports[0].port().into();
        values["service"]["grpc"]["targetPort"] = ports[1].port().into();
        values["serviceMetrics"]["http"]["targetPort"] = ports[2].port().into();
        values["tls"]["ipAddresses"] = json!(["127.0.0.1"]);
        namespace.install(values);
        Self {
            gateway: prepare(namespace, api).start().await,
            _ports: ports,
        }
    }

    /// A call from the generated caller, as the install notes describe.
    pub fn call(&self, namespace: &Namespace) -> Call {
        let client = namespace.get("secret/allocgate-client");
        let identity = Issued {
            cert_pem: decode(&client["data"]["tls.crt"]),
            key_pem: decode(&client["data"]["tls.key"]),
        };
        let ca = decode(&namespace.get("secret/allocgate-tls")["data"]["ca.crt"]);
        let call = self.gateway.call().trust(&ca).identity(&identity);
        call.field("namespace", namespace.name)
    }
}

/// The process of the installed Deployment, not yet started.
pub fn prepare(namespace: &Namespace, api: &ReservedPort) -> GatewayBuilder {
    let pod = &namespace.get("deployment/allocgate")["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    let mut process = Gateway::with(&[]);
    for harness_default in ["certs", "policies"] {
        fs::remove_dir_all(process.path(harness_default)).unwrap();
    }
    let root = process.path("root").display().to_string();
    for mount in items(&container["volumeMounts"]) {
        let volume = named(&pod["volumes"], text(&mount["name"]));
        let folder = format!("{root}{}", text(&mount["mountPath"]));
        fill(namespace, volume, Path::new(&folder));
    }
    assert_eq!(container["args"][0], "serve");
    for argument in &items(&container["args"])[1..] {
        process = process.flag(text(argument));
    }
    for variable in items(&container["env"]) {
        let reference = &variable["valueFrom"]["secretKeyRef"];
        let value = match variable["value"].as_str() {
            Some(path) if path.starts_with('/') => format!("{root}{path}"),
            Some(value) => value.to_owned(),
            None => {
                let secret = namespace.get(&format!("secret/{}", text(&reference["name"])));
                decode(&secret["data"][text(&reference["key"])])
            }
        };
        process = process.env(text(&variable["name"]), value);
    }
    if pod["automountServiceAccountToken"] == true {
        let token = namespace.kubectl(&format!(
            "create token {}",
            text(&pod["serviceAccountName"])
        ));
        let kubeconfig = namespace.kubernetes.kubeconfig(api, token.trim());
        process = process
            .file("kubeconfig", kubeconfig)
            .env("KUBECONFIG", "kubeconfig");
    }
    process
}

fn fill(namespace: &Namespace, volume: &Value, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    let data = |kind: &str, name: &Value| {
        let object = namespace.get(&format!("{kind}/{}", text(name)));
        object["data"].as_object().cloned().unwrap_or_default()
    };
    if let Some(source) = volume.get("configMap") {
        for (file, content) in data("configmap", &source["name"]) {
            write(folder.join(file), text(&content));
        }
    }
    if let Some(source) = volume.get("secret") {
        for (file, content) in data("secret", &source["secretName"]) {
            write(folder.join(file), decode(&content));
        }
    }
    for source in items(&volume["projected"]["sources"]) {
        let secret = data("secret", &source["secret"]["name"]);
        for item in items(&source["secret"]["items"]) {
            let content = decode(&secret[text(&item["key"])]);
            write(folder.join(text(&item["path"])), content);
        }
    }
}

fn decode(base64: &Value) -> String {
    String::from_utf8(STANDARD.decode(text(base64)).unwrap()).unwrap()
}

/// A Secret with this client certificate and the simulated clusters' CA.
pub fn cluster_secret(name: &str, identity: &Issued) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name},
        "stringData": {
            "tls.crt": identity.cert_pem,
            "tls.key": identity.key_pem,
            "ca.crt": PKI.clusters.cert_pem(),
        },
    })
}
