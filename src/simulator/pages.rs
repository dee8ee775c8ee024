//! A plain HTTP port for looking into simulated clusters and, in the demo, steering them.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

pub enum Page {
    Json(serde_json::Value),
    Text(String),
    /// Says what there is.
    NotFound(&'static str),
}

/// Answers each method and path with `route`, until the future is dropped.
pub async fn serve_pages(
    listener: TcpListener,
    route: impl Fn(&Method, &str) -> Page + Send + Sync + 'static,
) -> Infallible {
    let route = Arc::new(route);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely: do not spin.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let route = route.clone();
        let service = service_fn(move |request| {
            let page = route(request.method(), request.uri().path());
            async { Ok::<_, Infallible>(page.into_response()) }
        });
        tokio::spawn(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(stream), service),
        );
    }
}

impl Page {
    fn into_response(self) -> http::Response<Full<Bytes>> {
        const TEXT: &str = "text/plain; charset=utf-8";
        let (status, content_type, body) = match self {
            Self::Json(json) => (StatusCode::OK, "application/json", format!("{json:#}")),
            Self::Text(text) => (StatusCode::OK, TEXT, text),
            Self::NotFound(hint) => (StatusCode::NOT_FOUND, TEXT, hint.into()),
        };
        let mut response = http::Response::new(Full::from(body + "\n"));
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response
    }
}
