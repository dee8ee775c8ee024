//! The Secrets that a release makes once and then keeps.

use std::collections::BTreeMap;

use allocgate_net::tls::dev::Issued;
use allocgate_net::tls::generated::{self, StoredCa};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};

use super::{Failure, retry_conflicts};

type Data = BTreeMap<String, ByteString>;

const TLS: &str = "kubernetes.io/tls";

/// Helm and Argo CD delete an object of theirs that is not in the manifest, unless the live object
/// says otherwise. Argo CD's annotations are comma-separated lists.
const KEEP: [(&str, &str); 3] = [
    ("helm.sh/resource-policy", "keep"),
    ("argocd.argoproj.io/sync-options", "Prune=false"),
    ("argocd.argoproj.io/compare-options", "IgnoreExtraneous"),
];

pub struct Secrets(Api<Secret>);

impl Secrets {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self(Api::namespaced(client, namespace))
    }

    /// The CA outlives the listener's certificate, so that callers trust one reissued for new names.
    pub async fn listener(&self, name: &str, ca: &str, names: &[String]) -> Result<(), String> {
        let stored = self
            .once(ca, TLS, || Ok(pair(generated::new_ca(ca))))
            .await?;
        let ca_cert = value(&stored, "tls.crt");
        let issuer = StoredCa::from_pem(ca_cert, value(&stored, "tls.key")).map_err(|reason| {
            format!("Secret {ca}: {reason}; restore it, or delete it to get a new CA")
        })?;
        let is_current = |data: &Data| {
            value(data, "ca.crt") == ca_cert && issuer.has_issued(value(data, "tls.crt"), names)
        };
        let issue = || {
            let mut data = pair(issuer.issue(names)?);
            data.insert("ca.crt".into(), ByteString(ca_cert.to_vec()));
            Ok(data)
        };
        self.ensure(name, TLS, is_current, issue).await.map(drop)
    }

    pub async fn caller(&self, name: &str) -> Result<(), String> {
        let make = || Ok(pair(generated::new_caller("matchmaker")));
        self.once(name, TLS, make).await.map(drop)
    }

    pub async fn password(&self, name: &str) -> Result<(), String> {
        let make = || {
            let mut random = [0; 32];
            aws_lc_rs::rand::fill(&mut random).map_err(|_| "the system gave no random bytes")?;
            let password = ByteString(hex::encode(random).into());
            Ok(Data::from([("password".into(), password)]))
        };
        let stored = self.once(name, "Opaque", make).await?;
        // The chart puts the password into a URL as it is.
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-._~".contains(byte);
        let password = value(&stored, "password");
        if password.is_empty() || !password.iter().all(is_plain) {
            return Err(format!(
                "Secret {name}: the key `password` must hold only letters, digits and - . _ ~; \
                 mend it, or delete the Secret to get a new one"
            ));
        }
        Ok(())
    }

    async fn once(
        &self,
        name: &str,
        kind: &str,
        make: impl Fn() -> Result<Data, String>,
    ) -> Result<Data, String> {
        self.ensure(name, kind, |_| true, make).await
    }

    /// Returns what the Secret holds in the end.
    async fn ensure(
        &self,
        name: &str,
        kind: &str,
        is_current: impl Fn(&Data) -> bool,
        make: impl Fn() -> Result<Data, String>,
    ) -> Result<Data, String> {
        let step = async || -> Result<_, Failure> {
            let Some(stored) = self.0.get_opt(name).await? else {
                return Ok(("created", self.create(name, kind, make()?).await?));
            };
            let mut change = Secret::default();
            change.metadata.resource_version = stored.metadata.resource_version.clone();
            change.metadata.annotations = missing_annotations(&stored);
            let outcome = if stored.data.as_ref().is_some_and(&is_current) {
                "kept"
            } else {
                change.data = Some(make()?);
                "updated"
            };
            if change.data.is_none() && change.metadata.annotations.is_none() {
                return Ok((outcome, stored));
            }
            let (params, change) = (PatchParams::default(), Patch::Merge(change));
            Ok((outcome, self.0.patch(name, &params, &change).await?))
        };
        let (outcome, secret) = retry_conflicts(&format!("Secret {name}"), step).await?;
        println!("Secret {name}: {outcome}");
        Ok(secret.data.unwrap_or_default())
    }

    /// RBAC can limit a server-side apply to one name, which it cannot do for a plain create.
    /// With a manager of its own, the apply conflicts with a Secret that appeared meanwhile.
    async fn create(&self, name: &str, kind: &str, data: Data) -> kube::Result<Secret> {
        let mut secret = Secret {
            type_: Some(kind.into()),
            data: Some(data),
            ..Secret::default()
        };
        secret.metadata.name = Some(name.into());
        secret.metadata.annotations = missing_annotations(&secret);
        let manager = format!("allocgate-setup-{:016x}", fastrand::u64(..));
        let params = PatchParams::apply(&manager);
        self.0.patch(name, &params, &Patch::Apply(secret)).await
    }
}

/// The annotations to set so that the Secret has all of [`KEEP`], or `None` if it does.
fn missing_annotations(secret: &Secret) -> Option<BTreeMap<String, String>> {
    let present = secret.metadata.annotations.as_ref();
    let missing = KEEP.iter().filter_map(|&(key, entry)| {
        let list = match present.and_then(|present| present.get(key)) {
            Some(list) if list.split(',').any(|it| it.trim() == entry) => return None,
            Some(list) if key.starts_with("argocd") => format!("{list},{entry}"),
            _ => entry.to_owned(),
        };
        Some((key.to_owned(), list))
    });
    Some(BTreeMap::from_iter(missing)).filter(|missing| !missing.is_empty())
}

fn pair(issued: Issued) -> Data {
    Data::from([
        ("tls.crt".into(), ByteString(issued.cert_pem.into())),
        ("tls.key".into(), ByteString(issued.key_pem.into())),
    ])
}

fn value<'a>(data: &'a Data, key: &str) -> &'a [u8] {
    data.get(key).map_or(&[], |value| &value.0)
}
