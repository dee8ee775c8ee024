//! gRPC's envelope around one message: the length prefix and the headers.

use std::{io::Read, time::Duration};

use bytes::Bytes;
use flate2::read::GzDecoder;
use http::{HeaderName, HeaderValue};

pub const PREFIX_LEN: usize = 5;

pub const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/grpc");
pub static STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub static MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
pub static TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
pub static ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
pub static ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("the body is not exactly one gRPC message")]
    NotOneMessage,
    #[error("the message is marked as compressed, but no grpc-encoding is named")]
    NoEncoding,
    #[error("the message is not valid gzip")]
    BadGzip,
    #[error("the message is too large")]
    TooLarge,
}

/// One uncompressed frame, whose message `fill` writes.
pub fn frame_with(room: usize, fill: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut frame = Vec::with_capacity(PREFIX_LEN + room);
    frame.extend_from_slice(&[0; PREFIX_LEN]);
    fill(&mut frame);
    let length = (frame.len() - PREFIX_LEN) as u32;
    frame[1..PREFIX_LEN].copy_from_slice(&length.to_be_bytes());
    frame.into()
}

/// The message in a unary body. `limit` bounds what a compressed one may inflate to.
pub fn unframe(mut body: Bytes, gzip: bool, limit: usize) -> Result<Bytes, FrameError> {
    let Some((&[flag, a, b, c, d], message)) = body.split_first_chunk() else {
        return Err(FrameError::NotOneMessage);
    };
    if u32::from_be_bytes([a, b, c, d]) as usize != message.len() {
        return Err(FrameError::NotOneMessage);
    }
    match flag {
        0 => {
            bytes::Buf::advance(&mut body, PREFIX_LEN);
            Ok(body)
        }
        1 if gzip => {
            let mut inflated = Vec::new();
            GzDecoder::new(message)
                .take(limit as u64 + 1)
                .read_to_end(&mut inflated)
                .map_err(|_| FrameError::BadGzip)?;
            if inflated.len() > limit {
                return Err(FrameError::TooLarge);
            }
            Ok(inflated.into())
        }
        1 => Err(FrameError::NoEncoding),
        _ => Err(FrameError::NotOneMessage),
    }
}

/// Writes a time as `grpc-timeout` has it, rounded up to a millisecond, and a day at most.
pub fn timeout_value(time: Duration) -> HeaderValue {
    let milliseconds = time.as_nanos().div_ceil(1_000_000).min(86_400_000);
    HeaderValue::try_from(format!("{milliseconds}m")).expect("digits and a letter")
}

/// Reads `grpc-timeout`: up to eight digits and a unit.
pub fn parse_timeout(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last()?;
    if !(1..=8).contains(&digits.len()) || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let count: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
    Some(match unit {
        b'H' => Duration::from_secs(count * 3600),
        b'M' => Duration::from_secs(count * 60),
        b'S' => Duration::from_secs(count),
        b'm' => Duration::from_millis(count),
        b'u' => Duration::from_micros(count),
        b'n' => Duration::from_nanos(count),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::{Compression, write::GzEncoder};

    use super::*;

    fn gzip_frame(message: &[u8]) -> Bytes {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(message).unwrap();
        let mut frame = frame_with(0, |out| out.extend(encoder.finish().unwrap())).to_vec();
        frame[0] = 1;
        frame.into()
    }

    #[test]
    fn a_body_is_exactly_one_message() {
        let frame = frame_with(0, |out| out.extend(b"abc"));
        assert_eq!(unframe(frame.clone(), false, 9).unwrap(), &b"abc"[..]);
        for body in [Bytes::new(), frame.slice(..7), frame.repeat(2).into()] {
            assert_eq!(unframe(body, false, 99), Err(FrameError::NotOneMessage));
        }
    }

    #[test]
    fn gzip_inflates_up_to_the_limit() {
        let frame = gzip_frame(&[7; 100]);
        assert_eq!(unframe(frame.clone(), true, 100).unwrap(), &[7; 100][..]);
        assert_eq!(unframe(frame.clone(), true, 99), Err(FrameError::TooLarge));
        assert_eq!(unframe(frame, false, 100), Err(FrameError::NoEncoding));
    }

    #[test]
    fn timeouts() {
        assert_eq!(parse_timeout(b"3S"), Some(Duration::from_secs(3)));
        assert_eq!(parse_timeout(b"2M"), Some(Duration::from_secs(120)));
        assert_eq!(
            parse_timeout(b"2999871u"),
            Some(Duration::from_micros(2_999_871))
        );
        for bad in ["", "S", "3", "3s", "+3S", "-3S", "123456789S", "1.5S"] {
            assert_eq!(parse_timeout(bad.as_bytes()), None, "{bad}");
        }
    }
}
