//! The docs against the binary.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use crate::{
    scaling::{SCALING_PORT, replicas, review, scaled},
    support::*,
};

fn read(path: &str) -> String {
    fs::read_to_string(PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn pages() -> Vec<String> {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap();
    let names = folder.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    names.filter(|name| name.ends_with(".md")).collect()
}

fn words_starting(text: &str, prefix: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
    let is_name = |word: &&str| {
        word.strip_prefix(prefix)
            .is_some_and(|rest| rest.starts_with(char::is_alphabetic))
    };
    words.filter(is_name).map(str::to_owned).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> BTreeSet<String> {
    let text = fs::read_to_string(page).unwrap().to_lowercase();
    let headings = text.lines().filter(|line| line.starts_with('#'));
    let dashed = headings.map(|line| line.trim_start_matches(['#', ' ']).replace(' ', "-"));
    dashed
        .map(|heading| heading.replace(|c: char| !c.is_alphanumeric() && c != '-', ""))
        .collect()
}

async fn flags_of(command: &str) -> BTreeSet<String> {
    let help = finish(allocgate([command, "--help"])).await.stdout;
    let mut flags = words_starting(&help, "--");
    assert!(flags.remove("--help"), "{help}");
    flags
}

#[tokio::test]
async fn every_flag_is_documented() {
    let page = read("docs/configuration.md");
    let rows = page.lines().filter(|line| line.starts_with("| `--"));
    let documented = rows.flat_map(|row| words_starting(row.split('|').nth(1).unwrap(), "--"));
    assert_eq!(flags_of("serve").await, documented.collect());

    let anywhere = words_starting(
        &pages().iter().map(|page| read(page)).collect::<String>(),
        "--",
    );
    for command in [
        "agent", "demo", "reap", "check", "explain", "replay", "simulate", "certs",
    ] {
        let missing: Vec<_> = flags_of(command)
            .await
            .difference(&anywhere)
            .cloned()
            .collect();
        assert!(missing.is_empty(), "{command}: {missing:?}");
    }
}

#[needs(curl)]
#[tokio::test]
async fn every_metric_is_documented() {
    let eu = Cluster::start("eu", 1);
    let issuer = "issuers: [{name: a, issuer: a, audiences: [a], jwksFile: keys.json}]";
    let gateway = Gateway::with(&[scaled(&eu)])
        .flag(SCALING_PORT)
        .file("keys.json", r#"{"keys": []}"#)
        .file(
            "clients.yaml",
            format!("{issuer}\nclients: [{{name: all, match: {{}}}}]"),
        )
        .file("queues.yaml", "queues: [{name: all}]")
        .flag("--queues-file=queues.yaml")
        .flag("--clients-file=clients.yaml");
    let gateway = gateway.start().await;
    replicas(review(&gateway, "eu", "max=1")).await;
    gateway.call().grpc().await;
    let metrics = gateway.get("/metrics").await.1;
    let types: String = metrics
        .split_inclusive('\n')
        .filter(|line| line.starts_with("# TYPE"))
        .collect();
    assert_eq!(
        words_starting(&types, "allocgate_"),
        words_starting(&read("docs/metrics.md"), "allocgate_")
    );
}

#[test]
fn the_readme_lists_every_page_and_every_link_leads_somewhere() {
    let readme = read("README.md");
    for page in pages() {
        assert!(readme.contains(&format!("]({page})")), "{page}");
    }
    for page in pages().into_iter().chain(["README.md".into()]) {
        let path = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(&page);
        for link in read(&page)
            .split("](")
            .skip(1)
            .filter(|link| !link.starts_with("http"))
        {
            let link = link.split(')').next().unwrap();
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => path.clone(),
                _ => path.with_file_name(file),
            };
            assert!(target.exists(), "{page} links to {link}");
            assert!(
                anchor.is_empty() || anchors(&target).contains(anchor),
                "{page} links to {link}"
            );
        }
    }
}
