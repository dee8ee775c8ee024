//! `allocgate setup`: the Job that the chart runs before each install and upgrade.

use std::process::ExitCode;

use allocgate_kubernetes::connect;
use allocgate_kubernetes::setup::{Secrets, clean_up, hand_over_replicas};

use super::Error;
use super::certs::server_name;

#[derive(clap::Args)]
pub struct SetupArgs {
    /// The namespace of the objects below.
    #[arg(long, env)]
    namespace: String,
    /// The Secret for the listener's certificate. It is reissued when the names change.
    #[arg(long, env, value_name = "NAME", requires_all = ["ca_secret", "san"])]
    tls_secret: Option<String>,
    /// The Secret for the CA that signs it. It is made once.
    #[arg(long, env, value_name = "NAME", requires = "tls_secret")]
    ca_secret: Option<String>,
    /// A DNS name or IP address for the listener's certificate; may be repeated.
    #[arg(long, env, value_name = "NAME", value_delimiter = ',', value_parser = server_name, requires = "tls_secret")]
    san: Vec<String>,
    /// The Secret for one caller's self-signed certificate. It is made once.
    #[arg(long, env, value_name = "NAME")]
    client_secret: Option<String>,
    /// The Secret for a random password. It is made once.
    #[arg(long, env, value_name = "NAME")]
    password_secret: Option<String>,
    /// A Deployment that must keep its size when an autoscaler takes over.
    #[arg(long, env, value_name = "NAME")]
    keep_replicas: Option<String>,
    /// The Job that runs this. If kubectl made it, it is removed once it has succeeded.
    #[arg(long, env, value_name = "NAME", requires = "job_role")]
    job: Option<String>,
    /// The Role and RoleBinding that are removed with it.
    #[arg(long, env, value_name = "NAME", requires = "job")]
    job_role: Option<String>,
    /// The ServiceAccount that is removed with it.
    #[arg(long, env, value_name = "NAME", requires = "job")]
    job_account: Option<String>,
}

pub async fn run(args: SetupArgs) -> Result<ExitCode, Error> {
    let client = connect().await?;
    if let Some(name) = &args.keep_replicas {
        hand_over_replicas(client.clone(), &args.namespace, name).await?;
    }
    let secrets = Secrets::new(client.clone(), &args.namespace);
    if let Some((name, ca)) = args.tls_secret.zip(args.ca_secret) {
        secrets.listener(&name, &ca, &args.san).await?;
    }
    if let Some(name) = &args.client_secret {
        secrets.caller(name).await?;
    }
    if let Some(name) = &args.password_secret {
        secrets.password(name).await?;
    }
    if let Some((job, role)) = args.job.zip(args.job_role) {
        let account = args.job_account.as_deref();
        clean_up(client, &args.namespace, &job, &role, account).await?;
    }
    Ok(ExitCode::SUCCESS)
}
