//! `allocgate check`: loads what is named with the server's own code, and says what it finds.
//!
//! It passes only what a running gateway would take on a reload, which is stricter than a start.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allocgate_api::headers::{CLUSTERS, REGIONS};
use allocgate_config::auth::fetch_keys;
use allocgate_config::policy::{ClientsReading, Endpoint, Findings, KeySource, Policy, PolicySet};
use allocgate_config::reload::clients::ClientsFile;
use allocgate_config::reload::listener::{CaFiles, PairFiles};
use allocgate_config::reload::{
    PolicySource, Resolver, Routing, SecretFolder, Secrets, server_ca_warnings,
};
use allocgate_core::queues::{Rule, reload::QueuesFile};
use allocgate_core::routing::{Placement, Plan};
use allocgate_core::upstream;
use futures_util::{StreamExt, stream};

use super::Error;
use super::flags::{self, Switch};
use super::source::{Loaded, SERVES_SECRETS_DIR, SourceArgs};

const PROBES_AT_ONCE: usize = 64;

#[derive(clap::Args)]
pub struct CheckArgs {
    /// Check the policies in this folder
    #[arg(long, env, value_name = "DIR")]
    policy_dir: Option<PathBuf>,

    /// Check the secrets that the policies name; without --policy-dir, every secret here
    #[arg(long, env, value_name = "DIR")]
    secrets_dir: Option<PathBuf>,

    /// Check the listener's tls.crt and tls.key
    #[arg(long, env, value_name = "DIR")]
    tls_dir: Option<PathBuf>,

    /// Check the certificates that callers are trusted by
    #[arg(long, env, value_name = "DIR")]
    client_ca_dir: Option<PathBuf>,

    /// Check this clients file
    #[arg(long, env, value_name = "FILE")]
    clients_file: Option<PathBuf>,

    /// Check this queues file
    #[arg(long, env, value_name = "FILE")]
    queues_file: Option<PathBuf>,

    /// As for serve: the clients file is checked for a gateway with this flag
    #[arg(long, env, switch = false)]
    optional_mtls: bool,

    /// As for serve: the clients file is checked for a gateway with this flag
    #[arg(long, env, switch = false)]
    disable_mtls: bool,

    /// As for serve: the clients file is checked for a gateway with this flag
    #[arg(long, env, switch = false)]
    disable_tls: bool,

    /// As for serve: the allocator for policies with no endpoints
    #[arg(long, env, value_name = "HOST:PORT")]
    local_allocator: Option<Endpoint>,

    /// As for serve: the secret for --local-allocator
    #[arg(long, env, value_name = "NAME")]
    local_allocator_secret: Option<String>,

    /// Also dial each endpoint and call gRPC health, and fetch each issuer's keys; never allocates
    #[arg(long, switch = false)]
    probe: bool,

    /// How long a probe waits for a connection, and then for its answer
    #[arg(long, env, default_value = "2s", value_parser = flags::timeout, value_name = "DURATION")]
    connect_timeout: Duration,

    #[command(flatten)]
    source: SourceArgs,
}

pub async fn run(args: CheckArgs) -> Result<ExitCode, Error> {
    let named = [
        &args.policy_dir,
        &args.secrets_dir,
        &args.tls_dir,
        &args.client_ca_dir,
        &args.clients_file,
        &args.queues_file,
    ];
    let source = args.source.source();
    let has_policies = args.policy_dir.is_some() || source != PolicySource::Files;
    if !has_policies && named.iter().all(|path| path.is_none()) {
        return Err("nothing to check; name one or more of --policy-dir, --policy-source=kubernetes, --secrets-dir, --tls-dir, --client-ca-dir, --clients-file and --queues-file".into());
    }
    if args.probe && !has_policies && args.clients_file.is_none() {
        return Err(
            "--probe needs --policy-dir or --policy-source=kubernetes, for the endpoints, or --clients-file".into(),
        );
    }
    let mut checker = Checker {
        failed: false,
        policies: Vec::new(),
        now: SystemTime::now(),
    };
    if let Some(dir) = &args.tls_dir {
        checker.listener(dir);
    }
    let ca_files = args
        .client_ca_dir
        .as_ref()
        .map(|dir| checker.client_cas(dir));
    let mut clients = None;
    if let Some(file) = &args.clients_file {
        clients = checker.clients(file, ca_files.as_deref(), &args).await;
    }
    if let Some(dir) = &args.policy_dir {
        let if_none = format!(
            "{}: holds no policy; they are read from *.yaml, *.yml and *.json",
            dir.display()
        );
        checker
            .routing(Loaded::from_folder(dir), if_none, &args)
            .await;
    }
    if let PolicySource::Kubernetes { namespaces } = &source {
        let loaded = Loaded::from_kubernetes(namespaces).await?;
        let if_none = "the API server has no policy; check the context and --kubernetes-namespaces";
        checker.routing(loaded, if_none.into(), &args).await;
    }
    if let (Some(dir), false) = (&args.secrets_dir, has_policies) {
        checker.every_secret(dir);
    }
    if let Some(file) = &args.queues_file {
        checker.queues(file, clients.as_deref());
    }
    Ok(if checker.failed {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

struct Checker {
    failed: bool,
    /// Those that have been checked so far.
    policies: Vec<Policy>,
    now: SystemTime,
}

impl Checker {
    /// Problems go to standard error, and one verdict to standard output.
    fn report(&mut self, subject: &str, summary: &str, findings: &Findings) {
        for (level, lines) in [
            ("note", &findings.notes),
            ("warning", &findings.warnings),
            ("error", &findings.errors),
        ] {
            for line in lines.to_vec() {
                let _ = writeln!(std::io::stderr(), "{level}: {line}");
            }
        }
        let verdict = match findings.errors.len() {
            0 => format!("ok      {subject}: {summary}"),
            1 => format!("FAILED  {subject}: 1 error"),
            count => format!("FAILED  {subject}: {count} errors"),
        };
        // A closed pipe must not change the exit status.
        let _ = writeln!(std::io::stdout(), "{verdict}");
        self.failed |= !findings.errors.is_empty();
    }

    fn listener(&mut self, dir: &Path) {
        let (mut findings, mut summary) = (Findings::default(), String::new());
        match PairFiles::read(dir).and_then(|files| files.parse()) {
            Ok(identity) => {
                let lines = if identity.out_of_date(self.now).is_some() {
                    &mut findings.errors
                } else {
                    &mut findings.warnings
                };
                lines.extend(
                    identity
                        .warnings(self.now)
                        .iter()
                        .map(|warning| format!("{}: {warning}", dir.display())),
                );
                summary = format!("certificate {}", identity.label());
            }
            Err(error) => findings.errors.push(error.to_string()),
        }
        self.report("listener", &summary, &findings);
    }

    /// Returns the names of the files that trust someone.
    fn client_cas(&mut self, dir: &Path) -> Vec<String> {
        let (mut findings, mut files) = (Findings::default(), Vec::new());
        match CaFiles::read(dir).map(|files| files.parse()) {
            Ok(cas) => {
                let lines = if cas.trust.admits_anyone(self.now) {
                    &mut findings.warnings
                } else {
                    &mut findings.errors
                };
                lines.extend(cas.warnings(self.now));
                files.extend(cas.trust.expiries().into_iter().map(|(name, _)| name));
            }
            Err(error) => findings.errors.push(error.to_string()),
        }
        self.report("client CAs", &files.join(", "), &findings);
        files
    }

    /// Returns what the file holds, if it has no errors.
    async fn clients(
        &mut self,
        file: &Path,
        ca_files: Option<&[String]>,
        args: &CheckArgs,
    ) -> Option<Arc<ClientsReading>> {
        let needs_proof = args.optional_mtls || !(args.disable_mtls || args.disable_tls);
        let mut source = ClientsFile::new(file, needs_proof);
        let version = source.read();
        let (reading, mut findings) = (version.file, version.findings);
        if findings.errors.is_empty() && reading.rules.is_empty() {
            findings
                .errors
                .push(format!("{}: lists no client", file.display()));
        }
        for rule in &reading.rules {
            let named = rule
                .matchers
                .iter()
                .filter_map(|matcher| matcher.trusted_by.as_ref());
            for name in named.filter(|name| ca_files.is_some_and(|files| !files.contains(name))) {
                findings.warnings.push(format!(
            "{}: client {:?}: trustedBy {name:?} is no usable file in --client-ca-dir, so it matches nobody",
            file.display(), rule.name));
            }
        }
        self.report(
            "clients",
            &format!("{} listed", reading.rules.len()),
            &findings,
        );
        for issuer in reading.issuers.iter().filter(|_| args.probe) {
            let KeySource::Remote(remote) = &issuer.keys else {
                continue;
            };
            let (mut findings, mut summary) = (Findings::default(), String::new());
            match fetch_keys(&issuer.issuer, remote, source.folder()).await {
                Ok(keys) => {
                    let named = |line| format!("{}: {line}", issuer.name);
                    let skipped = keys.skipped().to_vec();
                    findings.warnings.extend(skipped.into_iter().map(named));
                    if keys.is_empty() {
                        let error = format!("{} publishes no signing key", issuer.name);
                        findings.errors.push(error);
                    }
                    summary = format!("{} fetched", keys.len());
                }
                Err(error) => findings.errors.push(error),
            }
            self.report(&format!("keys of {}", issuer.name), &summary, &findings);
        }
        findings.errors.is_empty().then_some(reading)
    }

    fn queues(&mut self, file: &Path, clients: Option<&ClientsReading>) {
        let reading = QueuesFile::new(file).read();
        let mut findings = reading.findings.clone();
        let listed = clients.map(|it| BTreeSet::from_iter(it.rules.iter().map(|rule| &rule.name)));
        for rule in &reading.rules {
            if let Some((client, listed)) = rule.matcher.client.as_ref().zip(listed.as_ref())
                && !listed.contains(client)
            {
                findings.warnings.push(format!(
                    "{}: queue {:?}: client {client:?} is not in the clients file, so it matches no call",
                    file.display(),
                    rule.name
                ));
            }
        }
        for rule in &reading.rules {
            let said = |why| format!("{}: queue {:?}: {why}", file.display(), rule.name);
            findings
                .warnings
                .extend(self.why_no_cluster(rule).map(said));
        }
        self.report("queues", &reading.summary(), &findings);
    }

    /// For a queue whose constant regions or clusters rule out all the policies of its namespace.
    fn why_no_cluster(&self, rule: &Rule) -> Option<String> {
        let constants = [&REGIONS, &CLUSTERS].map(|name| Some((name, rule.constant(name)?)));
        let placement = Placement::parse(constants.into_iter().flatten()).ok();
        let placement = placement.filter(|it| *it != Placement::default())?;
        let (policies, namespace) = (&self.policies, rule.matcher.namespace.as_ref());
        let is_selected = |at: &usize| namespace.is_none_or(|it| *it == policies[*at].namespace);
        let selected = Vec::from_iter((0..policies.len()).filter(is_selected));
        let plan = Plan::new(policies, &selected, &placement, true);
        (!selected.is_empty() && plan.tiers.is_empty()).then(|| plan.why_no_cluster(policies))
    }

    async fn routing(&mut self, loaded: Loaded, if_none: String, args: &CheckArgs) {
        let mut resolver = Resolver::new(
            args.local_allocator.clone(),
            args.local_allocator_secret.clone(),
        );
        let mut reading = loaded.reading.clone();
        reading
            .findings
            .warnings
            .absorb(&resolver.skipped(&reading.policies));
        if reading.findings.errors.is_empty() && reading.policies.is_empty() {
            reading.findings.errors.push(if_none);
        }
        let probe = args.probe;
        let needs_secrets = probe || loaded.secrets.is_some();
        let secrets_dir = args
            .secrets_dir
            .as_deref()
            .or(needs_secrets.then_some(Path::new(SERVES_SECRETS_DIR)));
        self.policies.extend_from_slice(&reading.policies);
        let set = PolicySet::new(reading.policies);
        if secrets_dir.is_none() {
            reading
                .findings
                .warnings
                .absorb(&server_ca_warnings(set.all(), self.now));
        }
        self.report("policies", &set.summary(), &reading.findings);

        let Some(secrets_dir) = secrets_dir else {
            return;
        };
        loaded.resolve(&mut resolver, secrets_dir);
        let mut findings = Findings {
            errors: resolver.errors(),
            warnings: resolver.warnings(self.now),
            ..Findings::default()
        };
        findings
            .errors
            .extend(resolver.secrets().out_of_date(self.now));
        if let (Err(error), true) = (secrets_dir.read_dir(), args.secrets_dir.is_some()) {
            findings
                .errors
                .push(format!("{}: {error}", secrets_dir.display()));
        }
        self.report("secrets", &resolver.secrets().summary(), &findings);
        if probe {
            self.probe(resolver.routing(), args.connect_timeout).await;
        }
    }

    fn every_secret(&mut self, dir: &Path) {
        let (mut folder, mut secrets, mut findings) = (
            SecretFolder::new(dir),
            Secrets::default(),
            Findings::default(),
        );
        match folder.list() {
            Ok(all) => drop(secrets.refresh(&all, folder.lookup())),
            Err(error) => findings.errors.push(format!("{}: {error}", dir.display())),
        }
        findings.errors.extend(
            secrets
                .all()
                .filter_map(|secret| secret.problem.clone())
                .chain(secrets.out_of_date(self.now)),
        );
        findings.warnings.extend(
            secrets
                .warnings(self.now)
                .chain(secrets.ca_warnings(self.now)),
        );
        if findings.errors.is_empty() && secrets.all().next().is_none() {
            findings.warnings.push(format!(
                "{}: holds no secret; each is a folder in it, as in NAME/tls.crt",
                dir.display()
            ));
        }
        self.report("secrets", &secrets.summary(), &findings);
    }

    /// Dials an endpoint once for each way in which it is used, however many policies share that.
    async fn probe(&mut self, routing: &Routing, timeout: Duration) {
        let policies = routing.policies.all().iter().zip(&routing.access);
        let uses = policies.map(|(policy, access)| {
            (
                policy.cluster_name.as_str(),
                policy.server_name.as_deref(),
                access,
            )
        });
        let mut targets = BTreeMap::new();
        for (cluster, server_name, access) in
            uses.chain(routing.local.iter().map(|access| ("local", None, access)))
        {
            let Ok(access) = access else { continue };
            for endpoint in &access.endpoints {
                targets
                    .entry((endpoint, server_name, access.tls.fingerprint()))
                    .or_insert((cluster, &access.tls));
            }
        }
        let probes =
            targets
                .into_iter()
                .map(async |((endpoint, server_name, _), (cluster, tls))| {
                    let result =
                        upstream::probe(endpoint, server_name, Arc::clone(tls), timeout).await;
                    (format!("{cluster} at {endpoint}"), result)
                });
        let mut results = stream::iter(probes).buffered(PROBES_AT_ONCE);
        while let Some((target, result)) = results.next().await {
            let mut findings = Findings::default();
            findings
                .errors
                .extend(result.err().map(|error| format!("{target}: {error}")));
            self.report(&target, "healthy", &findings);
        }
    }
}
