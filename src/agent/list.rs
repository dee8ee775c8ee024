//! Lists the Allocated servers, a page at a time.

use allocgate_api::{Failure, v1};
use prost::Message;

use crate::{Agent, lookup::answer};

/// A page ends early once it is this large.
const PAGE_BYTES: usize = 1 << 20;
/// Each server is compared with the whole selector, so this bounds the work.
const MAX_REQUEST_BYTES: usize = 16 << 10;

impl Agent {
    pub(crate) async fn list(&self, message: &[u8]) -> Result<v1::ServersResponse, Failure> {
        if message.len() > MAX_REQUEST_BYTES {
            return Err(Failure::BadRequest(
                "a ServersRequest may have 16 KiB at most".into(),
            ));
        }
        let request = v1::ServersRequest::decode(message)
            .map_err(|_| Failure::BadRequest("the message is not a valid ServersRequest".into()))?;
        self.catch_up(&request.namespace).await?;
        let selector = request.selector.unwrap_or_default();
        let mut matching = self.view.matching(&request.namespace, &selector);
        matching.retain(|stored| stored.server.name > request.after);
        matching.sort_unstable_by(|a, b| a.server.name.cmp(&b.server.name));

        let (mut servers, mut bytes) = (Vec::new(), 0);
        for stored in matching.iter().take(request.limit.max(1) as usize) {
            let server = answer(&stored.server);
            bytes += server.encoded_len();
            servers.push(server);
            if bytes >= PAGE_BYTES {
                break;
            }
        }
        Ok(v1::ServersResponse {
            has_more: servers.len() < matching.len(),
            servers,
        })
    }
}
