//! Compressed request bodies.

use std::io::{self, BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use hyper::HeaderMap;
use hyper::header::CONTENT_ENCODING;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

use crate::error::ApiError;

/// The most that RFC 9659 lets a sender use. The decoder holds this much beyond its output.
const ZSTD_WINDOW_BYTES_MAX: u64 = 8 << 20;
/// A block takes time even if it is empty, so the limit on the content does not bound the work.
const TIME_MAX: Duration = Duration::from_secs(3);

/// A body that cannot be read after its deadline.
struct TimedBody<'a> {
    rest: &'a [u8],
    deadline: Instant,
}

#[derive(Clone, Copy, Debug)]
pub enum ContentEncoding {
    Gzip,
    Deflate,
    Zstd,
}

impl ContentEncoding {
    /// `None` for a plain body.
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, ApiError> {
        let names = headers.get_all(CONTENT_ENCODING).iter().map(|value| value.as_bytes().to_ascii_lowercase());
        match &*names.collect::<Vec<_>>().join(&b',') {
            b"" | b"identity" => Ok(None),
            b"gzip" | b"x-gzip" => Ok(Some(Self::Gzip)),
            b"deflate" => Ok(Some(Self::Deflate)),
            b"zstd" => Ok(Some(Self::Zstd)),
            _ => Err(ApiError::UnsupportedMedia("`Content-Encoding` must be one of gzip, deflate and zstd")),
        }
    }

    /// It stops as soon as the content is too large.
    pub fn decode(self, body: &[u8], size_max: ByteSize) -> Result<Vec<u8>, ApiError> {
        self.decode_before(Instant::now() + TIME_MAX, body, size_max)
    }

    fn decode_before(self, deadline: Instant, sent: &[u8], size_max: ByteSize) -> Result<Vec<u8>, ApiError> {
        let (mut content, room) = (Vec::new(), size_max.0 + 1);
        let body = BufReader::new(TimedBody { rest: sent, deadline });
        let read = match self {
            Self::Gzip => MultiGzDecoder::new(body).take(room).read_to_end(&mut content).map(drop),
            Self::Deflate if has_zlib_header(sent) => {
                ZlibDecoder::new(body).take(room).read_to_end(&mut content).map(drop)
            }
            // Some clients leave the header out.
            Self::Deflate => DeflateDecoder::new(body).take(room).read_to_end(&mut content).map(drop),
            Self::Zstd => read_zstd(body, room, &mut content),
        };
        match read {
            _ if content.len() as u64 > size_max.0 => Err(ApiError::BodyTooLarge(size_max)),
            Ok(()) => Ok(content),
            Err(error) => Err(ApiError::Malformed(format!("cannot decompress the request body: {error}"))),
        }
    }
}

impl Read for TimedBody<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if Instant::now() >= self.deadline {
            return Err(io::Error::other("it takes too long"));
        }
        self.rest.read(buffer)
    }
}

fn has_zlib_header(body: &[u8]) -> bool {
    body.first_chunk().is_some_and(|&header| header[0] & 0xf == 8 && u16::from_be_bytes(header).is_multiple_of(31))
}

fn read_zstd(mut body: impl BufRead, room: u64, content: &mut Vec<u8>) -> io::Result<()> {
    let mut decoder = FrameDecoder::new();
    decoder.set_max_window_size(ZSTD_WINDOW_BYTES_MAX);
    while !body.fill_buf()?.is_empty() && (content.len() as u64) < room {
        let frame = StreamingDecoder::new_with_decoder(&mut body, &mut decoder).map_err(io::Error::other)?;
        frame.take(room - content.len() as u64).read_to_end(content)?;
        if decoder.get_checksum_from_data().is_some_and(|sent| Some(sent) != decoder.get_calculated_checksum()) {
            return Err(io::Error::other("its checksum is wrong"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::bufread::{DeflateEncoder, GzEncoder, ZlibEncoder};
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;

    #[test]
    fn a_body_is_decoded_up_to_the_limit_and_damage_is_an_error_or_harmless() {
        let (text, mut random) = (br#"{"prompt": "on and on and on"}"#.repeat(50), fastrand::Rng::with_seed(1));
        let all = |encoder: &mut dyn Read| {
            let mut bytes = Vec::new();
            encoder.read_to_end(&mut bytes).map(|_| bytes).unwrap()
        };
        let halves = |encode: &dyn Fn(&[u8]) -> Vec<u8>| [encode(&text[..700]), encode(&text[700..])].concat();
        for (encoding, body) in [
            (ContentEncoding::Gzip, halves(&|half| all(&mut GzEncoder::new(half, Compression::fast())))),
            (ContentEncoding::Deflate, all(&mut ZlibEncoder::new(&text[..], Compression::fast()))),
            (ContentEncoding::Deflate, all(&mut DeflateEncoder::new(&text[..], Compression::fast()))),
            (ContentEncoding::Zstd, halves(&|half| compress_to_vec(half, CompressionLevel::Fastest))),
        ] {
            let size = ByteSize(text.len() as u64);
            assert_eq!(encoding.decode(&body, size).unwrap(), text, "{encoding:?}");
            assert!(matches!(encoding.decode(&body, ByteSize(size.0 - 1)), Err(ApiError::BodyTooLarge(_))));
            assert!(matches!(encoding.decode(&body[..body.len() / 3], size), Err(ApiError::Malformed(_))));
            assert!(matches!(encoding.decode_before(Instant::now(), &body, size), Err(ApiError::Malformed(_))));
            for _ in 0..200 {
                let mut damaged = body.clone();
                damaged[random.usize(..body.len())] = random.u8(..);
                assert!(encoding.decode(&damaged, size).ok().is_none_or(|content| content.len() <= text.len()));
            }
        }
    }
}
