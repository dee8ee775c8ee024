//! `helm template` and then `kubectl apply`, which takes hooks for ordinary objects.

use crate::{
    api_server::{Kubernetes, Namespace},
    chart::{CHART, Objects, helm, render},
    programs::{in_repository, run},
    release::released_chart,
    setup::is_valid_for,
    support::*,
};

const CLIENT_SIDE: &str = "--server-side=false";
const AS_CI: &str = "--server-side --field-manager=ci";

/// No Job has run yet when this returns.
fn apply(namespace: &Namespace, flag: &str, values: &Value) {
    let objects = namespace.template(&in_repository(CHART), values.clone());
    namespace.apply_with(flag, objects.list());
}

fn replicas(namespace: &Namespace) -> Value {
    namespace.get("deployment/allocgate")["spec"]["replicas"].clone()
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn every_apply_runs_the_job_and_leaves_no_rights() {
    let kubernetes = Kubernetes::shared().await;
    let (namespace, _collectors) = (
        kubernetes.namespace("applied"),
        kubernetes.start_collectors(),
    );
    let named = json!({"tls": {"dnsNames": ["allocate.example.com"]}});
    for values in [&named, &named, &json!({}), &named] {
        apply(&namespace, CLIENT_SIDE, values);
        namespace.run_job_and_see_it_go().await;
        let has_name = is_valid_for(&namespace, "allocate.example.com");
        assert_eq!(has_name, *values == named);
    }
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn turning_on_autoscaling_never_drops_a_pod() {
    let kubernetes = Kubernetes::shared().await;
    let _collectors = kubernetes.start_collectors();
    let autoscaled = json!({"autoscaling": {"enabled": true}});
    let fixed = |count| json!({"replicas": count});
    for (name, flag) in [
        ("applied-client-side", CLIENT_SIDE),
        ("applied-server-side", "--server-side"),
    ] {
        let namespace = kubernetes.namespace(name);
        for (values, count) in [
            (fixed(4), 4),
            (fixed(5), 5),
            (fixed(5), 5),
            (autoscaled.clone(), 5),
            (fixed(2), 2),
        ] {
            apply(&namespace, flag, &values);
            assert_eq!(replicas(&namespace), count, "{flag} {values}");
            namespace.run_job_and_see_it_go().await;
            assert_eq!(replicas(&namespace), count, "{flag} {values}");
        }
    }
}

/// The changelog's step.
#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn after_the_released_chart_one_apply_prepares_for_autoscaling() {
    let namespace = Kubernetes::shared().await.namespace("applied-released");
    let released = namespace.template(&released_chart(), json!({}));
    namespace.apply(released.list());
    for is_on in [false, true] {
        let values = json!({"autoscaling": {"enabled": is_on}});
        apply(&namespace, CLIENT_SIDE, &values);
        assert_eq!(replicas(&namespace), 3);
        namespace.run_jobs().unwrap();
    }
}

/// The changelog's step for doing both in one apply. Later renders can be plain again.
#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn a_render_that_asks_the_cluster_upgrades_the_released_chart_and_turns_on_autoscaling() {
    let kubernetes = Kubernetes::shared().await;
    let autoscaled = json!({"autoscaling": {"enabled": true}});
    for (name, earlier, flag) in [
        ("released-client-side", CLIENT_SIDE, CLIENT_SIDE),
        ("released-server-side", "--server-side", "--server-side"),
        ("released-by-ci", AS_CI, AS_CI),
        (
            "released-by-argo",
            "--field-manager=argocd-controller",
            CLIENT_SIDE,
        ),
    ] {
        let namespace = kubernetes.namespace(name);
        let released = namespace.template(&released_chart(), json!({"replicas": 5}));
        namespace.apply_with(earlier, released.list());

        let mut template = kubernetes.as_admin(helm("template", "allocgate"), name);
        template.args(["--dry-run=server", "--is-upgrade"]);
        let manifest = run(&mut template, &autoscaled.to_string()).unwrap();
        let objects = Objects(serde_saphyr::from_multiple(&manifest).unwrap());
        namespace.apply_with(flag, objects.list());
        assert_eq!(replicas(&namespace), 5, "{name}");

        namespace.run_jobs().unwrap();
        apply(&namespace, flag, &autoscaled);
        assert_eq!(replicas(&namespace), 5, "{name}");
    }
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn a_job_leaves_the_rights_to_the_job_of_a_later_apply() {
    let namespace = Kubernetes::shared().await.namespace("applied-twice");
    let jobs = [4, 5].map(|count| {
        let values = json!({"replicas": count});
        apply(&namespace, CLIENT_SIDE, &values);
        let objects = namespace.template(&in_repository(CHART), values);
        objects.job().clone()
    });
    for (job, left) in jobs.iter().zip([1, 0]) {
        let (process, _kubeconfig) = namespace.job_process(job);
        let finished = finish(process).await;
        assert_eq!(finished.code, Some(0), "{finished:?}");
        assert_eq!(namespace.kubectl("get roles -o name").lines().count(), left);
    }
}

/// Helm and Argo CD wait for the Job, and would miss the end of one that removed itself.
#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn a_job_that_another_tool_made_is_left_to_that_tool() {
    let namespace = Kubernetes::shared().await.namespace("applied-by-another");
    apply(&namespace, "--field-manager=argocd-controller", &json!({}));
    namespace.run_jobs().unwrap();
    let job = &namespace.get("jobs")["items"][0];
    assert_eq!(job["spec"]["ttlSecondsAfterFinished"], 3600);
    namespace.get("role/allocgate-setup");
}

/// Kubernetes copies a Job's name into a label.
#[needs(helm)]
#[test]
fn the_longest_job_name_fits_in_a_label() {
    let objects = render(json!({"fullnameOverride": "a".repeat(53)}));
    assert_eq!(objects.names("Job")[0].len(), 63);
}
