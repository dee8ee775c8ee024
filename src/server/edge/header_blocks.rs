//! Follows the frames that an HTTP/2 caller sends, to tell when h2 holds half of a request's headers.
//! h2 says nothing of a request until they are complete.

use std::io::Read;

const PREFACE_BYTES: usize = 24;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_HEADERS: u8 = 0x4;

pub struct HeaderBlocks {
    /// What is left of the current frame's payload.
    payload_left: usize,
    frame_header: [u8; 9],
    frame_header_filled: usize,
    /// Whether a frame has said that more headers follow.
    is_continued: bool,
    /// Whether the current frame holds the last of the headers.
    is_last: bool,
    /// The longest frame so far. h2 keeps a buffer of this size.
    pub longest_frame: usize,
}

impl HeaderBlocks {
    pub fn new() -> Self {
        Self {
            payload_left: PREFACE_BYTES,
            frame_header: [0; 9],
            frame_header_filled: 0,
            is_continued: false,
            is_last: false,
            longest_frame: 0,
        }
    }

    /// Whether headers that take several frames have begun and not ended.
    pub fn is_open(&self) -> bool {
        self.is_continued && !(self.is_last && self.payload_left == 0)
    }

    pub fn follow(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.payload_left.min(bytes.len());
            self.payload_left -= skipped;
            let missing = &mut self.frame_header[self.frame_header_filled..];
            bytes = &bytes[skipped..];
            let Ok(filled @ 1..) = bytes.read(missing) else {
                return;
            };
            self.frame_header_filled =
                (self.frame_header_filled + filled) % self.frame_header.len();
            if self.frame_header_filled == 0 {
                let [a, b, c, kind, flags, ..] = self.frame_header;
                self.is_last = flags & END_HEADERS != 0;
                self.is_continued = kind == CONTINUATION || (kind == HEADERS && !self.is_last);
                self.payload_left = u32::from_be_bytes([0, a, b, c]) as usize;
                self.longest_frame = self.longest_frame.max(self.payload_left);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_open_from_its_first_frame_to_its_last_byte_however_it_is_read() {
        let frame = |kind, flags| [0, 0, 3, kind, flags, 0, 0, 0, 1, 9, 9, 9];
        let frames = [
            frame(HEADERS, END_HEADERS),
            frame(HEADERS, 0),
            frame(CONTINUATION, 0),
            frame(CONTINUATION, END_HEADERS),
            frame(0, 0),
        ];
        let sent = [&[1; PREFACE_BYTES], frames.as_flattened()].concat();
        let open = PREFACE_BYTES + 12 + 9..PREFACE_BYTES + 4 * 12;
        for size in 1..sent.len() {
            let (mut blocks, mut read) = (HeaderBlocks::new(), 0);
            for chunk in sent.chunks(size) {
                blocks.follow(chunk);
                read += chunk.len();
                assert_eq!(blocks.is_open(), open.contains(&read), "{read} by {size}");
            }
        }
    }
}
