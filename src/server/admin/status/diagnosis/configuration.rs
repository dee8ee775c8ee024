//! Whether the latest edits are in use everywhere, and whether what is in use goes on working.

use super::{Facts, Finding, ReplicaVerdict};
use crate::admin::status::words::{Tone, counted, listed};

pub fn findings(facts: &Facts, replicas: &[ReplicaVerdict]) -> Vec<Finding> {
    let mut findings = Vec::from_iter(facts.configuration.iter().filter_map(|part| {
        let headline = match part.refused.as_ref()?.in_part {
            true => "Live, with errors",
            false => "An edit was refused",
        };
        let detail = format!("{}: see the error above.", part.title());
        Some(Finding::new(Tone::Bad, headline, detail))
    }));
    findings.extend(of_certificates(facts));
    findings.extend(facts.issuers.iter().filter_map(|issuer| {
        let headline = match issuer.tone() {
            Tone::Bad => "A token issuer has no key",
            Tone::Warn => "A token issuer is failing",
            Tone::Good | Tone::Idle => return None,
        };
        let detail = format!("{}: {}", issuer.name, issuer.state());
        Some(Finding::new(issuer.tone(), headline, detail))
    }));
    if !facts.held_edits.is_empty() {
        let detail = "Its file is not complete: see above.";
        findings.push(Finding::new(Tone::Warn, "An edit has not loaded", detail));
    }
    findings.extend(of_replicas(facts, replicas));
    findings.push(of_last_load(facts));
    findings
}

/// Only the last minutes are an alarm, because some certificates live for just an hour.
fn of_certificates(facts: &Facts) -> Option<Finding> {
    let first = (facts.certificates.first()).filter(|it| it.tone() == Tone::Bad)?;
    let verb = match first.expires.seconds_ago {
        1.. => "expired",
        _ => "expires",
    };
    let headline = format!("A certificate {verb} {}", first.expires.relative());
    let detail = format!("{}, {}", first.name, first.purpose());
    Some(Finding::new(Tone::Bad, headline, detail))
}

fn of_replicas(facts: &Facts, verdicts: &[ReplicaVerdict]) -> Vec<Finding> {
    let replicas = || facts.replicas.iter().zip(verdicts);
    let mut findings = Vec::new();

    // This replica's own errors are findings already.
    let failing = replicas().filter(|(it, verdict)| verdict.level == Tone::Bad && !it.this);
    let failing = Vec::from_iter(failing.map(|(it, _)| it.report.name.clone()));
    if !failing.is_empty() {
        let detail = format!("{}: see the page there.", listed(&failing));
        findings.push(Finding::new(Tone::Bad, "Errors on another replica", detail));
    }

    let behind = replicas().filter(|(_, verdict)| !verdict.behind_in.is_empty());
    let behind =
        behind.map(|(it, verdict)| format!("{} {}", it.report.name, verdict.configuration));
    let behind = Vec::from_iter(behind);
    if !behind.is_empty() {
        let headline = counted(behind.len(), "replica is", "replicas are") + " behind";
        findings.push(Finding::new(Tone::Warn, headline, behind.join(" · ")));
    }

    if let Some((replica, verdict)) = replicas().find(|(_, verdict)| verdict.only_differs) {
        let detail = format!(
            "{} {}. They started with different files, so nothing shows which are newer.",
            replica.report.name, verdict.configuration
        );
        findings.push(Finding::new(Tone::Warn, "Replicas differ", detail));
    }
    findings
}

fn of_last_load(facts: &Facts) -> Finding {
    let loaded = || (facts.configuration.iter()).filter_map(|it| Some((it, it.loaded.as_ref()?)));
    let Some((part, latest)) = loaded().min_by_key(|(_, loaded)| loaded.at.seconds_ago) else {
        return Finding::new(Tone::Idle, "Not loaded yet", "");
    };
    let headline = format!("Loaded {}", latest.at.relative());
    let detail = format!("{}: {}", part.title(), latest.summary);
    let warnings = loaded().map(|(_, it)| it.warnings.items.len() + it.warnings.omitted);
    match warnings.sum() {
        0 => Finding::new(Tone::Good, headline, detail),
        warnings => {
            let headline = format!("{headline}, {}", counted(warnings, "warning", "warnings"));
            Finding::new(Tone::Warn, headline, detail)
        }
    }
}
