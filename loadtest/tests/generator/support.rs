//! A scripted server on hyper, and a way to run the generator against it.

use std::{
    convert::Infallible,
    net::SocketAddr,
    process::{Output, Stdio},
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, request};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::{net::TcpListener, process::Command};

pub const PROTOCOLS: [&str; 3] = ["grpc", "rest", "rest-http1"];
pub const CALL_LABEL: &str = "loadtest.allocgate.dev/call";
pub const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub enum Answer {
    Server {
        name: &'static str,
        address: &'static str,
        cluster: &'static str,
        labels: Vec<(&'static str, String)>,
    },
    Status {
        grpc: u32,
        http: u16,
    },
    Garbage,
    After(Duration, Box<Answer>),
}

pub fn server_in(cluster: &'static str, call_id: &str) -> Answer {
    Answer::Server {
        name: "gs-1",
        address: "192.0.2.1",
        cluster,
        labels: vec![(CALL_LABEL, call_id.into())],
    }
}

pub struct Scripted {
    pub url: String,
    pub protocol: &'static str,
    pub requests: Arc<Mutex<Vec<(request::Parts, Bytes)>>>,
}

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

impl Scripted {
    /// The script gets each call's number, from 0, and its id.
    pub async fn start(protocol: &'static str, script: fn(usize, &str) -> Answer) -> Self {
        Self::start_with_age(protocol, PATIENCE, script).await
    }

    /// An HTTP/2 connection gets a graceful GOAWAY at this age.
    pub async fn start_with_age(
        protocol: &'static str,
        age: Duration,
        script: fn(usize, &str) -> Answer,
    ) -> Self {
        let (listener, address) = listen().await;
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = requests.clone();
        let service = service_fn(move |request: http::Request<Incoming>| {
            let seen = seen.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await?.to_bytes();
                let mut answer = {
                    let mut seen = seen.lock().unwrap();
                    seen.push((head, body.clone()));
                    script(seen.len() - 1, &call_id(&body))
                };
                if let Answer::After(delay, later) = answer {
                    tokio::time::sleep(delay).await;
                    answer = *later;
                }
                let frames =
                    |frames: Vec<_>| stream::iter(frames.into_iter().map(Ok::<_, Infallible>));
                let response = encode(protocol == "grpc", answer);
                Ok::<_, hyper::Error>(response.map(|body| StreamBody::new(frames(body))))
            }
        });
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let (io, service) = (TokioIo::new(socket), service.clone());
                if protocol == "rest-http1" {
                    tokio::spawn(http1::Builder::new().serve_connection(io, service));
                    continue;
                }
                let builder = http2::Builder::new(TokioExecutor::new());
                let mut connection = Box::pin(builder.serve_connection(io, service));
                tokio::spawn(async move {
                    if tokio::time::timeout(age, &mut connection).await.is_err() {
                        connection.as_mut().graceful_shutdown();
                        let _ = connection.await;
                    }
                });
            }
        });
        Self {
            url: format!("http://{address}"),
            protocol,
            requests,
        }
    }

    pub fn received(&self) -> usize {
        self.requests.lock().unwrap().len()
    }

    pub async fn run(&self, flags: &str) -> Run {
        run(&format!(
            "{} --protocol {} {flags}",
            self.url, self.protocol
        ))
        .await
    }
}

/// In protobuf and in JSON alike, the id is the first hex text after its label.
pub fn call_id(body: &[u8]) -> String {
    let text = String::from_utf8_lossy(body);
    let (_, rest) = text.split_once(CALL_LABEL).unwrap();
    let rest = rest.trim_start_matches(|c: char| !c.is_ascii_hexdigit());
    rest[..21].into()
}

/// A short, length-delimited protobuf field.
pub fn field(number: u8, content: &[u8]) -> Vec<u8> {
    assert!(content.len() < 128);
    [&[number << 3 | 2, content.len() as u8], content].concat()
}

pub fn label(key: &str, value: &str) -> Vec<u8> {
    field(
        1,
        &[field(1, key.as_bytes()), field(2, value.as_bytes())].concat(),
    )
}

pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat()
}

fn encode(grpc: bool, answer: Answer) -> http::Response<Vec<Frame<Bytes>>> {
    let mut head = http::Response::builder();
    let body = match answer {
        Answer::Server {
            name,
            address,
            cluster,
            labels,
        } => {
            head = head.header("allocgate-cluster", cluster);
            if grpc {
                let labels: Vec<_> = labels.iter().flat_map(|(k, v)| label(k, v)).collect();
                let (name, address) = (field(2, name.as_bytes()), field(4, address.as_bytes()));
                framed(&[name, address, field(7, &labels)].concat())
            } else {
                let labels: Value = labels.into_iter().collect();
                let metadata = json!({"labels": labels});
                let server =
                    json!({"gameServerName": name, "address": address, "metadata": metadata});
                server.to_string().into()
            }
        }
        Answer::Status { grpc: code, .. } if grpc => {
            let head = head.header("grpc-status", code);
            return head
                .header("grpc-message", "no%20luck")
                .body(vec![])
                .unwrap();
        }
        Answer::Status { grpc: code, http } => {
            head = head.status(http);
            json!({"code": code, "message": "no luck"})
                .to_string()
                .into()
        }
        Answer::Garbage => b"<html>".into(),
        Answer::After(..) => unreachable!("the delay has been taken off"),
    };
    // In two pieces, as a real network may deliver it.
    let mut body = Bytes::from(body);
    let mut frames = vec![Frame::data(body.split_to(3)), Frame::data(body)];
    if grpc {
        let ok = ("grpc-status".parse().unwrap(), 0.into());
        frames.push(Frame::trailers(HeaderMap::from_iter([ok])));
    }
    head.body(frames).unwrap()
}

pub struct Run {
    pub code: Option<i32>,
    /// Null if nothing was printed.
    pub result: Value,
    pub stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        Self {
            code: output.status.code(),
            result: serde_json::from_slice(&output.stdout).unwrap_or_default(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allocgate-loadtest"));
    command.args(["run", "--json"]);
    command.args(arguments.split_whitespace());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command.kill_on_drop(true);
    command
}

pub async fn run(arguments: &str) -> Run {
    let output = tokio::time::timeout(PATIENCE, command(arguments).output()).await;
    output.expect("the run did not end").unwrap().into()
}
