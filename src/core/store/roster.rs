//! Each replica publishes one small document on a topic, and reads those of the others.
//!
//! - A document expires unless it is published again, so a dead replica drops out.
//! - A roster has its own connection and its own key, so it delays no call.
//! - Replicas of another release may share the topic: give new fields a default.

use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};

use super::StoreError;

/// The other replicas' documents, each with the milliseconds that it has left.
pub type Others = BoxFuture<'static, Result<Vec<(u64, Vec<u8>)>, StoreError>>;

pub struct Roster {
    lifetime: Duration,
    replace: Box<dyn Fn(Vec<u8>) -> Others + Send + Sync>,
}

/// Another replica's latest document.
pub struct Posted<T> {
    /// The document's age when it was read, by Redis's clock.
    pub age: Duration,
    pub document: T,
}

impl Roster {
    /// `replace` stores this replica's document for `lifetime`, and reads those of the others.
    pub fn new(
        lifetime: Duration,
        replace: impl Fn(Vec<u8>) -> Others + Send + Sync + 'static,
    ) -> Self {
        let replace = Box::new(replace);
        Self { lifetime, replace }
    }

    /// Publishes this replica's document and returns the others', oldest first, in one round
    /// trip. One that this release cannot read is left out.
    pub async fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        own: &T,
    ) -> Result<Vec<Posted<T>>, StoreError> {
        let body = serde_json::to_vec(own).expect("a document's keys are text");
        let others = self.exchange_bytes(body).await?.into_iter();
        let read = others.filter_map(|Posted { age, document }| {
            let document = serde_json::from_slice(&document).ok()?;
            Some(Posted { age, document })
        });
        Ok(read.collect())
    }

    /// The same, for documents so large that they must be written and read on a blocking thread.
    pub async fn exchange_bytes(&self, own: Vec<u8>) -> Result<Vec<Posted<Vec<u8>>>, StoreError> {
        let others = (self.replace)(own).await?.into_iter();
        let posted = others.map(|(millis_left, document)| Posted {
            age: (self.lifetime).saturating_sub(Duration::from_millis(millis_left)),
            document,
        });
        Ok(posted.collect())
    }
}
