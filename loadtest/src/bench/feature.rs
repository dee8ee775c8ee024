//! What a call may use beyond mTLS, and what the gateway needs for it.

use std::{fs, time::UNIX_EPOCH};

use aws_lc_rs::{
    digest::{SHA256, digest},
    rand::SystemRandom,
    rsa::{KeyPair, KeySize},
    signature::{KeyPair as _, RSA_PKCS1_SHA256},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::{HeaderValue, header};
use serde_json::{Value, json};

use super::{redis::Redis, rig::Rig};
use crate::{
    error::{Error, Result},
    generator::Call,
};

const ISSUER: &str = "https://accounts.example.com";
const WAIT: (&str, &str) = ("allocgate-wait", "30s");
const STATIC_TOKEN: &str = "a-token-as-long-as-those-that-the-gateway-makes";

#[derive(Clone, Copy)]
pub enum Feature {
    Jwt,
    /// The same header, sent to a gateway that takes no tokens.
    IgnoredJwt,
    StaticToken,
    KeyInMemory,
    KeyInRedis,
    /// The caller sends `allocgate-wait`.
    Wait,
    /// This many queues, of which the last matches the call and draws one of two versions.
    Queues {
        count: usize,
        waits: bool,
    },
}

impl Feature {
    /// Changes the call and the gateway's flags. The Redis is for the caller to keep.
    pub async fn prepare(
        self,
        rig: &Rig,
        call: &mut Call,
        flags: &mut Vec<String>,
    ) -> Result<Option<Redis>> {
        let write = |name: &str, content: Value| {
            let path = rig
                .dir()
                .join(format!("{name}-{:x}.json", fastrand::u64(..)));
            fs::write(&path, content.to_string()).map_err(Error::in_file(&path))?;
            Ok::<_, Error>(path)
        };
        let (token, clients) = match self {
            Self::KeyInMemory => {
                call.keyed = true;
                return Ok(None);
            }
            Self::KeyInRedis => {
                call.keyed = true;
                let redis = Redis::start(rig).await?;
                flags.push(format!("--idempotency-store={}", redis.url()));
                return Ok(Some(redis));
            }
            Self::Queues { count, waits } => {
                let file = write("queues", queues(call, count, waits))?;
                flags.push(format!("--queues-file={}", file.display()));
                return Ok(None);
            }
            Self::Wait => {
                call.headers
                    .insert(WAIT.0, HeaderValue::from_static(WAIT.1));
                return Ok(None);
            }
            Self::IgnoredJwt => (jwt().0, None),
            Self::Jwt => {
                let (token, keys) = jwt();
                let issuer = json!({"name": "cloud", "issuer": ISSUER, "audiences": ["allocgate"], "jwksFile": write("keys", keys)?});
                let client = json!({"name": "director", "match": {"issuer": "cloud", "subject": "director"}});
                (
                    token,
                    Some(json!({"issuers": [issuer], "clients": [client]})),
                )
            }
            Self::StaticToken => {
                let hash = hex::encode(digest(&SHA256, STATIC_TOKEN.as_bytes()));
                let client = json!({"name": "director", "match": {"tokenSha256": hash}});
                (STATIC_TOKEN.into(), Some(json!({"clients": [client]})))
            }
        };
        if let Some(clients) = clients {
            let file = write("clients", clients)?;
            flags.push(format!("--clients-file={}", file.display()));
        }
        let value = format!("Bearer {token}").parse().expect("printable ASCII");
        call.headers.insert(header::AUTHORIZATION, value);
        Ok(None)
    }
}

/// The queues that do not match differ from the call in one label's value, or have a further label.
fn queues(call: &Call, count: usize, waits: bool) -> Value {
    let queue = |number: usize| {
        let mut selects = call.selector.clone();
        match number {
            0 => {}
            _ if number.is_multiple_of(2) => selects
                .values_mut()
                .for_each(|it| *it = format!("{it}-{number}")),
            _ => drop(selects.insert(format!("mode-{number}"), "on".into())),
        }
        json!({
            "name": format!("queue-{number}"),
            "match": {"namespace": call.namespace, "selects": selects},
            "versions": [
                {"matchLabels": {"version": "v2"}, "weight": 5},
                {"matchLabels": {"version": "v1"}, "weight": 95},
            ],
            "headers": if waits { json!({WAIT.0: WAIT.1}) } else { json!({}) },
        })
    };
    json!({"queues": Vec::from_iter((0..count).rev().map(queue))})
}

/// An RS256 token with the claims of a cloud service account's, and its issuer's keys.
fn jwt() -> (String, Value) {
    let base64 = |bytes: &[u8]| URL_SAFE_NO_PAD.encode(bytes);
    let pair = KeyPair::generate(KeySize::Rsa2048).expect("the system has randomness");
    let modulus = base64(
        pair.public_key()
            .modulus()
            .big_endian_without_leading_zero(),
    );
    let (id, now) = (
        &modulus[..40],
        UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
    );
    let header = json!({"alg": "RS256", "kid": id, "typ": "JWT"});
    let claims = json!({
        "iss": ISSUER, "aud": "allocgate", "sub": "director", "azp": "107145139691231222712",
        "email": "director@matchmaking.iam.example.com", "email_verified": true,
        "iat": now, "exp": now + 24 * 3600,
    });
    let text = [header, claims]
        .map(|part| base64(part.to_string().as_bytes()))
        .join(".");
    let mut signature = vec![0; pair.public_modulus_len()];
    pair.sign(
        &RSA_PKCS1_SHA256,
        &SystemRandom::new(),
        text.as_bytes(),
        &mut signature,
    )
    .expect("a new key can sign");
    let keys =
        json!({"keys": [{"kty": "RSA", "alg": "RS256", "kid": id, "n": modulus, "e": "AQAB"}]});
    (format!("{text}.{}", base64(&signature)), keys)
}
