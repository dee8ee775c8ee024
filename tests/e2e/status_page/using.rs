//! The page under a keyboard, a mouse and a small screen.

use super::*;

async fn press(page: &mut Browser, key: &str, text: &str) {
    for kind in ["keyDown", "keyUp"] {
        let event = json!({"type": kind, "key": key, "code": key, "text": text});
        page.send("Input.dispatchKeyEvent", event).await;
    }
}

#[needs(chromium)]
#[tokio::test]
async fn any_recent_call_is_found_by_its_request_id() {
    const ID: &str = "match 42/a+b&<c>";
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let with_id = |id: &str| gateway.call().header("x-request-id", id);
    let served = with_id("served").grpc().await;
    with_id(ID).grpc().await;
    gateway.call().burst(300).await;

    let found = async |query: &str| {
        let (_, json) = gateway.get(&format!("/status?request={query}")).await;
        serde_json::from_str::<Value>(&json).unwrap()["recent_calls"].take()
    };
    assert_eq!(found("served").await[0]["server"], served.server());
    assert_eq!(found("serve").await, json!([]));

    let mut page = open(&gateway).await;
    page.evaluate("document.querySelector('#find input').focus()")
        .await;
    page.send("Input.insertText", json!({"text": format!(" {ID} ")}))
        .await;
    press(&mut page, "Enter", "\r").await;
    page.wait_until("document.getElementById('found') != null")
        .await;
    page.wait_for_text("#found tr.call", ID).await;
    page.wait_for_text("#found .attempts", "eu no server").await;
    let link = "document.querySelector('#found td a').search.slice('?request='.length)";
    let link = page.evaluate(link).await;
    assert_eq!(found(link.as_str().unwrap()).await[0]["request_id"], ID);
    assert_eq!(page.console, [""; 0]);
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn an_outage_shows_while_text_is_selected_and_focus_and_typing_survive() {
    let eu = Cluster::start("eu", 0);
    let gateway = Gateway::start(&[eu.policy()]).await;
    gateway.call().header("x-request-id", "first").grpc().await;
    let mut page = open(&gateway).await;
    page.evaluate(
        "document.querySelector('#find input').value = 'half typed';
        document.querySelector('nav a').focus();
        getSelection().selectAllChildren(document.querySelector('#recent td a'))",
    )
    .await;

    eu.refuse();
    gateway.call().header("x-request-id", "second").grpc().await;
    page.wait_for_text(".answer.bad", "eu is down").await;
    page.wait_for_text("tr.cluster.bad", "down").await;
    page.wait_for_text("#recent", "second").await;
    let kept = "[getSelection().toString(), document.activeElement.textContent,
        document.querySelector('#find input').value]";
    assert_eq!(
        page.evaluate(kept).await,
        json!(["first", "JSON", "half typed"])
    );

    page.evaluate("getSelection().removeAllRanges()").await;
    page.wait_until("!document.querySelector('[data-held]')")
        .await;
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn the_longest_names_fit_a_phone_and_a_laptop() {
    let long = "n".repeat(63);
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 5));
    let gateway = Gateway::start(&[
        eu.policy().namespace(&long),
        us.policy().namespace(&long).priority(2),
        us.policy().connection("clusterName", &*long),
    ])
    .await;
    eu.fail_next(1, Fault::status(7, "this gateway is not welcome here"));
    let call = gateway.call().field("namespace", &*long);
    assert_eq!(call.grpc().await.cluster(), "us");
    let mut page = open(&gateway).await;
    for width in [390, 800, 1280] {
        page.set_width(width).await;
        let outside = "[...document.querySelectorAll('main *:not(svg *)')]
            .filter(e => e.getBoundingClientRect().right > innerWidth).map(e => e.outerHTML)";
        assert_eq!(page.evaluate(outside).await, json!([]), "{width}");
        let attempts = "document.querySelector('.attempts').clientWidth";
        assert!(
            page.evaluate(attempts).await.as_u64() > Some(150),
            "{width}"
        );
    }
    page.close().await;
}
