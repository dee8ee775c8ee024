//! What the queues file does to a request, by the gateway's own matching and rewriting.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use allocgate_api::{Failure, Request, StatusTable, pb};
use allocgate_config::reload::Invalid;
use allocgate_core::queues::{Lot, Queue, Queues, reload::QueuesFile};
use http::{HeaderMap, HeaderName, HeaderValue};
use prost::Message;
use serde::Serialize;

use super::{Error, labels};

#[derive(clap::Args)]
#[command(next_help_heading = "Queues")]
pub struct QueueArgs {
    /// Apply this queues file first
    #[arg(long, env, value_name = "FILE")]
    queues_file: Option<PathBuf>,

    /// The caller's name
    #[arg(long, requires = "queues_file", value_name = "NAME")]
    client: Option<String>,

    /// The matchLabels of one of the request's gameServerSelectors; may be repeated
    #[arg(long, requires = "queues_file", value_name = "KEY=VALUE,...")]
    selects: Vec<String>,

    /// A request header that a queue may take a value from; may be repeated
    #[arg(long, short = 'H', requires = "queues_file", value_parser = header, value_name = "NAME: VALUE")]
    header: Vec<(HeaderName, HeaderValue)>,

    /// A label or annotation in the request's metadata; may be repeated
    #[arg(long, requires = "queues_file", value_parser = entry, value_name = "KEY=VALUE")]
    metadata: Vec<(String, String)>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct QueueExplanation {
    /// `None` if no queue matches.
    name: Option<String>,
    /// Empty if the request keeps its own selectors.
    versions: Vec<Version>,
    /// The headers that the queue adds.
    headers: BTreeMap<String, String>,
}

#[derive(Serialize)]
struct Version {
    name: String,
    weight: u32,
    /// The part of the calls that try it first, from 0 to 1.
    share: f64,
}

impl QueueArgs {
    /// Adds to `headers` those of `--header` and of the queue. `None` without a queues file.
    pub fn apply(
        &self,
        namespace: &str,
        headers: &mut HeaderMap,
    ) -> Result<Option<QueueExplanation>, Error> {
        let Some(path) = &self.queues_file else {
            return Ok(None);
        };
        let reading = QueuesFile::new(path).read();
        Invalid::check(&reading.findings)?;
        let queues = Queues::new(&reading.rules, &Queues::default());
        let request = self.request(namespace)?;
        headers.extend(self.header.iter().cloned());
        Ok(Some(
            match queues.for_call(&request, self.client.as_deref()) {
                Some(queue) => QueueExplanation::of(queue, &request, headers)
                    .map_err(|failure| StatusTable::default().status(failure).message)?,
                None => QueueExplanation {
                    name: None,
                    versions: Vec::new(),
                    headers: BTreeMap::new(),
                },
            },
        ))
    }

    fn request(&self, namespace: &str) -> Result<Request, Error> {
        let selector = |text: &String| {
            let pairs = labels("--selects", std::slice::from_ref(text))?.into_iter();
            Ok(pb::GameServerSelector {
                match_labels: pairs
                    .map(|(key, value)| (key.into(), value.into()))
                    .collect(),
                ..Default::default()
            })
        };
        let metadata = BTreeMap::from_iter(self.metadata.iter().cloned());
        let request = pb::AllocationRequest {
            namespace: namespace.into(),
            game_server_selectors: (self.selects.iter().map(selector))
                .collect::<Result<_, String>>()?,
            metadata: Some(pb::MetaPatch {
                labels: metadata.clone(),
                annotations: metadata,
            }),
            ..Default::default()
        };
        Ok(Request::parse(request.encode_to_vec().into())?)
    }
}

impl QueueExplanation {
    fn of(queue: &Queue, request: &Request, headers: &mut HeaderMap) -> Result<Self, Failure> {
        let added: Vec<_> = queue
            .headers_for(headers, request)
            .collect::<Result<_, _>>()?;
        let shown = added.iter().map(|(name, value)| {
            (
                name.to_string(),
                String::from_utf8_lossy(value.as_bytes()).into_owned(),
            )
        });
        let is_narrowed = queue.narrow(request, Lot(0))?.is_some();
        let versions = queue.rule.versions.iter().filter(|_| is_narrowed);
        let explanation = Self {
            name: Some(queue.rule.name.clone()),
            versions: Vec::from_iter(versions.map(|version| Version {
                name: version.name.clone(),
                weight: version.weight,
                share: queue.share(version),
            })),
            headers: shown.collect(),
        };
        for (name, value) in added {
            headers.append(name, value);
        }
        Ok(explanation)
    }
}

impl fmt::Display for QueueExplanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(name) = &self.name else {
            return writeln!(f, "No queue matches");
        };
        writeln!(f, "Queue {name}")?;
        for Version {
            name,
            weight,
            share,
        } in &self.versions
        {
            match weight {
                0 => writeln!(f, "  never   {name}")?,
                _ => writeln!(f, "  {:5.1}%  {name}", share * 100.0)?,
            }
        }
        if self.versions.is_empty() {
            writeln!(f, "  leaves the selectors as they are")?;
        }
        (self.headers.iter()).try_for_each(|(name, value)| writeln!(f, "  adds {name}: {value}"))
    }
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), String> {
    let parsed = text.split_once(':').and_then(|(name, value)| {
        let value = HeaderValue::from_bytes(value.trim().as_bytes());
        name.trim().parse().ok().zip(value.ok())
    });
    parsed.ok_or_else(|| "expected a header, such as 'region: eu'".into())
}

fn entry(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().into(), value.into()))
}
