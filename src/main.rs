//! One mTLS endpoint that gets a game server from any of a studio's Agones clusters.
//!
//! This crate only reads the command line and wires the workspace's other crates together.

mod app;
mod cli;

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::run()
}
