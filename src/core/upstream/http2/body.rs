//! Reads the whole body of a cluster's answer.

use bytes::Bytes;
use h2::RecvStream;

/// A chunk below this size needs no flow-control update. It fits its stream's window, and h2 gives
/// the capacity back to the connection when the stream is dropped.
const SMALL: usize = 4096;

#[derive(Debug)]
pub enum BodyError {
    TooLarge,
    Stream(h2::Error),
}

pub async fn read_body(stream: &mut RecvStream, limit: usize) -> Result<Bytes, BodyError> {
    // Nearly every body is one small frame, which is kept without a copy.
    let mut first = Bytes::new();
    let mut joined = Vec::new();
    while let Some(chunk) = stream.data().await {
        let chunk = chunk.map_err(BodyError::Stream)?;
        if first.len() + joined.len() + chunk.len() > limit {
            return Err(BodyError::TooLarge);
        }
        if first.is_empty() && joined.is_empty() && chunk.len() < SMALL {
            first = chunk;
        } else if !chunk.is_empty() {
            joined.extend_from_slice(&std::mem::take(&mut first));
            joined.extend_from_slice(&chunk);
            let window = stream.flow_control();
            window
                .release_capacity(window.used_capacity().min(chunk.len()))
                .map_err(BodyError::Stream)?;
        }
    }
    Ok(if joined.is_empty() {
        first
    } else {
        joined.into()
    })
}
