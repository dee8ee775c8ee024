//! An identity provider. It signs with the primitives alone, not with the gateway's JWT library.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::UNIX_EPOCH,
};

use allocgate_net::tls::{Identity, ServerTls};
use aws_lc_rs::{
    encoding::AsDer,
    rand::SystemRandom,
    rsa::KeySize,
    signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

pub fn claims(issuer: &str) -> Value {
    json!({"iss": issuer, "aud": "allocgate", "sub": "director", "exp": now() + 3600})
}

pub fn jwks(keys: &[&Key]) -> String {
    json!({"keys": keys.iter().map(|key| &key.jwk).collect::<Vec<_>>()}).to_string()
}

pub struct Key {
    pub jwk: Value,
    pub header: Value,
    pair: Pair,
}

enum Pair {
    Rsa(RsaKeyPair),
    Ec(EcdsaKeyPair),
    Ed(Ed25519KeyPair),
}

impl Key {
    pub fn new(id: &str, algorithm: &str) -> Self {
        let (mut jwk, pair) = match algorithm {
            "ES256" => {
                let pair =
                    EcdsaKeyPair::generate(&signature::ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
                let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
                let jwk = json!({"kty": "EC", "crv": "P-256", "x": base64(x), "y": base64(y)});
                (jwk, Pair::Ec(pair))
            }
            "EdDSA" => {
                let pair = Ed25519KeyPair::generate().unwrap();
                let jwk = json!({"kty": "OKP", "crv": "Ed25519", "x": base64(pair.public_key())});
                (jwk, Pair::Ed(pair))
            }
            _ => {
                let pair = RsaKeyPair::generate(KeySize::Rsa2048).unwrap();
                let n = base64(
                    pair.public_key()
                        .modulus()
                        .big_endian_without_leading_zero(),
                );
                (json!({"kty": "RSA", "n": n, "e": "AQAB"}), Pair::Rsa(pair))
            }
        };
        (jwk["kid"], jwk["alg"], jwk["use"]) = (id.into(), algorithm.into(), "sig".into());
        let header = json!({"alg": algorithm, "kid": id, "typ": "JWT"});
        Self { jwk, header, pair }
    }

    /// A self-signed certificate for the key, in DER.
    pub fn certificate(&self) -> Vec<u8> {
        let pkcs8 = match &self.pair {
            Pair::Rsa(pair) => pair.as_der().unwrap().as_ref().to_vec(),
            Pair::Ec(pair) => pair.to_pkcs8v1().unwrap().as_ref().to_vec(),
            Pair::Ed(pair) => pair.to_pkcs8v1().unwrap().as_ref().to_vec(),
        };
        let pair = rcgen::KeyPair::try_from(pkcs8).unwrap();
        let certificate = rcgen::CertificateParams::default().self_signed(&pair);
        certificate.unwrap().der().to_vec()
    }

    pub fn sign(&self, claims: &Value) -> String {
        self.sign_with(&self.header, claims)
    }

    pub fn sign_with(&self, header: &Value, claims: &Value) -> String {
        let text = format!(
            "{}.{}",
            base64(header.to_string()),
            base64(claims.to_string())
        );
        let (bytes, random) = (text.as_bytes(), SystemRandom::new());
        let signature = match &self.pair {
            Pair::Ec(pair) => base64(pair.sign(&random, bytes).unwrap()),
            Pair::Ed(pair) => base64(pair.sign(bytes)),
            Pair::Rsa(pair) => {
                let padding = match header["alg"].as_str() {
                    Some("PS256") => &signature::RSA_PSS_SHA256,
                    Some("RS512") => &signature::RSA_PKCS1_SHA512,
                    _ => &signature::RSA_PKCS1_SHA256,
                };
                let mut signature = vec![0; pair.public_modulus_len()];
                pair.sign(padding, &random, bytes, &mut signature).unwrap();
                base64(signature)
            }
        };
        format!("{text}.{signature}")
    }
}

/// Serves discovery and `/keys` over HTTPS, under a CA of its own.
pub struct Provider {
    /// With a slash at its end, as Auth0's has.
    pub url: String,
    pub address: std::net::SocketAddr,
    pub ca_pem: String,
    state: Arc<Mutex<Served>>,
    _task: AbortOnDropHandle<()>,
}

pub struct Served {
    /// `None`: it never answers.
    pub status: Option<u16>,
    pub discovery: Value,
    pub keys: String,
    pub key_fetches: usize,
    /// The bearer token that it wants.
    pub token: Option<&'static str>,
    pub tokens_seen: usize,
}

impl Provider {
    pub async fn start(keys: &[&Key]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let url = format!("https://{address}/");
        let ca = Authority::new("provider CA");
        let issued = ca.issue("provider", LOOPBACK);
        let identity = Identity::from_pem(issued.cert_pem.as_bytes(), issued.key_pem.as_bytes());
        let tls = Arc::new(ServerTls::new(&identity.unwrap(), None));
        let state = Arc::new(Mutex::new(Served {
            status: Some(200),
            discovery: json!({"issuer": url, "jwks_uri": format!("{url}keys")}),
            keys: jwks(keys),
            key_fetches: 0,
            token: None,
            tokens_seen: 0,
        }));
        let shared = state.clone();
        let task = tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (tls, state) = (tls.clone(), shared.clone());
                tokio::spawn(async move {
                    let service = service_fn(move |request| respond(state.clone(), request));
                    let io = TokioIo::new(tls.accept(socket).await.ok()?.0);
                    let http = http2::Builder::new(TokioExecutor::new());
                    http.serve_connection(io, service).await.ok()
                });
            }
        });
        Self {
            url,
            address,
            ca_pem: ca.cert_pem(),
            state,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn served(&self) -> std::sync::MutexGuard<'_, Served> {
        self.state.lock().unwrap()
    }
}

async fn respond(
    state: Arc<Mutex<Served>>,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, body) = {
        let mut served = state.lock().unwrap();
        let sent = request.headers().get("authorization");
        served.tokens_seen += usize::from(sent.is_some());
        let lacks = |token| sent.is_none_or(|sent| *sent != format!("Bearer {token}"));
        match request.uri().path() {
            _ if served.token.is_some_and(lacks) => (Some(401), String::new()),
            "/.well-known/openid-configuration" => (served.status, served.discovery.to_string()),
            "/keys" => {
                served.key_fetches += 1;
                (served.status, served.keys.clone())
            }
            _ => (Some(404), String::new()),
        }
    };
    match status {
        Some(status) => Ok(Response::builder()
            .status(status)
            .body(body.into())
            .unwrap()),
        None => std::future::pending().await,
    }
}
