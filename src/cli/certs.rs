//! `allocgate certs`: development certificates, where `serve` looks for them by default.

use super::Error;
use super::flags::Switch;
use allocgate_net::tls::dev;
use rustls::pki_types::ServerName;
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct CertsArgs {
    /// The folder to write into
    #[arg(default_value = "certs")]
    dir: PathBuf,

    /// A DNS name or IP address for the server certificates, beside localhost; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = server_name)]
    san: Vec<String>,

    /// Replace files that exist
    #[arg(long, switch = false)]
    force: bool,
}

pub async fn run(args: CertsArgs) -> Result<ExitCode, Error> {
    let names: Vec<_> = args.san.iter().map(String::as_str).collect();
    let files: Vec<_> = dev::layout(&names)
        .into_iter()
        .map(|(name, content)| (args.dir.join(name), content))
        .collect();

    // Check every file before writing any, because half of one set does not work with half of
    // another.
    for (path, _) in files.iter().filter(|f| f.0.symlink_metadata().is_ok()) {
        let shown = path.display();
        if !args.force {
            let fix = "name another folder, or replace the whole set with --force";
            return Err(format!("{shown} exists, so nothing was written; {fix}").into());
        }
        fs::remove_file(path).map_err(|error| format!("cannot replace {shown}: {error}"))?;
    }
    for (path, content) in &files {
        let shown = path.display();
        dev::write_new(path, content).map_err(|error| format!("cannot write {shown}: {error}"))?;
    }

    println!(
        "Wrote development certificates, valid for a year, to {}:",
        args.dir.display()
    );
    println!("  tls/, client-ca/, secrets/  for `allocgate serve`");
    println!("  client/                     for a caller: tls.crt, tls.key and ca.crt");
    println!("  cluster/                    for `allocgate simulate`: tls/ and client-ca/");
    Ok(ExitCode::SUCCESS)
}

pub fn server_name(text: &str) -> Result<String, &'static str> {
    match ServerName::try_from(text.strip_prefix("*.").unwrap_or(text)) {
        Ok(_) => Ok(text.to_owned()),
        Err(_) => Err("expected a DNS name or an IP address, with no scheme or port"),
    }
}
