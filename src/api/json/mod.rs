//! The REST form of the API: JSON as Agones's allocator reads and writes it.
//!
//! Both directions go straight between JSON and protobuf bytes, driven by a
//! table made once from the schema. No error and no report of an ignored key
//! holds a value or a map key of the request.

mod integer;
mod keys;
mod path;
mod read;
mod schema;
mod skip;
mod spelling;
#[cfg(test)]
mod tests;
mod write;

pub use read::{read_request, read_request_as_agones};
pub use write::write_response;

/// How deep objects and lists may nest, in ignored values too. The schema needs 6.
pub const MAX_DEPTH: usize = 64;
/// How many ignored keys one request reports.
pub const MAX_IGNORED: usize = 16;

#[derive(Debug, Default)]
pub struct JsonRequest {
    /// The `AllocationRequest`, as protobuf.
    pub message: Vec<u8>,
    /// Where the body had something that the schema does not know.
    pub ignored: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum JsonError {
    #[error("the body is not JSON: {0}")]
    Syntax(String),
    #[error("the body is not UTF-8 text (byte {0}); save it as UTF-8")]
    Encoding(usize),
    #[error("{path} must be {expected}")]
    WrongType {
        path: String,
        expected: &'static str,
    },
    #[error("{path} is not a field; did you mean {nearest}?")]
    MisspeltField { path: String, nearest: &'static str },
    #[error("{path} is not a field of the request; {advice}")]
    MisplacedField { path: String, advice: &'static str },
    #[error("{path} must be one of {names}")]
    UnknownName { path: String, names: String },
    #[error("{path} is given twice")]
    DuplicateField { path: String },
    #[error("{path} has the same key twice")]
    DuplicateKey { path: String },
    #[error("{path} nests deeper than {MAX_DEPTH} levels")]
    TooDeep { path: String },
    #[error("the cluster's answer is not a valid AllocationResponse")]
    MalformedResponse,
}
