//! One public key of a JWKS, as issuers really publish it.
//!
//! RFC 7518 allows each number one spelling, but many issuers use another: Java adds a zero byte
//! for the sign, older Keycloak drops a coordinate's leading zeros, and some use padded or
//! standard base64. The value is never in doubt, so all of these are read. A key is checked here,
//! so that a broken one is reported as such and not later as a wrong signature.

use std::ops::RangeInclusive;

use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED, ECDSA_P384_SHA384_FIXED, ParsedPublicKey, RSA_PKCS1_2048_8192_SHA256,
    RsaPublicKeyComponents, VerificationAlgorithm,
};
use base64::{
    Engine, alphabet,
    engine::{GeneralPurpose, general_purpose::NO_PAD},
};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey};
use serde_json::Value;
use x509_parser::{oid_registry::OID_SIG_ED25519, public_key::PublicKey};

use crate::policy::quote;

const RSA_BITS: RangeInclusive<usize> = 2048..=8192;
const ED25519_BYTES: usize = 32;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::URL_SAFE,
    NO_PAD.with_decode_allow_trailing_bits(true),
);

struct Curve {
    name: &'static str,
    coordinate_bytes: usize,
    algorithm: Algorithm,
    verifier: &'static dyn VerificationAlgorithm,
}

static CURVES: [Curve; 2] = [
    Curve {
        name: "P-256",
        coordinate_bytes: 32,
        algorithm: Algorithm::ES256,
        verifier: &ECDSA_P256_SHA256_FIXED,
    },
    Curve {
        name: "P-384",
        coordinate_bytes: 48,
        algorithm: Algorithm::ES384,
        verifier: &ECDSA_P384_SHA384_FIXED,
    },
];

pub struct Jwk {
    pub algorithms: Vec<Algorithm>,
    pub public: DecodingKey,
}

/// The key's `kid`.
pub fn id(json: &Value) -> Option<String> {
    match &json["kid"] {
        Value::Number(number) => Some(number.to_string()),
        _ => text(json, "kid").map(str::to_owned),
    }
}

impl Jwk {
    /// The error says why the key cannot check a token's signature.
    pub fn read(json: &Value) -> Result<Self, String> {
        if !json.is_object() {
            return Err("it is not a JSON object".into());
        }
        check_use(json)?;
        let mut key = match json["x5c"][0].as_str() {
            Some(certificate) if text(json, "n").or(text(json, "x")).is_none() => {
                Self::from_certificate(certificate)?
            }
            _ => Self::from_numbers(json)?,
        };
        if let Some(stated) = text(json, "alg") {
            key.algorithms.retain(|algorithm| {
                // RFC 9864 renames EdDSA after its curve.
                stated.eq_ignore_ascii_case(&format!("{algorithm:?}"))
                    || (*algorithm, stated) == (Algorithm::EdDSA, "Ed25519")
            });
            if key.algorithms.is_empty() {
                return Err(format!(
                    "its alg {} is not a signature algorithm for such a key",
                    quote(stated)
                ));
            }
        }
        Ok(key)
    }

    fn from_numbers(json: &Value) -> Result<Self, String> {
        let member = |name| text(json, name).ok_or_else(|| format!("it has no {name}"));
        let bytes = |name| decode(member(name)?).ok_or_else(|| format!("its {name} is not base64"));
        let kind = member("kty")?;
        match &*kind.to_ascii_uppercase() {
            "RSA" => Self::rsa(&bytes("n")?, &bytes("e")?),
            "EC" | "OKP" => {
                let name = member("crv")?;
                if name.eq_ignore_ascii_case("Ed25519") {
                    return Self::ed25519(&bytes("x")?);
                }
                let is_named = |curve: &&Curve| curve.name.eq_ignore_ascii_case(name);
                let curve = CURVES.iter().find(is_named).ok_or_else(|| {
                    format!("its crv {} is not P-256, P-384 or Ed25519", quote(name))
                })?;
                // SEC 1's uncompressed form: a 4, and then both coordinates at their full length.
                let mut point = vec![4];
                for coordinate in [bytes("x")?, bytes("y")?] {
                    let digits = without_leading_zeros(&coordinate);
                    let zeros = curve.coordinate_bytes.saturating_sub(digits.len());
                    point.extend(std::iter::repeat_n(&0, zeros).chain(digits));
                }
                Self::ecdsa(curve, &point)
            }
            _ => Err(format!("its kty {} is not RSA, EC or OKP", quote(kind))),
        }
    }

    /// The certificate only carries the key. It is trusted because the issuer publishes it, so
    /// its dates and its signer play no part.
    fn from_certificate(base64: &str) -> Result<Self, String> {
        let unreadable = || "its x5c holds no certificate in base64".to_owned();
        let der = decode(base64).ok_or_else(unreadable)?;
        let (_, certificate) =
            x509_parser::parse_x509_certificate(&der).map_err(|_| unreadable())?;
        let info = certificate.public_key();
        let bytes = &*info.subject_public_key.data;
        let fits = |curve: &&Curve| bytes.len() == 1 + 2 * curve.coordinate_bytes;
        match (info.parsed(), CURVES.iter().find(fits)) {
            (Ok(PublicKey::RSA(key)), _) => Self::rsa(key.modulus, key.exponent),
            (Ok(PublicKey::EC(_)), Some(curve)) => Self::ecdsa(curve, bytes),
            _ if info.algorithm.algorithm == OID_SIG_ED25519 => Self::ed25519(bytes),
            _ => Err("the key in its x5c is not RSA, P-256, P-384 or Ed25519".into()),
        }
    }

    fn rsa(modulus: &[u8], exponent: &[u8]) -> Result<Self, String> {
        let [n, e] = [modulus, exponent].map(without_leading_zeros);
        let bits = 8 * n.len() - n.first().map_or(0, |byte| byte.leading_zeros() as usize);
        if !RSA_BITS.contains(&bits) {
            let (least, most) = RSA_BITS.into_inner();
            return Err(format!(
                "it is an RSA key of {bits} bits, and must have {least} to {most}"
            ));
        }
        RsaPublicKeyComponents { n, e }
            .to_parsed_public_key(&RSA_PKCS1_2048_8192_SHA256)
            .map_err(|_| "its n and e are not an RSA key")?;
        Ok(Self {
            algorithms: AlgorithmFamily::Rsa.algorithms().to_vec(),
            public: DecodingKey::from_rsa_raw_components(n, e),
        })
    }

    fn ecdsa(curve: &Curve, point: &[u8]) -> Result<Self, String> {
        ParsedPublicKey::new(curve.verifier, point)
            .map_err(|_| format!("it is not a point on {}", curve.name))?;
        Ok(Self {
            algorithms: vec![curve.algorithm],
            public: DecodingKey::from_ec_der(point),
        })
    }

    fn ed25519(key: &[u8]) -> Result<Self, String> {
        if key.len() != ED25519_BYTES {
            return Err(format!("its x is not {ED25519_BYTES} bytes long"));
        }
        Ok(Self {
            algorithms: vec![Algorithm::EdDSA],
            public: DecodingKey::from_ed_der(key),
        })
    }
}

fn check_use(json: &Value) -> Result<(), String> {
    if let Some(usage) = text(json, "use").filter(|usage| !usage.eq_ignore_ascii_case("sig")) {
        return Err(format!("its use is {}, not \"sig\"", quote(usage)));
    }
    // A public key that was copied from its private half says "sign".
    let signs = |operation: &Value| operation == "verify" || operation == "sign";
    match json["key_ops"].as_array() {
        Some(operations) if !operations.is_empty() && !operations.iter().any(signs) => {
            Err("its key_ops do not include \"verify\"".into())
        }
        _ => Ok(()),
    }
}

/// Some issuers write null or "" for each member that does not apply to the key.
fn text<'j>(json: &'j Value, name: &str) -> Option<&'j str> {
    json[name].as_str().filter(|text| !text.is_empty())
}

/// Takes either alphabet, with or without padding and line breaks.
fn decode(base64: &str) -> Option<Vec<u8>> {
    let digits: String = base64.split_ascii_whitespace().collect();
    let digits = digits.replace('+', "-").replace('/', "_");
    BASE64.decode(digits.trim_end_matches('=')).ok()
}

fn without_leading_zeros(number: &[u8]) -> &[u8] {
    &number[number.iter().take_while(|byte| **byte == 0).count()..]
}
