//! The status as one HTML page that needs nothing else. The template escapes every value.

use allocgate_telemetry::{AttemptResult, Ending};
use askama::Template;
use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::{
    Search, chart,
    clusters::Cluster,
    history::{ENDINGS, OUTCOMES, STEP, STEPS},
    view::Status,
    words::{self, Tone, ending_words},
};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
const STEPS_A_MINUTE: usize = 60 / STEP.as_secs() as usize;

#[derive(Template)]
#[template(path = "page.html", config = "admin/status/askama.toml")]
struct Page<'a> {
    status: &'a Status,
    search: Option<&'a Search>,
    ending_tones: [Tone; ENDINGS],
    outcome_tones: [Tone; OUTCOMES],
    /// Whether rows name their namespace. With only one namespace, that would be noise.
    names_namespaces: bool,
    /// The span of the charts, which is shorter while the replica has been up for less time.
    chart_minutes: usize,
}

impl Page<'_> {
    /// Says which replicas' calls the summary counts.
    fn scope(&self) -> String {
        let replicas = self.status.replicas.iter().flat_map(|all| &all.items);
        match replicas.clone().filter(|it| it.is_running()).count() {
            running @ 2.. => format!("all {running} replicas"),
            _ if replicas.count() > 1 => "this replica and those that are leaving".into(),
            _ => "this replica".into(),
        }
    }

    fn chart_box(&self) -> String {
        let steps = self.chart_minutes * STEPS_A_MINUTE;
        format!("{} 0 {steps} 100", STEPS - steps)
    }
}

pub fn render(status: &Status, search: Option<&Search>) -> String {
    let mut roles = status
        .clusters
        .items
        .iter()
        .flat_map(|cluster| &cluster.membership.roles);
    let first = roles.next();
    let page = Page {
        status,
        search,
        chart_minutes: (status.started.seconds_ago.max(0) as usize / 60 + 1)
            .min(STEPS / STEPS_A_MINUTE),
        ending_tones: Ending::ALL.map(ending_tone),
        outcome_tones: AttemptResult::ALL.map(outcome_tone),
        names_namespaces: first
            .is_some_and(|first| roles.any(|role| role.namespace != first.namespace)),
    };
    page.render().expect("writing to a string cannot fail")
}

/// Lets the page run its own style and script and fetch itself, and nothing more.
pub fn content_security_policy() -> String {
    let [style, script] =
        [STYLE, SCRIPT].map(|text| STANDARD.encode(digest(&SHA256, text.as_bytes())));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    )
}

fn ending_tone(ending: Ending) -> Tone {
    match ending {
        Ending::Allocated => Tone::Good,
        Ending::FailedOver => Tone::Warn,
        Ending::Refused => Tone::Idle,
        Ending::NoServer | Ending::Failed => Tone::Bad,
    }
}

fn outcome_words(outcome: AttemptResult) -> &'static str {
    match outcome {
        AttemptResult::Empty => "no server",
        _ => outcome.as_str(),
    }
}

fn outcome_tone(outcome: AttemptResult) -> Tone {
    match outcome {
        AttemptResult::Allocated => Tone::Good,
        AttemptResult::Empty | AttemptResult::Contention => Tone::Warn,
        AttemptResult::Rejected => Tone::Idle,
        AttemptResult::Unreachable | AttemptResult::Unknown => Tone::Bad,
    }
}

impl Cluster {
    /// Where the share bar marks the intended share. Only the first tier has a mark, because a
    /// later tier should get nothing while the first is well.
    fn intended_mark(&self) -> Option<f64> {
        let role = self.membership.roles.first()?;
        (role.tier == 1 && self.closed_home().is_none()).then_some(role.intended_share)
    }

    /// The cluster's first namespace, if the cluster is drained there and only other namespaces
    /// still use it. Showing their share instead would look as if its share had risen.
    fn closed_home(&self) -> Option<&str> {
        let home = self.membership.home.as_deref()?;
        (self.membership.roles.first()?.namespace != home).then_some(home)
    }

    fn role_words(&self) -> String {
        let lines = self.membership.roles.iter().map(|role| {
            let share = words::percent(role.intended_share);
            format!(
                "{}: tier {} (priority {}), {share}",
                role.namespace, role.tier, role.priority
            )
        });
        lines.collect::<Vec<_>>().join("\n")
    }

    fn outcome_words(&self) -> Vec<String> {
        let counts = AttemptResult::ALL
            .into_iter()
            .zip(self.attempts.last_minute().counts);
        let seen = counts.filter(|(_, count)| *count > 0);
        seen.map(|(outcome, count)| format!("{} {}", words::count(count), outcome_words(outcome)))
            .collect()
    }
}
