//! `backend`: the canned allocator as a process of its own, which a benchmark can kill.

use std::{net::Ipv4Addr, path::PathBuf, process::ExitCode, time::Duration};

use tokio::net::TcpSocket;

use crate::{
    backend::{Behavior, serve},
    error::Result,
    pki::Pki,
};

#[derive(clap::Args)]
pub struct BackendArgs {
    #[arg(long)]
    port: u16,
    #[arg(long)]
    certs: PathBuf,
    #[arg(long)]
    empty: bool,
    #[arg(long, default_value_t = 0)]
    delay_ms: u64,
}

pub async fn run(args: BackendArgs) -> Result<ExitCode> {
    let tls = Pki::at(&args.certs).server_config()?;
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, args.port).into())?;
    let behavior = Behavior {
        empty: args.empty,
        delay: Duration::from_millis(args.delay_ms),
    };
    Err(serve(socket.listen(4096)?, tls, behavior).await.into())
}
