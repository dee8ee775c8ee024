//! Keys as issuers publish them, which is not always as the RFCs say.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE, URL_SAFE_NO_PAD},
};

use super::{issuer::base64, *};

fn number(key: &Key, name: &str) -> Vec<u8> {
    let text = key.jwk[name].as_str().unwrap();
    URL_SAFE_NO_PAD.decode(text).unwrap()
}

/// The key's JWK with each of its numbers spelt by `spell`.
fn respelt(key: &Key, spell: impl Fn(&[u8]) -> String) -> Value {
    let names = ["n", "e", "x", "y"].into_iter();
    let present = names.filter(|name| key.jwk.get(name).is_some());
    present.fold(key.jwk.clone(), |jwk, name| {
        with(jwk, name, spell(&number(key, name)).into())
    })
}

fn merged(key: &Key, members: Value) -> Value {
    let mut jwk = key.jwk.clone();
    let all = jwk.as_object_mut().unwrap();
    all.extend(members.as_object().unwrap().clone());
    jwk
}

#[tokio::test]
async fn every_spelling_of_a_key_checks_its_tokens() {
    let [rsa, ed] = ["RS256", "EdDSA"].map(|algorithm| Key::new("a", algorithm));
    let mut new_keys = std::iter::repeat_with(|| Key::new("a", "ES256"));
    let ec = new_keys.find(|key| number(key, "x")[0] == 0).unwrap();
    let with_sign_byte = |bytes: &[u8]| base64([&[0], bytes].concat());
    let mut spellings = vec![
        (&rsa, respelt(&rsa, with_sign_byte)),
        (&ec, respelt(&ec, with_sign_byte)),
        (
            &ec,
            merged(&ec, json!({"x": base64(&number(&ec, "x")[1..])})),
        ),
        (&ed, merged(&ed, json!({"alg": "Ed25519"}))),
        (
            &rsa,
            merged(&rsa, json!({"kty": "rsa", "alg": "rs256", "use": "SIG"})),
        ),
        (&rsa, merged(&rsa, json!({"x5c": ["not read"], "x5t": 1}))),
    ];
    for key in [&rsa, &ec, &ed] {
        let blanks = json!({"alg": "", "use": null, "key_ops": [], "x5c": [], "d": null});
        let in_lines = |bytes: &[u8]| STANDARD.encode(bytes).replace('A', "A\r\n");
        let all = [
            respelt(key, |bytes| URL_SAFE.encode(bytes)),
            respelt(key, in_lines),
            merged(key, blanks),
            merged(key, json!({"key_ops": ["sign"]})),
            merged(key, json!({"key_ops": ["verify", "encrypt"]})),
            json!({"kty": key.jwk["kty"], "x5c": [STANDARD.encode(key.certificate())]}),
        ];
        spellings.extend(all.map(|jwk| (key, jwk)));
    }
    let mut jwks = Vec::from_iter(spellings.iter().map(|(_, jwk)| jwk.clone()));
    for (id, jwk) in jwks.iter_mut().enumerate() {
        jwk["kid"] = id.to_string().into();
    }
    jwks[0]["kid"] = 0.into();
    let eu = Cluster::start("eu", spellings.len());
    let gateway = with_key_file(&eu, &[]).file("auth/keys.json", json!({"keys": jwks}).to_string());
    let gateway = gateway.start().await;
    for (id, (key, jwk)) in spellings.iter().enumerate() {
        let header = with(key.header.clone(), "kid", id.to_string().into());
        let token = key.sign_with(&header, &claims(ISSUER));
        let reply = bearing(&gateway, &token).grpc().await;
        assert!(reply.is_allocated(), "{jwk}: {reply:?}");
    }
}

#[tokio::test]
async fn a_key_is_found_when_its_kid_is_shared_or_missing() {
    let eu = Cluster::start("eu", 20);
    let twins = [(); 6].map(|()| Key::new("a", "ES256"));
    let mut bare = Key::new("b", "RS256");
    bare.jwk = json!({"kty": "RSA", "n": bare.jwk["n"], "e": bare.jwk["e"]});
    bare.header["alg"] = "RS512".into();
    let keys = Vec::from_iter(twins.iter().chain([&bare]));
    let gateway = with_key_file(&eu, &keys).start().await;
    for key in keys {
        for header in [key.header.clone(), json!({"alg": key.header["alg"]})] {
            let token = key.sign_with(&header, &claims(ISSUER));
            bearing(&gateway, &token).grpc().await.server();
        }
    }
    reload(&gateway, "keys.json", jwks(&[&twins[0]; 17])).await;
    let token = twins[1].sign(&claims(ISSUER));
    assert_unproven(bearing(&gateway, &token), "too many to try").await;
}

#[tokio::test]
async fn each_unusable_key_is_reported_with_its_reason_and_the_good_one_works() {
    let (rsa, ec) = (Key::new("good", "RS256"), Key::new("bad", "ES256"));
    let bad_rsa = |members| with(merged(&rsa, members), "kid", "bad".into());
    let unusable = [
        (bad_rsa(json!({"n": base64([0xff; 128])})), "of 1024 bits"),
        (bad_rsa(json!({"n": "?"})), "its n is not base64"),
        (bad_rsa(json!({"e": "Ag"})), "are not an RSA key"),
        (bad_rsa(json!({"e": null})), "it has no e"),
        (bad_rsa(json!({"use": "enc"})), "its use is"),
        (bad_rsa(json!({"alg": "RSA-OAEP"})), "its alg"),
        (bad_rsa(json!({"key_ops": ["wrapKey"]})), "its key_ops"),
        (merged(&ec, json!({"y": ec.jwk["x"]})), "not a point"),
        (merged(&ec, json!({"crv": "P-521"})), "its crv"),
        (
            json!({"kid": "<blink>", "kty": "oct", "k": "c2VjcmV0"}),
            "its kty",
        ),
        (json!({"kid": "bad", "x5c": ["AAAA"]}), "its x5c holds no"),
        (json!(7), "key number 12 is skipped"),
    ];
    let all = unusable.iter().map(|(jwk, _)| jwk).chain([&rsa.jwk]);
    let document = json!({"keys": Vec::from_iter(all)}).to_string();
    let (eu, provider) = (Cluster::start("eu", 2), Provider::start(&[]).await);
    provider.served().keys = document.clone();
    for (builder, issuer) in [
        (
            with_key_file(&eu, &[]).file("auth/keys.json", document),
            ISSUER,
        ),
        (trusting(&eu, &provider, json!({})), &provider.url),
    ] {
        let gateway = builder.start().await;
        until_up(&gateway, true).await;
        let [good, bad] = [&rsa, &ec].map(|key| bearing(&gateway, &key.sign(&claims(issuer))));
        good.grpc().await.server();
        assert_unproven(bad, "not that of a usable key").await;
        let header = with(ec.header.clone(), "alg", "ES512".into());
        let unsupported = bearing(&gateway, &ec.sign_with(&header, &claims(issuer)));
        assert_unproven(unsupported, "not one that the gateway supports").await;

        let mut check = allocgate(["check", "--probe", "--clients-file"]);
        check.arg(gateway.path("auth/clients.yaml"));
        let (checked, page) = (finish(check).await, gateway.get("/").await.1);
        assert!(checked.code == Some(0) && !page.contains("<blink>"));
        for (_, reason) in &unusable {
            gateway.wait_for_log(reason).await;
            let is_told = checked.stderr.contains(reason) && page.contains(reason);
            assert!(is_told, "{reason}");
        }
        let skipped = gateway.metric("allocgate_issuer_keys_skipped", "issuer=cloud");
        assert_eq!(skipped.await, unusable.len() as f64);
    }
}

/// The claims are those of a Cognito access token from the client credentials grant.
#[tokio::test]
async fn the_audience_can_be_in_another_claim() {
    let (eu, key) = (Cluster::start("eu", 1), Key::new("a", "RS256"));
    let source = json!({"jwksFile": "keys.json", "audienceClaim": "client_id"});
    let gateway = setup(&eu, &with_issuer(ISSUER, source)).file("auth/keys.json", jwks(&[&key]));
    let gateway = gateway.start().await;
    let machine = |client: &str| {
        let claims = with(claims(ISSUER), "aud", Value::Null);
        let claims = with(claims, "token_use", "access".into());
        key.sign(&with(claims, "client_id", client.into()))
    };
    let reply = bearing(&gateway, &machine("allocgate")).grpc().await;
    assert_eq!(reply.cluster(), "eu");
    for token in [machine("other"), key.sign(&claims(ISSUER))] {
        assert_unproven(bearing(&gateway, &token), "client_id names none").await;
    }
}
