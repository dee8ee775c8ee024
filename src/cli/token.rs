//! `allocgate token`: a new static token, and its entry for the clients file.

use std::process::ExitCode;

use allocgate_config::policy::{TokenHash, read_clients};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use super::Error;

/// Every token starts with this, so that a secret scanner can recognise a leaked one.
const PREFIX: &str = "agt_";

#[derive(clap::Args)]
pub struct TokenArgs {
    /// The client's name in the clients file
    name: String,
}

pub fn run(args: TokenArgs) -> Result<ExitCode, Error> {
    let mut secret = [0; 32];
    aws_lc_rs::rand::fill(&mut secret).map_err(|_| "the system gave no random bytes")?;
    let token = format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(secret));
    let hash = hex::encode(TokenHash::of(token.as_bytes()).0);
    let name = serde_json::Value::from(args.name);
    let entry = format!("clients:\n  - name: {name}\n    match: {{tokenSha256: \"{hash}\"}}");
    let errors = read_clients("the entry", entry.as_bytes()).findings.errors;
    if !errors.is_empty() {
        return Err(errors.join("; ").into());
    }
    eprintln!("# Add this to the clients file. The token, on standard output, is stored nowhere.");
    eprintln!("{entry}");
    println!("{token}");
    Ok(ExitCode::SUCCESS)
}
