//! Parses and checks the policies and the clients file, and selects the policies for a request.
//!
//! Bytes come in and values go out: nothing here touches a file, socket or metric. A reader reports
//! every problem it can find, each with its file, line and field.

mod annotations;
mod changes;
mod clients;
mod clients_file;
mod document;
mod endpoint;
mod fields;
mod findings;
mod issuers;
mod object;
mod public_issuers;
mod reader;
mod set;
mod shadows;
mod token;
mod yaml;

pub use changes::{changes, entry_changes};
pub use clients::{ClientRule, Rate, client_changes};
pub use clients_file::{ClientsReading, read_clients};
pub use document::objects;
pub use endpoint::Endpoint;
pub use fields::{Field, Report};
pub use findings::{Findings, Lines, closest, quote};
pub use issuers::{IssuerRule, KeyAddress, KeySource, Remote, https_url};
pub use object::{is_namespace, is_secret_name, namespace_name, server_ca};
pub use public_issuers::GOOGLE;
pub use reader::{Reading, combine, documents, read_file, read_object};
pub use set::{DEFAULT_NAMESPACE, Policy, PolicySet};
pub use token::{Claims, Token, TokenHash};
pub use yaml::MAX_FILE_BYTES;

#[cfg(test)]
mod tests;
