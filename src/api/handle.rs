//! The name by which a caller comes back to its server.
//!
//! A handle says where the server is, and holds a random secret. The server's stamp is a hash of
//! all of that. So any replica can follow a handle with no shared key or store, a handle that was
//! altered in any part leads to a stamp that no server has, and a stamp gives away no handle.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use prost::Message;
use serde::{Deserialize, Serialize, Serializer};

use super::{DatedStamp, Failure, Stamp, stamp, wire};

/// The length of a handle's checksum, which tells a damaged handle from one whose match has ended.
const CHECK_BYTES: usize = 4;
const MAX_CHARACTERS: usize = 2048;

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Handle(Arc<Parsed>);

struct Parsed {
    text: String,
    stamp: Stamp,
    /// Nearly every handle is only made and sent, so it is decoded on first use.
    contents: OnceLock<Box<Contents>>,
}

/// Handles outlive upgrades: add fields, and never renumber one.
#[derive(Message)]
struct Contents {
    #[prost(bytes = "vec", tag = "1")]
    secret: Vec<u8>,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(string, tag = "3")]
    cluster: String,
    #[prost(string, tag = "4")]
    cluster_namespace: String,
    #[prost(fixed32, repeated, tag = "5")]
    endpoints: Vec<u32>,
    #[prost(bytes = "vec", tag = "6")]
    key: Vec<u8>,
    /// In milliseconds. Version 1 does not have it.
    #[prost(uint64, optional, tag = "7")]
    made_at: Option<u64>,
}

/// What a new handle is for.
pub struct Origin<'a> {
    /// The request's namespace, to which the caller must have the right.
    pub namespace: &'a str,
    pub cluster: &'a str,
    pub cluster_namespace: &'a str,
    pub endpoints: &'a [String],
    /// The id of the idempotency key's record, in hexadecimal.
    pub key: Option<&'a str>,
    pub now: SystemTime,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("this is not a handle from an allocgate-allocation header, or it was cut or changed")]
pub struct Garbled;

impl Handle {
    pub fn new(origin: Origin<'_>) -> Self {
        const MAX_ENDPOINTS: usize = 8;
        let mut bytes = Vec::with_capacity(128);
        wire::put_bytes(&mut bytes, 1, &stamp::secret());
        let names = [
            (2, origin.namespace),
            (3, origin.cluster),
            (4, origin.cluster_namespace),
        ];
        for (tag, name) in names {
            wire::put_bytes(&mut bytes, tag, name.as_bytes());
        }
        wire::put_message(&mut bytes, 5, |packed| {
            let endpoints = origin.endpoints.iter().take(MAX_ENDPOINTS);
            endpoints.for_each(|endpoint| packed.extend(fingerprint(endpoint).to_le_bytes()));
        });
        if let Some(key) = origin.key {
            wire::put_bytes(&mut bytes, 6, &hex::decode(key).unwrap_or_default());
        }
        wire::put_varint(&mut bytes, 7, stamp::milliseconds(origin.now));
        let (stamp, check) = seal(&bytes);
        bytes.extend(check);
        Self(Arc::new(Parsed {
            text: BASE64_URL_SAFE_NO_PAD.encode(bytes),
            stamp,
            contents: OnceLock::new(),
        }))
    }

    pub fn parse(text: &[u8]) -> Result<Self, Garbled> {
        let text = str::from_utf8(text)
            .ok()
            .filter(|text| text.len() <= MAX_CHARACTERS)
            .ok_or(Garbled)?;
        let (stamp, contents) = open(text).ok_or(Garbled)?;
        Ok(Self(Arc::new(Parsed {
            text: text.to_owned(),
            stamp,
            contents: contents.into(),
        })))
    }

    fn contents(&self) -> &Contents {
        (self.0.contents).get_or_init(|| open(&self.0.text).expect("we made it").1)
    }

    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    pub fn stamp(&self) -> Stamp {
        self.0.stamp
    }

    pub fn dated_stamp(&self) -> DatedStamp {
        DatedStamp {
            stamp: self.stamp(),
            sent_at: self.contents().made_at.and_then(stamp::time_of),
        }
    }

    pub fn namespace(&self) -> &str {
        &self.contents().namespace
    }

    pub fn cluster(&self) -> &str {
        &self.contents().cluster
    }

    pub fn cluster_namespace(&self) -> &str {
        &self.contents().cluster_namespace
    }

    /// The [`fingerprint`] of each endpoint of the policy through which the server was allocated.
    pub fn endpoints(&self) -> &[u32] {
        &self.contents().endpoints
    }

    /// The id of the record that would replay this server.
    pub fn key(&self) -> Option<String> {
        let key = &self.contents().key;
        (!key.is_empty()).then(|| hex::encode(key))
    }
}

fn open(text: &str) -> Option<(Stamp, Box<Contents>)> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).ok()?;
    let (message, check) = bytes.split_last_chunk()?;
    let (stamp, expected) = seal(message);
    let contents = Contents::decode(message).ok()?;
    (*check == expected).then(|| (stamp, Box::new(contents)))
}

fn seal(message: &[u8]) -> (Stamp, [u8; CHECK_BYTES]) {
    let hash = digest(&SHA256, message);
    let (stamp, rest) = hash.as_ref().split_first_chunk().expect("32 bytes");
    (Stamp::from(*stamp), *rest.first_chunk().expect("32 bytes"))
}

/// A short hash of an endpoint. It recognises the address among the policies', and does not reveal
/// one to dial.
pub fn fingerprint(endpoint: &str) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(endpoint.as_bytes());
    crc.sum()
}

impl PartialEq for Handle {
    fn eq(&self, other: &Self) -> bool {
        self.stamp() == other.stamp()
    }
}

/// The output leaves out the secret.
impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({})", self.stamp())
    }
}

impl From<Garbled> for Failure {
    fn from(garbled: Garbled) -> Self {
        Self::BadRequest(garbled.to_string())
    }
}

impl Serialize for Handle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl TryFrom<String> for Handle {
    type Error = Garbled;

    fn try_from(text: String) -> Result<Self, Garbled> {
        Self::parse(text.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn handle() -> Handle {
        Handle::new(Origin {
            namespace: "shooter",
            cluster: "eu 1/é",
            cluster_namespace: "games",
            endpoints: &["a.example.com:443".into(), "b.example.com:443".into()],
            key: Some(&"0f".repeat(32)),
            now: stamp::time_of(1_800_000_000_123).unwrap(),
        })
    }

    #[test]
    fn a_handle_is_url_safe_unique_and_read_back_whole() {
        let (one, other) = (handle(), handle());
        assert_ne!(one.stamp(), other.stamp());
        let is_safe = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        assert!(one.as_str().chars().all(is_safe));
        let read = Handle::parse(one.as_str().as_bytes()).unwrap();
        let names = (read.namespace(), read.cluster(), read.cluster_namespace());
        assert_eq!(names, ("shooter", "eu 1/é", "games"));
        assert_eq!(read.endpoints()[1], fingerprint("b.example.com:443"));
        assert_eq!(
            read.dated_stamp().sent_at,
            stamp::time_of(1_800_000_000_123)
        );
        assert_eq!((read.key(), read), (Some("0f".repeat(32)), one));
    }

    #[test]
    fn a_handle_of_the_first_release_keeps_its_meaning() {
        let handle = Handle::parse(
            b"ChAAAQIDBAUGBwgJCgsMDQ4PEgdzaG9vdGVyGgRldS0xIgVnYW1lcyoEDait8jICq83oV9n7",
        )
        .unwrap();
        assert_eq!(
            handle.stamp().to_string(),
            "97c392a6d76a5557632c59e94927f351"
        );
        let names = (
            handle.namespace(),
            handle.cluster(),
            handle.cluster_namespace(),
        );
        assert_eq!(names, ("shooter", "eu-1", "games"));
        assert_eq!(handle.endpoints(), [fingerprint("eu-1.example.com:443")]);
        assert_eq!(handle.key().unwrap(), "abcd");
        assert_eq!(handle.dated_stamp().sent_at, None);
    }

    #[test]
    fn a_changed_handle_is_refused_and_a_resealed_one_has_another_stamp() {
        let (handle, mut random) = (handle(), fastrand::Rng::with_seed(1));
        let text = handle.as_str().as_bytes();
        for at in 0..text.len() {
            let mut changed = text.to_vec();
            while changed == text {
                changed[at] = random.alphanumeric() as u8;
            }
            assert_eq!(Handle::parse(&changed), Err(Garbled));
            assert_eq!(Handle::parse(&text[..at]), Err(Garbled));
        }
        let message = handle.contents().encode_to_vec();
        let forged = (0..message.len()).filter_map(|at| {
            let mut changed = message.clone();
            changed[at] ^= 1;
            changed.extend(seal(&changed).1);
            Handle::parse(BASE64_URL_SAFE_NO_PAD.encode(changed).as_bytes()).ok()
        });
        let stamps: Vec<_> = forged.map(|forged| forged.stamp()).collect();
        assert!(stamps.len() > 50 && !stamps.contains(&handle.stamp()));
    }
}
