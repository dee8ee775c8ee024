//! Reads a request, and tells a gateway's lookups from allocations.

use std::time::SystemTime;

use allocgate_api::{
    ATTEMPT_LABEL, Failure, MATCH_LABEL, ORPHANED, SHARE_LABEL, Stamp, parts,
    pb::{self, game_server_selector::GameServerState},
};
use allocgate_model::{check_request, metadata_patch, selector};
use prost::Message;

use crate::receipts::Receipt;

/// A decoded selector takes some sixty times the bytes of an empty encoded one.
const MAX_SELECTORS: usize = 10_000;
const MAX_PARTS: usize = 16;

pub enum Request {
    Allocation(Allocation),
    Lookup(Lookup),
}

pub struct Allocation {
    pub namespace: String,
    /// The first that has a server is served. Most requests have only one.
    pub parts: Vec<Part>,
}

pub struct Part {
    /// All its selectors are in `game_server_selectors`, in the order to try them.
    pub request: pb::AllocationRequest,
    /// That of its stamp, or of a random one if it has none.
    pub receipt: Receipt,
    /// It labels a server orphaned, which is no allocation to the game.
    pub only_labels: bool,
}

/// A request that selects by our labels alone, and has nothing to change.
pub struct Lookup {
    pub namespace: String,
    pub wanted: Vec<WantedStamp>,
}

/// One of our labels, with the stamp that a selector asks it to have.
#[derive(Clone)]
pub struct WantedStamp {
    pub label: String,
    pub stamp: String,
    /// When the attempt with that stamp was sent, at the latest. Only a lookup says.
    pub sent_at: Option<SystemTime>,
}

impl Request {
    pub fn read(message: &[u8]) -> Result<Self, Failure> {
        if parts::count_selectors(message) > MAX_SELECTORS
            || parts::split(message).count() > MAX_PARTS
        {
            return Err(Failure::BadRequest(format!(
                "a request may have {MAX_SELECTORS} selectors and {MAX_PARTS} parts at most"
            )));
        }
        let parts: Vec<_> = parts::split(message)
            .map(Part::read)
            .collect::<Result<_, _>>()?;
        let first = &parts[0].request;
        let namespace = first.namespace.clone();
        if first
            .multi_cluster_setting
            .as_ref()
            .is_some_and(|setting| setting.enabled)
        {
            return Err(Failure::NoCluster(
                "an agent serves only its own cluster; send multi-cluster calls to the gateway"
                    .into(),
            ));
        }
        // Agones does not read an empty namespace as `default`: it finds no server there.
        if namespace.is_empty() {
            return Err(Failure::NoServer);
        }
        let is_read_only = parts.len() == 1 && metadata_patch(first).is_none();
        Ok(match only_stamps(first).filter(|_| is_read_only) {
            Some(mut wanted) => {
                let sent_at = allocgate_api::Lookup::sent_at(message);
                wanted.iter_mut().for_each(|each| each.sent_at = sent_at);
                Self::Lookup(Lookup { namespace, wanted })
            }
            None => Self::Allocation(Allocation { namespace, parts }),
        })
    }
}

impl Allocation {
    /// The stamps that it selects by, if it is only for servers that a gateway has stamped, as a
    /// join is.
    pub fn wanted(&self) -> Option<Vec<WantedStamp>> {
        let selectors = self
            .parts
            .iter()
            .flat_map(|part| &part.request.game_server_selectors);
        selectors.map(WantedStamp::by).collect()
    }
}

impl Part {
    fn read(message: &[u8]) -> Result<Self, Failure> {
        let mut request = pb::AllocationRequest::decode(message).map_err(|_| {
            Failure::BadRequest("the message is not a valid AllocationRequest".into())
        })?;
        check_request(&request).map_err(|fault| {
            Failure::Invalid(format!(
                "GameServerAllocation.allocation.agones.dev \"\" is invalid: {fault}"
            ))
        })?;
        if request.game_server_selectors.is_empty() {
            request.game_server_selectors = selector::selectors(&request).into_owned();
        }
        let label = metadata_patch(&request).and_then(|patch| patch.labels.get(ATTEMPT_LABEL));
        let receipt = match label.filter(|label| is_stamp(label)) {
            Some(stamp) => Receipt::of(stamp),
            None => Receipt::of(&Stamp::new().to_string()),
        };
        let marks_orphan = label.is_some_and(|label| label == ORPHANED);
        Ok(Self {
            only_labels: marks_orphan && only_stamps(&request).is_some(),
            request,
            receipt,
        })
    }
}

impl WantedStamp {
    /// The match label comes first, because it stays for the whole match.
    fn by(selector: &pb::GameServerSelector) -> Option<Self> {
        let labels = &selector.match_labels;
        let share_label = || labels.iter().find(|(key, _)| key.starts_with(SHARE_LABEL));
        let (label, stamp) = (labels.get_key_value(MATCH_LABEL))
            .or_else(|| labels.get_key_value(ATTEMPT_LABEL))
            .or_else(share_label)?;
        (selector.game_server_state() == GameServerState::Allocated && is_stamp(stamp)).then(|| {
            Self {
                label: label.clone(),
                stamp: stamp.clone(),
                sent_at: None,
            }
        })
    }

    pub fn is_match(&self) -> bool {
        self.label == MATCH_LABEL
    }

    pub fn is_shared(&self) -> bool {
        self.label.starts_with(SHARE_LABEL)
    }

    pub fn selector(&self) -> pb::GameServerSelector {
        pb::GameServerSelector {
            match_labels: [(self.label.clone(), self.stamp.clone())].into(),
            game_server_state: GameServerState::Allocated.into(),
            ..Default::default()
        }
    }
}

fn is_stamp(label: &str) -> bool {
    !label.is_empty() && label != ORPHANED
}

/// The stamps that a request selects by, if it has no other condition and no action.
fn only_stamps(request: &pb::AllocationRequest) -> Option<Vec<WantedStamp>> {
    if !request.counters.is_empty() || !request.lists.is_empty() {
        return None;
    }
    let alone =
        |selector| WantedStamp::by(selector).filter(|wanted| wanted.selector() == *selector);
    request.game_server_selectors.iter().map(alone).collect()
}
