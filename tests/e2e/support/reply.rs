//! An answer in one shape, whichever client fetched it.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::Value;
use tonic::Code;

#[derive(Clone, Debug)]
pub struct Reply {
    /// From `grpc-status`, or from a REST error's body. Unknown if there was no answer.
    pub code: Code,
    pub message: String,
    /// REST only.
    pub http: Option<u16>,
    /// With the trailers; names are in lower case.
    pub headers: BTreeMap<String, String>,
    /// The answer or the REST error; null for a gRPC error.
    pub json: Value,
    /// The protobuf message, `grpc-status-details-bin`, or what curl or grpcurl printed.
    pub bytes: Bytes,
    /// False if the client gave up, or the connection or stream failed.
    pub answered: bool,
}

impl Reply {
    pub(super) fn new(code: Code, message: &str) -> Self {
        Self {
            code,
            message: message.into(),
            http: None,
            headers: BTreeMap::new(),
            json: Value::Null,
            bytes: Bytes::new(),
            answered: true,
        }
    }

    pub(super) fn unanswered(why: &str) -> Self {
        Self {
            answered: false,
            ..Self::new(Code::Unknown, why)
        }
    }

    pub fn is_allocated(&self) -> bool {
        self.code == Code::Ok
            && self.json["gameServerName"]
                .as_str()
                .is_some_and(|name| !name.is_empty())
    }

    /// The server's name; panics if none was allocated.
    #[track_caller]
    pub fn server(&self) -> &str {
        assert!(self.is_allocated(), "no server: {self:?}");
        self.json["gameServerName"].as_str().unwrap()
    }

    /// The `allocgate-cluster` header; panics if no server was allocated.
    #[track_caller]
    pub fn cluster(&self) -> &str {
        self.server();
        self.header("allocgate-cluster").expect("allocgate-cluster")
    }

    #[track_caller]
    pub fn attempts(&self) -> usize {
        self.header("allocgate-attempts")
            .expect("allocgate-attempts")
            .parse()
            .unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    /// Asserts that the server answered with this code and, over REST, this status.
    #[track_caller]
    pub fn assert_status(&self, http: u16, code: Code) -> &Self {
        assert!(self.answered, "no answer: {self:?}");
        assert_eq!(
            (self.http.unwrap_or(http), self.code),
            (http, code),
            "{self:?}"
        );
        self
    }

    #[track_caller]
    pub fn assert_says(&self, text: &str) -> &Self {
        assert!(self.message.contains(text), "{text:?} is not in {self:?}");
        self
    }
}
