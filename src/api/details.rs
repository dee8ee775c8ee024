//! A failure's body: what each cluster answered, as `google.rpc.ErrorInfo` in both protocols.

use std::collections::HashMap;

use http::HeaderMap;
use serde_json::json;
use tonic_types::{ErrorDetail, ErrorInfo, StatusExt};

use super::{Status, clip};

/// With the clipped texts, this keeps gRPC's headers under the 8 KiB that clients accept.
const MAX_REPORTS: usize = 10;
const MAX_NAME_BYTES: usize = 63;
const MAX_ANSWER_BYTES: usize = 160;
const DOMAIN: &str = "allocgate.dev";

/// What became of one cluster during a call.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterReport {
    pub cluster: String,
    pub outcome: &'static str,
    pub message: String,
}

impl Status {
    /// Sorts the reports, so that the answer does not show the order they were tried in.
    pub fn with_clusters(mut self, mut clusters: Vec<ClusterReport>) -> Self {
        clusters.sort();
        self.clusters = clusters;
        self
    }

    fn details(&self) -> Vec<ErrorInfo> {
        let info = |reason: &str, pairs: &[(&str, String)]| {
            let pairs = pairs
                .iter()
                .map(|(key, value)| (key.to_string(), value.clone()));
            ErrorInfo::new(reason.to_uppercase(), DOMAIN, HashMap::from_iter(pairs))
        };
        let reported = self.clusters.iter().take(MAX_REPORTS).map(|report| {
            let pairs = [
                ("cluster", clip(&report.cluster, MAX_NAME_BYTES)),
                ("outcome", report.outcome.to_owned()),
                ("message", clip(&report.message, MAX_ANSWER_BYTES)),
            ];
            info(report.outcome, &pairs)
        });
        let omitted = self.clusters.len().saturating_sub(MAX_REPORTS);
        let rest = (omitted > 0).then(|| info("more_clusters", &[("count", omitted.to_string())]));
        reported.chain(rest).collect()
    }

    pub fn to_json(&self) -> Vec<u8> {
        let details = self.details().into_iter().map(|info| {
            json!({
                "@type": ErrorInfo::TYPE_URL,
                "reason": info.reason,
                "domain": info.domain,
                "metadata": info.metadata,
            })
        });
        let body = json!({
            "code": self.codes.grpc as i32,
            "message": self.message,
            "details": details.collect::<Vec<_>>(),
        });
        body.to_string().into_bytes()
    }

    pub fn add_grpc_headers(&self, headers: &mut HeaderMap) {
        let (code, message) = (self.codes.grpc, self.message.as_str());
        let status = if self.clusters.is_empty() {
            tonic::Status::new(code, message)
        } else {
            let details = self.details().into_iter().map(ErrorDetail::from);
            tonic::Status::with_error_details_vec(code, message, details)
        };
        status
            .add_header(headers)
            .expect("tonic encodes the message and details as header text");
    }
}
