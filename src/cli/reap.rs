//! `allocgate reap`.

use std::{collections::BTreeSet, num::NonZeroU32, process::ExitCode, sync::Arc, time::Duration};

use allocgate_api::parse_duration;
use allocgate_config::policy::is_namespace;
use allocgate_kubernetes::{
    self as kubernetes,
    reap::{self, Reaper, Sources, rule::Rule},
};
use allocgate_net::listener::{Page, bind, line, page, serve_pages};
use clap::Args;
use http::StatusCode;
use prometheus::{Registry, TextEncoder};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Error, Stop,
    flags::{self, BindAddress, Port, Switch},
};

#[derive(Args)]
pub struct ReapArgs {
    /// Where it may delete, separated by commas.
    #[arg(long, env, value_parser = namespaces)]
    namespaces: BTreeSet<String>,
    /// Where games keep their players: counter:NAME or list:NAME, separated by commas. ignore: go
    /// by the label alone.
    #[arg(long, env, required = true)]
    players: Vec<Sources>,
    #[command(flatten)]
    reaping: ReapingArgs,
    /// Plain HTTP port for probes and metrics. -1: off.
    #[arg(long, env, default_value = "8080", value_parser = flags::port, allow_negative_numbers = true)]
    admin_port: Port,
    /// IP address for that port.
    #[arg(long, env, default_value = "all", value_parser = flags::bind_address)]
    bind_address: BindAddress,
}

/// The flags that `reap` and `agent` share.
#[derive(Args)]
pub struct ReapingArgs {
    /// From first seeing a server orphaned and unused to deleting it.
    #[arg(long, env, default_value = "2m", value_parser = parse_duration)]
    grace: Duration,
    /// Also delete a stamped, Allocated server that no player has joined for this long.
    #[arg(long, env, default_value = "never", value_parser = limit)]
    unjoined_after: Limit,
    /// The most deletions in a second.
    #[arg(long, env, default_value = "20")]
    deletions_per_second: NonZeroU32,
    /// Log what would be deleted, and delete nothing.
    #[arg(long, env, switch = false)]
    dry_run: bool,
}

impl ReapingArgs {
    pub fn into_settings(
        self,
        namespaces: BTreeSet<String>,
        players: Vec<Sources>,
    ) -> Result<reap::Settings, Error> {
        let players = Sources(players.into_iter().flat_map(|each| each.0).collect());
        if players.0.is_empty() && self.unjoined_after.0.is_some() {
            return Err("--unjoined-after needs --players=counter:NAME or list:NAME".into());
        }
        Ok(reap::Settings {
            namespaces,
            players,
            rule: Rule {
                grace: self.grace,
                unjoined_after: self.unjoined_after.0,
            },
            deletions_per_second: self.deletions_per_second,
            dry_run: self.dry_run,
        })
    }
}

/// A duration, or `None` for "never".
#[derive(Clone)]
struct Limit(Option<Duration>);

fn limit(text: &str) -> Result<Limit, String> {
    if text.eq_ignore_ascii_case("never") {
        return Ok(Limit(None));
    }
    flags::timeout(text).map(Some).map(Limit)
}

pub fn namespaces(text: &str) -> Result<BTreeSet<String>, &'static str> {
    let names = text.split(',').map(str::trim);
    let names: BTreeSet<_> = names
        .filter(|name| !name.is_empty())
        .map(String::from)
        .collect();
    if names.is_empty() || !names.iter().all(|name| is_namespace(name)) {
        return Err("expected namespaces of a-z, 0-9 and -, separated by commas");
    }
    Ok(names)
}

pub async fn run(args: ReapArgs) -> Result<ExitCode, Error> {
    let settings = args.reaping.into_settings(args.namespaces, args.players)?;
    let mut stop = Stop::listen()?;
    let (client, registry) = (kubernetes::connect().await?, Registry::new());
    let reaper = Arc::new(Reaper::new(settings, client, &registry));
    let _watches = reaper.watch();
    let mut _serving = None;
    if let Some(port) = args.admin_port.0 {
        let socket = bind("--admin-port", args.bind_address.0, port)?;
        tracing::info!(admin = %socket.local_addr()?, "listening");
        let reaper = reaper.clone();
        let pages = serve_pages(socket, move |_, path| {
            let readiness = reaper.is_ready().then_some(()).ok_or("not watching".into());
            admin_page(path, readiness, &registry)
        });
        _serving = Some(AbortOnDropHandle::new(tokio::spawn(pages)));
    }
    tokio::select! {
        () = reaper.run() => {}
        () = stop.requested() => {}
    }
    Ok(ExitCode::SUCCESS)
}

/// The probes and metrics of a reaper or an agent.
pub fn admin_page(path: &str, readiness: Result<(), String>, registry: &Registry) -> Page {
    match path {
        "/ready" if let Err(why) = &readiness => line(StatusCode::SERVICE_UNAVAILABLE, why),
        "/live" | "/ready" => line(StatusCode::OK, "ok"),
        "/metrics" => {
            let text = TextEncoder::new().encode_to_string(&registry.gather());
            let text = text.expect("gathered families have a name and a series");
            page(StatusCode::OK, prometheus::TEXT_FORMAT, text)
        }
        _ => line(StatusCode::NOT_FOUND, "not found"),
    }
}
