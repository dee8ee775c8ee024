//! Flag values, written as Agones's own flags take them.

use std::{net::IpAddr, time::Duration};

use allocgate_api::parse_duration;
use clap::{Arg, ArgAction, builder::BoolishValueParser};
use tracing::level_filters::LevelFilter;

/// A port's number, or `None` if the listener is off.
#[derive(Debug, Clone, Copy)]
pub struct Port(pub Option<u16>);

/// An IP address, or `None` for every address.
#[derive(Debug, Clone, Copy)]
pub struct BindAddress(pub Option<IpAddr>);

pub fn port(text: &str) -> Result<Port, &'static str> {
    match text.trim() {
        "-1" => Ok(Port(None)),
        number => number
            .parse()
            .map(|port| Port(Some(port)))
            .map_err(|_| "expected a port up to 65535, or -1 for none"),
    }
}

pub fn bind_address(text: &str) -> Result<BindAddress, &'static str> {
    match text.trim_matches(['[', ']']) {
        "" | "all" => Ok(BindAddress(None)),
        ip => ip
            .parse()
            .map(|ip| BindAddress(Some(ip)))
            .map_err(|_| "expected an IP address, or all"),
    }
}

pub fn max_wait(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        wait if wait <= Duration::from_secs(600) => Ok(wait),
        _ => Err("expected 10m at most".into()),
    }
}

pub fn timeout(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text)?;
    if duration.is_zero() {
        return Err("a timeout must be more than 0".into());
    }
    Ok(duration)
}

/// Also accepts the three further level names that Agones's logger has.
pub fn log_level(text: &str) -> Result<LevelFilter, &'static str> {
    Ok(match text.to_ascii_lowercase().as_str() {
        "error" | "fatal" | "panic" => LevelFilter::ERROR,
        "warn" | "warning" => LevelFilter::WARN,
        "info" => LevelFilter::INFO,
        "debug" | "trace" => LevelFilter::DEBUG,
        _ => return Err("expected error, warn, info or debug"),
    })
}

pub trait Switch {
    /// Takes `--x`, `--x=true` and `--x=false`.
    fn switch(self, default: bool) -> Self;
}

impl Switch for Arg {
    fn switch(self, default: bool) -> Self {
        self.action(ArgAction::Set)
            .value_parser(BoolishValueParser::new())
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .default_value(if default { "true" } else { "false" })
    }
}
