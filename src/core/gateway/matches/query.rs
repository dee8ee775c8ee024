//! What a list of matches asks for, and where its page begins.

use allocgate_api::{
    DEFAULT_NAMESPACE, Failure,
    pb::{self, game_server_selector::GameServerState},
    v1,
};
use allocgate_model::parse_label_selector;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use prost::Message;
use serde::{Deserialize, Serialize};

const DEFAULT_LIMIT: usize = 500;
const MAX_LIMIT: usize = 1000;
/// An agent compares each of its servers with all the conditions.
const MAX_REQUEST_BYTES: usize = 4 << 10;

pub struct Query {
    pub namespace: String,
    pub selector: pb::GameServerSelector,
    pub cluster: Option<String>,
    pub limit: usize,
    pub from: Cursor,
}

/// Matches are listed by cluster, then by its namespace, and then by the server's name. A page
/// begins after this position. It is the caller's text, so it only says what to skip.
#[derive(Default, Serialize, Deserialize)]
pub struct Cursor {
    pub cluster: String,
    pub namespace: String,
    pub after: String,
}

impl Query {
    pub fn read(request: v1::ListRequest) -> Result<Self, Failure> {
        let bad = |field: &str, why: &str| Failure::BadRequest(format!("{field}: {why}"));
        if request.encoded_len() > MAX_REQUEST_BYTES {
            return Err(Failure::BadRequest(
                "a list's parameters may have 4 KiB together".into(),
            ));
        }
        let mut selector = pb::GameServerSelector {
            game_server_state: GameServerState::Allocated.into(),
            match_expressions: parse_label_selector(&request.label_selector)
                .map_err(|why| bad("labelSelector", &why))?,
            ..Default::default()
        };
        if !request.contains.is_empty() {
            let parts = request.contains.split_once(':');
            let (list, value) = (parts
                .filter(|(list, value)| !list.is_empty() && !value.is_empty()))
            .ok_or_else(|| bad("contains", "expected LIST:VALUE, such as players:ana"))?;
            let wanted = pb::ListSelector {
                contains_value: value.into(),
                ..Default::default()
            };
            selector.lists.insert(list.into(), wanted);
        }
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        Ok(Self {
            namespace: given(request.namespace).unwrap_or(DEFAULT_NAMESPACE.into()),
            selector,
            cluster: given(request.cluster),
            limit: match usize::try_from(request.limit) {
                Ok(0) => DEFAULT_LIMIT,
                Ok(limit) => limit.min(MAX_LIMIT),
                Err(_) => return Err(bad("limit", "it must not be negative")),
            },
            from: (given(request.r#continue)
                .map_or(Some(Cursor::default()), |text| Cursor::read(&text)))
            .ok_or_else(|| bad("continue", "it is not from an earlier page"))?,
        })
    }
}

impl Cursor {
    fn read(text: &str) -> Option<Self> {
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok()
    }

    pub fn to_text(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).expect("it holds only text"))
    }
}
