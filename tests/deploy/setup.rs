//! The Job that makes a release's Secrets, under Helm and under Argo CD's rules.

use std::fs;

use futures_util::future::join_all;
use tempfile::TempDir;

use crate::{
    api_server::{Kubernetes, Namespace},
    chart::{CHART, Objects, helm, render},
    pod::{self, on_any_ports},
    programs::{command, in_repository, run},
    release::{decode, released_chart},
    support::*,
};

fn secret(namespace: &Namespace, suffix: &str) -> Value {
    namespace.get(&format!("secret/allocgate-{suffix}"))["data"].clone()
}

fn certificates(namespace: &Namespace) -> [Value; 3] {
    ["ca", "client", "tls"].map(|suffix| secret(namespace, suffix))
}

/// Whether OpenSSL takes the listener's certificate for this name, from the CA that callers have.
pub fn is_valid_for(namespace: &Namespace, name: &str) -> bool {
    let (folder, tls) = (TempDir::new().unwrap(), secret(namespace, "tls"));
    assert_eq!(tls["ca.crt"], secret(namespace, "ca")["tls.crt"]);
    for file in ["ca.crt", "tls.crt"] {
        write(folder.path().join(file), decode(&tls[file]));
    }
    let check = match name.parse::<std::net::IpAddr>() {
        Ok(_) => "-verify_ip",
        Err(_) => "-verify_hostname",
    };
    let mut openssl = command("openssl");
    openssl.args("verify -x509_strict -purpose sslserver -CAfile ca.crt".split(' '));
    run(
        openssl.args([check, name, "tls.crt"]).current_dir(&folder),
        "",
    )
    .is_ok()
}

#[needs(helm)]
#[test]
fn a_render_is_the_same_every_time_and_holds_no_key() {
    let [first, second] = [(); 2].map(|()| {
        let mut helm = helm("template", "allocgate");
        run(helm.env("KUBECONFIG", "/dev/null"), "{}").unwrap()
    });
    assert_eq!(first, second);
    assert!(render(json!({})).names("Secret").is_empty());
    // A render with no cluster cannot show a `lookup`, so look for one in the source.
    for file in fs::read_dir(in_repository(CHART).join("templates")).unwrap() {
        let path = file.unwrap().path();
        let text = fs::read_to_string(&path).unwrap();
        assert!(!text.contains(r#"lookup "v1" "Secret""#), "{path:?}");
    }
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn secrets_are_made_once_and_the_listeners_follows_the_names() {
    let namespace = Kubernetes::shared().await.namespace("certificates");
    let all = || (certificates(&namespace), secret(&namespace, "valkey"));
    namespace.install(json!({}));
    let first = all();
    assert!(is_valid_for(&namespace, "allocgate.certificates.svc"));
    assert!(
        !namespace
            .kubectl("get jobs,roles,serviceaccounts")
            .contains("setup")
    );

    namespace.install(json!({"replicas": 2}));
    assert!(all() == first, "an upgrade replaced a Secret");

    let names = ["Allocate.example.com", "192.0.2.7", "2001:DB8:0::1"];
    let values = json!({"tls": {"dnsNames": names[..1], "ipAddresses": names[1..]}});
    namespace.install(values.clone());
    let renamed = all();
    assert!(renamed.0[..2] == first.0[..2] && renamed.1 == first.1);
    assert!(names.iter().all(|name| is_valid_for(&namespace, name)));
    namespace.install(values);
    assert!(all() == renamed, "the same names were reissued");

    namespace.helm(&["rollback", "allocgate", "1"], "").unwrap();
    assert!(!is_valid_for(&namespace, names[0]));

    // To a certificate of one's own and back, and then through an uninstall.
    let own = &PKI.listener;
    namespace.install(json!({"tlsCert": own.cert_pem, "tlsKey": own.key_pem}));
    namespace.helm(&["uninstall", "allocgate"], "").unwrap();
    namespace.install(json!({"valkey": {"persistence": {"enabled": false}}}));
    let last = all();
    assert!(last.0[..2] == first.0[..2] && last.1 == first.1);
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn an_upgrade_from_the_released_chart_keeps_its_certificates() {
    let kubernetes = Kubernetes::shared().await;
    // Helm 3 applies client-side.
    for (name, apply) in [
        ("from-helm-4", "--server-side=true"),
        ("from-helm-3", "--server-side=false"),
    ] {
        let namespace = kubernetes.namespace(name);
        let (old, new) = (released_chart(), in_repository(CHART));
        let mut values = json!({
            "tls": {"ipAddresses": ["127.0.0.1"]},
            "clientCAs": {"studio.crt": PKI.callers.cert_pem()},
        });
        namespace.upgrade(&old, &[apply], values.clone()).unwrap();
        let before = certificates(&namespace);

        let refusal = namespace
            .upgrade(&new, &["--reuse-values"], json!({}))
            .unwrap_err();
        assert!(refusal.contains("--reset-then-reuse-values"), "{refusal}");
        namespace
            .upgrade(&new, &["--reset-then-reuse-values"], json!({}))
            .unwrap();
        assert!(certificates(&namespace) == before, "{apply}");

        // Helm made that CA, with an RSA key.
        values["tls"]["dnsNames"] = json!(["allocate.example.com"]);
        namespace.install(values);
        assert!(certificates(&namespace)[..2] == before[..2], "{apply}");
        assert!(is_valid_for(&namespace, "allocate.example.com"));

        let process = pod::prepare(&namespace, &kubernetes.port).flag("--idempotency-store=memory");
        let gateway = on_any_ports(process).start().await;
        let generated = pod::call(&gateway, &namespace);
        for call in [generated.clone(), generated.identity(&PKI.matchmaker)] {
            call.rest()
                .await
                .assert_status(400, Code::FailedPrecondition);
        }
    }
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn a_release_with_a_redis_can_upgrade_with_its_old_values() {
    let namespace = Kubernetes::shared().await.namespace("reused");
    let values = json!({"idempotency": {"redis": {"existingSecret": "ours"}}, "autoscaling": {"enabled": true}});
    namespace.upgrade(&released_chart(), &[], values).unwrap();
    let before = certificates(&namespace);
    namespace
        .upgrade(&in_repository(CHART), &["--reuse-values"], json!({}))
        .unwrap();
    assert!(certificates(&namespace) == before);
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn a_sync_keeps_the_certificates_of_the_released_chart_and_sees_new_names() {
    let namespace = Kubernetes::shared().await.namespace("argo");
    let released = namespace.template(&released_chart(), json!({}));
    namespace.sync(&Objects(Vec::new()), &released);
    let before = certificates(&namespace);

    let current = namespace.template(&in_repository(CHART), json!({}));
    namespace.sync(&released, &current);
    assert!(certificates(&namespace) == before, "pruned or replaced");

    let names = json!({"tls": {"dnsNames": ["allocate.example.com"]}});
    let renamed = namespace.template(&in_repository(CHART), names);
    // Argo CD starts a sync only for a difference outside the hooks.
    let [a, b] = [&current, &renamed].map(|objects| objects.get("Deployment", "allocgate"));
    assert_ne!(a, b);
    namespace.sync(&current, &renamed);
    assert!(certificates(&namespace)[..2] == before[..2]);
    assert!(is_valid_for(&namespace, "allocate.example.com"));
}

/// Gives the Job its rights, and returns it without starting it.
fn job_with_rights(namespace: &Namespace) -> Value {
    let objects = namespace.template(&in_repository(CHART), json!({}));
    for kind in ["ServiceAccount", "Role", "RoleBinding"] {
        namespace.apply(objects.get(kind, "allocgate-setup").clone());
    }
    objects.job().clone()
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn jobs_that_run_at_once_make_each_secret_once() {
    let namespace = Kubernetes::shared().await.namespace("at-once");
    let job = job_with_rights(&namespace);
    for _ in 0..3 {
        let (processes, _kubeconfigs): (Vec<_>, Vec<_>) =
            (0..6).map(|_| namespace.job_process(&job)).unzip();
        let mut said = String::new();
        for finished in join_all(processes.into_iter().map(finish)).await {
            assert_eq!(finished.code, Some(0), "{finished:?}");
            said += &finished.stdout;
        }
        assert_eq!(said.matches("created").count(), 4, "{said}");
        assert!(!said.contains("updated"), "{said}");
        assert!(is_valid_for(&namespace, "allocgate"));
        namespace.kubectl("delete secrets --all");
    }
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn the_job_has_rights_to_its_own_secrets_alone_and_overwrites_no_damaged_one() {
    let namespace = Kubernetes::shared().await.namespace("job-rights");
    let job = job_with_rights(&namespace);
    let may = |action: &str| {
        let account = "system:serviceaccount:job-rights:allocgate-setup";
        namespace
            .try_kubectl(&format!("auth can-i {action} --as {account}"))
            .is_ok()
    };
    assert!(may("get secret/allocgate-ca"));
    for action in [
        "get secret/other",
        "list secrets",
        "create secrets",
        "delete secret/allocgate-ca",
        "patch deployment/allocgate-valkey",
        "patch role/allocgate-setup",
        "delete role/other",
        "patch job/other",
    ] {
        assert!(!may(action), "{action}");
    }
    let run_job = || {
        let (mut process, _kubeconfig) = namespace.job_process(&job);
        run(&mut process, "")
    };

    namespace.apply(pod::cluster_secret("allocgate-ca", &PKI.listener));
    let damaged = secret(&namespace, "ca");
    let refusal = run_job().unwrap_err();
    assert!(refusal.contains("is not a CA; restore it"), "{refusal}");
    assert!(secret(&namespace, "ca") == damaged);
    namespace.kubectl("delete secret allocgate-ca");

    namespace.kubectl("create secret generic allocgate-valkey --from-literal password=p@ss/word");
    let refusal = run_job().unwrap_err();
    assert!(
        refusal.contains("only letters") && !refusal.contains("p@ss"),
        "{refusal}"
    );
    namespace.kubectl("delete secret allocgate-valkey");

    // A deleted CA is replaced, and the listener's certificate with it.
    namespace.kubectl("delete secret allocgate-ca");
    assert!(run_job().unwrap().contains("allocgate-tls: updated"));
    assert!(is_valid_for(&namespace, "allocgate"));

    namespace.kubectl("delete rolebinding allocgate-setup");
    let refusal = eventually_some("the rights to end", async || run_job().err()).await;
    assert!(
        refusal.contains("cannot get") && refusal.contains("rbac.create"),
        "{refusal}"
    );
}
