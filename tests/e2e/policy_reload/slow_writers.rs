//! Files that are written in place, by a writer that pauses. Each first part is valid by itself.

use std::fs::{self, File};
use std::io::Write;

use futures_util::future::join_all;

use super::{FILE, file, routed_to, swap_data};
use crate::support::*;

/// Longer than the periodic rescan, and than the time given to a writer that has closed its file.
const LONG_PAUSE: Duration = Duration::from_secs(11);
const HELD: &str = "an edit is held back";
const LOSES: &str = "loses a policy";

/// Only the second cluster has servers.
fn clusters() -> (Cluster, Cluster) {
    (Cluster::start("eu", 0), Cluster::start("us", 4000))
}

fn second_document(cluster: &Cluster) -> String {
    format!("---\n{}", policy_file(&[cluster.policy().weight(7)]))
}

fn begin(path: impl AsRef<std::path::Path>, content: &str) -> File {
    let mut file = File::create(path).unwrap();
    file.write_all(content.as_bytes()).unwrap();
    file
}

fn append(path: impl AsRef<std::path::Path>, content: &str) {
    let mut file = File::options().append(true).open(path).unwrap();
    file.write_all(content.as_bytes()).unwrap();
}

async fn served_throughout(pause: Duration, call: impl Fn() -> Call) {
    let started = std::time::Instant::now();
    while started.elapsed() < pause {
        let reply = call().grpc().await;
        assert!(
            reply.is_allocated(),
            "after {:?}: {reply:?}",
            started.elapsed()
        );
        tokio::time::sleep(ms(100)).await;
    }
}

#[tokio::test]
async fn a_file_loads_only_once_its_writer_has_closed_it() {
    let (eu, us) = clusters();
    let gateway = Gateway::start(&[eu.policy(), us.policy()]).await;
    let mut writer = begin(gateway.path(FILE), &file(&eu));
    gateway.wait_for_log(HELD).await;
    // A reader's close is not the writer's.
    fs::read(gateway.path(FILE)).unwrap();
    served_throughout(LONG_PAUSE, || gateway.call()).await;
    let (_, page) = gateway.get("/").await;
    assert!(page.contains("policies.yaml: a program is still writing it"));

    writer.write_all(second_document(&us).as_bytes()).unwrap();
    drop(writer);
    gateway.wait_for_log("-> 7)").await;
    assert!(gateway.logged("removed default/us").is_empty());
    assert_eq!(gateway.status().await["held_edits"]["items"], json!([]));
}

/// The pause outlasts the time that an edit which loses a policy is given.
#[tokio::test]
async fn a_second_writers_close_does_not_end_the_first_ones_hold() {
    let (eu, us) = clusters();
    let cases = ["touch", "append", "reopen"].map(async |case| {
        let gateway = Gateway::start(&[eu.policy(), us.policy()]).await;
        gateway
            .set_policies(&[eu.policy().weight(3), us.policy()])
            .await;
        let path = gateway.path(FILE);
        let first = file(&eu);
        let mut writer = begin(&path, if case == "append" { "" } else { &first });
        gateway.wait_for_log(HELD).await;
        match case {
            "touch" => append(&path, ""),
            "append" => append(&path, &first),
            _ => {
                drop(writer);
                gateway.wait_for_log(LOSES).await;
                writer = File::options().append(true).open(&path).unwrap();
            }
        }
        served_throughout(LONG_PAUSE, || gateway.call()).await;
        append(&path, &second_document(&us));
        served_throughout(ms(500), || gateway.call()).await;
        assert!(gateway.logged("-> 7)").is_empty(), "{case}");
        drop(writer);
        gateway.wait_for_log("-> 7)").await;
        assert!(gateway.logged("removed default/us").is_empty(), "{case}");
    });
    join_all(cases).await;
}

#[tokio::test]
async fn a_writer_that_closes_the_file_has_time_to_append_the_rest() {
    let (eu, us) = clusters();
    let (both, comment) = (policy_file(&[eu.policy(), us.policy()]), "# end\n");
    let split = policy_file(&[eu.policy().name("eu-1"), eu.policy().name("eu-2")]);
    let added = policy_file(&[eu.policy(), eu.policy().name("eu-2")]);
    let reordered = policy_file(&[us.policy(), eu.policy()]);
    // The old file, what is removed first, the new file's name, and its first part.
    let cases = [
        (
            both.clone(),
            "",
            FILE,
            policy_file(&[eu.policy().weight(3)]),
        ),
        (both.clone(), "", FILE, split),
        (both.clone(), "", FILE, added),
        (file(&us), "", FILE, file(&eu)),
        (reordered, "", FILE, file(&eu)),
        (both.clone() + comment, "", FILE, file(&eu) + comment),
        (both.clone(), FILE, FILE, file(&eu)),
        (both.clone(), FILE, "policies/new.yaml", file(&eu)),
        (both.clone(), FILE, "policies/sub/new.yaml", file(&eu)),
        (both.clone(), "policies", FILE, file(&eu)),
        (both.clone(), "policies", "policies/new.yaml", file(&eu)),
    ];
    let cases = cases.map(async |(old, removed, name, first)| {
        let gateway = Gateway::with(&[]).file(FILE, file(&us)).start().await;
        // Its watch is in place once it has loaded an edit.
        write(
            gateway.path(FILE),
            old + "---\n" + &policy_file(&[eu.policy().name("x")]),
        );
        gateway.wait_for_log("added default/x").await;
        match removed {
            "" => {}
            FILE => fs::remove_file(gateway.path(FILE)).unwrap(),
            _ => fs::remove_dir_all(gateway.path(removed)).unwrap(),
        }
        let path = gateway.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        drop(begin(&path, &first));
        served_throughout(ms(2000), || gateway.call()).await;
        append(&path, &second_document(&us));
        // The edit also drops a policy for good.
        served_throughout(ms(4000), || gateway.call()).await;
        let loaded = gateway.wait_for_log("-> 7)").await;
        assert!(loaded.to_string().contains("removed default/x"), "{loaded}");
        assert!(gateway.logged("removed default/us").is_empty());
    });
    join_all(cases).await;
}

#[tokio::test]
async fn an_edit_in_place_is_held_only_if_it_loses_a_policy() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 4000));
    let (eu, us) = (eu.policy(), us.policy().priority(2));
    let gateway = Gateway::start(&[eu.clone(), us.clone()]).await;
    let edit = |policies: &[Policy]| fs::write(gateway.path(FILE), policy_file(policies)).unwrap();
    // An editor's swap file stays open for as long as the editor runs.
    let _swap = begin(gateway.path("policies/.policies.yaml.swp"), "x");

    edit(&[eu.clone().annotation("drain", "true"), us.clone()]);
    routed_to(&gateway, "us").await;
    edit(&[us.clone(), eu]);
    routed_to(&gateway, "eu").await;
    assert!(gateway.logged(LOSES).is_empty());

    edit(&[us]);
    gateway.wait_for_log(LOSES).await;
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
    assert!(
        gateway
            .get("/")
            .await
            .1
            .contains("policies.yaml: the edit loses")
    );
    routed_to(&gateway, "us").await;
    assert_eq!(gateway.status().await["held_edits"]["items"], json!([]));
}

#[tokio::test]
async fn a_rename_or_a_swap_that_loses_a_policy_is_not_held() {
    let eu = Cluster::start("eu", 1);
    let first = |count: usize| {
        policy_file(&Vec::from_iter(
            (0..count).map(|n| eu.policy().name(&format!("p{n}"))),
        ))
    };
    let gateway = Gateway::with(&[]).file(FILE, first(5)).start().await;
    let path = |path| gateway.path(path);
    // Each follows a write in place, which must not count against it.
    fs::write(path(FILE), first(6)).unwrap();
    gateway.wait_for_log("added default/p5").await;
    write(path(FILE), first(5));
    gateway.wait_for_log("removed default/p5").await;

    fs::write(path(FILE), first(7)).unwrap();
    gateway.wait_for_log("added default/p6").await;
    fs::create_dir(path("next")).unwrap();
    fs::write(path("next/policies.yaml"), first(4)).unwrap();
    fs::rename(path("policies"), path("old")).unwrap();
    fs::rename(path("next"), path("policies")).unwrap();
    gateway.wait_for_log("removed default/p4").await;

    fs::remove_file(path(FILE)).unwrap();
    for (count, name) in [(3, "a.yaml"), (2, "a.yaml"), (1, "b.yaml")] {
        swap_data(&path("policies"), count, &[(name.into(), first(count))]);
        gateway
            .wait_for_log(&format!("removed default/p{count}"))
            .await;
    }
    assert_eq!(gateway.logged(LOSES), [Value::Null; 0]);
}

#[tokio::test]
async fn other_files_edits_act_while_one_is_held() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 4000));
    let named = |name| eu.policy().name(name).priority(5);
    for is_replaced in [false, true] {
        let gateway = Gateway::with(&[named("kept"), named("moved"), named("lost")])
            .file("policies/eu.yaml", file(&eu))
            .file("policies/us.yaml", policy_file(&[us.policy().priority(2)]))
            .file("policies/a.yaml", policy_file(&[named("a")]))
            .file("policies/b.yaml", policy_file(&[named("b")]))
            .start()
            .await;
        write(gateway.path("policies/c.yaml"), policy_file(&[named("c")]));
        gateway.wait_for_log("added default/c").await;
        let held = gateway.path(if is_replaced {
            "policies/new.yaml"
        } else {
            FILE
        });
        if is_replaced {
            fs::remove_file(gateway.path(FILE)).unwrap();
        }
        fs::write(&held, policy_file(&[named("kept")])).unwrap();
        gateway.wait_for_log(LOSES).await;
        // The hold now lasts for as long as the test needs.
        let writer = File::options().append(true).open(&held).unwrap();

        let drained = policy_file(&[eu.policy().annotation("drain", "true")]);
        fs::write(gateway.path("policies/eu.yaml"), drained).unwrap();
        routed_to(&gateway, "us").await;
        fs::remove_file(gateway.path("policies/a.yaml")).unwrap();
        gateway.wait_for_log("removed default/a").await;
        write(
            gateway.path("policies/b.yaml"),
            policy_file(&[named("moved")]),
        );
        gateway.wait_for_log("removed default/b").await;
        assert!(gateway.logged("removed default/lost").is_empty());
        drop(writer);
        gateway.wait_for_log("removed default/lost").await;
        assert!(gateway.logged("removed default/moved").is_empty());
    }
}

#[tokio::test]
async fn a_folder_that_is_emptied_and_filled_file_by_file_loads_as_a_whole() {
    let (eu, us) = clusters();
    let setup = Gateway::with(&[eu.policy()]).file("policies/us.yaml", file(&us));
    let gateway = setup.start().await;
    // Its watch is in place once it has loaded an edit.
    gateway.set_policies(&[eu.policy().weight(3)]).await;
    fs::remove_dir_all(gateway.path("policies")).unwrap();
    fs::create_dir(gateway.path("policies")).unwrap();
    fs::write(gateway.path(FILE), file(&eu)).unwrap();
    served_throughout(ms(2000), || gateway.call()).await;
    fs::write(gateway.path("policies/us.yaml"), second_document(&us)).unwrap();
    gateway.wait_for_log("-> 7)").await;
    assert!(gateway.logged("removed default/us").is_empty());
}

#[tokio::test]
async fn a_start_waits_for_a_writer_that_began_before_it() {
    let (eu, us) = clusters();
    let setup = Gateway::with(&[]);
    let mut writer = begin(setup.path(FILE), &file(&eu));
    let _swap = begin(setup.path("policies/.policies.yaml.swp"), "x");
    let gateway = Process::spawn(setup.command());
    gateway.wait_for_log("waiting to start").await;
    writer.write_all(second_document(&us).as_bytes()).unwrap();
    drop(writer);
    let loaded = gateway.wait_for_log(r#""kind":"policy""#).await;
    assert!(
        loaded["summary"]
            .as_str()
            .unwrap()
            .starts_with("2 policies"),
        "{loaded}"
    );
}

#[tokio::test]
async fn a_file_or_folder_that_is_moved_in_waits_for_a_writer_that_raised_no_event() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 4000));
    let moves = [
        ("draft", "policies/more"),
        ("draft/us.yaml", "policies/us.yaml"),
    ];
    for (from, to) in moves {
        // The first round may fall into the watch's start, and the second comes after it.
        for is_settled in [false, true] {
            let gateway = Gateway::start(&[eu.policy().priority(2)]).await;
            if is_settled {
                gateway.set_policies(&[eu.policy().priority(3)]).await;
            }
            fs::create_dir(gateway.path("draft")).unwrap();
            let writer = begin(gateway.path("draft/us.yaml"), &file(&us));
            fs::rename(gateway.path(from), gateway.path(to)).unwrap();
            gateway.wait_for_log(HELD).await;
            assert_eq!(gateway.call().grpc().await.cluster(), "eu");
            drop(writer);
            routed_to(&gateway, "us").await;
        }
    }
}

/// The matchmaker and the cluster are each trusted by the second part of a file alone.
#[tokio::test]
async fn the_clients_file_and_ca_bundles_wait_only_for_an_open_writer() {
    let us = Cluster::start("us", 4000);
    let stranger = Authority::new("stranger").cert_pem();
    let client = |name| {
        format!("  - {{name: {name}, match: {{commonName: {name}}}, namespaces: [default]}}\n")
    };
    let files = [
        (
            "clients.yaml",
            format!("clients:\n{}", client("lobby")),
            client("matchmaker"),
        ),
        (
            "certs/client-ca/ca.crt",
            stranger.clone(),
            PKI.callers.cert_pem(),
        ),
        (
            "certs/secrets/allocator-client/ca.crt",
            stranger,
            PKI.clusters.cert_pem(),
        ),
    ];
    let mut setup = Gateway::with(&[us.policy()]).flag("--clients-file=clients.yaml");
    for (path, first, second) in &files {
        setup = setup.file(path, format!("{first}{second}"));
    }
    let gateway = setup.start().await;
    let new_connection = || Call::to(gateway.grpc, gateway.http);

    let writers = files
        .each_ref()
        .map(|(path, first, _)| begin(gateway.path(path), first));
    for (path, ..) in &files {
        // A second writer's close changes nothing.
        append(gateway.path(path), "");
    }
    served_throughout(LONG_PAUSE, new_connection).await;
    for (mut writer, (.., second)) in writers.into_iter().zip(&files) {
        writer.write_all(second.as_bytes()).unwrap();
    }
    served_throughout(ms(300), new_connection).await;
    assert_eq!(
        gateway
            .metric("allocgate_reloads_total", "result=error")
            .await,
        0.0
    );

    // A shorter file that is closed revokes at once, so no hold but an open writer's is logged.
    for (path, first, second) in &files {
        fs::write(gateway.path(path), first).unwrap();
        eventually(&format!("{path} to refuse the call"), async || {
            !new_connection().grpc().await.is_allocated()
        })
        .await;
        append(gateway.path(path), second);
        eventually("the call to be served", async || {
            new_connection().grpc().await.is_allocated()
        })
        .await;
    }
    assert!(gateway.logged(HELD).iter().all(is_an_open_writers));
}

fn is_an_open_writers(hold: &Value) -> bool {
    hold.to_string().contains("still writing")
}

/// A single file that is mounted into a container is the same case as this hard link.
#[tokio::test]
async fn a_key_file_that_is_written_through_another_folder_is_not_read_in_part() {
    let us = Cluster::start("us", 1);
    let issuer = "issuers: [{name: a, issuer: a, audiences: [a], jwksFile: keys.json}]";
    let setup = Gateway::with(&[us.policy()])
        .flag("--clients-file=clients.yaml")
        .file("clients.yaml", issuer)
        .file("elsewhere/keys.json", r#"{"keys": []}"#);
    fs::hard_link(setup.path("elsewhere/keys.json"), setup.path("keys.json")).unwrap();
    let gateway = setup.start().await;
    let mut writer = begin(gateway.path("elsewhere/keys.json"), r#"{"keys": ["#);
    gateway
        .wait_for_log("keys.json: a program is still writing it")
        .await;
    writer.write_all(b"\n]}").unwrap();
    drop(writer);
    gateway
        .wait_for_metric("allocgate_reloads_total", "kind=clients,result=ok", 2.0)
        .await;
    assert_eq!(
        gateway
            .metric("allocgate_reloads_total", "result=error")
            .await,
        0.0
    );
}
