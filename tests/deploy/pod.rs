//! Stands in for the kubelet: runs the binary as the installed Deployment says to.
//!
//! The only departures are that mounts lie under a temporary folder, that the process listens on
//! loopback, where it also finds Valkey, and that the service account's token arrives in a kubeconfig.

use std::{fs, path::Path};

use crate::{
    api_server::Namespace,
    chart::{items, named, text},
    release::decode,
    stores::Valkey,
    support::*,
};

pub struct Pod {
    pub gateway: Gateway,
    pub valkey: Option<Valkey>,
    _ports: [ReservedPort; 3],
}

impl Pod {
    pub async fn install(namespace: &Namespace, values: Value) -> Self {
        Self::install_on(namespace, values, &namespace.kubernetes.port).await
    }

    /// Installs the chart with free ports, and starts one pod that knows this API server.
    /// Unless the values have a `valkey`, the release is one replica with its keys in memory.
    pub async fn install_on(namespace: &Namespace, mut values: Value, api: &ReservedPort) -> Self {
        let ports: [ReservedPort; 3] = Default::default();
        values["service"]["http"]["targetPort"] = ports[0].port().into();
        values["service"]["grpc"]["targetPort"] = ports[1].port().into();
        values["serviceMetrics"]["http"]["targetPort"] = ports[2].port().into();
        values["tls"]["ipAddresses"] = json!(["127.0.0.1"]);
        if values.get("valkey").is_none() {
            values["valkey"] = json!({"enabled": false});
            values["replicas"] = 1.into();
        }
        namespace.install(values);
        let valkey = Valkey::start(namespace).await;
        Self {
            gateway: prepare_with(namespace, api, valkey.as_ref()).start().await,
            valkey,
            _ports: ports,
        }
    }

    pub fn call(&self, namespace: &Namespace) -> Call {
        call(&self.gateway, namespace)
    }
}

/// A call from the generated caller.
pub fn call(gateway: &Gateway, namespace: &Namespace) -> Call {
    Caller::generated(namespace).call(gateway, namespace)
}

/// What the install notes tell a caller to fetch.
pub struct Caller {
    identity: Issued,
    ca: String,
}

impl Caller {
    pub fn generated(namespace: &Namespace) -> Self {
        let client = namespace.get("secret/allocgate-client");
        Self {
            identity: Issued {
                cert_pem: decode(&client["data"]["tls.crt"]),
                key_pem: decode(&client["data"]["tls.key"]),
            },
            ca: decode(&namespace.get("secret/allocgate-tls")["data"]["ca.crt"]),
        }
    }

    pub fn call(&self, gateway: &Gateway, namespace: &Namespace) -> Call {
        let call = gateway.call().trust(&self.ca).identity(&self.identity);
        call.field("namespace", namespace.name)
    }
}

/// For a second pod, or for a release whose ports are not free here.
pub fn on_any_ports(process: GatewayBuilder) -> GatewayBuilder {
    let flags = ["--admin-port=0", "--http-port=0", "--grpc-port=0"];
    flags.into_iter().fold(process, GatewayBuilder::flag)
}

/// The process of the installed Deployment, not yet started.
pub fn prepare(namespace: &Namespace, api: &ReservedPort) -> GatewayBuilder {
    prepare_with(namespace, api, None)
}

pub fn prepare_with(
    namespace: &Namespace,
    api: &ReservedPort,
    valkey: Option<&Valkey>,
) -> GatewayBuilder {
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
    let route = valkey.map(|valkey| {
        let port = &namespace.get("service/allocgate-valkey")["spec"]["ports"][0]["port"];
        let service = format!("allocgate-valkey.{}.svc:{port}", namespace.name);
        (service, valkey.port.address.to_string())
    });
    for (name, mut value) in environment(namespace, container) {
        if value.starts_with('/') {
            value.insert_str(0, &root);
        }
        if let Some((service, address)) = &route {
            value = value.replace(service, address);
        }
        process = process.env(&name, value);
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

/// A container's variables. As in Kubernetes, each may refer to those before it.
pub fn environment(namespace: &Namespace, container: &Value) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    for variable in items(&container["env"]) {
        let reference = &variable["valueFrom"]["secretKeyRef"];
        let value = match variable["value"].as_str() {
            Some(value) => expand(value, &variables),
            None => {
                let secret = namespace.get(&format!("secret/{}", text(&reference["name"])));
                decode(&secret["data"][text(&reference["key"])])
            }
        };
        variables.push((text(&variable["name"]).to_owned(), value));
    }
    variables
}

pub fn expand(text: &str, variables: &[(String, String)]) -> String {
    variables
        .iter()
        .fold(text.to_owned(), |text, (name, value)| {
            text.replace(&format!("$({name})"), value)
        })
}

/// Writes a volume's files into a folder.
pub fn fill(namespace: &Namespace, volume: &Value, folder: &Path) {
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
        let source = &source["secret"];
        let exists = || namespace.try_kubectl(&format!("get secret/{}", text(&source["name"])));
        if source["optional"] == true && exists().is_err() {
            continue;
        }
        for (key, content) in data("secret", &source["name"]) {
            let item = items(&source["items"]).iter().find(|it| it["key"] == *key);
            match item {
                Some(item) => write(folder.join(text(&item["path"])), decode(&content)),
                None if source["items"].is_null() => write(folder.join(key), decode(&content)),
                None => {}
            }
        }
    }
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
