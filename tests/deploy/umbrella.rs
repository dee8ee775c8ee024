//! Both charts as dependencies of a parent chart.

use std::collections::BTreeSet;

use tempfile::TempDir;

use crate::{
    api_server::Kubernetes,
    chart::{CHART, Objects, items, named, parent_chart, text},
    programs::{in_repository, run},
    support::*,
};

/// Each chart twice.
fn umbrella() -> TempDir {
    let [gateway, reaper] = [CHART, "deploy/helm/allocgate-reaper"].map(in_repository);
    let folder = parent_chart(&[
        (&gateway, "live"),
        (&gateway, "playTest"),
        (&reaper, "reaper"),
        (&reaper, "play_test_sweeper"),
    ]);
    let reaping = json!({"namespaces": ["umbrella"], "players": "ignore"});
    let values =
        json!({"global": {"team": "sre"}, "reaper": reaping, "play_test_sweeper": reaping});
    write(folder.path().join("values.yaml"), values.to_string());
    // Another chart named `reaper` would define these.
    let helpers =
        r#"{{ define "reaper.name" }}theirs{{ end }}{{ define "reaper.labels" }}a: b{{ end }}"#;
    write(folder.path().join("templates/_helpers.tpl"), helpers);
    folder
}

fn deployments(objects: &Objects) -> BTreeSet<&str> {
    BTreeSet::from_iter(objects.names("Deployment"))
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn two_of_each_chart_live_in_one_release_and_follow_their_conditions() {
    let (namespace, chart) = (Kubernetes::shared().await.namespace("umbrella"), umbrella());
    let render = |values| namespace.template(chart.path(), values);
    let all = render(json!({}));
    let ids = all
        .0
        .iter()
        .map(|it| (text(&it["kind"]), text(&it["metadata"]["name"])));
    assert_eq!(
        BTreeSet::from_iter(ids).len(),
        all.0.len(),
        "two objects share a name"
    );
    assert_eq!(deployments(&all).len(), 6);
    for object in &all.0 {
        let (spec, name) = (&object["spec"], text(&object["metadata"]["name"]));
        let selector = match text(&object["kind"]) {
            "Service" => &spec["selector"],
            "Deployment" | "PodDisruptionBudget" => &spec["selector"]["matchLabels"],
            _ => continue,
        };
        assert_eq!(all.selected(selector), [name.trim_end_matches("-metrics")]);
    }

    assert!(render(json!({"tags": {"games": false}})).0.is_empty());
    let on = json!({"enabled": true});
    let chosen = render(json!({"tags": {"games": false}, "live": on, "reaper": on}));
    let expected = [
        "allocgate-live",
        "allocgate-live-valkey",
        "allocgate-reaper",
    ];
    assert_eq!(deployments(&chosen), BTreeSet::from(expected));

    namespace.upgrade(chart.path(), &[], json!({})).unwrap();
    for suffix in ["ca", "client", "valkey"] {
        let [live, test] = ["live", "playtest"].map(|alias| {
            namespace.get(&format!("secret/allocgate-{alias}-{suffix}"))["data"].clone()
        });
        assert!(live != test, "they share the {suffix}");
    }
    let off = json!({"enabled": false});
    namespace
        .upgrade(
            chart.path(),
            &[],
            json!({"playTest": off, "play_test_sweeper": off}),
        )
        .unwrap();
    let installed = Objects(items(&namespace.get("deployments")["items"]).to_vec());
    assert_eq!(deployments(&installed), BTreeSet::from(expected));
}

fn template(chart: &str, values: Value) -> Objects {
    let mut helm = crate::chart::helm("template", chart);
    let manifest = run(helm.env("KUBECONFIG", "/dev/null"), &values.to_string()).unwrap();
    Objects(serde_saphyr::from_multiple(&manifest).unwrap())
}

/// A parent that sets `enabled` may have declared no condition.
#[needs(helm)]
#[test]
fn a_chart_that_is_not_enabled_renders_nothing() {
    let on = json!({"enabled": true});
    let values = json!({
        "enabled": false, "autoscaling": on, "scaling": on, "networkPolicy": on, "serviceMonitor": on,
        "clientCAs": {"ca.crt": "text"}, "tlsCert": "text", "tlsKey": "text",
    });
    assert!(template("allocgate", values).0.is_empty());
    assert!(
        template(
            "allocgate-reaper",
            json!({"enabled": false, "podMonitor": on})
        )
        .0
        .is_empty()
    );
}

#[needs(helm)]
#[test]
fn both_charts_take_volumes_and_what_a_mesh_reads_from_a_pod() {
    let volume = json!({"name": "private-ca", "configMap": {"name": "studio-ca"}});
    let mount = json!({"name": "private-ca", "mountPath": "/etc/private-ca", "readOnly": true});
    for (chart, mut values) in [
        ("allocgate", json!({})),
        (
            "allocgate-reaper",
            json!({"namespaces": ["games"], "players": "ignore"}),
        ),
    ] {
        values["extraVolumes"] = json!([volume]);
        values["extraVolumeMounts"] = json!([mount]);
        values["labels"] = json!({"sidecar.istio.io/inject": "true"});
        values["annotations"] = json!({"linkerd.io/inject": "enabled"});
        let objects = template(chart, values);
        let pod = &objects.get("Deployment", chart)["spec"]["template"];
        assert_eq!(*named(&pod["spec"]["volumes"], "private-ca"), volume);
        assert_eq!(
            *named(&pod["spec"]["containers"][0]["volumeMounts"], "private-ca"),
            mount
        );
        let metadata = &pod["metadata"];
        assert_eq!(metadata["labels"]["sidecar.istio.io/inject"], "true");
        assert!(metadata["labels"]["app.kubernetes.io/version"].is_string());
        assert_eq!(metadata["annotations"]["linkerd.io/inject"], "enabled");
    }
}
