//! How a conversation lies in its connection's shared memory.

use std::io;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use standfast_ipc::{SharedMemory, TRANSCRIPT_BYTES};

use super::tls::Session;
use crate::reply::Cursor;

// The input begins at zero. Each of these regions holds one record.
const REGION_BYTES: usize = TRANSCRIPT_BYTES / 8;
const ADMISSION: usize = 5 * REGION_BYTES;
const BOOKMARKS: [usize; 2] = [6 * REGION_BYTES, 7 * REGION_BYTES];

/// A record begins with a checksum of the rest, and the lengths of its JSON and of its bytes.
const RECORD_HEAD_BYTES: usize = 3 * size_of::<u64>();
/// A region that has used more memory than this gives it back.
pub const KEPT_BYTES: usize = 16 << 10;

/// Where a conversation stands. A successor goes on from the last one that was written whole.
#[derive(Default, Serialize, Deserialize)]
pub struct Bookmark {
    /// Counts the bookmarks.
    pub number: u64,
    pub stage: Stage,
    /// The recorded input that is still needed.
    pub input: Range<usize>,
    /// The socket's positions, once it has caught up with the transcript.
    pub read: u64,
    pub written: u64,
    /// The id of the tenant that has last used the connection.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<u64>,
    /// With TLS, the input is plaintext, and the output ciphertext.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<Tls>,
}

#[derive(Serialize, Deserialize)]
pub struct Tls {
    pub session: Session,
    /// What has been read of a handshake, or of a TLS record. It is kept raw, with its length, before the output.
    #[serde(skip)]
    pub held: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    /// The input begins with a request, or with what has come of it.
    #[default]
    Asking,
    /// The same, and the client has been told `100 Continue`.
    Continued,
    /// The request is in a journal, and nothing of its reply is recorded.
    Admitted,
    /// The reply is recorded up to there.
    Streaming(Cursor),
    /// The last reply is recorded.
    Closing,
}

pub struct Transcript<'a>(pub &'a SharedMemory);

impl Transcript<'_> {
    /// With the output that was recorded with it.
    pub fn last_bookmark(&self) -> io::Result<(Bookmark, Vec<u8>)> {
        let whole = [self.read::<Bookmark>(BOOKMARKS[0])?, self.read(BOOKMARKS[1])?];
        let last = whole.into_iter().flatten().max_by_key(|(bookmark, _)| bookmark.number);
        let (mut bookmark, mut bytes) = last.unwrap_or_default();
        if let Some(tls) = &mut bookmark.tls {
            let (length, rest) = bytes.split_first_chunk().ok_or_else(damaged)?;
            let (held, output) = rest.split_at_checked(usize::from_le_bytes(*length)).ok_or_else(damaged)?;
            (tls.held, bytes) = (held.into(), output.into());
        }
        Ok((bookmark, bytes))
    }

    /// It overwrites the last bookmark but one, so a death in the middle leaves the last in force.
    pub fn write_bookmark(&self, bookmark: &Bookmark, output: &[u8]) -> io::Result<()> {
        let offset = BOOKMARKS[bookmark.number as usize % 2];
        match &bookmark.tls {
            None => self.write(offset, bookmark, &[output]),
            Some(Tls { held, .. }) => self.write(offset, bookmark, &[&held.len().to_le_bytes(), held, output]),
        }
    }

    pub fn release_bookmark_before(&self, bookmark: &Bookmark) -> io::Result<()> {
        let start = BOOKMARKS[1 - bookmark.number as usize % 2];
        self.0.release(start..start + REGION_BYTES)
    }

    pub fn admission<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(self.read(ADMISSION)?.ok_or_else(damaged)?.0)
    }

    pub fn write_admission(&self, admission: &impl Serialize) -> io::Result<()> {
        self.write(ADMISSION, admission, &[])
    }

    pub fn write_input(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        if offset + bytes.len() > ADMISSION {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.0.write(offset, bytes)
    }

    fn write(&self, offset: usize, value: &impl Serialize, bytes: &[&[u8]]) -> io::Result<()> {
        let json = serde_json::to_vec(value)?;
        let lengths = [json.len(), bytes.iter().map(|part| part.len()).sum()];
        let [json_len, bytes_len] = lengths.map(|length| (length as u64).to_le_bytes());
        let (parts, mut checksum) = ([&json_len, &bytes_len, &json[..]], crc32fast::Hasher::new());
        parts.iter().chain(bytes).for_each(|part| checksum.update(part));
        self.0.write_parts(offset, &[&[&u64::from(checksum.finalize()).to_le_bytes()[..]], &parts[..], bytes].concat())
    }

    /// `None` unless a whole record is there.
    fn read<T: DeserializeOwned>(&self, offset: usize) -> io::Result<Option<(T, Vec<u8>)>> {
        let head = self.0.read(offset..offset + RECORD_HEAD_BYTES)?;
        let [checksum, json_len, bytes_len] =
            [0, 1, 2].map(|word| u64::from_le_bytes(head.as_chunks().0[word]) as usize);
        let length = json_len.saturating_add(bytes_len);
        if json_len == 0 || length > self.0.allocated()? {
            return Ok(None);
        }
        let mut rest = self.0.read(offset + size_of::<u64>()..offset + RECORD_HEAD_BYTES + length)?;
        if crc32fast::hash(&rest) as usize != checksum {
            return Ok(None);
        }
        let bytes = rest.split_off(rest.len() - bytes_len);
        Ok(Some((serde_json::from_slice(&rest[rest.len() - json_len..])?, bytes)))
    }
}

pub fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the connection's transcript is damaged")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bookmark_that_is_cut_off_at_any_byte_leaves_the_one_before() {
        let [whole, torn] = [0, 1].map(|_| SharedMemory::create("test", TRANSCRIPT_BYTES).unwrap());
        let bookmark = |number| Bookmark { number, written: 10 * number, ..Bookmark::default() };
        (1..=3).for_each(|number| Transcript(&whole).write_bookmark(&bookmark(number), b"the newest").unwrap());
        (1..=2).for_each(|number| Transcript(&torn).write_bookmark(&bookmark(number), b"older").unwrap());
        let length = RECORD_HEAD_BYTES + serde_json::to_vec(&bookmark(3)).unwrap().len() + 10;
        let last = || Transcript(&torn).last_bookmark().map(|(last, output)| (last.number, last.written, output));
        for (offset, byte) in (BOOKMARKS[1]..).zip(whole.read(BOOKMARKS[1]..BOOKMARKS[1] + length).unwrap()) {
            assert_eq!(last().unwrap(), (2, 20, b"older".into()));
            torn.write(offset, &[byte]).unwrap();
        }
        assert_eq!(last().unwrap(), (3, 30, b"the newest".into()));
    }
}
