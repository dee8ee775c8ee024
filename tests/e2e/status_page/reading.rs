//! What a reader points at or selects stays put, and every figure can be read.

use super::{
    capacity::{Autoscaler, scaling_gateway},
    *,
};
use crate::scaling::scaled;

/// Waits until the page has refreshed twice, so that one refresh began after this call.
async fn refreshed(page: &mut Browser) {
    page.evaluate("performance.clearResourceTimings()").await;
    page.wait_until("performance.getEntriesByType('resource').length >= 2")
        .await;
}

/// Moves the pointer onto an element, and returns an expression for the id of the row under it.
async fn point_at(page: &mut Browser, selector: &str) -> String {
    let middle = format!(
        "{{ const it = document.querySelector({}); it.scrollIntoView({{block: 'nearest'}});
        const box = it.getBoundingClientRect(); [box.x + 20, box.y + 8] }}",
        json!(selector)
    );
    let at = page.evaluate(&middle).await;
    let event = json!({"type": "mouseMoved", "x": at[0], "y": at[1]});
    page.send("Input.dispatchMouseEvent", event).await;
    format!(
        "document.elementFromPoint({}, {}).closest('tr').id",
        at[0], at[1]
    )
}

#[needs(chromium)]
#[tokio::test]
async fn a_refresh_does_not_move_the_row_under_the_pointer() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 0));
    let gateway = Gateway::start(&[eu.policy(), us.policy().priority(2)]).await;
    let fail_in = async |namespace: &str| gateway.call().field("namespace", namespace).grpc().await;
    fail_in("first").await;
    let mut page = open(&gateway).await;
    let under_pointer = point_at(&mut page, "tr.cluster").await;
    let row = page.evaluate(&under_pointer).await;
    assert!(row.as_str().unwrap().contains("eu"), "{row}");

    // A cluster in trouble would come first, and a banner pushes the whole table down.
    us.refuse();
    write(gateway.path("policies/edit.yaml"), "spec: [");
    page.wait_for_text("tr.cluster.bad", "down").await;
    page.wait_for_text(".banner", "edit.yaml").await;
    assert_eq!(page.evaluate(&under_pointer).await, row);
    // Once the pointer has rested, the banner comes into view.
    let is_in_view = "document.querySelector('.banner').getBoundingClientRect().top > 0";
    page.evaluate("pointerMovedAt = -Infinity").await;
    page.wait_until(&format!("!main.style.translate && {is_in_view}"))
        .await;
    let under_pointer = point_at(&mut page, "tr.cluster.good").await;
    std::fs::remove_file(gateway.path("policies/edit.yaml")).unwrap();
    page.wait_until("!document.querySelector('.banner')").await;
    assert_eq!(page.evaluate(&under_pointer).await, row);

    let under_pointer = point_at(&mut page, "tr.call").await;
    let row = page.evaluate(&under_pointer).await;
    fail_in("second").await;
    page.wait_for_text("#recent", "second").await;
    assert_eq!(page.evaluate(&under_pointer).await, row);
    // The table that the pointer has left is in its order again.
    assert!(page.texts("tr.cluster").await[0].starts_with("us"));
    assert_eq!(page.console, [""; 0]);
    page.close().await;
}

#[needs(chromium, curl)]
#[tokio::test]
async fn a_selected_fleet_outlasts_the_sentence_above_it_and_its_pill_fits_its_cell() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 5));
    let gateway = scaling_gateway(&[scaled(&eu), scaled(&us)]).await;
    let _fleets =
        ["eu", "us"].map(|it| Autoscaler::start(&gateway, it, "max=5&buffer=5", [0, 5, 0]));
    us.refuse();
    let mut page = open(&gateway).await;
    page.wait_for_text("#fleets .note", "Unreachable").await;
    page.wait_for_text("tr.fleet.good", "with spare servers")
        .await;
    for width in [390, 800] {
        page.set_width(width).await;
        let overflowing = "[...document.querySelectorAll('.cards td')]
            .filter(cell => cell.scrollWidth > cell.clientWidth).map(cell => cell.outerHTML)";
        assert_eq!(page.evaluate(overflowing).await, json!([]), "{width}");
    }
    page.evaluate("getSelection().selectAllChildren(document.querySelector('tr.fleet.good b'))")
        .await;
    us.heal();
    page.wait_until("!document.querySelector('#fleets .note')")
        .await;
    assert_eq!(page.evaluate("getSelection().toString()").await, "arena");
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn a_selection_in_a_headline_survives_until_its_colour_changes() {
    let eu = Cluster::start("eu", 20);
    let gateway = Gateway::start(&[eu.policy()]).await;
    gateway.call().burst(10).await;
    let mut page = open(&gateway).await;
    page.wait_for_text(".answer.good", "10 calls").await;
    let selected = "getSelection().toString()";
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.answer p'))")
        .await;
    let before = page.evaluate(selected).await;
    assert!(before.as_str().unwrap().contains("10 calls"), "{before}");

    gateway.call().burst(10).await;
    refreshed(&mut page).await;
    assert_eq!(page.evaluate(selected).await, before);
    gateway.call().burst(10).await;
    page.wait_until("document.querySelector('.answer').matches('.bad')")
        .await;
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn calls_that_waited_share_a_row_below_the_failures() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let only = gateway.call().grpc().await;
    gateway.call().header("x-request-id", "lost").grpc().await;
    for _ in 0..3 {
        let asked = eu.requests().len();
        let call = tokio::spawn(gateway.call().header("allocgate-wait", "20s").grpc());
        eventually("a poll", async || eu.requests().len() > asked + 1).await;
        eu.return_to_ready(only.server());
        assert_eq!(call.await.unwrap().cluster(), "eu");
    }
    let mut page = open(&gateway).await;
    let rows = page.texts("tr.call").await;
    assert!(rows.len() == 2 && rows[0].contains("lost"), "{rows:?}");
    assert!(rows[1].contains("3 calls waited for eu"), "{rows:?}");
    page.close().await;
}

/// The text whose contrast with what is behind it is under WCAG's 4.5 to 1.
const FAINT_TEXT: &str = r#"{
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    const luminance = (colours) => {
        for (pen.fillStyle of colours) pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((v) => v / 255)
            .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (it) => (it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : []);
    const hasText = (it) => [...it.childNodes].some((node) => node.data?.trim());
    [...document.querySelectorAll("main *:not(svg *)")].filter(hasText).filter((it) => {
        const ratio = luminance([getComputedStyle(it).color]) / luminance(behind(it));
        return Math.max(ratio, 1 / ratio) < 4.5;
    }).map((it) => it.outerHTML)
}"#;

#[needs(chromium, curl, redis)]
#[tokio::test]
async fn all_text_has_contrast_and_on_a_phone_each_figure_has_its_label() {
    let [eu, us, asia] = ["eu", "us", "asia"].map(|name| Cluster::start(name, 1));
    let redis = Redis::start().await;
    let policies = [
        us.policy(),
        eu.policy().priority(2),
        asia.policy().annotation("drain", "true"),
    ];
    let queues = "queues: [{name: all, headers: {allocgate-regions: 'eu,us'}}]";
    let gateway = Gateway::with(&policies)
        .flag(redis.flag())
        .file("queues.yaml", queues)
        .flag("--queues-file=queues.yaml")
        .start()
        .await;
    us.refuse();
    gateway.call().burst(2).await;
    gateway.call().field("namespace", "none").grpc().await;
    write(gateway.path("policies/edit.yaml"), "spec: [");
    let mut page = open(&gateway).await;
    page.wait_for_text(".banner", "edit.yaml").await;
    page.wait_for_text("tr.cluster.bad", "down").await;
    // Each colour is tried on each kind of row, whichever this gateway happens to have.
    page.evaluate(
        "for (const tone of ['good', 'warn', 'bad', 'idle']) {
            const row = document.querySelector('tr.cluster');
            row.after(Object.assign(row.cloneNode(true), {className: `cluster trouble ${tone}`}));
        }
        window.fetch = () => new Promise(() => {})",
    )
    .await;
    for scheme in ["light", "dark"] {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        page.send("Emulation.setEmulatedMedia", features).await;
        assert_eq!(page.evaluate(FAINT_TEXT).await, json!([]), "{scheme}");
    }

    page.set_width(390).await;
    // The first two cells of a row are its name and its state, which need no label.
    let unlabelled = r#"[...document.querySelectorAll(".cards td:nth-child(n+3)")].filter((cell) => {
        const heading = cell.closest("table").rows[0].cells[cell.cellIndex].textContent;
        return getComputedStyle(cell, "::before").content != JSON.stringify(heading);
    }).map((cell) => cell.outerHTML)"#;
    assert_eq!(page.evaluate(unlabelled).await, json!([]));
    page.close().await;
}
