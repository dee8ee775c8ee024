//! `store::link` in a build without the `production` feature.

use super::{BadSettings, Settings, StoreError};

pub enum Link {}

impl Link {
    pub fn new(_: &str, _: &Settings, _: &str) -> Result<Self, BadSettings> {
        Err(BadSettings::NotBuilt)
    }

    pub fn another(&self, _: &str) -> Self {
        match *self {}
    }

    pub fn failure(&self) -> Option<String> {
        match *self {}
    }

    pub async fn memory_info(&self) -> Result<String, StoreError> {
        match *self {}
    }

    pub async fn query<T>(&self, _: &str, _: &[String], _: impl Sized) -> Result<T, StoreError> {
        match *self {}
    }

    pub async fn change<T>(&self, _: &str, _: &[String], _: impl Sized) -> Result<T, StoreError> {
        match *self {}
    }
}
