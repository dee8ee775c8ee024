//! `allocgate demo`: three simulated clusters and a gateway, on loopback.
//!
//! It reads nothing from the checkout, nor `serve`'s variables, and all that it
//! writes is in one temporary folder, which goes when it ends.

mod clusters;
mod controls;
mod guide;
mod matchmaker;
mod rollout;

use std::{net::Ipv4Addr, path::Path, process::ExitCode, sync::Arc};

use allocgate_net::{
    listener::{bind, serve_pages},
    tls::dev,
};
use clap::{Args, FromArgMatches};
use tokio::sync::{Notify, watch};

use self::{
    clusters::Planned, controls::Controls, guide::Guide, matchmaker::Matchmaker, rollout::Rollout,
};
use super::{Error, Stop, flags::Switch, serve::ServeArgs};
use crate::app;

#[derive(clap::Args)]
pub struct DemoArgs {
    /// Make one allocation, print its JSON and exit.
    #[arg(long, switch = false)]
    once: bool,

    /// Start with background traffic: five allocations a second.
    #[arg(long, switch = false)]
    traffic: bool,

    /// The gateway's port; a free one is taken if this is busy.
    #[arg(long, default_value_t = 8443)]
    port: u16,

    /// The status page's port; a free one is taken if this is busy.
    #[arg(long, default_value_t = 8080)]
    admin_port: u16,
}

pub async fn run(args: DemoArgs) -> Result<ExitCode, Error> {
    let mut stop = Stop::listen()?;
    let folder = tempfile::Builder::new().prefix("allocgate-demo-").tempdir();
    let folder = folder.map_err(|error| format!("cannot make a temporary folder: {error}"))?;
    dev::write_layout(folder.path().join("certs"))?;
    let clusters = Planned::write_policies(folder.path())?;
    let rollout = Rollout::not_begun(folder.path())?;
    let gateway = start_gateway(folder.path(), &args).await?;
    let ((address, admin), webhook) = gateway
        .http
        .zip(gateway.admin)
        .zip(gateway.scaling)
        .ok_or("the gateway has no port")?;
    let clusters = clusters.start(folder.path(), webhook)?;

    let matchmaker = Matchmaker::new(&folder.path().join("certs/client"), address)?;
    let answer = matchmaker.allocate().await?;
    if args.once {
        guide::print(format_args!("{answer:#}"))?;
        return Ok(ExitCode::SUCCESS);
    }

    let control_port = bind("the control port", Some(Ipv4Addr::LOCALHOST.into()), 0)?;
    guide::print(Guide {
        folder: folder.path(),
        gateway: address,
        admin,
        controls: control_port.local_addr()?,
        answer: &answer,
    })?;
    let (traffic, traffic_wanted) = watch::channel(args.traffic);
    let (rolls_out, rollout_wanted) = watch::channel(false);
    let rush = Arc::new(Notify::new());
    let controls = Controls {
        clusters,
        traffic,
        rolls_out,
        rush: rush.clone(),
    };
    tokio::select! {
        () = stop.requested() => {}
        () = matchmaker.keep_calling(traffic_wanted) => {}
        () = matchmaker.rush_whenever(&rush) => {}
        result = rollout.follow(rollout_wanted) => result?,
        () = serve_pages(control_port, move |method, path| controls.act(method, path)) => {}
    }
    // The gateway is not drained: its clusters, and so all it could leak, end with it.
    Ok(ExitCode::SUCCESS)
}

async fn start_gateway(folder: &Path, args: &DemoArgs) -> Result<app::Running, Error> {
    let settings = |port: u16, admin_port: u16| -> Result<app::Settings, Error> {
        let flags = ServeArgs::augment_args(clap::Command::new("serve").no_binary_name(true));
        let flags = flags
            .mut_args(|flag| flag.env(None))
            .try_get_matches_from([
                format!("--bind-address={}", Ipv4Addr::LOCALHOST),
                format!("--grpc-port={port}"),
                format!("--http-port={port}"),
                format!("--admin-port={admin_port}"),
                "--scaling-port=0".into(),
                format!("--tls-dir={}/certs/tls", folder.display()),
                format!("--client-ca-dir={}/certs/client-ca", folder.display()),
                format!("--secrets-dir={}/certs/secrets", folder.display()),
                format!("--policy-dir={}/policies", folder.display()),
                format!("--queues-file={}/queues.yaml", folder.display()),
            ])?;
        Ok(ServeArgs::from_arg_matches(&flags)?.into_settings())
    };
    let (port, admin) = (args.port, args.admin_port);
    for (port, admin) in [(port, admin), (port, 0), (0, admin)] {
        match app::start(settings(port, admin)?).await {
            Err(app::StartError::Bind(_)) => {}
            started => return Ok(started?),
        }
    }
    Ok(app::start(settings(0, 0)?).await?)
}
