//! CPU per call under the main load.

use super::{Bench, turns};
use crate::{
    bench::{
        chart::{Bar, Chart},
        feature::Feature,
        peers::Peer,
        report::{
            Cell::{Median, Spread},
            Section,
        },
        samples::Samples,
        subject::{Proxy, Subject},
    },
    error::{Error, Result},
    generator::Protocol,
};

pub async fn proxies(bench: &Bench) -> Result<Section> {
    let rig = &bench.rig;
    let subjects = [
        Subject::peer(Peer::Haproxy),
        Subject::allocgate(rig, Protocol::Grpc),
        Subject::allocgate(rig, Protocol::Rest),
        Subject::allocgate(rig, Protocol::RestHttp1),
        Subject::peer(Peer::Nginx),
    ];
    let note = "A closed loop on 8 connections of 16 streams; HTTP/1.1 has 128 connections.";
    let (mut section, costs) = table(bench, "CPU per call", note, "× HAProxy", &subjects).await?;

    let bar = |(subject, costs): (&Subject, &Samples)| Bar {
        label: subject.name.clone(),
        value: costs.median(),
        ours: matches!(subject.proxy, Proxy::Allocgate { .. }),
    };
    let mut bars: Vec<_> = subjects.iter().zip(&costs).map(bar).collect();
    bars.sort_by(|a, b| a.value.total_cmp(&b.value));
    let title = "CPU per call in µs (less is better)";
    section.chart = Some(Chart { title, bars });
    Ok(section)
}

pub async fn baseline(bench: &Bench) -> Result<Vec<Section>> {
    let baseline = bench.baseline.as_ref();
    let baseline = baseline.ok_or(Error::Usage(
        "name the other program with --baseline".into(),
    ))?;
    let mut sections = Vec::new();
    for (call, protocol, feature) in [
        ("gRPC call", Protocol::Grpc, None),
        ("REST call", Protocol::Rest, None),
        (
            "call with a key in memory",
            Protocol::Grpc,
            Some(Feature::KeyInMemory),
        ),
        (
            "call with a key in Redis",
            Protocol::Grpc,
            Some(Feature::KeyInRedis),
        ),
    ] {
        let ours = Subject {
            feature,
            ..Subject::allocgate(&bench.rig, protocol)
        };
        let mut other = ours.clone();
        other.name = ours.name.replace("allocgate", "baseline");
        if let Proxy::Allocgate { program, .. } = &mut other.proxy {
            program.clone_from(baseline);
        }
        let title = format!("CPU per {call}, beside a baseline");
        let (section, _) = table(
            bench,
            &title,
            "The main load.",
            "× baseline",
            &[other, ours],
        )
        .await?;
        sections.push(section);
    }
    Ok(sections)
}

pub async fn policies(bench: &Bench) -> Result<Section> {
    let subjects = [
        ("3 policies", 3, 3),
        ("1,000 policies, 3 selected", 1000, 3),
        ("1,000 policies, all selected", 1000, 1000),
    ]
    .map(|(name, policies, selected)| {
        let proxy = Proxy::Allocgate {
            program: bench.rig.gateway.clone(),
            cores: bench.rig.proxy_cores.clone(),
            policies,
            selected,
        };
        Subject::grpc(name, proxy)
    });
    let note = "The main gRPC load. The policies share a namespace and an endpoint; each is a cluster of its own.";
    let (section, _) = table(bench, "Many policies", note, "× 3 policies", &subjects).await?;
    Ok(section)
}

/// Also returns each subject's microseconds a call. The ratios are to the first subject.
pub(super) async fn table(
    bench: &Bench,
    title: &str,
    note: &str,
    ratio: &str,
    subjects: &[Subject],
) -> Result<(Section, Vec<Samples>)> {
    let results = bench
        .each_round(async || turns::round(bench, subjects).await)
        .await?;

    let columns = [
        "",
        "µs a call",
        ratio,
        "Calls/s",
        "Core busy, %",
        "Peak MiB",
    ];
    let mut section = Section::new(title, note, &columns);
    let mut costs: Vec<Samples> = Vec::new();
    for (index, subject) in subjects.iter().enumerate() {
        let rounds = &Vec::from_iter(results.iter().map(|round| &round[index]));
        let microseconds = Samples::of(rounds, |(run, _)| run.microseconds_per_call());
        let peak_mib = Samples::of(rounds, |(_, mib)| *mib);
        let reference = costs.first().unwrap_or(&microseconds);
        let rate = Samples::of(rounds, |(run, _)| run.calls_per_second());
        let cells = [
            Spread(&microseconds, 1),
            Spread(&microseconds.over(reference), 2),
            Median(&rate, 0),
            Median(&Samples::of(rounds, |(run, _)| run.busy_percent()), 0),
            Median(&peak_mib, 1),
        ];
        section.row(&subject.name, &cells);
        costs.push(microseconds);
    }
    Ok((section, costs))
}
