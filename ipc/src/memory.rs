use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::SystemTime;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals, memfd_create};
use rustix::io::{pwritev, retry_on_intr};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A memfd of fixed length. It takes memory only where it is touched, and ends with its last handle or mapping.
pub struct SharedMemory(File);

impl SharedMemory {
    pub fn create(name: &str, len: usize) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create(format!("standfast-{name}"), flags)?);
        file.set_len(len as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok(Self(file))
    }

    /// Seals `value` into new memory, for [`Self::read_json`] in another process.
    pub fn from_json(name: &str, value: &impl Serialize) -> io::Result<Self> {
        Self::sealed(name, &serde_json::to_vec(value)?)
    }

    pub(crate) fn sealed(name: &str, bytes: &[u8]) -> io::Result<Self> {
        let memory = Self::create(name, bytes.len())?;
        memory.write(0, bytes)?;
        memory.seal()?;
        Ok(memory)
    }

    pub fn read_json<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(serde_json::from_slice(&self.read(0..self.size()?)?)?)
    }

    pub fn read(&self, range: Range<usize>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.0.read_exact_at(&mut bytes, range.start as u64).map(|()| bytes)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, offset as u64)
    }

    /// One after another, with one call.
    pub fn write_parts(&self, offset: usize, parts: &[&[u8]]) -> io::Result<()> {
        let slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let written = retry_on_intr(|| pwritev(&self.0, &slices, offset as u64))?;
        let is_whole = written == parts.iter().map(|part| part.len()).sum::<usize>();
        if is_whole { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }

    /// When it was last written with a call, rather than through a mapping.
    pub fn modified(&self) -> io::Result<SystemTime> {
        self.0.metadata()?.modified()
    }

    pub fn size(&self) -> io::Result<usize> {
        Ok(self.0.metadata()?.len() as usize)
    }

    /// How many bytes have memory behind them.
    pub fn allocated(&self) -> io::Result<usize> {
        Ok(self.0.metadata()?.blocks() as usize * 512)
    }

    /// Returns the memory behind `range` to the system. It reads as zeros afterwards.
    pub fn release(&self, range: Range<usize>) -> io::Result<()> {
        self.fallocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range)
    }

    pub(crate) fn allocate(&self, range: Range<usize>) -> io::Result<()> {
        self.fallocate(FallocateFlags::empty(), range)
    }

    fn fallocate(&self, flags: FallocateFlags, range: Range<usize>) -> io::Result<()> {
        Ok(retry_on_intr(|| fallocate(&self.0, flags, range.start as u64, range.len() as u64))?)
    }

    pub(crate) fn seal(&self) -> io::Result<()> {
        Ok(fcntl_add_seals(&self.0, SealFlags::WRITE | SealFlags::SEAL)?)
    }

    pub(crate) fn require_seals(&self, seals: SealFlags) -> io::Result<()> {
        match fcntl_get_seals(&self.0)?.contains(seals) {
            true => Ok(()),
            false => Err(io::Error::other(format!("shared memory lacks {seals:?}"))),
        }
    }
}

impl From<OwnedFd> for SharedMemory {
    fn from(handle: OwnedFd) -> Self {
        Self(handle.into())
    }
}

impl From<SharedMemory> for OwnedFd {
    fn from(memory: SharedMemory) -> Self {
        memory.0.into()
    }
}

impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
