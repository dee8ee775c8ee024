//! `allocgate explain`: where a request would go, by the server's own loading and planning code.
//!
//! It dials no allocator, so it cannot know which clusters are down or full.

mod explanation;
mod queue;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use allocgate_api::{headers, parse_duration};
use allocgate_config::policy::{DEFAULT_NAMESPACE, Endpoint, Policy, PolicySet};
use allocgate_config::reload::{Invalid, PolicySource, Resolver};
use allocgate_core::routing::Placement;
use http::{HeaderMap, HeaderName, HeaderValue};

use self::explanation::{Explanation, Request};
use self::queue::QueueArgs;
use super::Error;
use super::flags::{self, Switch};
use super::source::{Loaded, SERVES_SECRETS_DIR, SourceArgs};

#[derive(clap::Args)]
pub struct ExplainArgs {
    /// The folder of policies
    #[arg(long, env, default_value = "policies", value_name = "DIR")]
    policy_dir: PathBuf,

    /// The request's namespace
    #[arg(long, short, default_value = DEFAULT_NAMESPACE)]
    namespace: String,

    /// The request's policySelector.matchLabels; may be repeated
    #[arg(long, short = 'l', value_name = "KEY=VALUE,...")]
    selector: Vec<String>,

    /// The allocgate-latency header, such as 'eu=23,us=95;eu=40,us=80'
    #[arg(long, alias = "allocgate-latency", value_name = "REGION=MS,...")]
    latency: Option<String>,

    /// The allocgate-max-latency header, such as 80 or '50,100@10s'
    #[arg(long, alias = "allocgate-max-latency", value_name = "MS,...")]
    max_latency: Option<String>,

    /// The allocgate-regions header
    #[arg(long, alias = "allocgate-regions", value_name = "REGION,...")]
    regions: Option<String>,

    /// The allocgate-clusters header
    #[arg(long, alias = "allocgate-clusters", value_name = "NAME,...")]
    clusters: Option<String>,

    /// The allocgate-prefer header: clusters or selectors
    #[arg(long, alias = "allocgate-prefer", value_name = "WHAT")]
    prefer: Option<String>,

    /// As for serve: the longest wait. Without it, --wait is taken as it is
    #[arg(long, env, value_parser = flags::max_wait, value_name = "DURATION")]
    max_wait: Option<Duration>,

    /// The allocgate-wait header
    #[arg(long, alias = "allocgate-wait", value_parser = parse_duration, value_name = "DURATION")]
    wait: Option<Duration>,

    /// The request has an ALLOCATED selector, so drained clusters are asked too
    #[arg(long, switch = false)]
    backfill: bool,

    /// Also leave out the clusters whose secret in this folder cannot be used
    #[arg(long, env, value_name = "DIR")]
    secrets_dir: Option<PathBuf>,

    /// As for serve: the allocator for policies with no endpoints
    #[arg(long, env, value_name = "HOST:PORT")]
    local_allocator: Option<Endpoint>,

    /// As for serve: the secret for --local-allocator
    #[arg(long, env, value_name = "NAME")]
    local_allocator_secret: Option<String>,

    /// Print JSON
    #[arg(long, switch = false)]
    json: bool,

    #[command(flatten)]
    source: SourceArgs,

    #[command(flatten)]
    queue: QueueArgs,
}

impl ExplainArgs {
    /// The request headers that have flags of their own.
    fn headers(&self) -> Result<HeaderMap, String> {
        let wait = self.wait.map(|wait| format!("{}ns", wait.as_nanos()));
        let flags = [
            (&headers::LATENCY, &self.latency),
            (&headers::MAX_LATENCY, &self.max_latency),
            (&headers::REGIONS, &self.regions),
            (&headers::CLUSTERS, &self.clusters),
            (&headers::PREFER, &self.prefer),
            (&headers::WAIT, &wait),
        ];
        let given = flags
            .into_iter()
            .filter_map(|(name, text)| Some((name, text.as_ref()?)));
        given
            .map(
                |(name, text)| match HeaderValue::from_bytes(text.as_bytes()) {
                    Ok(value) => Ok((name.clone(), value)),
                    Err(_) => Err(format!("{name}: a header cannot hold a line break")),
                },
            )
            .collect()
    }
}

pub async fn run(args: ExplainArgs) -> Result<ExitCode, Error> {
    let namespace = match args.namespace.as_str() {
        "" => DEFAULT_NAMESPACE,
        namespace => namespace,
    };
    let mut fields = args.headers()?;
    let queue = args.queue.apply(namespace, &mut fields)?;
    let text = |name: &HeaderName| {
        fields
            .get(name)
            .map(|it| String::from_utf8_lossy(it.as_bytes()))
    };
    let wait = text(&headers::WAIT)
        .map(|wait| parse_duration(&wait))
        .transpose()?;
    let wait = wait.map(|wait| wait.min(args.max_wait.unwrap_or(wait)));
    let request = Request {
        namespace,
        labels: labels("--selector", &args.selector)?,
        placement: Placement::parse(
            headers::PLACEMENT
                .into_iter()
                .filter_map(|name| Some((name, text(name)?))),
        )?
        .waiting(wait.unwrap_or_default()),
        backfill: args.backfill,
        wait: wait.filter(|wait| !wait.is_zero()),
    };
    let loaded = match args.source.source() {
        PolicySource::Files => {
            let loaded = Loaded::from_folder(&args.policy_dir);
            Invalid::check(&loaded.reading.findings)?;
            loaded
        }
        // As in a gateway, an object with errors is left out and holds up no other.
        PolicySource::Kubernetes { namespaces } => Loaded::from_kubernetes(&namespaces).await?,
    };
    let findings = &loaded.reading.findings;
    for warning in [findings.errors.to_vec(), findings.warnings.to_vec()].concat() {
        let _ = writeln!(std::io::stderr(), "warning: {warning}");
    }
    let obstacles = obstacles(&args, &loaded);
    let policies = PolicySet::new(loaded.reading.policies);
    let explanation = Explanation::new(&policies, &obstacles, &request, queue);
    let text = if args.json {
        serde_json::to_string_pretty(&explanation)? + "\n"
    } else {
        explanation.to_string()
    };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn labels<'s>(flag: &str, selectors: &'s [String]) -> Result<Vec<(&'s str, &'s str)>, String> {
    let pairs = selectors
        .iter()
        .flat_map(|selector| selector.split(','))
        .filter(|pair| !pair.trim().is_empty());
    pairs
        .map(
            |pair| match pair.split_once("==").or(pair.split_once('=')) {
                Some((key, value)) if !key.trim().is_empty() && !key.ends_with('!') => {
                    Ok((key.trim(), value.trim()))
                }
                _ => Err(format!("{flag} takes key=value pairs, not {pair:?}")),
            },
        )
        .collect()
}

/// For each policy, why the gateway could not dial its cluster.
fn obstacles(args: &ExplainArgs, loaded: &Loaded) -> Vec<Option<String>> {
    let default = loaded
        .secrets
        .as_ref()
        .map(|_| Path::new(SERVES_SECRETS_DIR));
    let Some(dir) = args.secrets_dir.as_deref().or(default) else {
        let is_stranded =
            |policy: &Policy| policy.endpoints.is_empty() && args.local_allocator.is_none();
        return loaded
            .reading
            .policies
            .iter()
            .map(|policy| is_stranded(policy).then(|| Resolver::NO_LOCAL_ALLOCATOR.to_owned()))
            .collect();
    };
    let mut resolver = Resolver::new(
        args.local_allocator.clone(),
        args.local_allocator_secret.clone(),
    );
    loaded.resolve(&mut resolver, dir);
    resolver
        .routing()
        .access
        .iter()
        .map(|access| access.as_ref().err().cloned())
        .collect()
}
