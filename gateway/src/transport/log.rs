//! A connection's log in shared memory: its input, its two latest checkpoints, and its request's resume state.

use std::io;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use standfast_ipc::{CONNECTION_LOG_BYTES, SharedMemory};

use super::ResumeCursor;
use super::spill::Spill;
use super::tls::Session;

// The input begins at zero. Each of these regions holds one record.
const REGION_BYTES: usize = CONNECTION_LOG_BYTES / 8;
const RESUME_STATE: usize = 5 * REGION_BYTES;
const CHECKPOINTS: [usize; 2] = [6 * REGION_BYTES, 7 * REGION_BYTES];

/// A record begins with a checksum of the rest, and the lengths of its JSON and of its bytes.
const RECORD_HEAD_BYTES: usize = 3 * size_of::<u64>();
/// A region that has used more memory than this gives it back.
pub const KEPT_BYTES: usize = 16 << 10;

/// Where a connection stands. The next gateway goes on from the last checkpoint that was written whole.
#[derive(Default, Serialize, Deserialize)]
pub struct ConnectionCheckpoint<C> {
    /// It rises with each checkpoint.
    pub number: u64,
    /// The number of requests whose replies are recorded.
    pub answered: u64,
    pub stage: Stage<C>,
    /// The recorded input that is still needed.
    pub input: Range<usize>,
    /// The part of that which is in a file instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spill: Option<Spill>,
    /// The socket's positions, once it has caught up with the log.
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
pub enum Stage<C> {
    /// The input begins with a request, or with what has come of it.
    #[default]
    Reading,
    /// The same, and the client has been told `100 Continue`.
    SentContinue,
    /// The request's resume state is saved, and nothing of its reply is recorded.
    Admitted,
    /// The reply is recorded up to this cursor.
    Streaming(C),
    /// The same for a request that needs no admission. Its input is kept, and the next gateway serves it again.
    Sending(C),
    /// The last reply is recorded.
    Closing,
}

pub struct ConnectionLog<'a>(pub &'a SharedMemory);

impl ConnectionLog<'_> {
    /// Returns the last whole checkpoint, and the output that was recorded with it.
    pub fn last_checkpoint<C: ResumeCursor>(&self) -> io::Result<(ConnectionCheckpoint<C>, Vec<u8>)> {
        let whole = [self.read::<ConnectionCheckpoint<C>>(CHECKPOINTS[0])?, self.read(CHECKPOINTS[1])?];
        let last = whole.into_iter().flatten().max_by_key(|(checkpoint, _)| checkpoint.number);
        let (mut checkpoint, mut bytes) = last.unwrap_or_default();
        if let Some(tls) = &mut checkpoint.tls {
            let (length, rest) = bytes.split_first_chunk().ok_or_else(damaged)?;
            let (held, output) = rest.split_at_checked(usize::from_le_bytes(*length)).ok_or_else(damaged)?;
            (tls.held, bytes) = (held.into(), output.into());
        }
        Ok((checkpoint, bytes))
    }

    /// It overwrites the checkpoint before the last, so a crash in the middle of writing leaves the last one intact.
    pub fn write_checkpoint(
        &self,
        checkpoint: &ConnectionCheckpoint<impl ResumeCursor>,
        output: &[u8],
    ) -> io::Result<()> {
        let offset = CHECKPOINTS[checkpoint.number as usize % 2];
        match &checkpoint.tls {
            None => self.write(offset, checkpoint, &[output]),
            Some(Tls { held, .. }) => self.write(offset, checkpoint, &[&held.len().to_le_bytes(), held, output]),
        }
    }

    pub fn release_checkpoint_before(&self, checkpoint: &ConnectionCheckpoint<impl ResumeCursor>) -> io::Result<()> {
        let start = CHECKPOINTS[1 - checkpoint.number as usize % 2];
        self.0.release(start..start + REGION_BYTES)
    }

    pub fn resume_state<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(self.read(RESUME_STATE)?.ok_or_else(damaged)?.0)
    }

    pub fn write_resume_state(&self, state: &impl Serialize) -> io::Result<()> {
        self.write(RESUME_STATE, state, &[])
    }

    pub fn write_input(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        if offset + bytes.len() > RESUME_STATE {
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
    io::Error::new(io::ErrorKind::InvalidData, "the connection's log is damaged")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_that_is_cut_off_at_any_byte_leaves_the_one_before() {
        let [whole, torn] = [0, 1].map(|_| SharedMemory::create("test", CONNECTION_LOG_BYTES).unwrap());
        let checkpoint =
            |number| ConnectionCheckpoint::<()> { number, written: 10 * number, ..ConnectionCheckpoint::default() };
        (1..=3).for_each(|number| ConnectionLog(&whole).write_checkpoint(&checkpoint(number), b"the newest").unwrap());
        (1..=2).for_each(|number| ConnectionLog(&torn).write_checkpoint(&checkpoint(number), b"older").unwrap());
        let length = RECORD_HEAD_BYTES + serde_json::to_vec(&checkpoint(3)).unwrap().len() + 10;
        let last =
            || ConnectionLog(&torn).last_checkpoint::<()>().map(|(last, output)| (last.number, last.written, output));
        for (offset, byte) in (CHECKPOINTS[1]..).zip(whole.read(CHECKPOINTS[1]..CHECKPOINTS[1] + length).unwrap()) {
            assert_eq!(last().unwrap(), (2, 20, b"older".into()));
            torn.write(offset, &[byte]).unwrap();
        }
        assert_eq!(last().unwrap(), (3, 30, b"the newest".into()));
    }
}
