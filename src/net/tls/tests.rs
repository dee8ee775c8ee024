use super::dev::{Authority, Issued};
use super::*;
use proptest::prelude::*;
use std::time::{Duration, SystemTime};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};

const HOUR: Duration = Duration::from_secs(3600);

fn identity(issued: &Issued) -> Identity {
    Identity::from_pem(issued.cert_pem.as_bytes(), issued.key_pem.as_bytes()).unwrap()
}

fn server(ca: &Authority, trusted: &[(&str, &str)]) -> ServerTls {
    let mut trust = Trust::default();
    for (file, pem) in trusted {
        trust.add_pem(file, pem.as_bytes()).unwrap();
    }
    let listener = identity(&ca.issue("server", &["localhost"]));
    ServerTls::new(&listener, Some(Arc::new(trust)))
}

fn client(ca: &Authority, issued: Option<&Issued>) -> ClientTls {
    ClientTls::new(issued.map(identity).as_ref(), &[ca.cert_pem().as_bytes()]).unwrap()
}

/// Makes one connection, and returns the caller that the server saw and the client's refusal.
async fn meet(
    server: &ServerTls,
    client: &ClientTls,
    name: &str,
) -> (Result<Peer, Refusal>, Option<Refusal>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let accept = async {
        let socket = listener.accept().await.unwrap().0;
        Ok(server.accept(socket).await?.1.unwrap())
    };
    let connect = async {
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await;
        match client.connect(socket.unwrap(), name).await {
            Ok(mut stream) => explain_io_error(&stream.read_u8().await.unwrap_err()),
            Err(refusal) => Some(refusal),
        }
    };
    tokio::join!(accept, connect)
}

#[tokio::test]
async fn a_caller_is_known_by_its_names_and_every_file_that_trusts_it() {
    let ca = Authority::new("ca");
    let caller = ca.issue("mm", &["mm.example", "spiffe://studio/mm"]);
    let (ca_pem, twin) = (ca.cert_pem(), Authority::new("ca").cert_pem());
    let files = [("a", &*twin), ("b", &*ca_pem), ("c", &*caller.cert_pem)];
    let (peer, refusal) = meet(
        &server(&ca, &files),
        &client(&ca, Some(&caller)),
        "localhost",
    )
    .await;
    let peer = peer.unwrap();
    assert_eq!(refusal, None);
    assert_eq!(peer.common_name.as_deref(), Some("mm"));
    assert_eq!(peer.dns_names, ["mm.example"]);
    assert_eq!(peer.uris, ["spiffe://studio/mm"]);
    assert_eq!(peer.trusted_by, ["b", "c"]);

    let rechecked = server(&ca, &files[..2]).recheck(&peer).unwrap();
    assert_eq!(rechecked.trusted_by, ["b"]);
    let removed = server(&ca, &files[..1]).recheck(&peer).unwrap_err();
    assert_eq!(removed.cause, RefusalCause::Untrusted);
}

#[tokio::test]
async fn a_renewal_keeps_the_identity_unless_the_certificate_is_nameless() {
    let ca = Authority::new("ca");
    let server = server(&ca, &[("ca", &ca.cert_pem())]);
    let known_as = async |name, sans: &[&str]| {
        let client = client(&ca, Some(&ca.issue(name, sans)));
        meet(&server, &client, "localhost")
            .await
            .0
            .unwrap()
            .identity
    };
    assert_eq!(
        known_as("mm", &["a", "b"]).await,
        known_as("mm", &["b", "a"]).await
    );
    assert_ne!(known_as("mm", &["a"]).await, known_as("mm", &["b"]).await);
    assert_ne!(known_as("mm", &[]).await, known_as("other", &[]).await);
    assert_ne!(known_as("", &[]).await, known_as("", &[]).await);
}

#[tokio::test]
async fn trust_ends_with_the_ca_when_the_leaf_outlives_it() {
    let ca = Authority::new("ca");
    let now = SystemTime::now();
    let caller = ca.issue_valid("mm", &[], now - HOUR..now + HOUR * 24 * 1000);
    let client = client(&ca, Some(&caller));
    let server = server(&ca, &[("ca", &ca.cert_pem())]);
    let peer = meet(&server, &client, "localhost").await.0.unwrap();
    assert_eq!(Some(peer.not_after), client.ca_not_after());

    let mut trust = Trust::default();
    trust.add_pem("ca", ca.cert_pem().as_bytes()).unwrap();
    let later = (peer.not_after + HOUR).duration_since(SystemTime::UNIX_EPOCH);
    let later = rustls::pki_types::UnixTime::since_unix_epoch(later.unwrap());
    let refusal = trust
        .verify(&peer.chain[0], &[], None, later)
        .err()
        .unwrap();
    assert!(refusal.message.contains("\"CN=ca\" expired"), "{refusal}");
}

#[tokio::test]
async fn both_sides_learn_why_a_caller_was_refused() {
    let ca = Authority::new("ca");
    let now = SystemTime::now();
    let expired = ca.issue_valid("mm", &[], now - HOUR * 2..now - HOUR);
    let early = ca.issue_valid("mm", &[], now + HOUR..now + HOUR * 2);
    let stranger = Authority::new("ca").issue("mm", &[]);
    let server = server(&ca, &[("ca", &ca.cert_pem()), ("pin", &expired.cert_pem)]);
    for (issued, cause, advice) in [
        (None, RefusalCause::NoCertificate, "secretName"),
        (Some(&expired), RefusalCause::Expired, "renew"),
        (Some(&early), RefusalCause::NotYetValid, "refused"),
        (Some(&stranger), RefusalCause::Untrusted, "client CAs"),
    ] {
        let (peer, refusal) = meet(&server, &client(&ca, issued), "localhost").await;
        assert_eq!(peer.unwrap_err().cause, cause);
        let refusal = refusal.unwrap();
        assert_eq!(refusal.cause, RefusalCause::RejectedByPeer);
        assert!(refusal.message.contains(advice), "{refusal}");
    }
}

#[tokio::test]
async fn a_wrong_name_lists_the_right_ones() {
    let ca = Authority::new("ca");
    let (_, refusal) = meet(&server(&ca, &[]), &client(&ca, None), "10.0.0.1").await;
    let refusal = refusal.unwrap();
    assert_eq!(refusal.cause, RefusalCause::WrongName);
    assert!(
        refusal.message.contains("is for \"localhost\""),
        "{refusal}"
    );
}

#[test]
fn a_pair_that_cannot_work_says_why() {
    let ca = Authority::new("ca");
    let (a, b) = (ca.issue("a", &[]), ca.issue("b", &[]));
    let error =
        |cert: &str, key: &str| Identity::from_pem(cert.as_bytes(), key.as_bytes()).unwrap_err();
    let file = "certificate file";
    assert_eq!(error(&a.cert_pem, &b.key_pem), TlsError::KeyMismatch);
    assert_eq!(
        error(&(ca.cert_pem() + &a.cert_pem), &a.key_pem),
        TlsError::LeafNotFirst
    );
    assert_eq!(error(" \n", &a.key_pem), TlsError::Empty(file));
    assert_eq!(
        error(&a.cert_pem[..200], &a.key_pem),
        TlsError::BrokenPem(file)
    );
    assert_eq!(error(&a.key_pem, &a.key_pem), TlsError::NoCertificate(file));
    assert_eq!(error(&a.cert_pem, &a.cert_pem), TlsError::NoKey);
}

#[test]
fn near_its_end_scales_with_the_lifetime() {
    let ca = Authority::new("ca");
    let now = SystemTime::now();
    let warns = |age, left| {
        !identity(&ca.issue_valid("a", &[], now - age..now + left))
            .warnings(now)
            .is_empty()
    };
    assert!(!warns(HOUR / 2, HOUR / 2));
    assert!(warns(HOUR, HOUR / 10));
    assert!(!warns(HOUR * 24 * 350, HOUR * 24 * 15));
    assert!(warns(HOUR * 24 * 350, HOUR * 24 * 13));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_bundle_means_the_same_however_it_is_saved(
        line_end in "\n|\r\n|\r| \n|\n\n",
        indent in " {0,4}|\t",
        between in "|\n|\n# [a-z ]{0,20}\n|\n\u{feff}",
        bom: bool,
        utf16: bool,
    ) {
        let (a, b) = (Authority::new("a").cert_pem(), Authority::new("b").cert_pem());
        let clean = ClientTls::new(None, &[b.as_bytes(), a.as_bytes()]).unwrap();
        let text = format!("{}{between}{b}", a.trim_end()).replace('\n', &format!("{line_end}{indent}"));
        let text = if bom || utf16 { format!("\u{feff}{text}") } else { text };
        let bytes = match utf16 {
            true => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            false => text.into_bytes(),
        };
        prop_assert_eq!(ClientTls::new(None, &[&bytes]).unwrap().fingerprint(), clean.fingerprint());
    }

    #[test]
    fn a_damaged_copy_of_a_listed_certificate_is_never_trusted(at: prop::sample::Index, flip in 1..=255u8) {
        let pem = Authority::new("ca").issue("mm", &["mm.example"]).cert_pem;
        let mut trust = Trust::default();
        trust.add_pem("pin", pem.as_bytes()).unwrap();
        let mut der = pem::certificates(pem.as_bytes(), "").unwrap()[0].to_vec();
        let now = rustls::pki_types::UnixTime::now();
        prop_assert!(trust.verify(&der.clone().into(), &[], None, now).is_ok());
        *at.get_mut(&mut der) ^= flip;
        prop_assert!(trust.verify(&der.into(), &[], None, now).is_err());
    }
}
